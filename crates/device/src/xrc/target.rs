//! The owner's side of an XRC receive QP: giving each request to the process that has its SRQ.

use std::collections::VecDeque;

use anyverbs_control::Slot;
use anyverbs_transport::{Discard, Failure, Frame, Link, Packet};
use anyverbs_wire::{Body, Header, Qpn, Service};

use super::message::{Lease, MAX_PAYLOAD, Message, Request, ToOwner, ToProxy, WireHeader};
use super::{Xrc, slot_of_srq};
use crate::engine::{Engine, transmit};
use crate::objects::Resources;
use crate::{QpId, probe};

/// The requests that a proxy may have at once.
const MAX_RELAYED: u32 = 64;
/// The bytes of requests that may wait for their turn: several times a requester's window.
const MAX_WAITING: usize = 4 << 20;
/// More responses than a proxy that keeps to its credit leaves waiting.
const MAX_RESPONSES: usize = 1024;

struct StoredPacket {
    header: Header,
    unit: u32,
    payload: Vec<u8>,
}

impl StoredPacket {
    fn size(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }
}

pub(super) struct Target {
    pub id: QpId,
    /// The process and the token of each handle. The QP ends with the last.
    pub holders: Vec<(Slot, u64)>,
    relay: Relay,
}

#[derive(Default)]
struct Relay {
    /// 0 until a request has been relayed on this connection.
    epoch: u32,
    /// The processes that have a proxy.
    proxies: Vec<Slot>,
    /// The process that has the expected PSN, unless the owner has, and how many requests it has.
    executor: Option<(Slot, u32)>,
    /// Each request with the process that it is for.
    waiting: VecDeque<(Slot, StoredPacket)>,
    waiting_bytes: usize,
    responses: VecDeque<(Slot, Header, Vec<u8>)>,
}

impl Target {
    pub fn new(id: QpId, holder: (Slot, u64)) -> Self {
        Self { id, holders: vec![holder], relay: Relay::default() }
    }
}

impl Relay {
    fn is_idle(&self) -> bool {
        self.executor.is_none() && self.waiting.is_empty() && self.responses.is_empty()
    }

    fn pop_waiting(&mut self) -> Option<StoredPacket> {
        let (_, packet) = self.waiting.pop_front()?;
        self.waiting_bytes -= packet.size();
        Some(packet)
    }
}

impl Resources {
    /// Queues a request for an XRC receive QP, if it is for another process or must wait behind one
    /// that was. Returns false if the QP is to take it now.
    #[inline(never)]
    pub fn divert_xrc_request(&mut self, packet: &Packet<'_>) -> Result<bool, Discard> {
        let (Packet { header, unit, payload, .. }, own) = (*packet, self.witness.counters.slot);
        let Service::Xrc { srq } = header.service else { return Ok(false) };
        // The daemon has no SRQ, and the QP itself says so.
        let to = Some(slot_of_srq(srq)).filter(|&slot| slot != Slot::DAEMON).unwrap_or(own);
        if header.body.is_response() || (to == own && !self.xrc.has_relayed) {
            return Ok(false);
        }
        let target = self.xrc.targets.get_mut(&header.dest);
        let Some(Target { relay, .. }) = target.filter(|it| to != own || !it.relay.is_idle())
        else {
            return Ok(false);
        };
        if payload.len() > MAX_PAYLOAD {
            return Err(Discard::Malformed);
        }
        if relay.waiting_bytes > MAX_WAITING {
            return Err(Discard::Undeliverable);
        }
        let packet = StoredPacket { header, unit, payload: payload.into() };
        relay.waiting_bytes += packet.size();
        relay.waiting.push_back((to, packet));
        self.xrc.activate(header.dest);
        (self.xrc.has_relayed, self.has_deferred_work) = (true, true);
        Ok(true)
    }
}

impl Xrc {
    /// Ends a QP's proxies, which flushes the receives that they hold.
    fn release_proxies(&mut self, qp: Qpn) {
        let Some(Target { relay, .. }) = self.targets.get_mut(&qp) else { return };
        (relay.executor, relay.waiting, relay.waiting_bytes) = Default::default();
        let message = Message::ToProxy(Lease { qp, epoch: relay.epoch }, ToProxy::Release);
        for slot in std::mem::take(&mut relay.proxies) {
            self.send(slot, &message, &[]);
        }
    }

    /// A QP has been reset, or is to be destroyed.
    pub(super) fn end_connection(&mut self, qp: Qpn) {
        self.release_proxies(qp);
        if let Some(target) = self.targets.get_mut(&qp) {
            target.relay = Relay::default();
        }
    }

    /// The processes that are executing requests for our QPs.
    pub fn executors(&self) -> Vec<Slot> {
        self.targets.values().filter_map(|target| Some(target.relay.executor?.0)).collect()
    }
}

impl Engine {
    pub(super) fn advance_target(&mut self, qp: Qpn) {
        if !self.forward_responses(qp) {
            self.resources.xrc.activate(qp);
        }
        if self.qps.by_qpn(qp).is_some_and(|qpc| qpc.qp.state().receives()) {
            while self.dispatch_oldest(qp).is_some() {}
        } else {
            self.resources.xrc.release_proxies(qp);
        }
    }

    /// Sends the proxies' responses to the requester. Returns false if its link has no room for all.
    fn forward_responses(&mut self, qp: Qpn) -> bool {
        let xrc = &mut self.resources.xrc;
        while let Some((Target { relay, .. }, qpc)) =
            xrc.targets.get_mut(&qp).zip(self.qps.by_qpn(qp))
            && let Some(&(from, header, ref payload)) = relay.responses.front()
        {
            let attributes = qpc.qp.attributes();
            let header = Header { dest: attributes.dest, ..header };
            let frame = Frame {
                header,
                route: &attributes.route,
                length: payload.len(),
                mtu: attributes.mtu,
            };
            let fill = |at: usize, into: &mut [u8]| {
                into.copy_from_slice(&payload[at..][..into.len()]);
                Ok(())
            };
            self.links.start_turn();
            if self.links.send(frame, fill).is_err() {
                return false;
            }
            let lease = Lease { qp, epoch: relay.epoch };
            if relay.responses.pop_front().is_some_and(|(.., payload)| !payload.is_empty()) {
                xrc.send(from, &Message::ToProxy(lease, ToProxy::Credit(1)), &[]);
            }
        }
        true
    }

    /// Executes or relays the oldest request that waits, if its turn has come.
    fn dispatch_oldest(&mut self, qp: Qpn) -> Option<()> {
        let Self { qps, resources, links, schedule, counters, .. } = self;
        let (qpc, xrc) = (qps.by_qpn(qp)?, &mut resources.xrc);
        let relay = &mut xrc.targets.get_mut(&qp)?.relay;
        let &(to, StoredPacket { ref header, .. }) = relay.waiting.front()?;
        if to == counters.slot || (relay.executor.is_none() && qpc.qp.responds_by_psn(header)) {
            if relay.executor.is_some() || !relay.responses.is_empty() {
                return None;
            }
            let StoredPacket { header, unit, payload } = relay.pop_waiting()?;
            let packet = Packet { header, unit, payload: &payload, grh: None };
            let (responder, mut host) = qpc.split(resources);
            let outcome = responder.receive(&packet, &mut host);
            transmit(qpc, resources, links, schedule);
            if let Err(reason) = outcome {
                counters.dropped(reason);
                probe::on_drop(qps, resources, &packet, reason);
            }
            return Some(());
        }
        if qpc.qp.has_output() || !qpc.qp.state().receives() {
            // A proxy's answers must not overtake the QP's own.
            xrc.activate(qp);
            return None;
        }
        let relayed = match relay.executor {
            None => 0,
            Some((slot, relayed)) if slot == to && relayed < MAX_RELAYED => relayed,
            Some(_) => return None,
        };
        let packet = relay.pop_waiting()?;
        relay.executor = Some((to, relayed + 1));
        if !relay.proxies.contains(&to) {
            relay.proxies.push(to);
        }
        if relay.epoch == 0 {
            xrc.last_epoch = xrc.last_epoch.wrapping_add(1).max(1);
            relay.epoch = xrc.last_epoch;
        }
        let request = Request {
            header: WireHeader::new(&packet.header),
            unit: packet.unit,
            xrcd: qpc.bindings.xrcd?,
            attributes: *qpc.qp.attributes(),
            state: (relayed == 0).then(|| qpc.qp.responder_state()),
        };
        let message =
            Message::ToProxy(Lease { qp, epoch: relay.epoch }, ToProxy::Request(request.into()));
        xrc.send(to, &message, &packet.payload);
        Some(())
    }

    pub(super) fn on_proxys_message(
        &mut self,
        from: Slot,
        lease: Lease,
        body: ToOwner,
        payload: &[u8],
    ) {
        let target = self
            .resources
            .xrc
            .targets
            .get_mut(&lease.qp)
            .filter(|it| it.relay.epoch == lease.epoch);
        let Some((Target { relay, .. }, qpc)) = target.zip(self.qps.by_qpn(lease.qp)) else {
            return;
        };
        match body {
            ToOwner::Response(header) => {
                let is_response = |header: &Header| match header.body {
                    Body::ReadResponse(..) => true,
                    body => body.is_response() && payload.is_empty(),
                };
                match header.decode().filter(is_response) {
                    Some(header) if relay.responses.len() < MAX_RESPONSES => {
                        relay.responses.push_back((from, header, payload.into()))
                    }
                    _ => self.counters.dropped(Discard::Undeliverable),
                }
                // The next message may be the call that destroys the QP.
                self.forward_responses(lease.qp);
            }
            ToOwner::Done(count, state) => {
                if let Some((slot, relayed)) = relay.executor.filter(|&(slot, _)| slot == from) {
                    relay.executor = (relayed > count).then(|| (slot, relayed - count));
                    qpc.qp.resume(state);
                }
            }
            ToOwner::Stopped => {
                let (qp, mut host) = qpc.split(&mut self.resources);
                qp.move_to_error(&mut host);
            }
        }
        self.resources.xrc.activate(lease.qp);
    }

    /// A process has ended, and its handles and SRQs with it.
    pub(super) fn detach_targets(&mut self, slot: Slot) {
        for qp in self.resources.xrc.targets.keys().copied().collect::<Vec<_>>() {
            let target = self.resources.xrc.targets.get_mut(&qp);
            let Some((Target { relay, .. }, qpc)) = target.zip(self.qps.by_qpn(qp)) else {
                continue;
            };
            relay.proxies.retain(|&proxy| proxy != slot);
            if relay.executor.take_if(|(executor, _)| *executor == slot).is_some() {
                let (responder, mut host) = qpc.split(&mut self.resources);
                responder.refuse_next(Failure::RequestQueue, &mut host);
                transmit(qpc, &mut self.resources, &mut self.links, &mut self.schedule);
            }
            self.remove_holders(qp, |(holder, _)| holder == slot);
        }
    }
}
