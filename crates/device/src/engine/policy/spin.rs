//! Looking for work for a moment before sleeping.
//!
//! A sleep and a wake-up take tens of microseconds. A spin that is no longer at most doubles that cost, and
//! saves it whenever the work comes in time.

use std::time::Duration;

/// How long a spin lasts.
pub(crate) const SPIN: Duration = Duration::from_micros(40);

/// Spins that find nothing become rarer, and one that pays undoes that.
#[derive(Debug, Default)]
pub(crate) struct SpinBackoff {
    /// Spins in a row that found nothing, and the waits that go without one because of that.
    missed: u32,
    to_skip: u32,
}

impl SpinBackoff {
    pub fn allows(&self) -> bool {
        self.to_skip == 0
    }

    pub fn on_skipped(&mut self) {
        self.to_skip = self.to_skip.saturating_sub(1);
    }

    /// Counts a wait, and says whether it is to begin with a spin.
    pub fn begin(&mut self) -> bool {
        let spins = self.allows();
        self.on_skipped();
        spins
    }

    /// Notes whether a spin has found what it looked for.
    pub fn on_spin(&mut self, has_paid: bool) {
        self.missed = if has_paid { 0 } else { (self.missed + 1).min(6) };
        self.to_skip = ((1u32 << self.missed) / 2).saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_spin_that_pays_ends_the_backoff() {
        let mut backoff = SpinBackoff::default();
        let mut wait = |pays| backoff.begin().then(|| backoff.on_spin(pays)).is_some();
        assert_eq!(
            Vec::from_iter((0..20).filter(|&it| wait(it == 15))),
            [0, 1, 3, 7, 15, 16, 17, 19]
        );
    }
}
