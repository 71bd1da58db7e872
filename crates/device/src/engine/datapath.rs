//! The queue pairs with their links: letting them send, and changing their state.

use std::time::Duration;

use anyverbs_control::stats_page::ProcessFlag;
use anyverbs_control::{Slot, Traffic};
use anyverbs_transport::{Blocked, QpAttr, Route, State};

use crate::engine::event::{Event, Tracer};
use crate::engine::links::transmit::Links;
use crate::engine::objects::async_events::EventKind;
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::groups::Groups;
use crate::engine::objects::host::with_host;
use crate::engine::objects::qps::{Bindings, QpContext, Qps};
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::QpId;
use crate::engine::pending_acks::PendingAcks;
use crate::engine::policy::budget::Budgets;
use crate::engine::schedule::{List, Schedule};
use crate::error::Error;

/// QPs that one pass of the program's finds waiting for a full ring, before it moves on.
const MAX_REFUSED: u32 = 8;

/// What a QP needs in order to send.
pub(crate) struct Output {
    pub links: Links,
    pub schedule: Schedule,
    pub budgets: Budgets,
    pub pending_acks: PendingAcks,
}

/// The parts are borrowed separately, so that one QP can be worked on with all the others at hand.
pub(crate) struct Datapath {
    pub qps: Qps,
    pub groups: Groups,
    pub resources: Resources,
    pub output: Output,
    pub tracer: Tracer,
}

impl Output {
    /// Lets a queue pair send, and puts it on the lists that it then needs.
    #[inline(always)]
    pub fn transmit(&mut self, qpc: &mut QpContext, resources: &mut Resources) {
        if qpc.local_peer().is_none() {
            self.transmit_within_budget(qpc, resources, false);
        } else {
            self.transmit_locally(qpc, resources);
        }
        if qpc.qp.is_timed() {
            self.schedule.add(List::Timed, qpc);
        }
    }

    #[inline(never)]
    fn send(
        &mut self,
        qpc: &mut QpContext,
        resources: &mut Resources,
        credit: Option<u32>,
    ) -> Result<(), Blocked> {
        self.links.start_turn(credit);
        if resources.chaos.is_some() {
            self.choose_what_waits(qpc, resources);
        }
        let (qp, mut host) = with_host(qpc, resources);
        qp.transmit(&mut host, &mut self.links)
            .inspect_err(|&blocked| self.on_blocked(qpc, blocked))
    }

    #[cold]
    fn choose_what_waits(&mut self, qpc: &mut QpContext, resources: &mut Resources) {
        let (Some(chaos), (_, Some(tap))) = (resources.chaos(), self.links.split()) else { return };
        // An ACK that waits must outlive this process, so it waits only if it can be recorded.
        if !self.pending_acks.record_if_pending(qpc) {
            chaos.release_responses(Some(qpc.bindings.id));
        }
        tap.hold(chaos.begin_turn(qpc.bindings.id, &qpc.qp));
    }

    #[inline(never)]
    fn transmit_locally(&mut self, qpc: &mut QpContext, resources: &mut Resources) {
        self.links.start_turn(None);
        let sent = match self.links.rings_only() {
            Some(mut rings) => {
                let (qp, mut host) = with_host(qpc, resources);
                qp.transmit(&mut host, &mut rings)
                    .inspect_err(|&blocked| self.on_blocked(qpc, blocked))
            }
            None => self.send(qpc, resources, None),
        };
        if sent.is_err() || qpc.response_blocked {
            self.set_response_blocked(qpc, qpc.qp.has_pending_response());
        }
    }

    #[cold]
    fn on_blocked(&mut self, qpc: &mut QpContext, blocked: Blocked) {
        if blocked == Blocked::Room {
            self.schedule.add(List::Blocked, qpc);
            self.pending_acks.record_if_pending(qpc);
        }
    }

    /// Tells a local requester whether its response waits for room, which is no reason for it to time out.
    #[cold]
    fn set_response_blocked(&mut self, qpc: &mut QpContext, blocked: bool) {
        if std::mem::replace(&mut qpc.response_blocked, blocked) != blocked {
            self.links.shm.set_response_blocked(qpc.qp.attributes().dest, blocked);
        }
    }

    #[inline(never)]
    fn transmit_within_budget(
        &mut self,
        qpc: &mut QpContext,
        resources: &mut Resources,
        is_its_turn: bool,
    ) {
        self.update_charge(qpc);
        if qpc.qp.has_output() {
            let sent = self.send(qpc, resources, self.budgets.credit(&qpc.charge, is_its_turn));
            self.update_charge(qpc);
            if sent == Err(Blocked::Credit) {
                self.budgets.wait(qpc.bindings.id, &mut qpc.charge);
            }
        }
    }

    /// Brings up to date what a QP has in flight on the network.
    fn update_charge(&mut self, qpc: &mut QpContext) {
        let attributes = qpc.qp.attributes();
        if qpc.qp.qp_type().is_reliable()
            && !attributes.route.local
            && !attributes.route.is_misaddressed
        {
            // A flush, or a new first PSN, moves the flight as an acknowledgement would, but is no sign of the
            // receiver's life.
            if !matches!(qpc.qp.state(), State::Rts | State::Sqd) {
                return self.budgets.forget(qpc.bindings.id, &mut qpc.charge);
            }
            let peer = (attributes.route.dest, Slot::of(attributes.dest));
            self.budgets.update(&mut qpc.charge, peer, qpc.qp.flight());
        }
    }

    /// Withdraws what a QP's connection has left with the links, before the QP is reset, rerouted or
    /// destroyed.
    fn end_connection(&mut self, qpc: &mut QpContext) {
        self.budgets.forget(qpc.bindings.id, &mut qpc.charge);
        self.set_response_blocked(qpc, false);
    }
}

impl Datapath {
    #[cold]
    pub fn emit(&mut self, event: Event<'_>) {
        self.tracer.emit(&self.resources, event);
    }

    /// Lets the QPs send that have received a packet. With `may_delay_acks`, a lone ACK for the network
    /// waits for the next pass, so that it can travel with the program's reply.
    #[inline(always)]
    pub fn transmit_ready(&mut self, may_delay_acks: bool) {
        let Self { qps, resources, output, .. } = self;
        while let Some(qpc) = output.schedule.take(List::Ready, qps) {
            if may_delay_acks
                && qpc.local_peer().is_none()
                && qpc.qp.has_only_an_ack()
                && output.pending_acks.record_if_pending(qpc)
            {
                output.schedule.add(List::AckPending, qpc);
            } else {
                output.transmit(qpc, resources);
            }
        }
        self.serve_budgets();
    }

    pub fn send_delayed_acks(&mut self) {
        while let Some(qpc) = self.output.schedule.take(List::AckPending, &mut self.qps) {
            self.output.transmit(qpc, &mut self.resources);
        }
        self.serve_budgets();
        self.send_batch();
    }

    /// Lets the QPs send whose turn at a budget has come.
    #[inline(always)]
    pub fn serve_budgets(&mut self) {
        while self.output.budgets.has_waiters()
            && let Some(id) = self.output.budgets.next_turn()
        {
            self.take_turn(id);
        }
    }

    #[inline(never)]
    pub fn take_turn(&mut self, id: QpId) {
        let Some(qpc) = self.qps.find_mut(id) else { return };
        qpc.charge.on_turn();
        self.output.transmit_within_budget(qpc, &mut self.resources, true);
        if qpc.qp.is_timed() {
            self.output.schedule.add(List::Timed, qpc);
        }
    }

    /// Acts on the QPs' timers that have expired, and returns the earliest deadline.
    pub fn run_timers(&mut self, now: Duration) -> Option<Duration> {
        let mut earliest = self.sweep_timed(now);
        // A QP that times out gives its credit to others, whose timers then need their deadlines too.
        let sent = self.output.links.frames_sent();
        self.serve_budgets();
        if self.output.links.frames_sent() != sent {
            earliest = self.sweep_timed(now);
        }
        earliest
    }

    fn sweep_timed(&mut self, now: Duration) -> Option<Duration> {
        let Self { qps, resources, output, .. } = self;
        let mut earliest = None;
        for _ in 0..output.schedule.len(List::Timed) {
            let Some(qpc) = output.schedule.take(List::Timed, qps) else { break };
            let (peer, number, dest) =
                (qpc.local_peer(), qpc.bindings.number, qpc.qp.attributes().dest);
            let mut recorded = None;
            let is_behind = |lag: &mut _| {
                let Some(peer) = peer else { return false };
                // The peer may have been stopped between executing the request and answering it. What is in
                // the ring comes first.
                if !output.links.shm.has_unread(peer) {
                    let mut acks = output.pending_acks.take_from_peer(peer, number);
                    recorded = acks.next().map(|oldest| std::iter::once(oldest).chain(acks));
                }
                recorded.is_some() || output.links.shm.is_behind(dest, number, lag)
            };
            let (qp, mut host) = with_host(qpc, resources);
            let has_acted = qp.tick(now, is_behind, &mut host);
            for ack in recorded.into_iter().flatten() {
                // The ACK is dropped as stale if the peer has sent it after all.
                let _ = qp.receive(&ack.packet(), &mut host);
            }
            if has_acted || !qp.is_timed() {
                output.transmit(qpc, resources);
            } else {
                output.schedule.add(List::Timed, qpc);
            }
            let counters = &resources.counters;
            counters.add(Traffic::Retries, qpc.qp.take_resends().into());
            counters.add(Traffic::RnrNaks, qpc.qp.take_rnr_naks().into());
            let loses = |slot: Slot| counters.stats_page.has_flag(ProcessFlag::Lossy, slot.0);
            let is_lossy = peer.is_none_or(|peer| loses(peer) || loses(counters.slot));
            earliest = earliest.into_iter().chain(qpc.qp.deadline(now, is_lossy)).min();
        }
        earliest
    }

    /// A completion leaves its CQ, and the observer or `--chaos` wants to know.
    pub fn on_polled(&mut self, entry: &Cqe) {
        if let Some(chaos) = self.resources.chaos() {
            chaos.on_polled(entry.qp, entry.completion.opcode);
        }
        if let Some(qpc) = self.qps.find(entry.qp) {
            self.tracer.emit(&self.resources, Event::Polled(qpc, entry));
        }
    }

    /// Gives the blocked queue pairs a turn, and says whether any used it. Unless `all` must have
    /// one, the effort spent on full rings is bounded.
    #[inline(never)]
    pub fn retry_blocked(&mut self, all: bool) -> bool {
        let Self { qps, resources, output, .. } = self;
        let (before, mut refused) = (output.links.frames_sent(), 0);
        output.links.shm.retry_all(true);
        for _ in 0..output.schedule.len(List::Blocked) {
            let Some(qpc) = output.schedule.take(List::Blocked, qps) else { break };
            if qpc.local_peer().is_some() && output.links.shm.is_full(qpc.qp.attributes().dest) {
                output.schedule.add(List::Blocked, qpc);
                // Rotating the list a little at each pass still brings every QP to the front.
                refused += 1;
                if refused == MAX_REFUSED && !all {
                    break;
                }
            } else {
                output.transmit(qpc, resources);
            }
        }
        let none_left = output.schedule.len(List::Blocked) == 0;
        if none_left {
            output.links.shm.retry_all(false);
        }
        output.links.frames_sent() != before || none_left
    }

    /// Sends the batch of UDP packets, and then erases the records of the ACKs that have left.
    #[inline(always)]
    pub fn send_batch(&mut self) {
        if !self.output.links.is_plain() {
            self.finish_output();
        } else if self.output.pending_acks.any() {
            self.output.pending_acks.erase_sent(&mut self.qps);
        }
    }

    #[inline(never)]
    fn finish_output(&mut self) {
        let Self { qps, resources, output, tracer, .. } = self;
        if output.links.udp.send_batch() && output.pending_acks.any() {
            output.pending_acks.erase_sent(qps);
        }
        output
            .links
            .take_sent(|header, length| tracer.emit(resources, Event::Sent(header, length)));
        while let Some(error) = output.links.take_error() {
            tracer.emit(resources, Event::LinkFailed(&error));
        }
    }

    /// Sets a QP's attributes, which must be within the device's limits, and changes its state.
    pub fn modify(&mut self, id: QpId, attr: &QpAttr) -> Result<State, Error> {
        let Self { qps, resources, output, tracer, .. } = self;
        let qpc = qps.get(id)?;
        attr.check(qpc.qp.qp_type(), qpc.qp.state())?;
        let peer = Slot::of(attr.dest.unwrap_or(qpc.qp.attributes().dest));
        let attr =
            &QpAttr { route: attr.route.map(|it| check_route(it, peer, resources)), ..*attr };
        if attr.state == Some(State::Reset) || attr.route.is_some() {
            output.end_connection(qpc);
        }
        let (qp, mut host) = with_host(qpc, resources);
        let modified = qp.modify(attr, &mut host);
        if modified.is_ok() {
            resources.deferred.revoke_grants();
            if attr.route.is_some() && qpc.local_peer().is_some() {
                output
                    .links
                    .shm
                    .request_channel(resources.counters.endpoint_of(qpc.qp.attributes().dest));
            }
            match attr.state {
                Some(State::Reset) => {
                    purge_completions(resources, &qpc.bindings);
                    tracer.emit(resources, Event::QpReset(id));
                }
                Some(State::Rtr) => resources.errors.drop_records().withdraw(qpc.bindings.number),
                _ => {}
            }
        }
        output.transmit(qpc, resources);
        let state = qpc.qp.state();
        self.serve_budgets();
        Ok(modified.map(|()| state)?)
    }

    /// Moves a QP to the error state, which flushes its work. `event` is raised first.
    pub fn move_to_error(&mut self, id: QpId, event: Option<EventKind>) {
        let Some(qpc) = self.qps.find_mut(id) else { return };
        if let Some(kind) = event {
            self.resources.raise_on_qp(&qpc.bindings, kind);
        }
        let (qp, mut host) = with_host(qpc, &mut self.resources);
        qp.move_to_error(&mut host);
        if !qp.has_pending_response() {
            self.output.set_response_blocked(qpc, false);
        }
    }

    /// Removes a QP with its completions. Its work ends without any more.
    pub fn remove_qp(&mut self, id: QpId) -> Result<Box<QpContext>, Error> {
        let mut qpc = self.qps.remove(id, &self.resources.common)?;
        self.output.schedule.forget(&qpc);
        self.output.end_connection(&mut qpc);
        purge_completions(&mut self.resources, &qpc.bindings);
        self.resources.deferred.revoke_grants();
        self.serve_budgets();
        Ok(qpc)
    }
}

/// Shared memory leads to a QP by its number alone, where a network would also need its device's address.
fn check_route(route: Route, peer: Slot, resources: &Resources) -> Route {
    let is_misaddressed = route.local
        && route.lid.is_none()
        && !resources.counters.stats_page.has_address(peer.0, route.dest);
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
