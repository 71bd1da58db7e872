//! Making and destroying queue pairs.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use anyverbs_device::{Device, Error, QpId, QpSpec};
use anyverbs_transport::{Capacity, Kind};
use anyverbs_wire::{Gid, Qpn};

use super::qp_ex::{self, Batch};
use super::xrc::XrcDomain;
use super::{MaybeContext, Pd};
use crate::abi::*;
use crate::boundary::{Result, known_bits, or_null, status};
use crate::object::{Bracketed, Handle, Object, Unacknowledged, lock};

const HAS_PD: u32 = 1;
const HAS_XRCD: u32 = 1 << 1;
const HAS_FLAGS: u32 = 1 << 2;
const HAS_OPERATIONS: u32 = 1 << 6;

pub struct OwnQp {
    pub device: Arc<Device>,
    pub id: QpId,
    pub kind: Kind,
    pub capacity: Capacity,
    pub signal_all: bool,
    /// The address as the program gave it, with the fields that mean nothing here.
    pub address: Mutex<ibv_ah_attr>,
    pub unacknowledged: Unacknowledged,
    pub batch: Bracketed<Batch>,
    extended: bool,
    xrc_domain: Option<Arc<XrcDomain>>,
    /// For a handle from `ibv_open_qp`, the first one, which counts them all and gets the events.
    first: Option<Arc<Qp>>,
    handles: AtomicU32,
}

/// Later releases add functions to the end of `ibv_qp_ex`.
#[derive(Default)]
#[repr(C)]
pub struct PublicQp {
    pub ex: ibv_qp_ex,
    pub wr_flush: Option<qp_ex::Flush>,
    later: [usize; 7],
}

pub type Qp = Object<PublicQp, OwnQp>;

impl OwnQp {
    fn new(device: Arc<Device>, id: QpId, kind: Kind, capacity: Capacity) -> Self {
        Self {
            device,
            id,
            kind,
            capacity,
            signal_all: false,
            address: Mutex::default(),
            unacknowledged: Unacknowledged::default(),
            batch: Bracketed::new(Batch::default()),
            extended: false,
            xrc_domain: None,
            first: None,
            handles: AtomicU32::new(1),
        }
    }
}

/// A call on a QP, as an explanation names it.
#[cold]
pub fn call_on(qp: &Qp, call: impl std::fmt::Display) -> String {
    format!("{call} on QP {}", Qpn::new(qp.public(|c| c.ex.qp_base.qp_num)))
}

fn kind(code: u32) -> Result<Kind> {
    let kinds = [Kind::Rc, Kind::Uc, Kind::Ud, Kind::XrcSend, Kind::XrcReceive];
    kinds.into_iter().find(|&kind| kind as u32 == code).ok_or(Error::Unsupported("this type of QP"))
}

fn create(context: MaybeContext, wanted: &mut ibv_qp_init_attr_ex) -> Result<Handle<Qp>> {
    let (kind, mask) = (kind(wanted.qp_type)?, wanted.comp_mask);
    known_bits(mask, HAS_PD | HAS_XRCD | HAS_FLAGS | HAS_OPERATIONS, "this attribute of a QP")?;
    known_bits(
        if mask & HAS_FLAGS != 0 { wanted.create_flags } else { 0 },
        0,
        "this flag of a QP",
    )?;
    let extended = mask & HAS_OPERATIONS != 0;
    if extended {
        known_bits(
            wanted.send_ops_flags,
            qp_ex::operations(kind),
            "this operation on this type of QP",
        )?;
    }
    // Fields that a type of QP does not use may hold anything.
    let mut base = ibv_qp {
        context,
        qp_context: wanted.qp_context,
        qp_type: kind as u32,
        ..Default::default()
    };
    let (device, domain, xrc_domain) = match kind {
        Kind::XrcReceive if mask & HAS_XRCD != 0 => {
            let xrcd = wanted.xrcd.get()?;
            (xrcd.device.clone(), xrcd.domain, Some(Arc::clone(xrcd)))
        }
        _ if kind != Kind::XrcReceive && mask & HAS_PD != 0 => {
            (base.pd, base.send_cq) = (wanted.pd, wanted.send_cq);
            if kind != Kind::XrcSend {
                (base.recv_cq, base.srq) = (wanted.recv_cq, wanted.srq);
            }
            let pd = wanted.pd.get()?.current()?;
            (pd.device.clone(), pd.domain, None)
        }
        _ => return Err(Error::Invalid("a QP needs a domain")),
    };
    // The id of a queue of the parent's may be that of another queue in a forked child.
    let cqs = [&base.send_cq, &base.recv_cq].map(|cq| cq.find().map(|cq| &cq.device));
    let srq = base.srq.find().map(|srq| &srq.device);
    cqs.into_iter().chain([srq]).flatten().try_for_each(|device| device.check_process())?;
    let session = context.session()?;
    let handle = Qp::create(|token| {
        let spec = QpSpec {
            owner: session.owner(token),
            kind,
            domain,
            send_cq: base.send_cq.find().map(|cq| cq.id),
            receive_cq: base.recv_cq.find().map(|cq| cq.id),
            srq: base.srq.find().map(|srq| srq.id),
            capacity: wanted.cap,
            signal_all: wanted.sq_sig_all != 0,
        };
        let (id, number, capacity) = device.create_qp(&spec)?;
        (base.handle, base.qp_num, wanted.cap) = (id.0, number.get(), capacity);
        let mut public = PublicQp {
            ex: ibv_qp_ex { qp_base: base, ..Default::default() },
            ..Default::default()
        };
        let mut own = OwnQp {
            signal_all: spec.signal_all,
            extended,
            xrc_domain,
            ..OwnQp::new(device, id, kind, capacity)
        };
        if extended {
            qp_ex::extend(&mut public);
            own.batch = Bracketed::new(Batch::with_room(&capacity));
        }
        Ok((public, own))
    })?;
    if let Some(domain) = &handle.get()?.xrc_domain {
        lock(&domain.targets).insert(base.qp_num, Arc::downgrade(&handle.share()?));
    }
    Ok(handle)
}

pub extern "C" fn create_qp_ex(
    context: MaybeContext,
    attributes: &mut ibv_qp_init_attr_ex,
) -> Handle<Qp> {
    or_null(|| create(context, attributes))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: Handle<Pd>, attributes: &mut ibv_qp_init_attr) -> Handle<Qp> {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
        *attributes;
    let mut wanted = ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask: HAS_PD,
        pd,
        ..Default::default()
    };
    or_null(|| create(pd.get()?.context(), &mut wanted).inspect(|_| attributes.cap = wanted.cap))
}

pub extern "C" fn open_qp(context: MaybeContext, attributes: &ibv_qp_open_attr) -> Handle<Qp> {
    const HAS_CONTEXT: u32 = 4;
    const HAS_ALL: u32 = 15;
    or_null(|| {
        if attributes.comp_mask | HAS_CONTEXT != HAS_ALL
            || attributes.qp_type != Kind::XrcReceive as u32
        {
            return Err(Error::Invalid(
                "only the responding end of XRC can be opened, by number and domain",
            ));
        }
        let targets = lock(&attributes.xrcd.get()?.targets);
        let first = targets
            .get(&attributes.qp_num)
            .and_then(Weak::upgrade)
            .ok_or(Error::Unknown("QP in this XRC domain"))?;
        first.handles.fetch_add(1, SeqCst);
        let qp_context = if attributes.comp_mask & HAS_CONTEXT != 0 {
            attributes.qp_context
        } else {
            std::ptr::null_mut()
        };
        let qp_base = ibv_qp { context, qp_context, ..first.public(|c| c.ex.qp_base) };
        let own = OwnQp::new(first.device.clone(), first.id, first.kind, first.capacity);
        let public =
            PublicQp { ex: ibv_qp_ex { qp_base, ..Default::default() }, ..Default::default() };
        Qp::create(|_| Ok((public, OwnQp { first: Some(first), ..own })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(handle: Handle<Qp>) -> c_int {
    let destroy = |qp: &Qp| {
        let first = qp.first.as_deref().unwrap_or(qp);
        let mut targets = first.xrc_domain.as_ref().map(|domain| lock(&domain.targets));
        if first.handles.load(SeqCst) > 1 {
            first.handles.fetch_sub(1, SeqCst);
            return Ok(());
        }
        first.device.destroy_qp(first.id)?;
        if let Some(mut targets) = targets.take() {
            targets.remove(&first.public(|c| c.ex.qp_base.qp_num));
        }
        first.unacknowledged.wait(handle, "destroy_qp", "ibv_ack_async_event");
        Ok(())
    };
    status(|| handle.destroy(destroy))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: &Qp) -> Option<&Qp> {
    qp.extended.then_some(qp)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: &Qp, group: &[u8; 16], _lid: u16) -> c_int {
    status(|| qp.device.attach(qp.id, Gid(*group)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: &Qp, group: &[u8; 16], _lid: u16) -> c_int {
    status(|| qp.device.detach(qp.id, Gid(*group)))
}

/// Only a message's last bytes are promised to come last, which is less than this would claim.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: &Qp, _operation: u32, _flags: u32) -> c_int {
    0
}
