//! What rings, flags, grants, event queues and the lock are built from. `tests/loom.rs` compiles them against a
//! model of this module, and so checks their memory ordering.

use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
pub use std::sync::{Mutex, MutexGuard};

use rustix::thread::futex;

pub const RING_ENTRIES: u32 = 1024;
/// Well above a core's own cache, for streams that are faster through the shared one.
pub const RING_BYTES: u32 = 4 << 20;

pub const GRANT_ENTRIES: usize = 61;

/// Tries before a thread sleeps on a lock. Most holders are done sooner than a system call would be.
pub const SPINS: u32 = 4;

/// Bytes that two processes take turns with.
#[repr(transparent)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

impl<const N: usize> Bytes<N> {
    #[inline(always)]
    pub fn to_read(&self, start: usize, length: usize) -> *const [u8] {
        self.to_write(start, length)
    }

    #[inline(always)]
    pub fn to_write(&self, start: usize, length: usize) -> *mut [u8] {
        assert!(start <= N);
        // SAFETY: the offset is within the bytes. Unlike a wrapping one, it shows the compiler that this is not null.
        std::ptr::slice_from_raw_parts_mut(unsafe { self.0.get().cast::<u8>().add(start) }, length)
    }
}

/// Sleeps, unless `word` has changed from `seen`. The sleep may end for no reason.
pub fn sleep(word: &AtomicU32, seen: u32) {
    let _ = futex::wait(word, futex::Flags::PRIVATE, seen, None);
}

/// Ends one sleep on `word`.
pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, 1);
}

/// An item that the model leaves out, since its atomics cannot be made in a constant.
macro_rules! unless_modelled {
    ($($item:tt)*) => { $($item)* };
}
pub(crate) use unless_modelled;
