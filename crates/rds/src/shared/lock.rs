//! Locks between processes. They are held for one copy at most, so those who wait do not sleep on
//! them, and nobody waits for long.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::{Block, Word};

/// After this long the holder must be off its core, and the waiter gives up its own.
const YIELDING: Duration = Duration::from_micros(200);

/// Who takes a lock.
#[derive(Clone, Copy, Debug)]
pub struct Locker {
    /// The service's number for the process, which the lock then bears.
    pub process: u32,
    /// How long it waits.
    pub patience: Duration,
}

impl Locker {
    /// The service has everyone else to think of, and soon prefers to come back later.
    pub const SERVICE: Self = Self { process: u32::MAX, patience: Duration::from_micros(50) };
}

pub struct Held<'a>(&'a AtomicU64);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.store(0, SeqCst);
    }
}

impl Block {
    pub(super) fn lock(&self, word: Word, locker: Locker) -> Option<Held<'_>> {
        let (word, mut since) = (self.word(word), None);
        while word.compare_exchange(0, locker.process.into(), SeqCst, SeqCst).is_err() {
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited >= locker.patience => return None,
                waited if waited < YIELDING => std::thread::yield_now(),
                waited => std::thread::sleep(waited / 4),
            }
        }
        Some(Held(word))
    }

    /// Opens the locks of a process that has ended.
    pub fn release_locks(&self, process: u32) {
        use Word::*;
        if self.get(LampLock) == process.into() {
            self.recount_lamps();
        }
        for word in [LampLock, InboxWriter, InboxReader, OutboxWriter, NoticesReader] {
            let _ = self.word(word).compare_exchange(process.into(), 0, SeqCst, SeqCst);
        }
    }
}
