//! The device's way to wait, for a thread that has something other than a CQ to poll.

use std::time::Instant;

use crate::engine::policy::spin::{SPIN, SpinBackoff};
use crate::engine::policy::yielding::Yielding;
use crate::settings::policies::{Policies, Policy};

/// Looks for one kind of event for a moment, before its caller sleeps. It follows the device's policies: a spin
/// is bounded, becomes rarer when it does not pay, and yields a core that the awaited process may need.
#[derive(Debug)]
pub struct Spinner {
    policies: Policies,
    epoch: Instant,
    backoff: SpinBackoff,
    yielding: Yielding,
}

impl Spinner {
    /// A spinner that has not yet waited in vain.
    pub fn new(policies: Policies) -> Self {
        let (backoff, yielding) = (SpinBackoff::default(), Yielding::new(policies));
        Self { policies, epoch: Instant::now(), backoff, yielding }
    }

    /// Calls `poll` until that finds something. Returns `None` if the caller is to sleep instead, and may then
    /// not have called `poll` at all.
    pub fn spin<T>(&mut self, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        if !(self.backoff.begin() && self.policies.has(Policy::Spin)) {
            return None;
        }
        let end = self.epoch.elapsed() + SPIN;
        let found = loop {
            let found = poll();
            self.yielding.on_poll(found.is_some());
            if found.is_some() {
                break found;
            }
            let now = self.epoch.elapsed();
            if now >= end {
                self.yielding.restart();
                break None;
            }
            self.yielding.on_clock(now);
            if self.yielding.is_due() {
                std::thread::yield_now();
                self.yielding.on_yield(self.epoch.elapsed() - now);
            } else {
                std::hint::spin_loop();
            }
        };
        // An event that has come while this thread was off its core speaks against spinning.
        self.backoff.on_spin(found.is_some() && self.epoch.elapsed() < end + SPIN);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the next wait begins with a spin, which finds nothing.
    fn spins_in_vain(spinner: &mut Spinner) -> bool {
        let mut has_polled = false;
        let found = spinner.spin(|| {
            has_polled = true;
            None::<()>
        });
        assert_eq!(found, None);
        has_polled
    }

    #[test]
    fn spins_that_find_nothing_end_and_become_rare() {
        let mut spinner = Spinner::new(Policies::default());
        let spins: Vec<_> = (0..32).filter(|_| spins_in_vain(&mut spinner)).collect();
        assert_eq!(spins, [0, 1, 3, 7, 15, 31]);
        assert_eq!((0..32).find_map(|wait| spinner.spin(|| Some(wait))), Some(31));
    }

    #[test]
    fn an_event_that_is_found_only_after_a_lost_time_slice_does_not_pay() {
        let mut spinner = Spinner::new(Policies::default());
        let find_late = || {
            std::thread::sleep(2 * SPIN);
            Some(())
        };
        let spins: Vec<_> = (0..16).filter(|_| spinner.spin(find_late).is_some()).collect();
        assert_eq!(spins, [0, 1, 3, 7, 15]);
    }

    #[test]
    fn without_the_policy_there_is_no_spin() {
        assert!(!spins_in_vain(&mut Spinner::new(Policies::default().without(Policy::Spin))));
    }
}
