//! The memory that another process has [lent](crate::loan).
//!
//! The kernel checks rights when the file is opened, and a process may always open its own. The
//! file stands for one address space, so a pid that is used again or an `exec` cannot mislead it.
//! Whatever the lender writes to its words and extents, it can only misdirect accesses to itself.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::loan::{ACCESSES, ADDRESS_SHIFT, EXTENTS, FROZEN, LENT, ONE_ACCESS, Words};
use crate::memory::Fault;
use crate::pin::Extent;

/// A lender moves pages in less time than this, unless it has been stopped in the middle.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(1);
/// A loan has at most one extent for each of its pages, and is little more than 1 MiB long.
const MAX_EXTENTS: usize = 512;

/// One process's memory. It can be reached while that process is stopped, and not once it has ended.
pub struct AddressSpace {
    file: File,
    loans: Words,
}

impl std::fmt::Debug for AddressSpace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("AddressSpace").field(&self.file).finish()
    }
}

impl AddressSpace {
    /// This process's memory, to be sent to another.
    pub fn own() -> io::Result<OwnedFd> {
        Ok(File::options().read(true).write(true).open("/proc/thread-self/mem")?.into())
    }

    /// The space of a process that has sent its memory and its [`Lender`](crate::loan::Lender)'s file.
    pub fn open(memory: OwnedFd, loans: OwnedFd) -> io::Result<Self> {
        Ok(Self { file: memory.into(), loans: Words::open(loans.as_fd())? })
    }

    fn word(&self, loan: u64) -> Option<&AtomicU64> {
        self.loans.words().get(loan as usize)
    }

    /// Tells the lender that a loan will not be used again.
    pub fn end_loan(&self, loan: u64) {
        if let Some(word) = self.word(loan) {
            word.fetch_and(!LENT, SeqCst);
        }
    }

    /// Runs `access` on a loan's word, while the lender moves none of its pages.
    fn access<T>(&self, loan: u64, access: impl FnOnce(u64) -> Option<T>) -> Result<T, Fault> {
        let (word, mut waiting_since) = (self.word(loan).ok_or(Fault::Unmapped)?, None);
        let enter = |state: u64| {
            let open = state & (LENT | FROZEN) == LENT && state & ACCESSES != ACCESSES;
            open.then(|| state + ONE_ACCESS)
        };
        let state = loop {
            match word.fetch_update(SeqCst, SeqCst, enter) {
                Ok(state) => break state,
                Err(state) if state & LENT == 0 => return Err(Fault::Unmapped),
                Err(_)
                    if waiting_since.get_or_insert_with(Instant::now).elapsed()
                        > FREEZE_TIMEOUT =>
                {
                    return Err(Fault::Unmapped);
                }
                Err(_) => std::thread::yield_now(),
            }
        };
        let outcome = access(state);
        word.fetch_sub(ONE_ACCESS, SeqCst);
        outcome.ok_or(Fault::Unmapped)
    }

    /// Calls `access` for each contiguous piece of some bytes of a loan, with the piece's address and its
    /// range among those bytes.
    fn each_piece(
        &self,
        state: u64,
        (offset, length): (u64, usize),
        mut access: impl FnMut(u64, Range<usize>) -> io::Result<()>,
    ) -> Option<()> {
        let mut address = state >> ADDRESS_SHIFT;
        if state & EXTENTS == 0 || length == 0 {
            return access(address.checked_add(offset)?, 0..length).ok();
        }
        let mut done = 0;
        for _ in 0..MAX_EXTENTS {
            let mut words = [[0; 8]; Extent::WORDS];
            self.file.read_exact_at(words.as_flattened_mut(), address).ok()?;
            let [start, size, at, next] = words.map(u64::from_ne_bytes);
            let skipped = offset.checked_add(done as u64)?.checked_sub(start)?;
            if skipped < size {
                let end = done + (length - done).min((size - skipped) as usize);
                access(at.checked_add(skipped)?, std::mem::replace(&mut done, end)..end).ok()?;
            }
            if done == length {
                return Some(());
            }
            address = Some(next).filter(|&next| next != 0)?;
        }
        None
    }

    fn read_at(&self, state: u64, offset: u64, into: &mut [u8]) -> Option<()> {
        self.each_piece(state, (offset, into.len()), |at, piece| {
            self.file.read_exact_at(&mut into[piece], at)
        })
    }

    fn write_at(&self, state: u64, offset: u64, from: &[u8]) -> Option<()> {
        self.each_piece(state, (offset, from.len()), |at, piece| {
            self.file.write_all_at(&from[piece], at)
        })
    }

    /// Copies bytes out of a loan.
    #[inline(never)]
    pub fn read(&self, loan: u64, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.access(loan, |state| self.read_at(state, offset, into))
    }

    /// Copies bytes into a loan.
    #[inline(never)]
    pub fn write(&self, loan: u64, offset: u64, from: &[u8]) -> Result<(), Fault> {
        self.access(loan, |state| self.write_at(state, offset, from))
    }

    /// Changes a word and returns its old value. The change is atomic with respect to this process's
    /// other updates, as an adapter's atomics are to each other, but not to the owner's own instructions.
    pub fn update(
        &self,
        loan: u64,
        offset: u64,
        change: impl FnOnce(u64) -> u64,
    ) -> Result<u64, Fault> {
        static UPDATE_LOCK: Mutex<()> = Mutex::new(());
        let (_guard, mut bytes) =
            (UPDATE_LOCK.lock().unwrap_or_else(PoisonError::into_inner), [0; 8]);
        self.access(loan, |state| {
            self.read_at(state, offset, &mut bytes)?;
            let old = u64::from_ne_bytes(bytes);
            match change(old) {
                new if new == old => Some(old),
                new => self.write_at(state, offset, &new.to_ne_bytes()).map(|()| old),
            }
        })
    }
}

/// A loan that ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Borrowed {
    pub space: Arc<AddressSpace>,
    pub loan: u64,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.space.end_loan(self.loan);
    }
}
