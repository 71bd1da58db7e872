//! Protection, thread and parent domains.

use std::ffi::c_int;
use std::sync::Arc;

use anyverbs_device::Device;
use anyverbs_transport::Domain;

use super::MaybeContext;
use crate::abi::*;
use crate::boundary::{known_bits, or_null, status};
use crate::object::{Handle, Object};

pub struct OwnPd {
    pub device: Arc<Device>,
    pub domain: Domain,
    /// A parent domain is another name for a protection domain.
    parent: bool,
}

pub type Pd = Object<ibv_pd, OwnPd>;

impl Pd {
    pub fn context(&self) -> MaybeContext {
        self.public(|c| c.context)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: MaybeContext) -> Handle<Pd> {
    or_null(|| {
        let session = context.session()?;
        let domain = session.device.create_domain(session.id)?;
        Pd::create(|_| {
            Ok((
                ibv_pd { context, handle: domain.0 },
                OwnPd { device: session.device, domain, parent: false },
            ))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Handle<Pd>) -> c_int {
    status(|| {
        pd.destroy(|pd| {
            if pd.parent {
                pd.device.count_in_domain(pd.domain, false)
            } else {
                pd.device.destroy_domain(pd.domain)
            }
        })
    })
}

/// Allocators are accepted and never called: the device has no memory that a program could place.
pub extern "C" fn alloc_parent_domain(
    context: MaybeContext,
    attributes: &ibv_parent_domain_init_attr,
) -> Handle<Pd> {
    or_null(|| {
        known_bits(attributes.comp_mask, 3, "this attribute of a parent domain")?;
        let pd = attributes.pd.get()?;
        pd.device.count_in_domain(pd.domain, true)?;
        let own = OwnPd { device: pd.device.clone(), domain: pd.domain, parent: true };
        Pd::create(|_| Ok((ibv_pd { context, handle: pd.domain.0 }, own)))
    })
}

/// A thread domain is a promise by the program, which the device need not use.
type Td = Object<ibv_td, ()>;

pub extern "C" fn alloc_td(context: MaybeContext, mask: &u32) -> Handle<Td> {
    or_null(|| {
        known_bits(*mask, 0, "this attribute of a thread domain")
            .and_then(|()| Td::create(|_| Ok((ibv_td { context }, ()))))
    })
}

pub extern "C" fn dealloc_td(td: Handle<Td>) -> c_int {
    status(|| td.destroy(|_| Ok(())))
}
