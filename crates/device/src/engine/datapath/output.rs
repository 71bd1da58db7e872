//! Letting one queue pair send: on its ring, or within its budget on the network.

use anyverbs_control::Slot;
use anyverbs_transport::{Blocked, State};

use crate::engine::datapath::Output;
use crate::engine::links::transmit::Links;
use crate::engine::objects::host::with_host;
use crate::engine::objects::qps::QpContext;
use crate::engine::objects::resources::Resources;
use crate::engine::schedule::List;

impl Output {
    /// Lets a queue pair send, and puts it on the lists that it then needs.
    #[inline(never)]
    pub fn transmit(&mut self, qpc: &mut QpContext, resources: &mut Resources, links: &mut Links) {
        if qpc.local_peer().is_none() {
            self.transmit_within_budget(qpc, resources, links, false);
        } else {
            self.transmit_locally(qpc, resources, links);
        }
        self.watch_timer(qpc);
    }

    #[inline(always)]
    pub fn watch_timer(&mut self, qpc: &mut QpContext) {
        if qpc.qp().is_timed() {
            self.schedule.add(List::Timed, qpc);
        }
    }

    #[inline(never)]
    fn send(
        &mut self,
        qpc: &mut QpContext,
        resources: &mut Resources,
        links: &mut Links,
        credit: Option<u32>,
    ) -> Result<(), Blocked> {
        links.start_turn(credit);
        if resources.has_chaos() {
            self.choose_what_waits(qpc, resources, links);
        }
        let (qp, mut host) = with_host(qpc, resources);
        qp.transmit(&mut host, links).inspect_err(|&blocked| self.on_blocked(qpc, blocked))
    }

    #[cold]
    fn choose_what_waits(
        &mut self,
        qpc: &mut QpContext,
        resources: &mut Resources,
        links: &mut Links,
    ) {
        let (Some(chaos), (_, Some(tap))) = (resources.chaos(), links.split()) else { return };
        // An ACK that waits must outlive this process, so it waits only if it can be recorded.
        if !self.pending_acks.record_if_pending(qpc) {
            chaos.release_responses(Some(qpc.bindings().id));
        }
        tap.hold(chaos.begin_turn(qpc.bindings().id, qpc.qp()));
    }

    #[inline(always)]
    fn transmit_locally(
        &mut self,
        qpc: &mut QpContext,
        resources: &mut Resources,
        links: &mut Links,
    ) {
        let sent = match links.rings_only() {
            Some(mut rings) => {
                let (qp, mut host) = with_host(qpc, resources);
                qp.transmit(&mut host, &mut rings)
                    .inspect_err(|&blocked| self.on_blocked(qpc, blocked))
            }
            None => self.send(qpc, resources, links, None),
        };
        if sent.is_err() || qpc.is_response_blocked() {
            let is_blocked = qpc.qp().has_pending_response();
            Self::set_response_blocked(qpc, links, is_blocked);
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
    pub fn set_response_blocked(qpc: &mut QpContext, links: &Links, blocked: bool) {
        if qpc.set_response_blocked(blocked) != blocked {
            links.shm().set_response_blocked(qpc.qp().attributes().dest, blocked);
        }
    }

    #[inline(never)]
    pub fn transmit_within_budget(
        &mut self,
        qpc: &mut QpContext,
        resources: &mut Resources,
        links: &mut Links,
        is_its_turn: bool,
    ) {
        self.update_charge(qpc);
        if qpc.qp().has_output() {
            let credit = self.budgets.credit(qpc.charge(), is_its_turn);
            let sent = self.send(qpc, resources, links, credit);
            self.update_charge(qpc);
            if sent == Err(Blocked::Credit) {
                self.budgets.wait(qpc.bindings().id, qpc.charge());
            }
        }
    }

    /// Brings up to date what a QP has in flight on the network.
    fn update_charge(&mut self, qpc: &mut QpContext) {
        let (qp, attributes) = (qpc.qp(), qpc.qp().attributes());
        if qp.qp_type().is_reliable()
            && !attributes.route.local
            && !attributes.route.is_misaddressed
        {
            // A flush, or a new first PSN, moves the flight as an acknowledgement would, but is no sign of the
            // receiver's life.
            if !matches!(qp.state(), State::Rts | State::Sqd) {
                return self.budgets.forget(qpc.bindings().id, qpc.charge());
            }
            let (peer, flight) = ((attributes.route.dest, Slot::of(attributes.dest)), qp.flight());
            self.budgets.update(qpc.charge(), peer, flight);
        }
    }

    /// Withdraws what a QP's connection has left with the links, before the QP is reset, rerouted or
    /// destroyed.
    pub fn end_connection(&mut self, qpc: &mut QpContext, links: &Links) {
        self.budgets.forget(qpc.bindings().id, qpc.charge());
        Self::set_response_blocked(qpc, links, false);
    }
}
