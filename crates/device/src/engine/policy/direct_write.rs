//! Choosing between the ring and `process_vm_writev` for a WRITE to a local peer.
//!
//! Waking that peer's thread takes tens of microseconds, and the system call about one. The ring is faster
//! than either while the peer polls it, and for a stream, whose two copies overlap.

use std::time::Duration;

/// On one core the ring's two copies cannot overlap. From this length on one call is as good, and
/// needs no turn of the peer's.
const LONG: usize = 32 << 10;
/// After this long the ring is tried again, in case the peer has a core of its own by then.
const SHARED_CORE: Duration = Duration::from_millis(4);
/// What a direct WRITE takes at the least, without its copy.
const SYSTEM_CALL: Duration = Duration::from_micros(2);

#[derive(Debug, Default)]
pub(crate) struct DirectWritePolicy {
    /// The peer had to be woken, and has not been seen polling since.
    is_peer_asleep: bool,
    shares_core_until: Duration,
    /// A program that posts again before this time is streaming: it comes back much faster than we write.
    streams_until: Duration,
}

impl DirectWritePolicy {
    pub fn on_peer_woken(&mut self) {
        self.is_peer_asleep = true;
    }

    pub fn on_peer_polling(&mut self) {
        self.is_peer_asleep = false;
    }

    pub fn on_shared_core(&mut self, now: Duration) {
        self.shares_core_until = now + SHARED_CORE;
    }

    /// Whether any WRITE may be better stored directly.
    #[inline(always)]
    pub fn is_worth_trying(&self) -> bool {
        self.is_peer_asleep
    }

    /// Whether this one is.
    pub fn is_better(&self, length: usize, now: Duration) -> bool {
        now >= self.streams_until || (length >= LONG && now < self.shares_core_until)
    }

    pub fn on_written(&mut self, length: usize, start: Duration, end: Duration) {
        // The write may have been preempted, so its time counts only as far as it is plausible at 4 GB/s.
        let plausible = SYSTEM_CALL + Duration::from_nanos(length as u64 / 4);
        self.streams_until = end + end.saturating_sub(start).min(plausible) / 4;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    #[test]
    fn writes_go_directly_from_a_wakeup_until_the_peer_polls() {
        let mut policy = DirectWritePolicy::default();
        assert!(!policy.is_worth_trying());
        policy.on_peer_woken();
        assert!(policy.is_worth_trying() && policy.is_better(8, Duration::ZERO));
        policy.on_peer_polling();
        assert!(!policy.is_worth_trying());
    }

    #[test]
    fn a_stream_takes_the_ring_unless_it_is_of_long_writes_on_a_shared_core() {
        let mut policy = DirectWritePolicy::default();
        policy.on_written(LONG, MICROSECOND, 9 * MICROSECOND);
        assert!(!policy.is_better(LONG, 10 * MICROSECOND) && policy.is_better(8, 11 * MICROSECOND));
        policy.on_shared_core(MICROSECOND);
        assert!(policy.is_better(LONG, 10 * MICROSECOND) && !policy.is_better(8, 10 * MICROSECOND));
        policy.on_written(LONG, SHARED_CORE - 6 * MICROSECOND, SHARED_CORE + 2 * MICROSECOND);
        assert!(!policy.is_better(LONG, SHARED_CORE + 2 * MICROSECOND));
    }

    #[test]
    fn a_write_that_was_preempted_does_not_make_the_next_a_stream() {
        let mut policy = DirectWritePolicy::default();
        policy.on_written(8, Duration::ZERO, SHARED_CORE);
        assert!(
            !policy.is_better(8, SHARED_CORE) && policy.is_better(8, SHARED_CORE + MICROSECOND)
        );
    }
}
