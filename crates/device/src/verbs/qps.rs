//! Queue pairs.

use anyverbs_control::Slot;
use anyverbs_transport::{
    Attributes, Capacity, Changes, Destination, Domain, Kind, PostError, Qp, Request, Sge, State,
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
    pub kind: Kind,
    /// Its protection domain.
    pub domain: Domain,
    /// Where its requests complete.
    pub send_cq: Option<CqId>,
    /// Where its receives complete.
    pub receive_cq: Option<CqId>,
    /// The shared queue that it takes its receives from.
    pub srq: Option<SrqId>,
    /// The least sizes of its queues.
    pub capacity: Capacity,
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
    fn true_capacity(&self, limits: &Limits) -> Result<Capacity, Error> {
        if self.kind == Kind::XrcReceive {
            return Err(Error::Invalid("the responding end of XRC needs an XRC domain"));
        }
        let receives = self.kind != Kind::XrcSend;
        if self.send_cq.is_none() || (receives && self.receive_cq.is_none()) {
            return Err(Error::Invalid("a QP needs completion queues"));
        }
        let (wanted, mut capacity) = (self.capacity, Capacity::default());
        let size = |what, size, most| Error::check_size(what, size, 0, most).map(|()| size);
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
fn purge(resources: &mut Resources, ties: &Bindings) {
    for cq in [ties.send_cq, ties.receive_cq].into_iter().flatten() {
        if let Some(cq) = resources.cqs.find_mut(cq) {
            cq.entries.retain(|entry| entry.qp != ties.id);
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

fn stops(changes: &Changes) -> bool {
    matches!(changes.state, Some(State::Reset | State::Error))
}

impl Engine {
    /// The part of `modify_qp` that is left when the device's limits have been checked.
    pub(crate) fn apply_changes(&mut self, id: QpId, changes: &Changes) -> Result<State, Error> {
        let Self { qps, resources, links, schedule, policy: attention, .. } = self;
        let queued = qps.table.get(id)?;
        let (qp, mut host) = queued.split(resources);
        qp.modify(changes, &mut host)?;
        resources.grants_stale = true;
        if changes.route.is_some_and(|route| route.local) {
            links.shm.request_channel(Slot::of(queued.qp.attributes().dest));
        }
        if changes.state == Some(State::Reset) {
            purge(resources, &queued.bindings);
            resources.sanitize(|sanitizer, _| sanitizer.forget(Object::Qp(id.0)));
        }
        if changes.state == Some(State::Rtr) {
            resources.witness.withdraw(queued.bindings.number);
            queued.stall = Default::default();
        }
        transmit(queued, resources, links, schedule);
        if queued.qp.is_timed() || changes.state == Some(State::Rts) {
            attention.on_post();
        }
        Ok(queued.qp.state())
    }
}

impl Device {
    /// Makes a queue pair, and returns it with its number and the true sizes of its queues.
    pub fn create_qp(&self, spec: &QpSpec) -> Result<(QpId, Qpn, Capacity), Error> {
        let capacity = spec.true_capacity(self.port().limits())?;
        let &QpSpec { owner, kind, domain, send_cq, receive_cq, srq, signal_all, .. } = spec;
        let mut held = self.enter_verb_unfailed(Verb::CreateQp)?;
        let Engine { qps, resources, schedule, .. } = &mut *held;
        if srq.and_then(|id| resources.srqs.find(id)).is_some_and(|srq| srq.xrc.is_some()) {
            return Err(Error::Invalid("an XRC shared receive queue is not attached to QPs"));
        }
        qps.table.check_room(self.port().limits().max_qp, capacity.bytes())?;
        resources.count_users([Some(domain), None], [send_cq, receive_cq], srq, true)?;
        schedule.reserve(qps.table.len() + 1);
        let queued = qps.insert(|id, number| {
            let qp = Qp::new(
                number,
                kind,
                domain,
                &capacity,
                srq.is_some(),
                signal_all,
                self.port().mtu(),
            );
            QpContext::new(
                qp,
                Bindings {
                    id,
                    number,
                    owner,
                    pd: domain,
                    send_cq,
                    receive_cq,
                    srq,
                    xrc: None,
                    xrcd: None,
                },
            )
        })?;
        resources.on_made(Object::Qp(queued.bindings.id.0));
        resources.sanitize(|it, resources| {
            it.on_new_qp(resources, &queued.qp, &queued.bindings, &capacity)
        });
        Ok((queued.bindings.id, queued.bindings.number, capacity))
    }

    /// The engine for a `modify_qp` whose values are within the device's limits.
    pub(crate) fn enter_to_modify(&self, changes: &Changes) -> Result<EngineGuard<'_>, Error> {
        let held = if stops(changes) {
            self.enter_verb(Verb::ModifyQp)?
        } else {
            self.enter_verb_unfailed(Verb::ModifyQp)?
        };
        let most = self.port().limits().max_qp_rd_atom;
        Error::check_size("max_rd_atomic", changes.reads_out.unwrap_or(0), 0, most)?;
        Error::check_size("max_dest_rd_atomic", changes.reads_in.unwrap_or(0), 0, most)?;
        Ok(held)
    }

    /// Checks a new route, for a QP whose path MTU has been `old_mtu`.
    pub(crate) fn check_route(&self, changes: &Changes, old_mtu: Mtu) -> Result<(), Error> {
        let Some(route) = changes.route else { return Ok(()) };
        let (mtu, most) = (changes.mtu.unwrap_or(old_mtu), self.port().mtu());
        if route.dest.ip().is_multicast() {
            return Err(Error::Invalid("a connection cannot lead to a multicast group"));
        }
        if !route.local && mtu > most {
            return Err(Error::PathMtu(mtu.bytes(), most.bytes()));
        }
        Ok(())
    }

    /// Sets attributes and changes state, or refuses and changes nothing.
    pub fn modify_qp(&self, id: QpId, changes: &Changes) -> Result<State, Error> {
        let mut held = self.enter_to_modify(changes)?;
        if stops(changes) {
            held.quiesce_qp(id)
        } else {
            held.send_delayed_acks()
        }
        self.check_route(changes, held.qps.table.get(id)?.qp.attributes().mtu)?;
        let state = held.apply_changes(id, changes)?;
        drop(held);
        self.check_peer(changes);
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
        let queued = engine.qps.remove(id)?;
        engine.schedule.forget(&queued);
        let (resources, ties) = (&mut engine.resources, &queued.bindings);
        resources.grants_stale = true;
        purge(resources, ties);
        resources.sanitize(|it, resources| it.on_abandoned(resources, &queued.qp, ties));
        resources.on_destroyed(Object::Qp(id.0));
        ties.owner.withdraw(&resources.contexts);
        resources.count_users(
            [Some(ties.pd), None],
            [ties.send_cq, ties.receive_cq],
            ties.srq,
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
        let mut held = self.enter_verb(Verb::PostSend)?;
        let Engine { qps, resources, links, schedule, policy: attention, .. } = &mut *held;
        let queued = qps.table.get(id)?;
        let (qp, host) = queued.split(resources);
        let mut poster =
            Poster { qp, host, links, expects_more: false, device: self, foreign_qp: None };
        let posted = post(&mut poster);
        let foreign_qp = poster.foreign_qp;
        if poster.expects_more {
            schedule.add(List::Blocked, queued);
        } else {
            transmit(queued, resources, links, schedule);
        }
        // A WRITE that was stored directly leaves the thread nothing to do, but for a probe's tally.
        if !queued.qp.is_at_rest() || resources.probe.is_some() {
            attention.on_post();
        }
        // A program that posts much and polls little need not leave its ACKs to the thread.
        held.coast();
        drop(held);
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
        let mut held = self.enter_verb(Verb::PostRecv)?;
        let Engine { qps, resources, .. } = &mut *held;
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
