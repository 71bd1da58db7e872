//! Timing without a clock read at the start.

use std::time::Duration;

/// A time that starts at the first clock read after its reset, so that a reset needs no clock.
#[derive(Debug, Default)]
pub(super) struct Stopwatch(Option<Duration>);

impl Stopwatch {
    #[inline(always)]
    pub fn reset(&mut self) {
        self.0 = None;
    }

    pub fn elapsed(&mut self, now: Duration) -> Duration {
        now.saturating_sub(*self.0.get_or_insert(now))
    }
}
