//! Protection, thread and parent domains.

use std::ffi::c_int;
use std::sync::Arc;

use anyverbs_device::{Device, Error};
use anyverbs_transport::Domain;

use super::MaybeContext;
use crate::abi::*;
use crate::boundary::{Result, known_bits, or_null, status};
use crate::object::{Handle, Object};
use crate::process::PerProcess;

pub struct OwnPd {
    pub device: Arc<Device>,
    pub domain: Domain,
    /// A parent domain is another name for this protection domain.
    named: Option<Arc<Pd>>,
    /// What takes its place in a forked child, from its first use there.
    successor: PerProcess<Option<Arc<Pd>>>,
}

pub type Pd = Object<ibv_pd, OwnPd>;

impl Pd {
    pub fn context(&self) -> MaybeContext {
        self.public(|c| c.context)
    }

    /// The domain in this process's device. A domain holds nothing by itself, so for a child that
    /// goes on with its parent's, a new one does as well.
    pub fn current(&self) -> Result<&Self> {
        if !self.device.is_inherited() {
            return Ok(self);
        }
        if let Some(named) = &self.named {
            return named.current();
        }
        let mut successor = self.successor.lock();
        let successor = match &mut *successor {
            Some(known) => known,
            none => none.insert(allocate(self.context()).and_then(take_back)?),
        };
        // SAFETY: `self` keeps its successor until the program deallocates it.
        Ok(unsafe { &*Arc::as_ptr(successor) })
    }

    fn deallocate(&self) -> Result<()> {
        if self.named.is_some() {
            return self.device.count_in_domain(self.domain, false);
        }
        match self.device.destroy_domain(self.domain) {
            Err(Error::Inherited) => {
                self.successor.lock().as_ref().map_or(Ok(()), |it| it.deallocate())
            }
            outcome => outcome,
        }
    }
}

/// The only reference to a domain that C is never given.
fn take_back(pd: Handle<Pd>) -> Result<Arc<Pd>> {
    let shared = pd.share()?;
    pd.destroy(|_| Ok(())).map(|()| shared)
}

fn allocate(context: MaybeContext) -> Result<Handle<Pd>> {
    let session = context.session()?;
    let domain = session.device.create_domain(session.id)?;
    let own = OwnPd { device: session.device, domain, named: None, successor: PerProcess::new() };
    Pd::create(|_| Ok((ibv_pd { context, handle: domain.0 }, own)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: MaybeContext) -> Handle<Pd> {
    or_null(|| allocate(context))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Handle<Pd>) -> c_int {
    status(|| pd.destroy(Pd::deallocate))
}

/// Allocators are accepted and never called: the device has no memory that a program could place.
pub extern "C" fn alloc_parent_domain(
    context: MaybeContext,
    attributes: &ibv_parent_domain_init_attr,
) -> Handle<Pd> {
    or_null(|| {
        known_bits(attributes.comp_mask, 3, "this attribute of a parent domain")?;
        let pd = attributes.pd.get()?.current()?;
        pd.device.count_in_domain(pd.domain, true)?;
        let own = OwnPd {
            device: pd.device.clone(),
            domain: pd.domain,
            named: Some(attributes.pd.share()?),
            successor: PerProcess::new(),
        };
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
