//! An endpoint's queues with their links. This file changes a QP's state; `work` posts and polls, `transmit` gives
//! QPs their turns to send, `output` lets one send, and `delivery` hands them their packets.

mod delivery;
mod output;
mod transmit;
pub mod work;

use std::time::Duration;

use anyverbs_control::Slot;
use anyverbs_transport::{Qp, QpAttr, Route, State};
use anyverbs_wire::Qpn;

use crate::engine::event::{Event, Snapshot, Tracer, Tracing};
use crate::engine::links::transmit::Links;
use crate::engine::objects::async_events::EventKind;
use crate::engine::objects::groups::Groups;
use crate::engine::objects::host::{QpHost, with_host};
use crate::engine::objects::qps::{Bindings, QpContext, Qps};
use crate::engine::objects::resources::Resources;
use crate::engine::objects::siblings::SiblingMessage;
use crate::engine::objects::table::{CqId, QpId};
use crate::engine::pending_acks::PendingAcks;
use crate::engine::policy::budget::Budgets;
use crate::engine::schedule::{List, Schedule};
use crate::error::Error;

/// The fields keep their order, for the sake of [`Queues::resources`].
#[repr(C)]
pub(crate) struct Datapath {
    queues: Queues,
    links: Links,
}

/// All that a packet may touch while its link is busy with receiving it.
#[repr(C)]
struct Queues {
    /// This comes first in the whole endpoint, so the data path has one register for both their addresses.
    resources: Resources,
    qps: Qps,
    groups: Groups,
    output: Output,
    tracer: Tracer,
}

/// What decides when a QP sends.
struct Output {
    schedule: Schedule,
    budgets: Budgets,
    pending_acks: PendingAcks,
}

impl Datapath {
    pub fn new(
        resources: Resources,
        links: Links,
        pending_acks: PendingAcks,
        tracer: Tracer,
    ) -> Self {
        let (qps, budgets) =
            (Qps::new(resources.counters().endpoint), Budgets::new(links.udp().window()));
        let output = Output { schedule: Schedule::default(), budgets, pending_acks };
        Self { queues: Queues { qps, groups: Groups::default(), resources, output, tracer }, links }
    }

    #[inline(always)]
    pub fn qps(&self) -> &Qps {
        &self.queues.qps
    }

    pub fn qps_mut(&mut self) -> &mut Qps {
        &mut self.queues.qps
    }

    pub fn groups(&self) -> &Groups {
        &self.queues.groups
    }

    pub fn groups_mut(&mut self) -> &mut Groups {
        &mut self.queues.groups
    }

    #[inline(always)]
    pub fn resources(&self) -> &Resources {
        &self.queues.resources
    }

    #[inline(always)]
    pub fn resources_mut(&mut self) -> &mut Resources {
        &mut self.queues.resources
    }

    #[inline(always)]
    pub fn links(&self) -> &Links {
        &self.links
    }

    #[inline(always)]
    pub fn links_mut(&mut self) -> &mut Links {
        &mut self.links
    }

    #[inline(always)]
    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot { qps: self.qps(), resources: self.resources(), tap: self.links.tap() }
    }

    /// How many QPs are on a list.
    #[inline(always)]
    pub fn count(&self, list: List) -> usize {
        self.queues.output.schedule.len(list)
    }

    /// Whether a QP waits for its turn at a budget.
    pub fn awaits_credit(&self) -> bool {
        self.queues.output.budgets.has_waiters()
    }

    /// The program's own event loop watches the sockets from now on.
    pub fn on_take_over(&mut self) {
        self.links.udp_mut().set_watched();
        self.queues.output.pending_acks.forgo_watch_for_sends();
    }

    /// The events of the data path that the observer wants.
    pub fn tracing(&self) -> &Tracing {
        self.queues.tracer.wants()
    }

    #[cold]
    pub fn emit(&mut self, event: Event<'_>) {
        self.queues.tracer.emit(&self.queues.resources, event);
    }

    /// Emits an event of a QP, if that exists.
    pub fn emit_of<'a>(&'a mut self, id: QpId, event: impl FnOnce(&'a QpContext) -> Event<'a>) {
        let Queues { qps, resources, tracer, .. } = &mut self.queues;
        if let Some(qpc) = qps.find(id) {
            tracer.emit(resources, event(qpc));
        }
    }

    pub fn on_deregistered(&mut self, key: u32) {
        let Queues { qps, resources, tracer, .. } = &mut self.queues;
        tracer.emit(resources, Event::Deregistered(key, qps));
    }

    /// Tells the observer of the work that has failed.
    pub fn report_failures(&mut self) {
        let Queues { qps, resources, tracer, .. } = &mut self.queues;
        for record in resources.errors_mut().take_records() {
            let qp = qps.find(record.qp).map(|qpc| qpc.qp());
            tracer.emit(resources, Event::Failed(qp, &record, self.links.tap()));
        }
    }

    /// Whether there may be packets to send, records to erase or deferred work to do.
    #[inline(always)]
    pub fn has_deferred_work(&self) -> bool {
        let Queues { resources, output, .. } = &self.queues;
        // Without short circuits this is one branch.
        !self.links.is_plain() | output.pending_acks.any() | resources.deferred().any()
    }

    /// Whether the end of a call may have any of that, or anyone to tell.
    #[inline(always)]
    pub fn has_unfinished_call(&self) -> bool {
        let Queues { resources, tracer, .. } = &self.queues;
        self.has_deferred_work() | resources.siblings().has_addressed() | tracer.has_emitted()
    }

    /// Ends a call. Returns a bit for each endpoint that it has sent a message, and whether it has had events.
    pub fn take_follow_up(&mut self) -> (u8, bool) {
        (self.queues.resources.siblings_mut().take_addressed(), self.queues.tracer.take_emitted())
    }

    /// Acts on what other endpoints have sent, and returns the CQs of theirs that have overflowed.
    pub fn take_messages(&mut self) -> Vec<CqId> {
        let (Queues { qps, resources, .. }, mut overflowed) = (&mut self.queues, Vec::new());
        for message in resources.siblings_mut().take_messages() {
            match message {
                SiblingMessage::Completed(cq, entry) => resources.complete(cq, entry),
                SiblingMessage::Purge(cq, qp) => resources.purge(cq, qp),
                SiblingMessage::Polled(qp, count) => {
                    qps.free_sends_late(qp, count, resources.siblings_mut())
                }
                SiblingMessage::Overrun(cq) => overflowed.push(cq),
            }
        }
        overflowed
    }

    /// A QP's state machine, and the host to call it with.
    pub fn with_host(&mut self, id: QpId) -> Option<(&mut Qp, QpHost<'_>)> {
        Some(with_host(self.queues.qps.find_mut(id)?, &mut self.queues.resources))
    }

    /// Adds a QP under the device's next free number.
    pub fn insert_qp(&mut self, make: impl FnOnce(QpId, Qpn) -> QpContext) -> (QpId, Qpn) {
        let Queues { qps, resources, output, .. } = &mut self.queues;
        output.schedule.reserve(qps.len() + 1);
        qps.insert((resources.common(), resources.counters()), make)
    }

    /// Sets a QP's attributes, which must be within the device's limits, and changes its state.
    pub fn modify(&mut self, id: QpId, attr: &QpAttr) -> Result<State, Error> {
        let Self { queues: Queues { qps, resources, output, tracer, .. }, links } = self;
        let qpc = qps.get(id)?;
        attr.check(qpc.qp().qp_type(), qpc.qp().state())?;
        let peer = Slot::of(attr.dest.unwrap_or(qpc.qp().attributes().dest));
        let attr =
            &QpAttr { route: attr.route.map(|it| check_route(it, peer, resources)), ..*attr };
        if attr.state == Some(State::Reset) || attr.route.is_some() {
            output.end_connection(qpc, links);
        }
        let (qp, mut host) = with_host(qpc, resources);
        let modified = qp.modify(attr, &mut host);
        if modified.is_ok() {
            resources.deferred_mut().revoke_grants();
            qpc.locate_peer(resources.counters());
            if attr.route.is_some() && qpc.local_peer().is_some() {
                let peer = resources.counters().endpoint_of(qpc.qp().attributes().dest);
                links.shm_mut().request_channel(peer);
            }
            match attr.state {
                Some(State::Reset) => {
                    purge_completions(resources, qpc.bindings());
                    tracer.emit(resources, Event::QpReset(id));
                }
                Some(State::Rtr) => {
                    resources.errors().drop_records().withdraw(qpc.bindings().number)
                }
                _ => {}
            }
        }
        output.transmit(qpc, resources, links);
        let state = qpc.qp().state();
        self.serve_budgets();
        Ok(modified.map(|()| state)?)
    }

    /// Moves a QP to the error state, which flushes its work. `event` is raised first.
    pub fn move_to_error(&mut self, id: QpId, event: Option<EventKind>) {
        let Queues { qps, resources, .. } = &mut self.queues;
        let Some(qpc) = qps.find_mut(id) else { return };
        if let Some(kind) = event {
            resources.raise_on_qp(qpc.bindings(), kind);
        }
        let (qp, mut host) = with_host(qpc, resources);
        qp.move_to_error(&mut host);
        if !qp.has_pending_response() {
            Output::set_response_blocked(qpc, &self.links, false);
        }
    }

    /// Removes a QP with its completions. Its work ends without any more.
    pub fn remove_qp(&mut self, id: QpId) -> Result<Box<QpContext>, Error> {
        let Queues { qps, resources, output, .. } = &mut self.queues;
        let mut qpc = qps.remove(id, resources.common())?;
        output.schedule.forget(&qpc);
        output.end_connection(&mut qpc, &self.links);
        purge_completions(resources, qpc.bindings());
        resources.deferred_mut().revoke_grants();
        self.serve_budgets();
        Ok(qpc)
    }

    /// Removes the proxy of another process's XRC receive QP, which is on no list and has no CQ of its own.
    pub fn remove_proxy(&mut self, id: QpId) -> bool {
        self.queues.qps.remove(id, self.queues.resources.common()).is_ok()
    }
}

/// Shared memory leads to a QP by its number alone, where a network would also need its device's address.
fn check_route(route: Route, peer: Slot, resources: &Resources) -> Route {
    let is_misaddressed = route.local
        && route.lid.is_none()
        && !resources.counters().stats_page.has_address(peer.0, route.dest);
    Route { is_misaddressed, local: route.local && !is_misaddressed, ..route }
}

fn purge_completions(resources: &mut Resources, bindings: &Bindings) {
    resources.release_completions(Duration::MAX);
    if let Some(chaos) = resources.chaos() {
        chaos.forget(bindings.id);
    }
    for cq in [bindings.send_cq, bindings.receive_cq].into_iter().flatten() {
        resources.purge(cq, bindings.id);
    }
}
