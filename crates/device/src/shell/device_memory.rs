//! Device memory: pages that the program reaches only by copying, and through MRs.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::memory::Region;
use anyverbs_transport::limits;
use rustix::io::Errno;

use crate::error::Error;

/// The bytes of a device's memory that are allocated.
#[derive(Clone, Default)]
pub(super) struct DeviceMemoryPool(Arc<AtomicU64>);

/// An allocation, which goes back to its device when it is dropped.
pub struct DeviceMemory {
    memory: Region,
    pool: DeviceMemoryPool,
}

impl DeviceMemoryPool {
    pub fn allocate(&self, length: usize, log_alignment: u32) -> Result<DeviceMemory, Error> {
        // Device memory is page-aligned, so no larger alignment can be met.
        if !(1..=limits::DEVICE_MEMORY).contains(&(length as u64)) || log_alignment > 12 {
            return Err(Error::Invalid("device memory cannot have this length or alignment"));
        }
        let memory = Region::allocate(length)?;
        let grown = |used| Some(used + memory.length()).filter(|&it| it <= limits::DEVICE_MEMORY);
        self.0.fetch_update(Relaxed, Relaxed, grown).map_err(|_| io::Error::from(Errno::NOMEM))?;
        Ok(DeviceMemory { memory, pool: self.clone() })
    }
}

impl DeviceMemory {
    /// The range of a copy. Adapters copy in words of four bytes, so programs must too.
    pub fn words(&self, offset: u64, length: u64) -> Result<Region, Error> {
        let part = self.memory.part(offset, length).map_err(|_| io::Error::from(Errno::FAULT))?;
        if (offset | length).is_multiple_of(4) {
            Ok(part)
        } else {
            Err(Error::Invalid("device memory is copied in words of 4 bytes"))
        }
    }

    /// The range of an MR.
    pub fn region(&self, offset: u64, length: u64, is_zero_based: bool) -> Result<Region, Error> {
        let part = self.memory.part(offset, length).ok().filter(|_| is_zero_based);
        part.ok_or(Error::Invalid("a region of device memory is zero-based, and lies within it"))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.pool.0.fetch_sub(self.memory.length(), Relaxed);
    }
}
