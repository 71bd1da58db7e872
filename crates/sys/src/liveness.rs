//! A word in shared memory that the kernel changes when a thread ends, as it does a robust futex.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

/// What the kernel sets in the word.
pub const FUTEX_OWNER_DIED: u32 = 1 << 30;

/// Runs `body` with the thread's id in `liveness`. If the process is killed or calls `exec`, the kernel
/// changes the word before anyone can reach another address space under the same pid. The calling
/// thread must use no robust mutex, because this takes over its robust futex list.
pub fn run_with(liveness: &AtomicU32, body: impl FnOnce()) {
    #[repr(C)]
    struct Head {
        first: *const usize,
        word_offset: isize,
        pending: usize,
    }
    struct Registered<'a>(&'a AtomicU32);
    impl Drop for Registered<'_> {
        fn drop(&mut self) {
            self.0.store(0, SeqCst);
            // SAFETY: a null list is the state in which a thread starts.
            unsafe { libc::syscall(libc::SYS_set_robust_list, 0usize, size_of::<Head>()) };
        }
    }

    let mut entry = Box::new(0usize);
    let first = &raw const *entry;
    let word_offset = (liveness.as_ptr() as isize).wrapping_sub(first as isize);
    let head = Head { first, word_offset, pending: 0 };
    *entry = &raw const head as usize;
    let _registered = Registered(liveness);
    // SAFETY: the list is a ring of `head` and `entry`, which both outlive `_registered`.
    if unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const head, size_of::<Head>()) } == 0
    {
        liveness.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, SeqCst);
    }
    body();
}
