//! Words and bytes that any number of processes share, for structures that are built in safe code.
//!
//! Another process may write anything anywhere in an area at any time. Its bytes are therefore only
//! ever copied, and a range that leaves it is the caller's bug and panics.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex;

use crate::arch;
use crate::mapping::{CachePadded, Mapping, Shareable};
use crate::memory::{Fault, Region};

/// The number of words in an area, unless it states another.
pub const WORDS: usize = 1024;

#[repr(C)]
struct Layout<const BYTES: usize, const N: usize> {
    words: [AtomicU64; N],
    /// The futex. It is odd while a thread may be asleep on it.
    signal: CachePadded<AtomicU32>,
    bytes: UnsafeCell<[u8; BYTES]>,
}

// SAFETY: the bytes are accessed only as the module describes.
unsafe impl<const BYTES: usize, const N: usize> Sync for Layout<BYTES, N> {}
// SAFETY: it is atomics and an `UnsafeCell` of bytes.
unsafe impl<const BYTES: usize, const N: usize> Shareable for Layout<BYTES, N> {}

/// One process's view of an area. A page takes memory only once it is touched.
pub struct Area<const BYTES: usize, const N: usize = WORDS>(Mapping<Layout<BYTES, N>>);

impl<const BYTES: usize, const N: usize> Area<BYTES, N> {
    /// The file of a new area, all zeros.
    pub fn create(name: &str) -> io::Result<OwnedFd> {
        Mapping::<Layout<BYTES, N>>::create(name)
    }

    /// Maps an area.
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::open(file).map(Self)
    }

    /// The words.
    #[inline]
    pub fn words(&self) -> &[AtomicU64; N] {
        &self.0.words
    }

    #[inline]
    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= BYTES && length <= BYTES - offset);
        self.0.bytes.get().cast::<u8>().wrapping_add(offset)
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the range is within the area, to which no reference exists.
        unsafe { self.at(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { self.at(offset, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }

    /// Fills a region of this process from the area.
    pub fn read_region(&self, offset: usize, into: &Region) -> Result<(), Fault> {
        let (to, length) = into.raw()?;
        // SAFETY: as in `read`; and the region's maker allows it to be written.
        unsafe { arch::copy(to, self.at(offset, length), length) }
            .then_some(())
            .ok_or(Fault::Unmapped)
    }

    /// Copies a region of this process in.
    pub fn write_region(&self, offset: usize, from: &Region) -> Result<(), Fault> {
        let (from, length) = from.raw()?;
        // SAFETY: as in `read`; and the region's maker allows it to be read.
        unsafe { arch::copy(self.at(offset, length), from, length) }
            .then_some(())
            .ok_or(Fault::Unmapped)
    }

    /// Announces a [`sleep`](Self::sleep). The caller checks its condition between the two calls.
    pub fn prepare_to_sleep(&self) -> u32 {
        self.0.signal.0.fetch_or(1, SeqCst) | 1
    }

    /// Sleeps, unless there has been a [`wake`](Self::wake) since `prepared`. It fails only for a
    /// signal, and is restarted or not as a system call on a socket would be.
    pub fn sleep(&self, prepared: u32, timeout: Option<Duration>) -> Result<(), Errno> {
        let timeout = timeout.and_then(|timeout| futex::Timespec::try_from(timeout).ok());
        match futex::wait(&self.0.signal.0, futex::Flags::empty(), prepared, timeout.as_ref()) {
            Err(Errno::INTR) => Err(Errno::INTR),
            _ => Ok(()),
        }
    }

    /// Wakes all threads that sleep on the area. With none asleep it makes no system call.
    pub fn wake(&self) {
        let signal = &self.0.signal.0;
        if signal.load(SeqCst) & 1 != 0 {
            signal.fetch_add(1, SeqCst);
            let _ = futex::wake(signal, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}
