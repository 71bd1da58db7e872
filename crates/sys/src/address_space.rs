//! The memory of another process, which has handed it over.
//!
//! The kernel checks rights when the file is opened, and a process may always open its own. The
//! file stands for one address space, so a pid that is used again or an `exec` cannot mislead it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

use crate::memory::Fault;

/// One process's memory. It can be reached while that process is stopped, and not once it has ended.
#[derive(Debug)]
pub struct AddressSpace(File);

impl AddressSpace {
    /// This process's memory, to be sent to another.
    pub fn own() -> io::Result<OwnedFd> {
        Ok(File::options().read(true).write(true).open("/proc/thread-self/mem")?.into())
    }

    /// Copies bytes out.
    #[inline(never)]
    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.0.read_exact_at(into, address).map_err(|_| Fault::Unmapped)
    }

    /// Copies bytes in.
    #[inline(never)]
    pub fn write(&self, address: u64, from: &[u8]) -> Result<(), Fault> {
        self.0.write_all_at(from, address).map_err(|_| Fault::Unmapped)
    }

    /// Changes a word and returns its old value. That is one step to this process's other updates,
    /// as an adapter's atomics are to each other, but not to the owner's own instructions.
    pub fn update(&self, address: u64, change: impl FnOnce(u64) -> u64) -> Result<u64, Fault> {
        static TURN: Mutex<()> = Mutex::new(());
        if !address.is_multiple_of(8) {
            return Err(Fault::Alignment);
        }
        let (_turn, mut bytes) = (TURN.lock().unwrap_or_else(PoisonError::into_inner), [0; 8]);
        self.read(address, &mut bytes)?;
        let old = u64::from_ne_bytes(bytes);
        match change(old) {
            new if new == old => Ok(old),
            new => self.write(address, &new.to_ne_bytes()).map(|()| old),
        }
    }
}

impl From<OwnedFd> for AddressSpace {
    fn from(file: OwnedFd) -> Self {
        Self(file.into())
    }
}
