//! Queue pairs.

use anyverbs_control::Slot;
use anyverbs_transport::{
    Attributes, Destination, PdId, PostError, Qp, QpAttr, QpCap, QpType, Request, Sge, State,
};
use anyverbs_wire::{Mtu, Qpn};

use crate::device::EngineGuard;
use crate::engine::{Engine, transmit};
use crate::links::Links;
use crate::objects::{Bindings, QpContext, QpHost, Resources};
use crate::probe::Object;
use crate::schedule::List;
use crate::{CqId, Device, Error, Limits, Owner, QpId, SrqId, Verb};

/// What a queue pair is to be.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// Where its events go.
    pub owner: Owner,
    /// Its type. The responding end of XRC is made by [`Device::create_xrc_qp`].
    pub qp_type: QpType,
    /// Its protection domain.
    pub pd: PdId,
    /// Where its requests complete.
    pub send_cq: Option<CqId>,
    /// Where its receives complete.
    pub receive_cq: Option<CqId>,
    /// The shared queue that it takes its receives from.
    pub srq: Option<SrqId>,
    /// The least sizes of its queues.
    pub capacity: QpCap,
    /// Whether every request gives a completion.
    pub signal_all: bool,
}

/// A queue pair at one moment.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct QpReport {
    /// Its state.
    pub state: State,
    /// Its attributes.
    pub attributes: Attributes,
    /// Whether it is in SQD with requests still under way.
    pub draining: bool,
}

impl QpReport {
    pub(crate) fn of(qp: &Qp) -> Self {
        Self { state: qp.state(), attributes: qp.query(), draining: qp.is_draining() }
    }
}

/// Adds requests to one send queue. On the network they leave together, after the last.
pub struct Poster<'a> {
    qp: &'a mut Qp,
    host: QpHost<'a>,
    links: &'a mut Links,
    expects_more: bool,
    device: &'a Device,
    /// The destination of a datagram that is not in this fabric.
    foreign_qp: Option<Qpn>,
}

impl Poster<'_> {
    /// Adds a request.
    #[inline(always)]
    pub fn post(&mut self, request: &Request<'_>) -> Result<(), PostError> {
        self.qp.post_send(request, &mut self.host)?;
        if let Destination::Datagram { route, qp, .. } = request.destination
            && self.device.is_foreign_qp(route, qp)
        {
            self.foreign_qp = Some(qp);
        }
        if self.host.resources.probe.is_some() {
            self.host.resources.on_posted(self.qp, self.host.bindings, &{ *request });
        } else if let Some(shm) = self.links.straight(&self.qp.attributes().route) {
            self.qp.send_at_once(request, &self.host, shm);
        }
        Ok(())
    }

    /// Lets what has not left yet wait for the next post or pass.
    pub fn expect_more(&mut self) {
        self.expects_more = true;
    }

    /// Whether `request` could be added, after `before` others that could.
    pub fn check(&self, request: &Request<'_>, before: u32) -> Result<(), PostError> {
        self.qp.check_send(request, before)
    }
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

/// Takes a QP's completions out of its queues, as adapters do when it is reset or destroyed.
fn purge(resources: &mut Resources, bindings: &Bindings) {
    for cq in [bindings.send_cq, bindings.receive_cq].into_iter().flatten() {
        if let Some(cq) = resources.cqs.find_mut(cq) {
            cq.entries.retain(|entry| entry.qp != bindings.id);
        }
    }
}

#[cold]
#[inline(never)]
fn post_probed<'a>(
    qp: &mut Qp,
    mut host: QpHost<'_>,
    receives: impl Iterator<Item = (u64, &'a [Sge])>,
) -> Result<(), Error> {
    for (id, sges) in receives {
        qp.post_receive(id, sges, &mut host)?;
        host.resources.sanitize(|it, resources| it.on_receive(resources, host.bindings, id, sges));
    }
    Ok(())
}

fn stops(attr: &QpAttr) -> bool {
    matches!(attr.state, Some(State::Reset | State::Error))
}

impl Engine {
    /// The part of `modify_qp` that is left when the device's limits have been checked.
    pub(crate) fn apply_changes(&mut self, id: QpId, attr: &QpAttr) -> Result<State, Error> {
        let Self { qps, resources, links, schedule, policy, .. } = self;
        let qpc = qps.table.get(id)?;
        let (qp, mut host) = qpc.split(resources);
        qp.modify(attr, &mut host)?;
        resources.grants_stale = true;
        if attr.route.is_some_and(|route| route.local) {
            links.shm.request_channel(Slot::of(qpc.qp.attributes().dest));
        }
        if attr.state == Some(State::Reset) {
            purge(resources, &qpc.bindings);
            resources.sanitize(|sanitizer, _| sanitizer.forget(Object::Qp(id.0)));
        }
        if attr.state == Some(State::Rtr) {
            resources.witness.withdraw(qpc.bindings.number);
            qpc.stall = Default::default();
        }
        transmit(qpc, resources, links, schedule);
        if qpc.qp.is_timed() || attr.state == Some(State::Rts) {
            policy.on_post();
        }
        Ok(qpc.qp.state())
    }
}

impl Device {
    /// Makes a queue pair, and returns it with its number and the true sizes of its queues.
    pub fn create_qp(&self, spec: &QpSpec) -> Result<(QpId, Qpn, QpCap), Error> {
        let capacity = spec.true_capacity(self.port().limits())?;
        let &QpSpec { owner, qp_type: kind, pd, send_cq, receive_cq, srq, signal_all, .. } = spec;
        let mut guard = self.enter_verb_unfailed(Verb::CreateQp)?;
        let Engine { qps, resources, schedule, .. } = &mut *guard;
        if srq.and_then(|id| resources.srqs.find(id)).is_some_and(|srq| srq.xrc.is_some()) {
            return Err(Error::Invalid("an XRC shared receive queue is not attached to QPs"));
        }
        qps.table.check_room(self.port().limits().max_qp, capacity.bytes())?;
        resources.count_users([Some(pd), None], [send_cq, receive_cq], srq, true)?;
        schedule.reserve(qps.table.len() + 1);
        let qpc = qps.insert(|id, number| {
            let qp =
                Qp::new(number, kind, pd, &capacity, srq.is_some(), signal_all, self.port().mtu());
            QpContext::new(
                qp,
                Bindings { id, number, owner, pd, send_cq, receive_cq, srq, xrc: None, xrcd: None },
            )
        })?;
        resources.on_made(Object::Qp(qpc.bindings.id.0));
        resources
            .sanitize(|it, resources| it.on_new_qp(resources, &qpc.qp, &qpc.bindings, &capacity));
        Ok((qpc.bindings.id, qpc.bindings.number, capacity))
    }

    /// The engine for a `modify_qp` whose values are within the device's limits.
    pub(crate) fn enter_to_modify(&self, attr: &QpAttr) -> Result<EngineGuard<'_>, Error> {
        let guard = if stops(attr) {
            self.enter_verb(Verb::ModifyQp)?
        } else {
            self.enter_verb_unfailed(Verb::ModifyQp)?
        };
        let max = self.port().limits().max_qp_rd_atom;
        Error::check_size("max_rd_atomic", attr.max_rd_atomic.unwrap_or(0), 0, max)?;
        Error::check_size("max_dest_rd_atomic", attr.max_dest_rd_atomic.unwrap_or(0), 0, max)?;
        Ok(guard)
    }

    /// Checks a new route, for a QP whose path MTU has been `old_mtu`.
    pub(crate) fn check_route(&self, attr: &QpAttr, old_mtu: Mtu) -> Result<(), Error> {
        let Some(route) = attr.route else { return Ok(()) };
        let (mtu, max) = (attr.mtu.unwrap_or(old_mtu), self.port().mtu());
        if route.dest.ip().is_multicast() {
            return Err(Error::Invalid("a connection cannot lead to a multicast group"));
        }
        if !route.local && mtu > max {
            return Err(Error::PathMtu(mtu.bytes(), max.bytes()));
        }
        Ok(())
    }

    /// Sets attributes and changes state, or refuses and changes nothing.
    pub fn modify_qp(&self, id: QpId, attr: &QpAttr) -> Result<State, Error> {
        let mut guard = self.enter_to_modify(attr)?;
        if stops(attr) {
            guard.quiesce_qp(id)
        } else {
            guard.send_delayed_acks()
        }
        self.check_route(attr, guard.qps.table.get(id)?.qp.attributes().mtu)?;
        let state = guard.apply_changes(id, attr)?;
        drop(guard);
        self.check_peer(attr);
        Ok(state)
    }

    /// A queue pair's state and attributes.
    pub fn query_qp(&self, id: QpId) -> Result<QpReport, Error> {
        let mut engine = self.enter_verb(Verb::QueryQp)?;
        Ok(QpReport::of(&engine.qps.table.get(id)?.qp))
    }

    /// A queue pair's state. This is no verb, and no fault strikes it.
    pub fn state_of(&self, id: QpId) -> Result<State, Error> {
        Ok(self.lock()?.qps.table.get(id)?.qp.state())
    }

    /// Destroys a queue pair. Its work ends without completions, and its queued events go too.
    pub fn destroy_qp(&self, id: QpId) -> Result<(), Error> {
        if self.lock()?.awaits_channel() {
            self.shared.linger();
        }
        let mut engine = self.enter_verb(Verb::DestroyQp)?;
        if !engine.qps.groups.of(id).is_empty() {
            return Err(Error::Busy("QP, which is attached to a multicast group,"));
        }
        engine.quiesce_qp(id);
        let qpc = engine.qps.remove(id)?;
        engine.schedule.forget(&qpc);
        let (resources, bindings) = (&mut engine.resources, &qpc.bindings);
        resources.grants_stale = true;
        purge(resources, bindings);
        resources.sanitize(|it, resources| it.on_abandoned(resources, &qpc.qp, bindings));
        resources.on_destroyed(Object::Qp(id.0));
        bindings.owner.withdraw(&resources.contexts);
        resources.count_users(
            [Some(bindings.pd), None],
            [bindings.send_cq, bindings.receive_cq],
            bindings.srq,
            false,
        )
    }

    /// Lets `post` add requests, and sends those that it did add, however it ends, unless it expects more.
    #[inline(always)]
    pub fn post_sends(
        &self,
        id: QpId,
        post: impl FnOnce(&mut Poster<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut guard = self.enter_verb(Verb::PostSend)?;
        let Engine { qps, resources, links, schedule, policy, .. } = &mut *guard;
        let qpc = qps.table.get(id)?;
        let (qp, host) = qpc.split(resources);
        let mut poster =
            Poster { qp, host, links, expects_more: false, device: self, foreign_qp: None };
        let posted = post(&mut poster);
        let foreign_qp = poster.foreign_qp;
        if poster.expects_more {
            schedule.add(List::Blocked, qpc);
        } else {
            transmit(qpc, resources, links, schedule);
        }
        // A WRITE that was stored directly leaves the thread nothing to do, but for a probe's tally.
        if !qpc.qp.is_idle() || resources.probe.is_some() {
            policy.on_post();
        }
        // A program that posts much and polls little need not leave its ACKs to the thread.
        guard.coast();
        drop(guard);
        if let Some(qp) = foreign_qp {
            self.report_foreign_qp(qp);
        }
        posted
    }

    /// Posts receives until one is refused.
    #[inline(always)]
    pub fn post_receives<'a>(
        &self,
        id: QpId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        let mut guard = self.enter_verb(Verb::PostRecv)?;
        let Engine { qps, resources, .. } = &mut *guard;
        let (qp, mut host) = qps.table.get(id)?.split(resources);
        if host.resources.probe.is_some() {
            return post_probed(qp, host, receives);
        }
        for (id, sges) in receives {
            qp.post_receive(id, sges, &mut host)?;
        }
        Ok(())
    }
}
