//! Leaving a ring or a socket alone for a moment, after catching up with a stream.
//!
//! Polling the ring entry that a sender is about to fill takes its cache line away, and reading an empty
//! socket takes its lock. Both slow the sender, who is what the receiver waits for.

use std::time::Duration;

/// A few small messages arrive in this time.
const RING: Duration = Duration::from_nanos(600);
/// A fraction of the time that a batch of packets takes.
const SOCKET: Duration = Duration::from_micros(5);
/// A message that is longer takes its sender longer than a cache miss does.
const SMALL_MESSAGE: usize = 1024;
/// Fewer bytes than this in one pass are no stream.
const HALF_A_BATCH: u64 = 30 << 10;

/// The clock is read only for a stream, while there is nothing else to do.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    until: Option<Duration>,
}

impl Backoff {
    /// A pass has emptied a ring of so many requests and bytes.
    #[inline(always)]
    pub fn on_empty_ring(&mut self, requests: usize, bytes: usize, now: impl FnOnce() -> Duration) {
        self.until = (requests > 1 && bytes < requests * SMALL_MESSAGE).then(|| now() + RING);
    }

    /// A pass has emptied a socket of so many bytes.
    pub fn on_empty_socket(
        &mut self,
        is_mid_message: bool,
        bytes: u64,
        now: impl FnOnce() -> Duration,
    ) {
        self.until = (is_mid_message && bytes >= HALF_A_BATCH).then(|| now() + SOCKET);
    }

    #[inline(always)]
    pub fn is_over(&mut self, now: impl FnOnce() -> Duration) -> bool {
        self.until.take_if(|until| now() >= *until);
        self.until.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn no_clock() -> Duration {
        panic!("the clock was read")
    }

    #[test]
    fn only_a_stream_of_small_requests_holds_a_ring_back() {
        let mut backoff = Backoff::default();
        for (requests, bytes) in [(0, 0), (1, 8), (2, 2 * SMALL_MESSAGE)] {
            backoff.on_empty_ring(requests, bytes, no_clock);
            assert!(backoff.is_over(no_clock));
        }
        backoff.on_empty_ring(2, 16, || SOCKET);
        assert!(!backoff.is_over(|| SOCKET + RING / 2) && backoff.is_over(|| SOCKET + RING));
        assert!(backoff.is_over(no_clock));
    }

    #[test]
    fn only_a_long_unfinished_message_holds_a_socket_back() {
        let mut backoff = Backoff::default();
        backoff.on_empty_socket(false, HALF_A_BATCH, no_clock);
        backoff.on_empty_socket(true, HALF_A_BATCH - 1, no_clock);
        assert!(backoff.is_over(no_clock));
        backoff.on_empty_socket(true, HALF_A_BATCH, || RING);
        assert!(!backoff.is_over(|| SOCKET) && backoff.is_over(|| RING + SOCKET));
    }
}
