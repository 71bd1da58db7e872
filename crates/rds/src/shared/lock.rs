//! Locks between processes. A lock is held for one copy at most, so waiters poll instead of sleeping on
//! it, and give up after a short timeout.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use super::{ControlBlock, Word};

/// After this long the holder must have been descheduled, and the waiter sleeps instead of yielding.
const MAX_YIELD_TIME: Duration = Duration::from_micros(200);

/// Who takes a lock.
#[derive(Clone, Copy, Debug)]
pub struct Locker {
    /// The service's number for the process, which is stored in the lock.
    pub process: u32,
    /// How long to wait for a lock.
    pub timeout: Duration,
}

impl Locker {
    /// The service has all other sockets to serve, so it gives up early and retries later.
    pub const SERVICE: Self = Self { process: u32::MAX, timeout: Duration::from_micros(50) };
}

/// A held lock. The lock word's lower half is the holder. The upper half is 0 unless the lock is on offer.
pub struct LockGuard<'a> {
    word: &'a AtomicU64,
    offer: Option<u64>,
}

impl LockGuard<'_> {
    /// Lets a waiter take the lock over once it sees that our work is done. After this the guard may
    /// only be dropped.
    pub fn offer(&mut self) {
        /// Tells one offer of a process from the next.
        static OFFERS: AtomicU32 = AtomicU32::new(1);
        let mark = u64::from(OFFERS.fetch_add(2, SeqCst)) << 32;
        self.offer = Some(self.word.fetch_or(mark, SeqCst) | mark);
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        match self.offer {
            None => self.word.store(0, SeqCst),
            Some(offer) => _ = self.word.compare_exchange(offer, 0, SeqCst, SeqCst),
        }
    }
}

impl ControlBlock {
    pub(super) fn lock(&self, word: Word, locker: Locker) -> Option<LockGuard<'_>> {
        self.lock_or_take_over(word, locker, || false)
    }

    /// `is_done` says whether a holder that [offers](LockGuard::offer) the lock has done its work.
    pub(super) fn lock_or_take_over(
        &self,
        word: Word,
        locker: Locker,
        is_done: impl Fn() -> bool,
    ) -> Option<LockGuard<'_>> {
        let (word, mut since, mut free) = (self.word(word), None, 0);
        while let Err(seen) = word.compare_exchange(free, locker.process.into(), SeqCst, SeqCst) {
            free = 0;
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited >= locker.timeout => return None,
                _ if seen >> 32 != 0 && is_done() => free = seen,
                waited if waited < MAX_YIELD_TIME => std::thread::yield_now(),
                waited => std::thread::sleep(waited / 4),
            }
        }
        Some(LockGuard { word, offer: None })
    }

    /// Releases the locks of a process that has ended.
    pub fn release_locks(&self, process: u32) {
        use Word::*;
        for word in [ReadinessLock, InboxWriter, InboxReader, OutboxWriter, NoticesReader] {
            // Taking the lock first withdraws any offer.
            let seize = |seen| (seen as u32 == process).then_some(Locker::SERVICE.process.into());
            if self.word(word).fetch_update(SeqCst, SeqCst, seize).is_ok() {
                if matches!(word, ReadinessLock) {
                    self.resync_readiness();
                }
                self.set(word, 0u64);
            }
        }
    }
}
