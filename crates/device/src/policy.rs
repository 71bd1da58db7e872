//! Who is watching the links: the program, by polling, or the device's thread.
//!
//! While the program polls, peers ring no doorbell and the thread only looks in once a tick, in
//! case the program has stopped for good. Otherwise the thread arms the doorbells and sleeps.

use std::time::Duration;

use crate::engine::{Engine, ProgressMode};
use crate::schedule::List;

/// The time between the thread's looks. After a program stops polling, work that no sender nudges for
/// can wait for two of them.
pub(crate) const TICK: Duration = Duration::from_millis(1);
/// Each look takes the core from a program that polls hard. While one does, and has no UDP socket,
/// a tick grows by an eighth each time, up to this.
const LONGEST_TICK: Duration = Duration::from_millis(4);
/// How long the thread keeps looking for more after it has found work.
const SPIN: Duration = Duration::from_micros(40);
/// How often blocked queue pairs are looked at when nothing else happens.
const BLOCKED_TICK: Duration = Duration::from_millis(50);

/// Passes between two looks at the clock.
const CLOCK_PERIOD: u32 = 64;
/// Empty polls in a row that show a program to be waiting in a loop.
const WAITING: u32 = 16;
/// Idle passes after which a polling program offers its core to others, who may be its peer.
const YIELDING: u32 = 256;
/// A pass that reads a socket counts as this many.
const SYSTEM_CALL: u32 = 4;
/// A yield that is shorter has run nobody else, and one that is longer has lost a whole time slice.
const HANDOVER: std::ops::Range<Duration> = Duration::from_micros(3)..Duration::from_micros(200);
/// Passes after which a program that has armed a completion queue is taken to be polling anyway.
const UNSLEEPING: u32 = 256;
/// Posts, and polls that are answered from the queue alone, before the links are looked at again.
const COASTING: u32 = 64;

/// Fewer passes than this between two of the thread's looks show a program that polls at leisure.
const LEISURELY: u32 = 64;

/// How the thread sleeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum WaitMode {
    /// It is running.
    #[default]
    Awake,
    /// For a tick, and it leaves the links to the program.
    Deferring,
    /// For a tick, and any packet wakes it.
    Watching,
    /// Until a packet or a deadline.
    Parked,
}

#[derive(Debug, Default)]
pub(crate) struct ProgressPolicy {
    posture: WaitMode,
    /// Counts the program's passes.
    passes: u32,
    /// That count when the thread last looked, and whether it had then moved only a little.
    passes_seen: u32,
    leisurely: bool,
    /// The program has posted since the thread last looked.
    posted: bool,
    since_arming: u32,
    empty_polls: u32,
    idle_passes: u32,
    shares_core: bool,
    coasted: u32,
    /// The thread has found work since the program last coasted to a pass.
    overtaken: bool,
    /// The program has taken the sockets and the timers over: see [`Device::drive`](crate::Device::drive).
    pub driven: bool,
    /// The program's call must ring the thread's doorbell.
    kick: bool,
}

/// What the thread remembers from turn to turn.
#[derive(Debug, Default)]
pub(crate) struct ThreadState {
    program_until: Duration,
    tick: Duration,
    last_work: Duration,
    last_clock: Duration,
    /// Since it woke: it has found work, it has then found none, and it has then found more.
    worked: bool,
    waited: bool,
    rewarded: bool,
    notifications: u32,
    /// Spins in a row that found nothing, and the wake-ups that go without one because of that.
    misses: u32,
    abstain: u32,
}

/// What the thread is to do next.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Plan {
    Again,
    Sleep {
        timeout: Option<Duration>,
        /// Whether UDP packets are to end the sleep.
        network: bool,
    },
}

impl ProgressPolicy {
    #[inline(always)]
    fn rouse(&mut self, from: WaitMode) {
        if self.posture == from && !self.driven {
            (self.posture, self.kick) = (WaitMode::Awake, true);
        }
    }

    /// The program has done something that may start a timer.
    #[inline(always)]
    pub fn on_post(&mut self) {
        self.posted = true;
        self.rouse(WaitMode::Parked);
    }

    /// The program has armed a completion queue, and may be about to sleep.
    pub fn on_arming(&mut self) {
        self.since_arming = 0;
        self.rouse(WaitMode::Deferring);
    }

    /// The sockets that the thread is to watch have changed.
    pub fn on_new_socket(&mut self) {
        self.kick = true;
    }

    #[inline(always)]
    pub fn take_kick(&mut self) -> bool {
        self.kick && std::mem::take(&mut self.kick)
    }

    #[inline(always)]
    fn passes_unseen(&self) -> u32 {
        self.passes.wrapping_sub(self.passes_seen)
    }

    /// Whether the program's passes are so far apart that none may leave a socket out.
    #[inline(always)]
    pub fn is_leisurely(&self) -> bool {
        self.leisurely && self.passes_unseen() < LEISURELY && !self.driven
    }
}

impl Engine {
    /// A pass on behalf of the program.
    #[inline(always)]
    pub fn program_pass(&mut self) {
        let moved = self.progress(ProgressMode::Program);
        self.count_program_pass(moved);
    }

    /// For a call that has no need of a pass: runs one now and then all the same. While nothing
    /// arrives that does not count as polling, so the thread sleeps on and interrupts nobody.
    #[inline(always)]
    pub fn coast(&mut self) {
        self.policy.coasted += 1;
        if self.policy.coasted > COASTING {
            self.policy.coasted = 0;
            let moved = self.progress(ProgressMode::Program);
            if std::mem::take(&mut self.policy.overtaken) || moved {
                self.count_program_pass(moved);
            }
        }
    }

    #[inline(always)]
    pub fn count_program_pass(&mut self, moved: bool) {
        let weight = if self.links.udp.is_active() { SYSTEM_CALL } else { 1 };
        let policy = &mut self.policy;
        policy.passes = policy.passes.wrapping_add(1);
        policy.since_arming = policy.since_arming.saturating_add(1);
        policy.idle_passes = if moved { 0 } else { policy.idle_passes.saturating_add(weight) };
        policy.coasted = 0;
        if moved {
            policy.on_post();
        }
        if policy.passes.is_multiple_of(CLOCK_PERIOD) {
            self.run_timers(self.now(), false);
        }
    }

    /// Notes how a poll ended, and says whether its thread should yield.
    #[inline(always)]
    pub fn after_poll(&mut self, fruitful: bool) -> bool {
        let policy = &mut self.policy;
        policy.empty_polls = if fruitful { 0 } else { policy.empty_polls.saturating_add(1) };
        self.links.shm.set_polling(policy.empty_polls >= WAITING);
        let timeout = if policy.shares_core { 1 } else { YIELDING };
        !fruitful && policy.idle_passes >= timeout
    }

    /// Learns from a yield. If others have run and soon given way again, so should we.
    pub fn after_yield(&mut self, took: Duration) {
        self.policy.shares_core = HANDOVER.contains(&took);
        self.policy.idle_passes = YIELDING - YIELDING / 4;
    }

    /// One turn of the thread. `rung` says that its doorbell woke it.
    pub fn thread_turn(&mut self, thread: &mut ThreadState, rung: bool) -> Plan {
        let policy = &mut self.policy;
        let woke = std::mem::take(&mut policy.posture) != WaitMode::Awake || rung;
        let sleepy = self.resources.armed > 0 && policy.since_arming < UNSLEEPING;
        let passes = policy.passes_unseen();
        (policy.passes_seen, policy.leisurely) = (policy.passes, passes < LEISURELY);
        if woke {
            thread.notifications = self.resources.notifications;
            self.links.shm.on_wakeup();
        }
        let now = self.now();
        if passes > 0 {
            thread.program_until = now + TICK / 2;
        }
        let grows = passes >= LEISURELY && !rung && !self.links.udp.is_open();
        thread.tick = if grows { (thread.tick * 9 / 8).clamp(TICK, LONGEST_TICK) } else { TICK };

        // It may be what keeps the program off their core, and it would use up receives faster than
        // the program can post them. So it stands back for a while after each poll that it sees.
        if now < thread.program_until && !sleepy && !self.policy.driven {
            self.links.shm.disarm();
            if rung {
                self.progress(ProgressMode::Thorough);
            }
            self.send_delayed_acks();
            self.run_timers(now, false);
            thread.rest();
            self.policy.posture = WaitMode::Deferring;
            return Plan::Sleep { timeout: Some(thread.tick), network: false };
        }

        let moved = self.progress(if woke { ProgressMode::Thorough } else { ProgressMode::Thread });
        if now >= thread.last_clock + SPIN / 4 {
            thread.last_clock = now;
            self.run_timers(now, false);
        }
        if moved {
            self.policy.overtaken = true;
            if !thread.worked {
                self.links.shm.disarm();
            }
            (thread.last_work, thread.worked, thread.rewarded) = (now, true, thread.waited);
            return Plan::Again;
        }
        // A thread that an event has woken needs the core more than a spin does.
        let spins = thread.worked
            && thread.abstain == 0
            && thread.notifications == self.resources.notifications;
        if spins && now < thread.last_work + SPIN {
            thread.waited = true;
            self.links.shm.set_polling(true);
            return Plan::Again;
        }
        self.prepare_to_sleep(thread, now)
    }

    fn prepare_to_sleep(&mut self, thread: &mut ThreadState, now: Duration) -> Plan {
        self.policy.empty_polls = 0;
        self.links.shm.set_polling(false);
        // A program that waits for an event is to have it at once.
        let must_look_again = self.links.shm.arm(self.resources.armed == 0);
        if self.progress(ProgressMode::Thorough) {
            self.links.shm.disarm();
            (thread.last_work, thread.worked) = (now, true);
            return Plan::Again;
        }
        self.run_timers(now, true);
        thread.rest();
        // A sender may have missed the arming by an instant, so the first sleep is a short one.
        let brief = std::mem::take(&mut self.policy.posted) || must_look_again;
        let blocked = self.schedule.len(List::Blocked) > 0;
        let network = !self.policy.driven;
        let limits = [
            self.deadline.map(|deadline| deadline.saturating_sub(now)),
            brief.then_some(TICK),
            blocked.then_some(BLOCKED_TICK),
        ];
        self.policy.posture = if brief { WaitMode::Watching } else { WaitMode::Parked };
        Plan::Sleep { timeout: limits.into_iter().flatten().min(), network }
    }
}

impl ThreadState {
    /// Ends a waking spell. Spins that find nothing become rarer, and one that does undoes that.
    fn rest(&mut self) {
        if self.rewarded {
            self.misses = 0;
        } else if self.waited {
            self.misses = (self.misses + 1).min(6);
            self.abstain = (1 << self.misses) / 2 - 1;
        } else if self.worked {
            self.abstain = self.abstain.saturating_sub(1);
        }
        (self.worked, self.waited, self.rewarded) = (false, false, false);
    }
}
