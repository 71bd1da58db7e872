//! XRC domains.

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use anyverbs_device::{Device, Error};
use anyverbs_transport::Domain;

use super::MaybeContext;
use super::qp::Qp;
pub use super::qp::open_qp;
use crate::abi::*;
use crate::boundary::{Result, or_null, os, status};
use crate::object::{Handle, Object};
use crate::process::PerProcess;

/// An XRC domain. It reaches as far as this process.
pub struct XrcDomain {
    pub device: Arc<Device>,
    pub domain: Domain,
    /// Its responding QPs by number, for `ibv_open_qp`.
    pub targets: Mutex<HashMap<u32, Weak<Qp>>>,
    /// Keeps the inode that names it from being used again.
    _file: Option<OwnedFd>,
}

pub type Xrcd = Object<ibv_xrcd, Arc<XrcDomain>>;

/// The XRC domains that have a file, by its device and inode, with how often each is open.
type Named = HashMap<(u64, u64), (Arc<XrcDomain>, u32)>;
static NAMED: PerProcess<Named> = PerProcess::new();

fn find_or_create(context: MaybeContext, fd: c_int, flags: c_int) -> Result<Arc<XrcDomain>> {
    let session = context.session()?;
    let create = |file| {
        let domain = session.device.create_domain(session.id)?;
        Ok(Arc::new(XrcDomain {
            device: session.device.clone(),
            domain,
            targets: Mutex::default(),
            _file: file,
        }))
    };
    let (may_create, must_create) = (flags & libc::O_CREAT != 0, flags & libc::O_EXCL != 0);
    if fd < 0 {
        return if may_create { create(None) } else { Err(os(libc::EINVAL)) };
    }
    // SAFETY: the descriptor is the caller's for the length of the call.
    let file = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?;
    let inode = rustix::fs::fstat(&file)
        .map(|stat| (stat.st_dev, stat.st_ino))
        .map_err(std::io::Error::from)?;
    let mut named = NAMED.lock();
    match named.get_mut(&inode) {
        Some(_) if must_create => Err(Error::Invalid("the file has an XRC domain already")),
        Some((domain, opened)) => {
            *opened += 1;
            Ok(domain.clone())
        }
        None if may_create => {
            create(Some(file)).inspect(|domain| drop(named.insert(inode, (domain.clone(), 1))))
        }
        None => Err(os(libc::EAGAIN)),
    }
}

pub extern "C" fn open_xrcd(
    context: MaybeContext,
    attributes: &ibv_xrcd_init_attr,
) -> Handle<Xrcd> {
    const FD_AND_FLAGS: u32 = 3;
    or_null(|| {
        if attributes.comp_mask != FD_AND_FLAGS {
            return Err(Error::Invalid("an XRC domain takes a descriptor and flags"));
        }
        Xrcd::create(|_| {
            Ok((ibv_xrcd { context }, find_or_create(context, attributes.fd, attributes.oflags)?))
        })
    })
}

pub extern "C" fn close_xrcd(xrcd: Handle<Xrcd>) -> c_int {
    let close = |xrcd: &Xrcd| {
        let mut named = NAMED.lock();
        match named.values_mut().find(|(domain, _)| Arc::ptr_eq(domain, xrcd)) {
            Some((_, opened @ 2..)) => *opened -= 1,
            _ => {
                xrcd.device.destroy_domain(xrcd.domain)?;
                named.retain(|_, (domain, _)| !Arc::ptr_eq(domain, xrcd));
            }
        }
        Ok(())
    };
    status(|| xrcd.destroy(close))
}
