//! Device memory: pages that the program reaches only by copying, and through regions.

use std::ffi::c_int;
use std::sync::Arc;

use anyverbs_device::Error;
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, limits};

use super::memory::{self, MrAttr};
use super::{MaybeContext, Mr, Pd};
use crate::abi::*;
use crate::boundary::{Result, array, check_mask, or_null, os, status};
use crate::object::{Handle, Object};
use crate::process::PerProcess;

static IN_USE: PerProcess<u64> = PerProcess::new();

pub struct DmPrivate {
    memory: Region,
    /// Each MR in this device memory holds a reference.
    regions: Arc<()>,
}

type Dm = Object<ibv_dm, DmPrivate>;

pub extern "C" fn alloc_dm(context: MaybeContext, attributes: &ibv_alloc_dm_attr) -> Handle<Dm> {
    or_null(|| {
        check_mask(attributes.comp_mask, 0, "this attribute of device memory")
            .map_err(|_| os(libc::EINVAL))?;
        let length = attributes.length as u64;
        // Device memory is page-aligned, so no larger alignment can be met.
        if !(1..=limits::DEVICE_MEMORY).contains(&length) || attributes.log_align_req > 12 {
            return Err(Error::Invalid("device memory cannot have this length or alignment"));
        }
        let mut in_use = IN_USE.lock();
        if *in_use + length > limits::DEVICE_MEMORY {
            return Err(os(libc::ENOMEM));
        }
        let private =
            DmPrivate { memory: Region::allocate(attributes.length)?, regions: Arc::default() };
        *in_use += length;
        let public = ibv_dm {
            context,
            memcpy_to_dm: copy_in as Op,
            memcpy_from_dm: copy_out as Op,
            ..Default::default()
        };
        Dm::create(|_| Ok((public, private)))
    })
}

pub extern "C" fn free_dm(dm: Handle<Dm>) -> c_int {
    let free = |dm: &Dm| {
        if Arc::strong_count(&dm.regions) > 1 {
            return Err(Error::Busy("device memory"));
        }
        let mut in_use = IN_USE.lock();
        *in_use = in_use.saturating_sub(dm.memory.length());
        Ok(())
    };
    status(|| dm.destroy(free))
}

/// The range of a copy. Adapters copy in words of four bytes, so programs must too.
fn words(dm: &Dm, offset: u64, length: usize) -> Result<Region> {
    let part = dm.memory.part(offset, length as u64).map_err(|_| os(libc::EFAULT))?;
    if (offset | length as u64).is_multiple_of(4) {
        Ok(part)
    } else {
        Err(Error::Invalid("device memory is copied in words of 4 bytes"))
    }
}

unsafe extern "C" fn copy_in(dm: &Dm, offset: u64, from: *const u8, length: usize) -> c_int {
    status(|| {
        let to = words(dm, offset, length)?;
        // SAFETY: the caller passes that many bytes.
        to.write(0, unsafe { array(from, length) }).map_err(|_| Error::Unmapped)
    })
}

unsafe extern "C" fn copy_out(into: *mut u8, dm: &Dm, offset: u64, length: usize) -> c_int {
    status(|| match words(dm, offset, length)? {
        _ if length == 0 => Ok(()),
        // SAFETY: the caller passes room for that many bytes.
        from => from
            .read(0, unsafe { std::slice::from_raw_parts_mut(into, length) })
            .map_err(|_| Error::Unmapped),
    })
}

pub extern "C" fn reg_dm_mr(
    pd: Handle<Pd>,
    dm: &Dm,
    offset: u64,
    length: usize,
    flags: u32,
) -> Handle<Mr> {
    or_null(|| {
        let access = memory::access(flags)?;
        let memory = dm
            .memory
            .part(offset, length as u64)
            .ok()
            .filter(|_| access.contains(Access::ZERO_BASED));
        let memory = memory
            .ok_or(Error::Invalid("a region of device memory is zero-based, and lies within it"))?;
        memory::register(
            pd,
            std::ptr::null_mut(),
            MrAttr { memory, start: 0, access },
            Some(dm.regions.clone()),
        )
    })
}
