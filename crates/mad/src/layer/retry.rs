//! The timeout and retry policy of a request.

use std::time::Duration;

/// How long a request waits for its response, and how often it is resent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    /// The timeout of the next transmission.
    timeout: Duration,
    /// The limit of the exponential backoff of `timeout`.
    max_timeout: Duration,
    /// The resends that remain, regardless of `until`.
    retries: u32,
    /// Resends continue until this time, regardless of `retries`.
    until: Duration,
}

impl RetryPolicy {
    /// Waits `timeout` after each transmission, and resends `retries` times.
    pub fn fixed(timeout: Duration, retries: u32) -> Self {
        Self { timeout, max_timeout: timeout, retries, until: Duration::ZERO }
    }

    /// Doubles the timeout from `first` up to `max_timeout`, and gives up at the time `until`.
    pub(crate) fn backing_off(first: Duration, max_timeout: Duration, until: Duration) -> Self {
        Self { timeout: first, max_timeout, retries: 0, until }
    }

    /// The same timeout, with no resend after it.
    pub(super) fn once(self) -> Self {
        Self::fixed(self.timeout, 0)
    }

    pub(super) fn extend(&mut self, until: Duration) {
        self.until = self.until.max(until);
    }

    /// The deadline of a transmission that was sent at `now`.
    pub(super) fn deadline(&self, now: Duration) -> Duration {
        let deadline = now.saturating_add(self.timeout);
        if now < self.until { deadline.min(self.until) } else { deadline }
    }

    /// Uses up one resend. Returns false if none was left.
    pub(super) fn retry(&mut self, now: Duration) -> bool {
        let allowed = self.retries > 0 || now < self.until;
        self.retries = self.retries.saturating_sub(1);
        self.timeout = self.timeout.saturating_mul(2).min(self.max_timeout);
        allowed
    }
}
