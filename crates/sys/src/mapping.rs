//! A structure in memory that several processes share.

use std::ffi::c_void;
use std::io;
use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::fork::Generation;

/// A type that other processes may change at any time.
///
/// # Safety
/// Every bit pattern must be valid for it, and all of it must be atomics or `UnsafeCell`s.
pub(crate) unsafe trait Shareable: Sync {}

#[derive(Debug)]
pub(crate) struct Mapping<T> {
    at: NonNull<T>,
    generation: Generation,
}

// SAFETY: a mapping only hands out shared references, and `T` is `Sync`.
unsafe impl<T: Shareable> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Mapping<T> {}

/// After a program's `mlockall(MCL_FUTURE)`, Linux would populate a new mapping and count it against
/// `RLIMIT_MEMLOCK`. It does neither for an unlocked mapping that grows.
fn map_unlocked(file: BorrowedFd<'_>, length: usize) -> io::Result<*mut c_void> {
    let (rights, page) = (ProtFlags::READ | ProtFlags::WRITE, rustix::param::page_size());
    // SAFETY: the kernel chooses the addresses, and nothing refers to the first page yet.
    unsafe {
        let map = |length| mm::mmap(ptr::null_mut(), length, rights, MapFlags::SHARED, file, 0);
        let first = map(page)?;
        let _ = mm::munlock(first, page);
        // A sandbox may forbid `mremap`.
        Ok(mm::mremap(first, page, length, MremapFlags::MAYMOVE).or_else(|_| {
            mm::munmap(first, page)?;
            map(length)
        })?)
    }
}

impl<T: Shareable> Mapping<T> {
    /// A file of zeros for one `T`. It is sealed, so that no process can make another's access fault.
    pub fn create(name: &str) -> io::Result<OwnedFd> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size_of::<T>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(file)?.st_size as usize != size_of::<T>() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "shared memory of the wrong shape",
            ));
        }
        let at = map_unlocked(file, size_of::<T>())?;
        // SAFETY: the advice concerns only this mapping.
        let _ = unsafe { mm::madvise(at, size_of::<T>(), Advice::LinuxDontFork) };
        let at = NonNull::new(at.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { at, generation: Generation::current() })
    }
}

impl<T: Shareable> Deref for Mapping<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, large enough and cannot shrink; `Shareable` does the rest.
        unsafe { self.at.as_ref() }
    }
}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // A child never had the mapping, and may have something else at its address.
        if self.generation.is_current() {
            // SAFETY: no reference outlives the mapping.
            let _ = unsafe { mm::munmap(self.at.as_ptr().cast(), size_of::<T>()) };
        }
    }
}

/// Pads a value to 128 bytes, so that it shares neither a cache line nor a pair of lines that the
/// processor prefetches together.
#[derive(Debug)]
#[repr(C, align(128))]
pub(crate) struct CachePadded<T>(pub T);
