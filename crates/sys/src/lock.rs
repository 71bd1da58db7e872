//! A lock that knows its holder.
//!
//! Programs call verbs from signal handlers, mostly to clean up, and one that polls is nearly always
//! inside a verb when the signal comes. With an ordinary lock the handler would wait for itself.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::*;

use crate::primitives::{self, AtomicU32, AtomicUsize, SPINS};

const FREE: usize = 0;
/// Set beside the holder, whose address is even, when another thread may be asleep.
const CONTENDED: usize = 1;
/// The pauses before a waiter's first try, about a microsecond; they double with each. When the lock goes to
/// another core, so do the value's cache lines. So a holder that comes straight back is left to keep it.
const FIRST_BACKOFF: u32 = 32;

/// A value that one thread has at a time.
#[derive(Debug, Default)]
pub struct Lock<T> {
    holder: AtomicUsize,
    /// Counts the releases that had to wake someone. Threads sleep on it.
    wakeups: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

/// The calling thread holds the lock already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reentered;

/// The value, until this is dropped.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    _stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> Lock<T> {
    primitives::unless_modelled! {
        /// A lock that is free.
        pub const fn new(value: T) -> Self {
            Self {
                holder: AtomicUsize::new(FREE),
                wakeups: AtomicU32::new(0),
                value: UnsafeCell::new(value),
            }
        }
    }

    #[inline(always)]
    fn take(&self, holder: usize) -> Result<Guard<'_, T>, usize> {
        self.holder.compare_exchange(FREE, holder, SeqCst, SeqCst)?;
        Ok(Guard { lock: self, _stays_on_its_thread: PhantomData })
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.take(crate::arch::thread()).ok()
    }

    /// Whether any thread holds the lock.
    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.holder.load(Relaxed) != FREE
    }

    /// Whether the calling thread holds the lock.
    pub fn is_held_here(&self) -> bool {
        self.holder.load(Relaxed) & !CONTENDED == crate::arch::thread()
    }

    /// Waits for the lock, unless that would be for ever.
    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_, T>, Reentered> {
        self.try_lock().map_or_else(|| self.wait(), Ok)
    }

    /// [`lock`](Self::lock), for a caller that has just tried in vain. Another try at once would often take the lock
    /// from a holder that is about to come back.
    #[cold]
    pub fn wait(&self) -> Result<Guard<'_, T>, Reentered> {
        self.spin().map_or_else(|| self.lock_without_spinning(), Ok)
    }

    /// Tries for some microseconds to take the lock, unless the calling thread holds it.
    #[cold]
    pub fn spin(&self) -> Option<Guard<'_, T>> {
        if self.is_held_here() {
            return None;
        }
        (0..SPINS).find_map(|nth| {
            (0..FIRST_BACKOFF << nth).for_each(|_| std::hint::spin_loop());
            (self.holder.load(Relaxed) == FREE).then(|| self.try_lock())?
        })
    }

    /// [`lock`](Self::lock), for a caller whose core the holder may need.
    #[cold]
    pub fn lock_without_spinning(&self) -> Result<Guard<'_, T>, Reentered> {
        if self.is_held_here() {
            return Err(Reentered);
        }
        let me = crate::arch::thread();
        loop {
            // Read first: a release after `CONTENDED` is set below changes the count, and the sleep then
            // ends at once.
            let seen = self.wakeups.load(SeqCst);
            // Other threads may still be asleep, so take the lock with `CONTENDED` set.
            match self.take(me | CONTENDED) {
                Ok(guard) => return Ok(guard),
                Err(holder) => {
                    if self
                        .holder
                        .compare_exchange(holder, holder | CONTENDED, SeqCst, SeqCst)
                        .is_ok()
                    {
                        // A spurious wake-up is harmless: the loop tries again.
                        primitives::sleep(&self.wakeups, seen);
                    }
                }
            }
        }
    }

    #[cold]
    fn wake(&self) {
        self.wakeups.fetch_add(1, SeqCst);
        primitives::wake(&self.wakeups);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.lock.holder.swap(FREE, SeqCst) & CONTENDED != 0 {
            self.lock.wake();
        }
    }
}
