//! Making and destroying queue pairs.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use anyverbs_device::{Device, Error, QpId, QpSpec, XrcQp};
use anyverbs_transport::{Capacity, Kind};
use anyverbs_wire::{Gid, Qpn};

use super::qp_ex::{self, Batch};
use super::{MaybeContext, Pd, xrc};
use crate::abi::*;
use crate::boundary::{Result, known_bits, member, or_null, status};
use crate::object::{Bracketed, Handle, Object, Unacknowledged};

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
    /// An XRC receive QP may be in another process, and is reached through this and not its id.
    pub xrc: Option<XrcQp>,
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

impl PublicQp {
    pub fn new(qp_base: ibv_qp) -> Self {
        Self { ex: ibv_qp_ex { qp_base, ..Default::default() }, ..Default::default() }
    }
}

impl OwnQp {
    pub fn new(device: Arc<Device>, id: QpId, kind: Kind, capacity: Capacity) -> Self {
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
            xrc: None,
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
    let flags = member(mask & HAS_FLAGS != 0, &wanted.create_flags);
    known_bits(flags.unwrap_or(0), 0, "this flag of a QP")?;
    let operations = member(mask & HAS_OPERATIONS != 0, &wanted.send_ops_flags);
    let (extended, known) = (operations.is_some(), qp_ex::operations(kind));
    known_bits(operations.unwrap_or(0), known, "this operation on this type of QP")?;
    // Fields that a type of QP does not use may hold anything.
    let mut base = ibv_qp {
        context,
        qp_context: wanted.qp_context,
        qp_type: kind as u32,
        ..Default::default()
    };
    if mask & if kind == Kind::XrcReceive { HAS_XRCD } else { HAS_PD } == 0 {
        return Err(Error::Invalid("a QP needs a domain"));
    }
    if kind == Kind::XrcReceive {
        let created = xrc::create_qp(context, wanted.xrcd.get()?, wanted.qp_context);
        return created.inspect(|_| wanted.cap = Capacity::default());
    }
    (base.pd, base.send_cq) = (wanted.pd, wanted.send_cq);
    base.recv_cq = member(kind != Kind::XrcSend, &wanted.recv_cq).unwrap_or_default();
    base.srq = member(kind != Kind::XrcSend, &wanted.srq).unwrap_or_default();
    let has_receive_queue = kind != Kind::XrcSend && base.srq.find().is_none();
    let capacity = Capacity {
        receives: member(has_receive_queue, &wanted.cap.receives).unwrap_or(0),
        receive_sges: member(has_receive_queue, &wanted.cap.receive_sges).unwrap_or(0),
        ..wanted.cap
    };
    let pd = wanted.pd.get()?.current()?;
    let (device, domain) = (pd.device.clone(), pd.domain);
    // The id of a queue of the parent's may be that of another queue in a forked child.
    let cqs = [&base.send_cq, &base.recv_cq].map(|cq| cq.find().map(|cq| &cq.device));
    let srq = base.srq.find().map(|srq| &srq.device);
    cqs.into_iter().chain([srq]).flatten().try_for_each(|device| device.check_process())?;
    let session = context.session()?;
    Qp::create(|token| {
        let spec = QpSpec {
            owner: session.owner(token),
            kind,
            domain,
            send_cq: base.send_cq.find().map(|cq| cq.id),
            receive_cq: base.recv_cq.find().map(|cq| cq.id),
            srq: base.srq.find().map(|srq| srq.id),
            capacity,
            signal_all: wanted.sq_sig_all != 0,
        };
        let (id, number, capacity) = device.create_qp(&spec)?;
        (base.handle, base.qp_num, wanted.cap) = (id.0, number.get(), capacity);
        let mut public = PublicQp::new(base);
        let mut own = OwnQp {
            signal_all: spec.signal_all,
            extended,
            ..OwnQp::new(device, id, kind, capacity)
        };
        if extended {
            qp_ex::extend(&mut public);
            own.batch = Bracketed::new(Batch::with_room(&capacity));
        }
        Ok((public, own))
    })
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

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(handle: Handle<Qp>) -> c_int {
    let destroy = |qp: &Qp| {
        match qp.xrc {
            Some(xrc) => qp.device.close_xrc_qp(xrc)?,
            None => qp.device.destroy_qp(qp.id)?,
        }
        qp.unacknowledged.wait(handle, "destroy_qp", "ibv_ack_async_event");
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
