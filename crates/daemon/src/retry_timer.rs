//! When to try again what the kernel has refused for want of a resource. No event says that the resource
//! is back: another program may be what holds it.

use std::time::Duration;

const MIN_INTERVAL: Duration = Duration::from_millis(2);
/// A stopped client keeps the timer running, so this bounds both the daemon's wake-ups and the delay.
const MAX_INTERVAL: Duration = Duration::from_millis(100);

/// A timer with exponential backoff.
#[derive(Default)]
pub(crate) struct RetryTimer {
    due: Option<Duration>,
    interval: Duration,
}

impl RetryTimer {
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.due
    }

    /// Whether it is time for a retry. If so, the timer stops.
    pub fn expire(&mut self, now: Duration) -> bool {
        self.due.take_if(|due| now >= *due).is_some()
    }

    /// Starts the timer, for twice as long as the last time, unless it is running.
    pub fn start(&mut self, now: Duration) {
        if self.due.is_none() {
            self.interval = (2 * self.interval).clamp(MIN_INTERVAL, MAX_INTERVAL);
            self.due = Some(now + self.interval);
        }
    }

    /// Stops the timer, and forgets the backoff.
    pub fn reset(&mut self) {
        *self = Self::default();
    }
}
