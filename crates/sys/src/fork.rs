//! What a forked child must not share with its parent.
//!
//! A child has none of the parent's threads, and locks may have been held at the fork. So it
//! never uses what it inherited, and it must not keep the parent's sockets open either.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};

pub use crate::private::PrivateFd;

use crate::once::Once;

static FORKS: AtomicU32 = AtomicU32::new(0);
/// The process that [`FORKS`] was last brought up to date in.
static PID: AtomicU32 = AtomicU32::new(0);

/// Tells the process in which an object was created from its forked children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// What is never current.
    pub const NONE: Self = Self(u32::MAX);

    /// This process.
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls.
        WATCH.get_or_init(|| unsafe {
            PID.store(std::process::id(), Relaxed);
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
    PID.store(std::process::id(), Relaxed);
    crate::private::disown();
}

/// Whether this is a child that was made without `fork`'s handlers. One of `vfork` has its own
/// descriptors, but must change nothing in the memory, which is its parent's.
pub fn is_vfork_child() -> bool {
    let known = PID.load(Relaxed);
    known != 0 && known != std::process::id()
}

/// Leaves a block that a child has inherited, and cannot free, where a leak checker finds it.
pub fn keep_reachable<T>(block: *const T) {
    struct Kept {
        _block: *const (),
        _previous: *const Kept,
    }
    #[used]
    static LAST: AtomicPtr<Kept> = AtomicPtr::new(std::ptr::null_mut());
    let kept = Box::leak(Box::new(Kept { _block: block.cast(), _previous: std::ptr::null() }));
    kept._previous = LAST.swap(kept, Relaxed);
}

/// Moves a new descriptor off the number of a standard stream that the program has closed. There the
/// program's output, and our messages, would go into it, and reopening the stream would close it.
pub fn above_standard_streams<T: AsFd + From<OwnedFd>>(file: T) -> T {
    const FIRST: i32 = libc::STDERR_FILENO + 1;
    if file.as_fd().as_raw_fd() >= FIRST {
        return file;
    }
    rustix::io::fcntl_dupfd_cloexec(&file, FIRST).map_or(file, T::from)
}
