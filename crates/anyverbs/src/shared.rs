//! Memory regions with remote access.

use anyverbs_sys::memory::Fault;
use anyverbs_transport::Remote;
use anyverbs_wire::Rkey;

use crate::domain::Registered;
use crate::{Error, Result};

bitflags::bitflags! {
    /// What peers may do with a [`SharedRegion`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// WRITE to it.
        const WRITE = 1 << 1;
        /// READ from it.
        const READ = 1 << 2;
        /// Run atomics on it.
        const ATOMIC = 1 << 3;
    }
}

/// An address in a peer's memory, with its R_Key. The peer sends this out of band.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The address.
    pub address: u64,
    /// The remote key.
    pub key: u32,
}

impl RemoteAddress {
    /// The address `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }

    pub(crate) fn remote(self) -> Remote {
        Remote { address: self.address, key: Rkey(self.key) }
    }
}

/// Registered memory that peers may change at any moment, so it is copied and never borrowed.
/// Once it is dropped, their requests fail.
#[derive(Debug)]
pub struct SharedRegion(pub(crate) Registered);

fn fault_error(fault: Fault) -> Error {
    Error::invalid(match fault {
        Fault::Alignment => "the offset is not a multiple of 8",
        _ => "the bytes are not within the region",
    })
}

impl SharedRegion {
    /// The region's size in bytes.
    pub fn size(&self) -> u64 {
        self.0.memory.length()
    }

    /// The remote address of the region's first byte.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.0.memory.address(), key: self.0.key }
    }

    /// Copies bytes out.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.0.memory.read(offset, into).map_err(fault_error)
    }

    /// Copies bytes in.
    pub fn write_at(&self, offset: u64, from: &[u8]) -> Result<()> {
        self.0.memory.write(offset, from).map_err(fault_error)
    }

    /// Adds to a word, atomically also with respect to peers, and returns its old value.
    pub fn fetch_add(&self, offset: u64, add: u64) -> Result<u64> {
        self.0.memory.fetch_add(offset, add).map_err(fault_error)
    }
}
