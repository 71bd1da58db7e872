//! Waiting, at the end of a poll, for a WRITE that answers the program's own request.
//!
//! A program that watches its memory for such a reply makes no verbs call meanwhile. Unless the peer can store
//! the WRITE itself, that leaves it to the progress thread, whose wake-up takes far longer than the round trip.
//! So the poll that takes the request's completion runs passes for a moment before it returns.
//!
//! The only sign of such a program is a WRITE that the thread has had to deliver, with no message for a receive
//! beside it. That may be chance, so each allows only a bounded time of spinning. When that is spent, the next
//! reply is the thread's again.

use std::time::Duration;

use crate::engine::policy::spin::{SPIN, SpinBackoff};

/// The spinning that one delivery by the thread allows. It is a few wake-ups' time, and spares hundreds of
/// wake-ups on shared memory, and dozens on UDP.
const ALLOWANCE: Duration = SPIN.saturating_mul(8);

/// What is to become of the wait for a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Run another pass.
    Spin,
    /// The thread is to watch the links at once, since the program will not.
    LeaveToThread,
}

#[derive(Debug, Default)]
pub(crate) struct ReplySpin {
    /// `None` while the program is not thought to watch its memory.
    allowance: Option<Duration>,
    /// When the spin that is under way began.
    start: Option<Duration>,
    backoff: SpinBackoff,
}

impl ReplySpin {
    /// The thread has delivered the first WRITE since the program's last request.
    pub fn on_delivery_by_thread(&mut self) {
        self.allowance = Some(ALLOWANCE);
    }

    /// The program has turned out not to need the spins.
    pub fn withdraw_allowance(&mut self) {
        (self.allowance, self.start) = (None, None);
    }

    /// Whether the program is thought to watch its memory for replies.
    #[inline(always)]
    pub fn is_expected(&self) -> bool {
        self.allowance.is_some()
    }

    /// The program's request is complete, and no reply has come.
    pub fn wait(&mut self, now: Duration) -> Wait {
        let has_allowance = self.allowance.is_some_and(|left| !left.is_zero());
        match self.start {
            None if has_allowance && self.backoff.begin() => {
                self.start = Some(now);
                return Wait::Spin;
            }
            Some(start) if now < start + SPIN => return Wait::Spin,
            Some(_) => self.backoff.on_spin(false),
            None => {}
        }
        // If the guess is right, the thread's delivery renews the allowance.
        self.withdraw_allowance();
        Wait::LeaveToThread
    }

    /// Ends the spin that is under way, if any is. `has_paid` says that the reply has come.
    pub fn end(&mut self, has_paid: bool, now: impl FnOnce() -> Duration) {
        if let Some(start) = self.start.take() {
            let spent = now().saturating_sub(start);
            self.allowance = self.allowance.map(|left| left.saturating_sub(spent));
            self.backoff.on_spin(has_paid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    /// Waits for a reply that takes `delay`. Returns the time spent spinning, and whether that has caught it.
    fn round_trip(spin: &mut ReplySpin, delay: Duration) -> (Duration, bool) {
        let mut now = Duration::ZERO;
        while spin.wait(now) == Wait::Spin {
            now += MICROSECOND;
            if now >= delay {
                spin.end(true, || now);
                return (now, true);
            }
        }
        (now, false)
    }

    #[test]
    fn one_delivery_by_the_thread_allows_a_bounded_time_of_spinning() {
        let mut spin = ReplySpin::default();
        assert!(!spin.is_expected());
        for (delay, replies) in [(2, 160), (32, 10)] {
            spin.on_delivery_by_thread();
            let caught = (0..).take_while(|_| round_trip(&mut spin, delay * MICROSECOND).1).count();
            assert_eq!((caught, spin.is_expected()), (replies, false));
        }
    }

    #[test]
    fn spins_for_replies_that_come_too_late_end_the_allowance_and_become_rare() {
        let (mut spin, mut spent) = (ReplySpin::default(), Duration::ZERO);
        for _ in 0..320 {
            spin.on_delivery_by_thread();
            spent += round_trip(&mut spin, 2 * SPIN).0;
            assert!(!spin.is_expected());
        }
        assert_eq!(spent, 15 * SPIN);
    }
}
