//! When a thread that polls in vain offers its core to others, who may be the peer that it waits for.

use std::ops::Range;
use std::time::Duration;

use crate::engine::policy::stopwatch::Stopwatch;
use crate::settings::policies::{Policies, Policy};

/// A thread whose polls have found nothing for this long yields its core.
const IDLE: Duration = Duration::from_micros(5);
/// A yield that is shorter has run nobody else, and one that is longer has lost a whole time slice.
const SHARED_CORE_YIELD: Range<Duration> = Duration::from_micros(3)..Duration::from_micros(200);

#[derive(Debug, Default)]
pub(crate) struct Yielding {
    policies: Policies,
    since_progress: Stopwatch,
    is_due: bool,
    shares_core: bool,
}

impl Yielding {
    pub fn new(policies: Policies) -> Self {
        Self { policies, ..Self::default() }
    }

    #[inline(always)]
    pub fn on_poll(&mut self, has_found_work: bool) {
        self.is_due = !has_found_work && (self.is_due || self.shares_core);
        if has_found_work {
            self.since_progress.reset();
        }
    }

    pub fn on_clock(&mut self, now: Duration) {
        self.is_due |= self.since_progress.elapsed(now) >= IDLE && self.policies.has(Policy::Yield);
    }

    /// Whether the thread is to yield now, and then to call [`on_yield`](Self::on_yield).
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.is_due
    }

    /// Learns from a yield. If others have run and soon given way again, so should we.
    pub fn on_yield(&mut self, took: Duration) {
        self.restart();
        self.shares_core = SHARED_CORE_YIELD.contains(&took);
    }

    /// Forgets the polls and yields so far.
    pub fn restart(&mut self) {
        *self = Self::new(self.policies);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds, each with one poll, until a yield is due.
    fn until_due(yielding: &mut Yielding, has_found_work: bool) -> Option<u64> {
        (0..1000).find(|&now| {
            yielding.on_poll(has_found_work);
            yielding.on_clock(Duration::from_micros(now));
            yielding.is_due()
        })
    }

    #[test]
    fn a_thread_yields_after_polling_in_vain_and_at_once_while_it_shares_its_core() {
        let mut yielding = Yielding::default();
        for (took, wait) in [(1, 5), (10, 0), (4000, 5)] {
            yielding.on_yield(Duration::from_micros(took));
            assert_eq!(until_due(&mut yielding, false), Some(wait));
            assert_eq!(until_due(&mut yielding, true), None);
        }
        yielding.on_yield(Duration::from_micros(10));
        yielding.restart();
        assert_eq!(until_due(&mut yielding, false), Some(5));
    }
}
