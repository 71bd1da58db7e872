//! How connections share the two pools.
//!
//! A connection whose reader has stopped keeps its chunks, at both ends. So only the smaller part of a
//! pool, its surplus, may be used for throughput. The rest is handed out at one chunk per connection.

/// Throttles a writer, without knowing how many of its sends are in flight.
///
/// One send at a time is marked, and only a short burst may follow until the marked send has completed.
#[derive(Debug, Default)]
pub struct Pacer {
    /// The sends that have been posted behind the marked send, while that is outstanding.
    burst: Option<usize>,
}

impl Pacer {
    const MAX_BURST: usize = 16;

    /// A send queue depth that never fills: a marked send with a burst on each side, the fin and the beacon.
    pub const QUEUE_DEPTH: u32 = 2 * Self::MAX_BURST as u32 + 3;

    /// Whether one more chunk may be sent, when `in_use` chunks of a pool of `size` are in flight.
    #[inline]
    pub fn allows(&self, in_use: usize, size: usize) -> bool {
        let max_burst = ((size / 5).saturating_sub(in_use) / 4).min(Self::MAX_BURST);
        self.burst.is_none_or(|burst| burst < max_burst)
    }

    /// Records a send, and says whether it is the marked one.
    #[inline]
    pub fn on_post(&mut self) -> bool {
        self.burst = Some(self.burst.map_or(0, |burst| burst + 1));
        self.burst == Some(0)
    }

    #[inline]
    pub fn on_mark_completed(&mut self) {
        self.burst = None;
    }
}

/// The receive quota: the chunks of unread data that each connection may hold. It halves as the surplus
/// runs out.
#[derive(Debug)]
pub struct ReceiveQuota {
    surplus: usize,
    chunks: usize,
}

impl ReceiveQuota {
    const MAX_CHUNKS: usize = 64;
    /// Hysteresis: shrinking the quota visits every connection, so it does not grow at the point where
    /// it shrinks.
    const MARGIN: usize = 8;

    /// The receives to keep posted. Their chunks are used in turn, so more would cause cache misses.
    pub fn queue_depth(pool_size: usize) -> usize {
        pool_size.div_ceil(8).min(128)
    }

    pub fn of_pool(size: usize) -> Self {
        // Every posted receive may be taken before the quota can shrink, so posted receives count as spent.
        let surplus = (size / 4).saturating_sub(Self::queue_depth(size));
        let mut quota = Self { surplus, chunks: 0 };
        quota.chunks = quota.at(0);
        quota
    }

    #[inline]
    fn at(&self, unread: usize) -> usize {
        1 << (self.surplus.saturating_sub(unread) / 2).clamp(1, Self::MAX_CHUNKS).ilog2()
    }

    #[inline]
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// Adapts the quota to the unread chunks of all connections, and says whether it has shrunk.
    #[inline]
    pub fn update(&mut self, unread: usize) -> bool {
        let (before, margin) = (self.chunks, Self::MARGIN.min(unread));
        self.chunks = before.clamp(self.at(unread + margin), self.at(unread));
        self.chunks < before
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn the_fin_and_the_beacon_always_have_room() {
        let (mut pacer, mut queue, mut fullest) = (Pacer::default(), VecDeque::new(), 0);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            if random.u8(..4) > 0 && pacer.allows(0, 1 << 18) {
                queue.push_back(pacer.on_post());
            } else if random.bool() && queue.pop_front() == Some(true) {
                pacer.on_mark_completed();
            }
            fullest = fullest.max(queue.len() as u32);
        }
        assert_eq!(fullest + 2, Pacer::QUEUE_DEPTH);
    }

    #[test]
    fn the_quota_shrinks_to_one_chunk_and_grows_again() {
        let mut quota = ReceiveQuota::of_pool(1536);
        let shrinks = (0..=1536).filter(|&unread| quota.update(unread)).count();
        assert_eq!((shrinks, quota.chunks()), (6, 1));
        assert!(!(0..1536).rev().any(|unread| quota.update(unread)));
        assert_eq!(quota.chunks(), 64);
    }

    #[test]
    fn bursts_that_empty_the_queue_get_no_more_than_a_quarter_of_the_pool() {
        for size in 1..3000 {
            for mut unread in 0..size / 4 {
                let mut quota = ReceiveQuota::of_pool(size);
                quota.update(unread);
                while quota.chunks() > 1 {
                    unread += ReceiveQuota::queue_depth(size);
                    assert!(unread <= size / 4, "{unread} of {size}");
                    quota.update(unread);
                }
            }
        }
    }
}
