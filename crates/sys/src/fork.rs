//! What a forked child must not share with its parent.
//!
//! A child has none of the parent's threads, and locks may have been held at the fork. So it
//! never uses what it inherited, and it must not keep the parent's sockets open either.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// One bit for each descriptor that is [`Private`], up to the kernel's default ceiling.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Names the process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// This process.
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls.
        WATCH.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether this is still that process, and not a child of it.
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // Each number stays taken, by an inert file, so that its owner's `close` hits nothing else.
    let Ok(inert) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for (index, word) in PRIVATE[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: the descriptor is owned by a `Private`, and remains open.
            unsafe { libc::dup3(inert.as_raw_fd(), (index * 64 + bit) as i32, libc::O_CLOEXEC) };
        }
    }
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Private(OwnedFd);

impl Private {
    fn bit(&self) -> Option<(&'static AtomicU64, u64)> {
        let fd = self.0.as_raw_fd() as usize;
        let word = PRIVATE.get(fd / 64)?;
        WORDS_IN_USE.fetch_max(fd / 64 + 1, Relaxed);
        Some((word, 1 << (fd % 64)))
    }
}

impl From<OwnedFd> for Private {
    fn from(fd: OwnedFd) -> Self {
        Generation::current();
        let private = Self(fd);
        if let Some((word, bit)) = private.bit() {
            word.fetch_or(bit, Relaxed);
        }
        private
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.bit() {
            word.fetch_and(!bit, Relaxed);
        }
    }
}

impl AsFd for Private {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
