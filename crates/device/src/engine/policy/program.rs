//! What the program's calls show: whether it polls, in vain or not, and whether it is about to sleep.
//!
//! While the program polls, peers ring no doorbell, and the progress thread only looks in once a tick in case
//! the program has stopped for good.

use std::time::Duration;

use crate::engine::policy::event_backlog::EventBacklog;
use crate::engine::policy::spin::SpinBackoff;
use crate::engine::policy::stopwatch::Stopwatch;
use crate::engine::policy::yielding::Yielding;
use crate::settings::policies::{Policies, Policy};

/// Empty polls for this long show a program to be busy-polling.
const BUSY_POLLING: Duration = Duration::from_nanos(200);
/// A program that has armed a CQ and then polled in vain for this long is not about to sleep after all. An event
/// loop may first poll each of many CQs.
const IN_VAIN: Duration = Duration::from_micros(50);
/// Neither is one that still polls so long after the arming.
const DRAINING: Duration = Duration::from_micros(500);

/// The clock would double the cost of an empty poll, so only one pass in so many reads it.
const PASSES_PER_CLOCK_READ: u32 = 16;
/// Posts, and polls that find completions waiting, need no pass. One in so many runs one all the same.
const CALLS_PER_PASS: u32 = 64;
/// A program that is about to watch its memory may first poll so often, to see that its CQs are empty.
const LAST_POLLS: u32 = 4;

/// What the progress thread is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum WaitMode {
    #[default]
    Running,
    /// It sleeps for a tick, and leaves the links to the program.
    Standby,
    /// It sleeps for a tick at most, and any packet wakes it.
    ShortSleep,
    /// It sleeps until a packet or a deadline.
    LongSleep,
}

#[derive(Debug, Default)]
pub(crate) struct ProgramActivity {
    policies: Policies,
    thread: WaitMode,
    /// Counts the program's passes.
    passes: u32,
    /// That count at the thread's last look.
    passes_seen: u32,
    calls_without_pass: u32,
    /// The program may have started a timer since the thread last went to sleep.
    posted: bool,
    since_completion: Stopwatch,
    is_busy_polling: bool,
    yielding: Yielding,
    since_arming: Stopwatch,
    polls_despite_arming: bool,
    /// The program waits for events by spinning, and not in vain. It has done so since the thread's last look.
    spins_for_events: bool,
    has_spun: bool,
    event_spins: SpinBackoff,
    event_backlog: EventBacklog,
    /// The CQ that was last armed is on another endpoint.
    sibling_armed: bool,
    /// The count of passes when the program last began to watch its memory.
    watches_memory_after: Option<u32>,
    /// The thread has found work since the program's last incidental pass.
    thread_worked: bool,
    /// The program's own event loop watches the sockets and runs the timers.
    is_external: bool,
    wake_thread: bool,
}

impl ProgramActivity {
    pub fn new(policies: Policies) -> Self {
        Self { policies, yielding: Yielding::new(policies), ..Self::default() }
    }

    #[inline(always)]
    fn wake_from(&mut self, mode: WaitMode) {
        if self.thread == mode && !self.is_external {
            (self.thread, self.wake_thread) = (WaitMode::Running, true);
        }
    }

    /// The program has done something that may start a timer.
    #[inline(always)]
    pub fn on_post(&mut self) {
        self.posted = true;
        self.wake_from(WaitMode::LongSleep);
    }

    /// The program has armed a CQ, and may be about to sleep. `has_backlog` says that it has yet to serve an
    /// event of another.
    pub fn on_arming(&mut self, has_backlog: bool) {
        self.since_arming.reset();
        (self.polls_despite_arming, self.sibling_armed) = (false, false);
        // An event loop polls each CQ until it is empty, which is not polling in vain.
        self.yielding.restart();
        self.event_backlog.on_arming(has_backlog && self.policies.has(Policy::EventBacklog));
        if self.will_sleep(true) {
            self.wake_from(WaitMode::Standby);
        }
    }

    /// Takes back the wake-up that has just been asked for, if one has. The caller is then to arm the doorbells
    /// in the thread's place, which makes a short sleep of its standby.
    pub fn spare_wakeup(&mut self) -> bool {
        let is_spared = std::mem::take(&mut self.wake_thread);
        if is_spared {
            self.thread = WaitMode::ShortSleep;
            self.end_busy_polling();
        }
        is_spared
    }

    /// The program is about to watch its memory for a WRITE, and so to run no pass.
    pub fn on_watching_memory(&mut self) {
        self.watches_memory_after = Some(self.passes);
        self.wake_from(WaitMode::Standby);
    }

    /// [`on_arming`](Self::on_arming), for a CQ of another endpoint.
    pub fn on_sibling_arming(&mut self, has_backlog: bool) {
        self.on_arming(has_backlog);
        self.sibling_armed = true;
    }

    /// The program is about to sleep on a completion channel. Says whether it is to run passes for a moment
    /// first, and then to call [`end_event_spin`](Self::end_event_spin).
    pub fn begin_event_spin(&mut self) -> bool {
        let spins = self.event_spins.begin() && self.policies.has(Policy::EventSpin);
        (self.spins_for_events, self.has_spun) = (spins, spins);
        if self.event_backlog.is_relied_on() {
            self.on_blocking();
        }
        spins
    }

    /// After a spin that has not paid the program sleeps, and the thread takes over.
    pub fn end_event_spin(&mut self, has_paid: bool) {
        self.event_spins.on_spin(has_paid);
        self.end_busy_polling();
        (self.spins_for_events, self.has_spun) = (has_paid, has_paid);
        if !has_paid {
            self.on_blocking();
        }
    }

    /// The program waits on a completion channel, whatever its last arming has suggested.
    fn on_blocking(&mut self) {
        let sibling_armed = self.sibling_armed;
        self.on_arming(false);
        self.sibling_armed = sibling_armed;
    }

    /// The sockets that the thread is to watch have changed.
    pub fn on_new_socket(&mut self) {
        self.wake_thread = true;
    }

    pub fn set_external(&mut self) {
        self.is_external = true;
        self.on_new_socket();
    }

    pub fn is_external(&self) -> bool {
        self.is_external
    }

    /// Whether the thread's doorbell must be rung.
    #[inline(always)]
    pub fn needs_wakeup(&self) -> bool {
        self.wake_thread
    }

    #[inline(always)]
    pub fn take_wakeup(&mut self) -> bool {
        std::mem::take(&mut self.wake_thread)
    }

    /// Counts a call that needs no pass, and says whether it is to run an incidental one.
    #[inline(always)]
    pub fn on_call_without_pass(&mut self) -> bool {
        self.calls_without_pass += 1;
        self.calls_without_pass > CALLS_PER_PASS
    }

    /// Says whether an incidental pass counts as polling. While nothing arrives it does not, so the thread
    /// sleeps on and interrupts nobody.
    pub fn on_incidental_pass(&mut self, moved: bool) -> bool {
        self.calls_without_pass = 0;
        std::mem::take(&mut self.thread_worked) || moved
    }

    /// Counts a pass of the program's, and says whether [`on_clock`](Self::on_clock) is due.
    #[inline(always)]
    pub fn on_pass(&mut self, moved: bool) -> bool {
        self.passes = self.passes.wrapping_add(1);
        self.calls_without_pass = 0;
        self.yielding.on_poll(moved);
        if moved {
            self.on_post();
        }
        self.passes.is_multiple_of(PASSES_PER_CLOCK_READ)
    }

    pub fn on_clock(&mut self, now: Duration) {
        let (in_vain, armed) = (self.since_completion.elapsed(now), self.since_arming.elapsed(now));
        self.is_busy_polling = in_vain >= BUSY_POLLING;
        self.polls_despite_arming |= in_vain.min(armed) >= IN_VAIN || armed >= DRAINING;
        self.yielding.on_clock(now);
    }

    /// Notes how a poll ended, and says whether the program is busy-polling.
    #[inline(always)]
    pub fn on_poll(&mut self, is_empty: bool) -> bool {
        if !is_empty {
            self.end_busy_polling();
        }
        self.is_busy_polling
    }

    #[inline(always)]
    fn end_busy_polling(&mut self) {
        self.since_completion.reset();
        self.is_busy_polling = false;
    }

    #[inline(always)]
    pub fn yielding(&mut self) -> &mut Yielding {
        &mut self.yielding
    }

    /// The thread begins a turn. Returns whether it had been asleep, and whether the program has run a pass
    /// since its last.
    pub fn on_thread_turn(&mut self) -> (bool, bool) {
        let has_polled = std::mem::replace(&mut self.passes_seen, self.passes) != self.passes;
        self.spins_for_events &= std::mem::take(&mut self.has_spun);
        (std::mem::take(&mut self.thread) != WaitMode::Running, has_polled)
    }

    /// Whether the program will run no more passes for now: it watches its memory, or has polled so little since
    /// it armed a CQ that it will sleep on the channel.
    pub fn will_sleep(&self, any_armed: bool) -> bool {
        let polls_on =
            self.polls_despite_arming || self.spins_for_events || self.event_backlog.is_relied_on();
        ((any_armed || self.sibling_armed) && !polls_on)
            || self
                .watches_memory_after
                .is_some_and(|it| self.passes.wrapping_sub(it) <= LAST_POLLS)
    }

    /// The thread takes the progress over from the program.
    pub fn on_polling_stopped(&mut self) {
        self.event_backlog.on_polling_stopped();
    }

    pub fn on_thread_work(&mut self) {
        self.thread_worked = true;
    }

    pub fn on_standby(&mut self) {
        self.thread = WaitMode::Standby;
    }

    /// The thread goes to sleep with the doorbells armed. Returns whether for a tick at most: a sender may
    /// have missed a `fresh_arming` by an instant, and a program that posts would wake it again at once.
    pub fn on_sleep(&mut self, fresh_arming: bool) -> bool {
        let is_short = std::mem::take(&mut self.posted) || fresh_arming;
        self.thread = if is_short { WaitMode::ShortSleep } else { WaitMode::LongSleep };
        self.end_busy_polling();
        is_short
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each poll takes this long, so the clock is read once in each microsecond or so.
    const POLL: Duration = Duration::from_nanos(64);

    #[derive(Default)]
    struct Poller {
        program: ProgramActivity,
        now: Duration,
    }

    impl Poller {
        /// Polls until `done`, and returns after how many microseconds that is.
        fn until(&mut self, completes: bool, done: impl Fn(&mut ProgramActivity) -> bool) -> u128 {
            let start = self.now;
            loop {
                self.now += POLL;
                if self.program.on_pass(completes) {
                    self.program.on_clock(self.now);
                }
                self.program.on_poll(!completes);
                if done(&mut self.program) || self.now > start + 2 * DRAINING {
                    return (self.now - start).as_micros();
                }
            }
        }
    }

    #[test]
    fn a_post_wakes_a_long_sleep_once_and_arming_ends_a_standby() {
        let mut program = ProgramActivity::default();
        assert!(!program.on_sleep(false));
        program.on_post();
        assert!(program.needs_wakeup() && program.take_wakeup());
        program.on_post();
        assert!(!program.take_wakeup() && program.on_sleep(false));
        assert!(program.on_sleep(true) && !program.on_sleep(false));
        program.on_standby();
        program.on_post();
        assert!(!program.needs_wakeup());
        program.on_arming(false);
        assert!(program.take_wakeup() && program.will_sleep(true) && !program.will_sleep(false));
        program.on_sibling_arming(false);
        assert!(program.will_sleep(false));
    }

    #[test]
    fn a_spared_wake_up_leaves_the_thread_in_a_short_sleep() {
        let mut program = ProgramActivity::default();
        program.on_standby();
        program.on_arming(false);
        assert!(program.spare_wakeup() && !program.needs_wakeup());
        program.on_arming(false);
        program.on_post();
        assert!(!program.spare_wakeup() && program.on_thread_turn().0);
    }

    #[test]
    fn a_program_that_has_armed_will_sleep_unless_it_polls_in_vain_or_for_long() {
        let mut poller = Poller::default();
        for (completes, micros) in [(false, 50..53), (false, 50..53), (true, 500..503)] {
            poller.program.on_arming(false);
            assert!(micros.contains(&poller.until(completes, |it| !it.will_sleep(true))));
        }
    }

    #[test]
    fn a_program_is_busy_polling_from_a_run_of_empty_polls_until_a_completion_or_a_sleep() {
        let mut poller = Poller::default();
        assert_eq!(poller.until(true, |it| it.on_poll(true)), 1000);
        assert!((1..3).contains(&poller.until(false, |it| it.on_poll(true))));
        assert!(!poller.program.on_poll(false) && !poller.program.on_poll(true));
        poller.until(false, |it| it.on_poll(true));
        poller.program.on_sleep(false);
        assert!(!poller.program.on_poll(true));
    }

    #[test]
    fn passes_in_vain_lead_to_a_yield_unless_a_cq_has_just_been_armed() {
        let mut poller = Poller::default();
        assert_eq!(poller.until(true, |it| it.yielding().is_due()), 1000);
        assert!((5..8).contains(&poller.until(false, |it| it.yielding().is_due())));
        poller.program.on_arming(false);
        assert!((5..8).contains(&poller.until(false, |it| it.yielding().is_due())));
    }

    #[test]
    fn calls_without_a_pass_run_one_now_and_then_which_is_polling_only_if_work_comes() {
        let mut program = ProgramActivity::default();
        for (moved, thread_worked) in [(false, true), (false, false), (true, false)] {
            assert_eq!((0..).find(|_| program.on_call_without_pass()), Some(CALLS_PER_PASS));
            if thread_worked {
                program.on_thread_work();
            }
            assert_eq!(program.on_incidental_pass(moved), moved || thread_worked);
        }
    }
}
