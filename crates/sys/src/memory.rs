//! Access to a program's registered memory.
//!
//! The program may have unmapped the memory without a [pin](crate::pin) being told. With
//! [`fault_handler::install`](crate::fault_handler) an access then fails; without, the program crashes.

use std::sync::Arc;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, MsyncFlags, ProtFlags};

use crate::address_space::{AddressSpace, Borrowed};
pub use crate::arch::has_fast_strings;
use crate::checksum::checksum;
use crate::once::Once;
use crate::pin::{Pin, Staleness};
use crate::{arch, checkers};

/// Why a region could not be accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The bytes are not all within the region.
    Bounds,
    /// The bytes are not mapped, or not with the protection needed.
    Unmapped,
    /// An atomic's bytes are not aligned.
    Alignment,
}

/// A range of memory that may be read and written at any time.
#[derive(Clone, Debug, Default)]
pub struct Region {
    start: usize,
    length: usize,
    backing: Backing,
}

#[derive(Clone, Debug, Default)]
enum Backing {
    /// Whatever is mapped at the addresses at the time of each access.
    #[default]
    Lent,
    /// The pages that were there when the region was made.
    Pinned(Arc<Pin>),
    /// The same, for any thread at any time. Each access takes the lock of the pin table.
    Shared(Arc<Pin>),
    /// Pages that the region itself has allocated.
    Owned(Arc<Pages>),
    /// Another process's loan, whose addresses count from 0.
    Foreign(Arc<Borrowed>),
}

impl Backing {
    /// Under valgrind each access needs annotations, which only the slow way has.
    fn of_pin(pin: Arc<Pin>) -> Self {
        if checkers::tracks_all_accesses() { Self::Shared(pin) } else { Self::Pinned(pin) }
    }
}

#[derive(Debug)]
pub(crate) struct Pages {
    start: usize,
    length: usize,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `allocate` made, and no region refers to it any more.
        let _ = unsafe { mm::munmap(self.start as *mut _, self.length) };
    }
}

/// Whether two ranges, each an address and a length, have a byte in common.
#[inline]
pub fn overlap((a, a_length): (u64, u64), (b, b_length): (u64, u64)) -> bool {
    a.max(b) < a.saturating_add(a_length).min(b.saturating_add(b_length))
}

/// `copy_from_slice`, but faster where either side is not in this core's cache.
#[inline]
pub fn copy(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // SAFETY: slices are mapped, and these two cannot overlap.
    assert!(unsafe { arch::copy(to.as_mut_ptr(), from.as_ptr(), from.len()) });
}

fn mapped(done: bool) -> Result<(), Fault> {
    done.then_some(()).ok_or(Fault::Unmapped)
}

impl Region {
    /// Memory that the caller lends, or `None` if the range wraps around the address space.
    ///
    /// # Safety
    /// While the region or a copy of it is used, Rust code must hold no reference to bytes that
    /// are written through it, and no mutable one to bytes that are read.
    pub unsafe fn lent(start: *mut u8, length: usize) -> Option<Self> {
        let start = start.expose_provenance();
        start.checked_add(length).map(|_| Self { start, length, ..Self::default() })
    }

    /// A pinned copy of the region: it keeps the pages that the bytes have now, whatever is mapped at
    /// their address later. It is `None` if there is no memory to record the pin, or in a signal handler
    /// that has interrupted a change to the pin table. Accesses through it and its copies must not
    /// overlap in time.
    pub fn pinned(&self) -> Option<Self> {
        let backing = match &self.backing {
            Backing::Lent => Backing::of_pin(Pin::new(self.start..self.start + self.length)?),
            other => other.clone(),
        };
        Some(Self { backing, ..*self })
    }

    /// A copy whose accesses are slower, and may overlap in time with those through this region.
    pub fn shared(&self) -> Self {
        match &self.backing {
            Backing::Pinned(pin) => Self { backing: Backing::Shared(pin.clone()), ..*self },
            _ => self.clone(),
        }
    }

    /// A copy for another thread: [`shared`](Self::shared), but as fast as this region if it can have a pin
    /// of its own.
    pub fn with_own_pin(&self) -> Self {
        match self.pin().and_then(Pin::duplicate) {
            Some(pin) => Self { backing: Backing::of_pin(pin), ..*self },
            None => self.shared(),
        }
    }

    pub(crate) fn pin(&self) -> Option<&Pin> {
        match &self.backing {
            Backing::Pinned(pin) | Backing::Shared(pin) => Some(pin),
            _ => None,
        }
    }

    /// The pages that it keeps mapped by itself.
    pub(crate) fn owned_pages(&self) -> Option<&Arc<Pages>> {
        match &self.backing {
            Backing::Owned(pages) => Some(pages),
            _ => None,
        }
    }

    /// Another process's loan, which ends with the last copy of the region.
    pub fn foreign(space: Arc<AddressSpace>, loan: u64, length: u64) -> Self {
        let backing = Backing::Foreign(Arc::new(Borrowed { space, loan }));
        Self { start: 0, length: length as usize, backing }
    }

    /// Zeroed pages, which last as long as the region or any part of it.
    pub fn allocate(length: usize) -> io::Result<Self> {
        let (rights, mapped) = (ProtFlags::READ | ProtFlags::WRITE, length.max(1));
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), mapped, rights, MapFlags::PRIVATE)? };
        let start = start.expose_provenance();
        let backing = Backing::Owned(Arc::new(Pages { start, length: mapped }));
        Ok(Self { start, length, backing })
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.start as u64
    }

    /// The number of bytes.
    #[inline]
    pub fn length(&self) -> u64 {
        self.length as u64
    }

    #[inline(always)]
    fn at(&self, offset: u64, length: usize) -> Result<*mut u8, Fault> {
        match (self.length as u64).checked_sub(offset) {
            Some(left) if length as u64 <= left => {
                Ok(ptr::with_exposed_provenance_mut(self.start + offset as usize))
            }
            _ => Err(Fault::Bounds),
        }
    }

    /// A region within this one.
    pub fn part(&self, offset: u64, length: u64) -> Result<Self, Fault> {
        let start = self.at(offset, length as usize)?.expose_provenance();
        Ok(Self { start, length: length as usize, backing: self.backing.clone() })
    }

    /// The whole pages that a region which has no pin is in. Those of an allocated one are its own.
    pub fn whole_pages(&self) -> Self {
        let (page, end) = (rustix::param::page_size(), self.start + self.length);
        let start = self.start - self.start % page;
        match self.backing {
            Backing::Lent | Backing::Owned(_) => {
                let length = end.checked_next_multiple_of(page).unwrap_or(end) - start;
                Self { start, length, backing: self.backing.clone() }
            }
            _ => self.clone(),
        }
    }

    /// The length of the pages that hold any of the region, or `u64::MAX` if that is more.
    pub fn length_of_pages(&self) -> u64 {
        let page = rustix::param::page_size() as u64;
        (self.address() % page).saturating_add(self.length()).div_ceil(page).saturating_mul(page)
    }

    /// The first byte and the length, for a region that is this process's and has no pin.
    pub(crate) fn raw(&self) -> Result<(*mut u8, usize), Fault> {
        match self.backing {
            Backing::Lent | Backing::Owned(_) => Ok((self.at(0, 0)?, self.length)),
            _ => Err(Fault::Unmapped),
        }
    }

    /// Runs `access` and returns its result, if the bytes are at their address in this process.
    /// They stay there meanwhile. Under valgrind it returns false, as accesses need annotations.
    #[inline(always)]
    pub(crate) fn in_place(&self, access: impl FnOnce() -> bool) -> bool {
        match &self.backing {
            Backing::Pinned(pin) => pin.in_place(access),
            _ => self.is_plain() && access(),
        }
    }

    /// [`in_place`](Self::in_place), for some of the bytes. `access` gets the first.
    #[inline(always)]
    pub(crate) fn bytes_in_place(
        &self,
        offset: u64,
        length: usize,
        access: impl FnOnce(*mut u8) -> bool,
    ) -> bool {
        let Ok(at) = self.at(offset, length) else { return false };
        self.in_place(
            #[inline(always)]
            || access(at),
        )
    }

    /// Not inlined, so that the test for a pin does not become a switch over all backings.
    #[cold]
    #[inline(never)]
    fn is_plain(&self) -> bool {
        matches!(self.backing, Backing::Lent | Backing::Owned(_))
            && !checkers::tracks_all_accesses()
    }

    /// The address of some of its bytes, if they are there now. Only a
    /// [`Grantee`](crate::grant::Grantee) can tell whether they still are, and may use it.
    #[inline]
    pub fn locate(&self, offset: u64, length: usize) -> Option<usize> {
        let at = self.at(offset, length).ok()?.expose_provenance();
        match &self.backing {
            _ if checkers::tracks_all_accesses() => None,
            Backing::Pinned(pin) if pin.is_moved() => None,
            Backing::Shared(_) | Backing::Foreign(_) => None,
            _ => Some(at),
        }
    }

    /// Copies bytes out.
    #[inline(always)]
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        if self.try_read(offset, into) {
            Ok(())
        } else {
            self.read_slow(self.at(offset, into.len())?, into)
        }
    }

    /// [`read`](Self::read), if that is a plain copy. It says whether it has succeeded.
    #[inline(always)]
    pub fn try_read(&self, offset: u64, into: &mut [u8]) -> bool {
        self.bytes_in_place(
            offset,
            into.len(),
            // SAFETY: the range is within the region, whose maker allows it to be read.
            #[inline(always)]
            |from| unsafe { arch::copy(into.as_mut_ptr(), from, into.len()) },
        )
    }

    #[inline(never)]
    fn read_slow(&self, at: *mut u8, into: &mut [u8]) -> Result<(), Fault> {
        checkers::ignore_races(at.addr()..at.addr() + into.len());
        let outcome = match &self.backing {
            Backing::Pinned(pin) | Backing::Shared(pin) => pin.read(at.addr(), into),
            Backing::Foreign(it) => it.space.read(it.loan, at.addr() as u64, into),
            // SAFETY: as in `try_read`.
            _ => mapped(unsafe { arch::copy(into.as_mut_ptr(), at, into.len()) }),
        };
        checkers::make_defined(into);
        outcome
    }

    /// A checksum of some bytes as the program sees them. It fails where that has released or protected
    /// the pages.
    pub fn checksum(&self, offset: u64, length: usize) -> Result<u64, Fault> {
        let (from, mut sum) = (self.at(offset, length)?, None);
        let mut compute = || {
            // SAFETY: as in `try_read`.
            sum = unsafe { checksum(from, length) };
            sum.is_some()
        };
        if !self.in_place(&mut compute) {
            let bytes = from.addr()..from.addr() + length;
            checkers::ignore_races(bytes.clone());
            match &self.backing {
                Backing::Pinned(pin) | Backing::Shared(pin) => pin.if_unmoved(bytes, compute),
                Backing::Foreign(_) => return Err(Fault::Bounds),
                Backing::Lent | Backing::Owned(_) => compute(),
            };
        }
        sum.ok_or(Fault::Unmapped)
    }

    /// How the program has given up the region's pages, if it has given up any since they were pinned. It is
    /// known only after [`record_history`](crate::pin::record_history).
    pub fn staleness(&self) -> Option<Staleness> {
        self.pin()?.staleness(self.start..self.start + self.length)
    }

    /// Copies bytes in. The last eight are stored last, and together if they are aligned.
    #[inline(always)]
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        if self.try_write(offset, from) {
            Ok(())
        } else {
            self.write_slow(self.at(offset, from.len())?, from)
        }
    }

    /// [`write`](Self::write), if that is a plain copy. It says whether it has succeeded.
    #[inline(always)]
    pub fn try_write(&self, offset: u64, from: &[u8]) -> bool {
        self.bytes_in_place(
            offset,
            from.len(),
            // SAFETY: the range is within the region, whose maker allows it to be written.
            #[inline(always)]
            |to| unsafe { arch::copy(to, from.as_ptr(), from.len()) },
        )
    }

    #[inline(never)]
    fn write_slow(&self, at: *mut u8, from: &[u8]) -> Result<(), Fault> {
        checkers::ignore_races(at.addr()..at.addr() + from.len());
        match &self.backing {
            Backing::Pinned(pin) | Backing::Shared(pin) => pin.write(at.addr(), from),
            Backing::Foreign(it) => it.space.write(it.loan, at.addr() as u64, from),
            // SAFETY: as in `try_write`.
            _ => mapped(unsafe { arch::copy(at, from.as_ptr(), from.len()) }),
        }
    }

    fn word(&self, offset: u64) -> Result<*mut u64, Fault> {
        Some(self.at(offset, 8)?.cast::<u64>()).filter(|at| at.is_aligned()).ok_or(Fault::Alignment)
    }

    /// Adds to a word in one step, and returns its old value.
    pub fn fetch_add(&self, offset: u64, add: u64) -> Result<u64, Fault> {
        let (at, mut old) = (self.word(offset)?, 0);
        // SAFETY: as in `try_write`.
        let done = self.in_place(|| unsafe { arch::fetch_add(at, add, &mut old) });
        if done { Ok(old) } else { self.update_slow(at, |old| old.wrapping_add(add)) }
    }

    /// Replaces a word that equals `compare` in one step, and returns its old value.
    pub fn compare_swap(&self, offset: u64, compare: u64, swap: u64) -> Result<u64, Fault> {
        let (at, mut old) = (self.word(offset)?, 0);
        // SAFETY: as in `try_write`.
        let done = self.in_place(|| unsafe { arch::compare_swap(at, compare, swap, &mut old) });
        let change = |old| if old == compare { swap } else { old };
        if done { Ok(old) } else { self.update_slow(at, change) }
    }

    fn update_slow(&self, at: *mut u64, change: impl Fn(u64) -> u64) -> Result<u64, Fault> {
        checkers::ignore_races(at.addr()..at.addr() + 8);
        checkers::make_defined(ptr::slice_from_raw_parts(at.cast(), 8));
        match &self.backing {
            Backing::Pinned(pin) | Backing::Shared(pin) => pin.update(at.addr(), change),
            Backing::Foreign(it) => it.space.update(it.loan, at.addr() as u64, change),
            // SAFETY: as in `try_write`.
            _ => unsafe { arch::update(at, change) }.ok_or(Fault::Unmapped),
        }
    }

    /// Faults the pages in, as pinning would, and so finds any that are missing or protected. A kernel
    /// before 5.14 can only say whether they are mapped. Another process's pages are not checked, nor are
    /// those of a pin that has moved.
    pub fn populate(&self, writable: bool) -> Result<(), Fault> {
        let foreign = matches!(self.backing, Backing::Foreign(_));
        if self.length == 0 || foreign || self.pin().is_some_and(Pin::is_moved) {
            return Ok(());
        }
        let slack = self.start % rustix::param::page_size();
        let (start, length) = ((self.start - slack) as *mut _, self.length + slack);
        let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        // SAFETY: none of these calls changes the contents of memory.
        let result = unsafe {
            if can_populate() {
                mm::madvise(start, length, advice)
            } else {
                mm::msync(start, length, MsyncFlags::ASYNC)
            }
        };
        result.map_err(|_| Fault::Unmapped)
    }
}

/// Whether the kernel can be asked to bring pages in.
pub fn can_populate() -> bool {
    static SUPPORTED: Once<bool> = Once::new();
    *SUPPORTED.get_or_init(|| {
        // SAFETY: the range is empty.
        unsafe { mm::madvise(ptr::null_mut(), 0, Advice::LinuxPopulateRead) }.is_ok()
    })
}
