//! When a request is resent, and when it is given up.

use std::time::Duration;

/// How long a request waits for its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patience {
    /// The wait after the next transmission.
    wait: Duration,
    /// Where the doubling of `wait` stops.
    longest: Duration,
    /// Resends that are owed whatever the time is.
    retries: u32,
    /// Resends go on until then, whatever their number is.
    until: Duration,
}

impl Patience {
    /// Waits `timeout` after each transmission, and resends `retries` times.
    pub fn fixed(timeout: Duration, retries: u32) -> Self {
        Self { wait: timeout, longest: timeout, retries, until: Duration::ZERO }
    }

    /// Doubles the wait from `first` to `longest`, and gives up at the time `until`.
    pub(crate) fn backing_off(first: Duration, longest: Duration, until: Duration) -> Self {
        Self { wait: first, longest, retries: 0, until }
    }

    /// The same wait, with no resend after it.
    pub(super) fn once(self) -> Self {
        Self::fixed(self.wait, 0)
    }

    pub(super) fn extend(&mut self, until: Duration) {
        self.until = self.until.max(until);
    }

    /// When the wait for a transmission that left at `now` ends.
    pub(super) fn deadline(&self, now: Duration) -> Duration {
        let deadline = now.saturating_add(self.wait);
        if now < self.until { deadline.min(self.until) } else { deadline }
    }

    /// Spends one resend, if any is left.
    pub(super) fn retry(&mut self, now: Duration) -> bool {
        let allowed = self.retries > 0 || now < self.until;
        self.retries = self.retries.saturating_sub(1);
        self.wait = self.wait.saturating_mul(2).min(self.longest);
        allowed
    }
}
