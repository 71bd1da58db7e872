//! Leaving a ring alone for a moment, after catching up with a stream.
//!
//! Polling the entry that a sender is about to fill takes its cache line away. That slows the sender, who is
//! what the receiver waits for.

use std::time::Duration;

/// A few small messages arrive in this time.
const BACKOFF: Duration = Duration::from_micros(1);
/// A message that is longer takes its sender longer than a cache miss does.
const SMALL_MESSAGE: usize = 1024;

/// The clock is read only for a stream, while there is nothing else to do.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    until: Option<Duration>,
}

impl Backoff {
    /// Whether a pass that has emptied a ring of so many requests and bytes has caught up with a stream.
    #[inline(always)]
    pub fn is_due(requests: u32, bytes: usize) -> bool {
        requests > 1 && bytes < requests as usize * SMALL_MESSAGE
    }

    pub fn start(&mut self, now: Duration) {
        self.until = Some(now + BACKOFF);
    }

    #[inline(always)]
    pub fn is_over(&mut self, now: impl FnOnce() -> Duration) -> bool {
        self.until.is_none() || self.until.take_if(|until| now() >= *until).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::from_secs(1);

    fn no_clock() -> Duration {
        panic!("the clock was read")
    }

    #[test]
    fn only_a_stream_of_small_requests_holds_a_ring_back() {
        let mut backoff = Backoff::default();
        for (requests, bytes) in [(0, 0), (1, 8), (2, 2 * SMALL_MESSAGE)] {
            assert!(!Backoff::is_due(requests, bytes));
        }
        assert!(Backoff::is_due(2, 16) && backoff.is_over(no_clock));
        backoff.start(START);
        assert!(!backoff.is_over(|| START + BACKOFF / 2) && backoff.is_over(|| START + BACKOFF));
        assert!(backoff.is_over(no_clock));
    }
}
