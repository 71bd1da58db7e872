//! Who makes progress: the program, by polling, or the progress thread.
//!
//! While the program polls, peers ring no doorbell, and the thread only looks in once a tick in case the
//! program has stopped for good. Otherwise the thread works, spins for a moment, arms the doorbells and
//! sleeps. [`ProgramActivity`] is what the program's calls note, and [`ThreadPolicy`] decides from that.

use std::ops::Range;
use std::time::Duration;

/// The time between the thread's looks. After a program stops polling, work for which no sender rings
/// can wait for two of them.
pub const TICK: Duration = Duration::from_millis(1);
/// Each look takes the core from a program that polls hard. While one does, and has no UDP socket,
/// a tick grows by an eighth each time, up to this.
const MAX_TICK: Duration = Duration::from_millis(4);
/// How long the thread keeps looking for more after it has found work.
const SPIN: Duration = Duration::from_micros(40);
/// A yield that is shorter has run nobody else, and one that is longer has lost a whole time slice.
const SHARED_CORE_YIELD: Range<Duration> = Duration::from_micros(3)..Duration::from_micros(200);

// The program's calls read no clock, which would cost a quarter of an empty poll. So these count passes.

/// Passes between two sweeps of the timers.
const PASSES_PER_SWEEP: u32 = 64;
/// Empty polls in a row that show a program to be busy-polling.
const BUSY_POLLS: u32 = 16;
/// Idle passes after which a polling program offers its core to others, who may be its peer.
const PASSES_BEFORE_YIELD: u32 = 256;
/// A pass that reads a socket counts as this many idle ones.
const SYSTEM_CALL: u32 = 4;
/// Passes after which a program that has armed a CQ is taken to be polling anyway.
const PASSES_AFTER_ARMING: u32 = 256;
/// Posts, and polls that find completions waiting, after which a pass is run all the same.
const CALLS_PER_PASS: u32 = 64;
/// Fewer passes than this between two of the thread's looks show a program that seldom polls.
const FEW_PASSES: u32 = 64;

/// What the progress thread is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum WaitMode {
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
    thread: WaitMode,
    /// Counts the program's passes.
    passes: u32,
    /// That count at the thread's last look, and whether it had then moved only a little.
    passes_seen: u32,
    polled_seldom: bool,
    /// The program may have started a timer since the thread last went to sleep.
    posted: bool,
    /// The count of passes when a CQ was last armed.
    armed_at: u32,
    /// That CQ is on another endpoint.
    sibling_armed: bool,
    empty_polls: u32,
    idle_passes: u32,
    shares_core: bool,
    calls_without_pass: u32,
    /// The thread has found work since the program's last incidental pass.
    thread_worked: bool,
    /// The program's own event loop watches the sockets and runs the timers.
    is_external: bool,
    wake_thread: bool,
}

impl ProgramActivity {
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

    /// The program has armed a CQ, and may be about to sleep.
    pub fn on_arming(&mut self) {
        (self.armed_at, self.sibling_armed) = (self.passes, false);
        self.wake_from(WaitMode::Standby);
    }

    /// The same, for a CQ of another endpoint.
    pub fn on_sibling_arming(&mut self) {
        self.on_arming();
        self.sibling_armed = true;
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

    /// Whether the program's passes are so far apart that none may leave a socket out.
    #[inline(always)]
    pub fn polls_seldom(&self) -> bool {
        self.polled_seldom
            && self.passes.wrapping_sub(self.passes_seen) < FEW_PASSES
            && !self.is_external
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

    /// Counts a pass of the program's, and says whether the timers are to be swept.
    #[inline(always)]
    pub fn on_pass(&mut self, moved: bool, reads_socket: impl FnOnce() -> bool) -> bool {
        self.passes = self.passes.wrapping_add(1);
        self.calls_without_pass = 0;
        if moved {
            self.idle_passes = 0;
            self.on_post();
        } else {
            self.idle_passes =
                self.idle_passes.saturating_add(if reads_socket() { SYSTEM_CALL } else { 1 });
        }
        self.passes.is_multiple_of(PASSES_PER_SWEEP)
    }

    /// Notes how a poll ended, and says whether the program is busy-polling.
    #[inline(always)]
    pub fn on_poll(&mut self, is_empty: bool) -> bool {
        self.empty_polls = if is_empty { self.empty_polls.saturating_add(1) } else { 0 };
        self.empty_polls >= BUSY_POLLS
    }

    /// Whether a thread whose poll has found nothing should offer its core to others.
    #[inline(always)]
    pub fn should_yield(&self) -> bool {
        self.idle_passes >= if self.shares_core { 1 } else { PASSES_BEFORE_YIELD }
    }

    /// Learns from a yield. If others have run and soon given way again, so should we.
    pub fn on_yield(&mut self, took: Duration) {
        self.shares_core = SHARED_CORE_YIELD.contains(&took);
        self.idle_passes = PASSES_BEFORE_YIELD - PASSES_BEFORE_YIELD / 4;
    }

    /// The thread begins a turn. Returns whether it had been asleep, and the program's passes since its last.
    pub fn on_thread_turn(&mut self) -> (bool, u32) {
        let passes =
            self.passes.wrapping_sub(std::mem::replace(&mut self.passes_seen, self.passes));
        self.polled_seldom = passes < FEW_PASSES;
        (std::mem::take(&mut self.thread) != WaitMode::Running, passes)
    }

    /// Whether the program has polled so little since it armed a CQ that it will sleep on the channel.
    pub fn will_sleep(&self, any_armed: bool) -> bool {
        (any_armed || self.sibling_armed)
            && self.passes.wrapping_sub(self.armed_at) < PASSES_AFTER_ARMING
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
        self.empty_polls = 0;
        is_short
    }
}

/// What the progress thread remembers from turn to turn.
#[derive(Debug, Default)]
pub(crate) struct ThreadPolicy {
    standby_until: Duration,
    tick: Duration,
    last_work: Duration,
    last_sweep: Duration,
    /// Since the thread woke: it has found work; it has then spun; the spin has found more.
    worked: bool,
    spun: bool,
    spin_paid: bool,
    /// The count of completion events when the thread woke.
    notifications: u32,
    /// Spins in a row that found nothing, and the wake-ups that go without one because of that.
    missed_spins: u32,
    skip_spins: u32,
}

impl ThreadPolicy {
    pub fn on_wakeup(&mut self, notifications: u32) {
        self.notifications = notifications;
    }

    /// Returns the length of a standby, if the program has polled lately. The thread may be what keeps the
    /// program off their core, and it would use up receives faster than the program can post them.
    pub fn standby(&mut self, now: Duration, passes: u32, may_grow: bool) -> Option<Duration> {
        if passes > 0 {
            self.standby_until = now + TICK / 2;
        }
        let grows = may_grow && passes >= FEW_PASSES;
        self.tick = if grows { (self.tick * 9 / 8).clamp(TICK, MAX_TICK) } else { TICK };
        (now < self.standby_until).then_some(self.tick)
    }

    /// Whether a thread that stays awake is to sweep the timers.
    pub fn is_sweep_due(&mut self, now: Duration) -> bool {
        let is_due = now >= self.last_sweep + SPIN / 4;
        if is_due {
            self.last_sweep = now;
        }
        is_due
    }

    /// Notes a pass that has found work, and says whether it is the first since the thread woke.
    pub fn on_work(&mut self, now: Duration) -> bool {
        (self.last_work, self.spin_paid) = (now, self.spun);
        !std::mem::replace(&mut self.worked, true)
    }

    /// Whether to go on looking after a pass that has found nothing. A thread of the program's that a
    /// completion event has woken needs the core more than a spin does.
    pub fn spins(&mut self, now: Duration, notifications: u32) -> bool {
        let spins = self.worked
            && self.skip_spins == 0
            && notifications == self.notifications
            && now < self.last_work + SPIN;
        self.spun |= spins;
        spins
    }

    /// The thread goes to sleep. Spins that find nothing become rarer, and one that pays undoes that.
    pub fn on_sleep(&mut self) {
        if self.spin_paid {
            self.missed_spins = 0;
        } else if self.spun {
            self.missed_spins = (self.missed_spins + 1).min(6);
            self.skip_spins = (1 << self.missed_spins) / 2 - 1;
        } else if self.worked {
            self.skip_spins = self.skip_spins.saturating_sub(1);
        }
        (self.worked, self.spun, self.spin_paid) = (false, false, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One wake-up in which work is found, and with `pays` more during a spin. Returns whether it spins.
    fn wake(thread: &mut ThreadPolicy, pays: bool) -> bool {
        thread.on_work(Duration::ZERO);
        let spins = thread.spins(Duration::ZERO, 0);
        if spins && pays {
            thread.on_work(Duration::ZERO);
        }
        thread.on_sleep();
        spins
    }

    #[test]
    fn spins_that_find_nothing_become_rare_and_return_when_they_pay() {
        let mut thread = ThreadPolicy::default();
        assert_eq!((0..3200).filter(|_| wake(&mut thread, false)).count(), 105);
        assert!((0..3200).filter(|_| wake(&mut thread, true)).count() > 3160);
    }

    #[test]
    fn a_spin_follows_only_work_and_ends_with_its_time_or_a_completion_event() {
        let mut thread = ThreadPolicy::default();
        assert!(!thread.spins(Duration::ZERO, 0));
        assert!(thread.on_work(TICK) && !thread.on_work(TICK));
        assert!(thread.spins(TICK + SPIN / 2, 0));
        assert!(!thread.spins(TICK + SPIN, 0) && !thread.spins(TICK, 1));
    }

    #[test]
    fn the_thread_stands_by_only_while_the_program_polls_and_longer_while_it_polls_hard() {
        let mut thread = ThreadPolicy::default();
        assert_eq!(thread.standby(TICK, 0, true), None);
        assert_eq!(thread.standby(TICK, 1, true), Some(TICK));
        assert_eq!(thread.standby(2 * TICK, 0, true), None);
        let ticks: Vec<_> =
            (0..20).filter_map(|_| thread.standby(TICK, FEW_PASSES, true)).collect();
        assert!(ticks.is_sorted() && ticks[0] < 2 * TICK && ticks[19] == MAX_TICK);
        assert_eq!(thread.standby(TICK, FEW_PASSES, false), Some(TICK));
    }

    #[test]
    fn a_post_wakes_a_long_sleep_once_and_arming_ends_a_standby() {
        let mut program = ProgramActivity::default();
        assert!(!program.on_sleep(false));
        program.on_post();
        assert!(program.take_wakeup());
        program.on_post();
        assert!(!program.take_wakeup() && program.on_sleep(false));
        program.on_post();
        program.on_standby();
        program.on_post();
        assert!(!program.take_wakeup());
        program.on_arming();
        assert!(program.take_wakeup() && program.will_sleep(true) && !program.will_sleep(false));
        program.on_sibling_arming();
        assert!(program.will_sleep(false));
        (0..PASSES_AFTER_ARMING).for_each(|_| _ = program.on_pass(false, || false));
        assert!(!program.will_sleep(true));
    }

    #[test]
    fn a_program_yields_after_many_idle_passes_and_at_once_while_it_shares_its_core() {
        let mut program = ProgramActivity::default();
        let passes_to_yield = |program: &mut ProgramActivity, reads_socket| {
            program.on_pass(true, || false);
            (1..).find(|_| (program.on_pass(false, || reads_socket), program.should_yield()).1)
        };
        assert_eq!(passes_to_yield(&mut program, false), Some(PASSES_BEFORE_YIELD));
        assert_eq!(passes_to_yield(&mut program, true), Some(PASSES_BEFORE_YIELD / SYSTEM_CALL));
        program.on_yield(Duration::from_micros(10));
        assert_eq!(passes_to_yield(&mut program, false), Some(1));
        program.on_yield(4 * TICK);
        assert_eq!(passes_to_yield(&mut program, false), Some(PASSES_BEFORE_YIELD));
    }
}
