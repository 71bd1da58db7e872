//! Queue pairs.

use std::time::Duration;

use anyverbs_transport::{PdId, Qp, QpAttr, QpCap, QpType, State};
use anyverbs_wire::{Mtu, Qpn};

use crate::engine::endpoint::Endpoint;
use crate::engine::event::{Event, Object};
use crate::engine::objects::async_events::Owner;
use crate::engine::objects::common::Dependencies;
use crate::engine::objects::qps::{Bindings, QpContext, QpReport};
use crate::engine::objects::table::{CqId, QpId, SrqId};
use crate::engine::schedule::List;
use crate::error::Error;
use crate::settings::limits::Limits;

/// The choices that a queue pair is made with.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// Where the QP's events go.
    pub owner: Owner,
    /// The responding end of XRC is made by [`create_xrc_qp`](crate::Device::create_xrc_qp).
    pub qp_type: QpType,
    /// The protection domain.
    pub pd: PdId,
    /// Where requests complete.
    pub send_cq: Option<CqId>,
    /// Where receives complete.
    pub receive_cq: Option<CqId>,
    /// The SRQ that receives come from.
    pub srq: Option<SrqId>,
    /// The least sizes of the queues.
    pub capacity: QpCap,
    /// Whether every request gives a completion.
    pub signal_all: bool,
    /// An earlier QP of the same thread domain. It need not exist any more.
    pub thread_domain: Option<QpId>,
}

impl QpSpec {
    /// Checks the sizes, and returns those that the queues will have.
    fn true_capacity(&self, limits: &Limits) -> Result<QpCap, Error> {
        if self.qp_type == QpType::XrcReceive {
            return Err(Error::Invalid("the responding end of XRC needs an XRC domain"));
        }
        let receives = self.qp_type != QpType::XrcSend;
        if self.send_cq.is_none() || (receives && self.receive_cq.is_none()) {
            return Err(Error::Invalid("a QP needs completion queues"));
        }
        let (wanted, mut capacity) = (self.capacity, QpCap::default());
        let size = |what, size, max| Error::check_size(what, size, 0, max).map(|()| size);
        capacity.sends = size("max_send_wr", wanted.sends, limits.max_qp_wr)?;
        capacity.send_sges = size("max_send_sge", wanted.send_sges, limits.max_sge)?.max(1);
        // An atomic write is inline data.
        capacity.inline = size("max_inline_data", wanted.inline, limits.max_inline)?
            .max(limits.max_inline.min(8));
        if receives && self.srq.is_none() {
            capacity.receives = size("max_recv_wr", wanted.receives, limits.max_qp_wr)?;
            capacity.receive_sges =
                size("max_recv_sge", wanted.receive_sges, limits.max_sge)?.max(1);
        }
        Ok(capacity)
    }
}

fn dependencies(pd: PdId, cqs: [Option<CqId>; 2], srq: Option<SrqId>) -> Dependencies {
    Dependencies { pds: [Some(pd), None], cqs, srq }
}

impl Endpoint {
    pub(crate) fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, Qpn, QpCap), Error> {
        let capacity = spec.true_capacity(&self.limits)?;
        self.check_working()?;
        let &QpSpec { owner, qp_type, pd, send_cq, receive_cq, srq, signal_all, .. } = spec;
        let (qps, resources) = (self.path.qps(), self.path.resources());
        if srq.and_then(|id| resources.srqs().find(id)).is_some_and(|srq| srq.xrc().is_some()) {
            return Err(Error::Invalid("an XRC shared receive queue is not attached to QPs"));
        }
        resources.common().lock().qp_numbers().check_room(self.limits.max_qp)?;
        qps.check_room(u32::MAX, capacity.bytes())?;
        resources.common().lock().acquire(dependencies(pd, [send_cq, receive_cq], srq))?;
        let (id, number) = self.path.insert_qp(|id, number| {
            let qp = Qp::new(number, qp_type, pd, &capacity, srq.is_some(), signal_all, self.mtu);
            QpContext::new(
                qp,
                Bindings { id, number, owner, pd, send_cq, receive_cq, srq, xrc: None, xrcd: None },
            )
        });
        self.path.emit(Event::Created(Object::Qp(id.0)));
        self.path.emit_of(id, Event::QpCreated);
        self.on_new_user([send_cq, receive_cq]);
        Ok((id, number, capacity))
    }

    /// Checks attributes against the device's limits, for a QP whose path MTU has been `old_mtu`.
    pub(super) fn check_attr(&self, attr: &QpAttr, old_mtu: Mtu) -> Result<(), Error> {
        if !attr.stops() {
            self.check_working()?;
        }
        let max = self.limits.max_qp_rd_atom;
        Error::check_size("max_rd_atomic", attr.max_rd_atomic.unwrap_or(0), 0, max)?;
        Error::check_size("max_dest_rd_atomic", attr.max_dest_rd_atomic.unwrap_or(0), 0, max)?;
        let mtu = attr.mtu.unwrap_or(old_mtu);
        match attr.route {
            Some(route) if route.dest.ip().is_multicast() => {
                Err(Error::Invalid("a connection cannot lead to a multicast group"))
            }
            Some(route) if !route.local && mtu > self.mtu => {
                Err(Error::PathMtu(mtu.bytes(), self.mtu.bytes()))
            }
            _ => Ok(()),
        }
    }

    pub fn modify_qp(&mut self, id: QpId, attr: &QpAttr) -> Result<State, Error> {
        let old_mtu = self.path.qps_mut().get(id)?.qp().attributes().mtu;
        self.check_attr(attr, old_mtu)?;
        if attr.stops() {
            self.quiesce_qp(id)
        } else {
            self.judge_earlier_packets();
            self.path.send_delayed_acks()
        }
        let state = self.path.modify(id, attr)?;
        if self.path.tracing().packets {
            self.path.emit_of(id, |qpc| Event::QpModified(qpc, attr));
        }
        // This QP's timer may have started, or that of another which has got its credit.
        if state == State::Rts || self.path.count(List::Timed) > 0 {
            self.program.on_post();
        }
        Ok(state)
    }

    pub fn connect_qp(&mut self, id: QpId, rtr: &QpAttr, rts: &QpAttr) -> Result<(), Error> {
        let qp = self.path.qps_mut().get(id)?.qp();
        let (qp_type, old_mtu) = (qp.qp_type(), qp.attributes().mtu);
        self.check_attr(rtr, old_mtu)?;
        self.check_attr(rts, old_mtu)?;
        rts.check(qp_type, State::Rtr)?;
        self.modify_qp(id, rtr).and_then(|_| self.modify_qp(id, rts)).map(drop)
    }

    pub fn query_qp(&mut self, id: QpId) -> Result<QpReport, Error> {
        Ok(QpReport::of(self.path.qps_mut().get(id)?.qp()))
    }

    pub fn destroy_qp(&mut self, id: QpId) -> Result<(), Error> {
        if !self.path.groups().of(id).is_empty() {
            return Err(Error::Busy("QP, which is attached to a multicast group,"));
        }
        self.quiesce_qp(id);
        self.path.resources_mut().release_completions(Duration::MAX);
        self.path.emit_of(id, Event::QpAbandoned);
        let qpc = self.path.remove_qp(id)?;
        self.path.emit(Event::Destroyed(Object::Qp(id.0)));
        if self.path.count(List::Timed) > 0 {
            self.program.on_post();
        }
        let Bindings { owner, pd, send_cq, receive_cq, srq, .. } = *qpc.bindings();
        self.path.resources().withdraw_events(owner);
        self.common().release(dependencies(pd, [send_cq, receive_cq], srq))
    }

    pub fn limit_shared_receives(&mut self, id: QpId, total: u64) -> Result<(), Error> {
        self.path.qps_mut().get(id).map(|qpc| qpc.qp_mut().limit_shared_receives(total))
    }
}
