//! The owner's side of one connection of an XRC receive QP: giving each request to the process that has its
//! SRQ, and that process's responses to the requester.

use std::collections::VecDeque;

use anyverbs_control::Slot;
use anyverbs_transport::{Attributes, Discard, Failure, Frame, Link, Packet};
use anyverbs_wire::{Aeth, Body, Header, Nak, Syndrome};

use crate::engine::datapath::Datapath;
use crate::engine::xrc::mailbox::Mailbox;
use crate::engine::xrc::message::{
    Lease, MAX_PAYLOAD, Message, Request, ToOwner, ToProxy, WireHeader,
};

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

pub(super) struct Relay {
    lease: Lease,
    /// The processes that have a proxy.
    proxies: Vec<Slot>,
    /// The process that has the expected PSN, unless the owner has, and how many requests it has.
    executor: Option<(Slot, u32)>,
    /// Each request with the process that it is for.
    waiting: VecDeque<(Slot, StoredPacket)>,
    waiting_bytes: usize,
    responses: VecDeque<(Slot, Header, Vec<u8>)>,
}

impl Relay {
    pub fn new(lease: Lease) -> Self {
        let (proxies, executor, waiting, waiting_bytes, responses) = Default::default();
        Self { lease, proxies, executor, waiting, waiting_bytes, responses }
    }

    pub fn lease(&self) -> Lease {
        self.lease
    }

    pub fn executor(&self) -> Option<Slot> {
        self.executor.map(|(slot, _)| slot)
    }

    pub fn is_idle(&self) -> bool {
        self.executor.is_none() && self.waiting.is_empty() && self.responses.is_empty()
    }

    /// Queues a request for the process `to`.
    pub fn push(
        &mut self,
        to: Slot,
        &Packet { header, unit, payload, .. }: &Packet<'_>,
    ) -> Result<(), Discard> {
        if payload.len() > MAX_PAYLOAD {
            return Err(Discard::Malformed);
        }
        if self.waiting_bytes > MAX_WAITING {
            return Err(Discard::Undeliverable);
        }
        let packet = StoredPacket { header, unit, payload: payload.into() };
        self.waiting_bytes += packet.size();
        self.waiting.push_back((to, packet));
        Ok(())
    }

    fn pop(&mut self) -> Option<StoredPacket> {
        let (_, packet) = self.waiting.pop_front()?;
        self.waiting_bytes -= packet.size();
        Some(packet)
    }

    /// Ends the proxies, which flushes the receives that they hold.
    pub fn release_proxies(&mut self, mailbox: &mut Mailbox) {
        (self.executor, self.waiting, self.waiting_bytes) = Default::default();
        for slot in self.proxies.drain(..) {
            mailbox.send(slot, &Message::ToProxy(self.lease, ToProxy::Release), &[]);
        }
    }

    pub fn advance(&mut self, path: &mut Datapath, mailbox: &mut Mailbox) {
        if !self.forward_responses(path, mailbox) {
            mailbox.activate(self.lease.qp);
        }
        if path.qps_mut().by_qpn(self.lease.qp).is_some_and(|qpc| qpc.qp().state().receives()) {
            while self.dispatch_oldest(path, mailbox).is_some() {}
        } else {
            self.release_proxies(mailbox);
        }
    }

    /// Sends the proxies' responses to the requester. Returns false if the link has no room for all.
    fn forward_responses(&mut self, path: &mut Datapath, mailbox: &mut Mailbox) -> bool {
        let Some(qpc) = path.qps_mut().by_qpn(self.lease.qp) else { return true };
        let Attributes { dest, route, mtu, .. } = *qpc.qp().attributes();
        while let Some(&(from, header, ref payload)) = self.responses.front() {
            let frame = Frame {
                header: Header { dest, ..header },
                route: &route,
                length: payload.len(),
                mtu,
            };
            path.links_mut().start_turn(None);
            if path.links_mut().send(frame, anyverbs_transport::fill_from(payload)).is_err() {
                return false;
            }
            if self.responses.pop_front().is_some_and(|(.., payload)| !payload.is_empty()) {
                mailbox.send(from, &Message::ToProxy(self.lease, ToProxy::Credit(1)), &[]);
            }
        }
        true
    }

    /// Executes or relays the oldest request that waits, if its turn has come.
    fn dispatch_oldest(&mut self, path: &mut Datapath, mailbox: &mut Mailbox) -> Option<()> {
        let own = path.resources().counters().slot;
        let qpc = path.qps_mut().by_qpn(self.lease.qp)?;
        let &(to, StoredPacket { ref header, .. }) = self.waiting.front()?;
        if to == own || (self.executor.is_none() && qpc.qp().responds_by_psn(header)) {
            if self.executor.is_some() || !self.responses.is_empty() {
                return None;
            }
            let StoredPacket { header, unit, payload } = self.pop()?;
            let id = qpc.bindings().id;
            path.deliver_waiting(id, &Packet { header, unit, payload: &payload, grh: None });
            return Some(());
        }
        if qpc.qp().has_output() || !qpc.qp().state().receives() {
            // A proxy's responses must not overtake the QP's own.
            mailbox.activate(self.lease.qp);
            return None;
        }
        let relayed = match self.executor {
            None => 0,
            Some((slot, relayed)) if slot == to && relayed < MAX_RELAYED => relayed,
            Some(_) => return None,
        };
        let packet = self.pop()?;
        self.executor = Some((to, relayed + 1));
        if !self.proxies.contains(&to) {
            self.proxies.push(to);
        }
        let request = Request {
            header: WireHeader::new(&packet.header),
            unit: packet.unit,
            xrcd: qpc.bindings().xrcd?,
            attributes: *qpc.qp().attributes(),
            state: (relayed == 0).then(|| qpc.qp().responder_state()),
        };
        mailbox.send(
            to,
            &Message::ToProxy(self.lease, ToProxy::Request(request.into())),
            &packet.payload,
        );
        Some(())
    }

    pub fn on_message(
        &mut self,
        path: &mut Datapath,
        mailbox: &mut Mailbox,
        from: Slot,
        body: ToOwner,
        payload: &[u8],
    ) {
        let Some(qpc) = path.qps_mut().by_qpn(self.lease.qp) else { return };
        let id = qpc.bindings().id;
        match body {
            ToOwner::Response(header) => {
                let is_response = |header: &Header| match header.body {
                    Body::ReadResponse(..) => true,
                    body => body.is_response() && payload.is_empty(),
                };
                let header = header.decode().filter(is_response);
                // The QP is in the error state by the time that the requester hears of a fatal NAK.
                if let Some(Header {
                    body: Body::Ack(Aeth { syndrome: Syndrome::Nak(nak), .. }),
                    ..
                }) = header
                    && nak != Nak::Sequence
                {
                    path.move_to_error(id, None);
                }
                match header {
                    Some(header) if self.responses.len() < MAX_RESPONSES => {
                        self.responses.push_back((from, header, payload.into()))
                    }
                    _ => path.resources().counters().dropped(Discard::Undeliverable),
                }
                // The next message may be the call that destroys the QP.
                self.forward_responses(path, mailbox);
            }
            ToOwner::Done(count, state) => {
                if let Some((slot, relayed)) = self.executor.filter(|&(slot, _)| slot == from) {
                    self.executor = (relayed > count).then(|| (slot, relayed - count));
                    qpc.qp_mut().resume(state);
                }
            }
            ToOwner::Stopped => path.move_to_error(id, None),
        }
        mailbox.activate(self.lease.qp);
    }

    /// A process has ended, and its SRQs with it. A request that it was executing is refused.
    pub fn on_proxy_gone(&mut self, path: &mut Datapath, slot: Slot) {
        self.proxies.retain(|&proxy| proxy != slot);
        if self.executor.take_if(|(executor, _)| *executor == slot).is_some()
            && let Some(id) = path.qps_mut().by_qpn(self.lease.qp).map(|qpc| qpc.bindings().id)
            && let Some((responder, mut host)) = path.with_host(id)
        {
            responder.refuse_next(Failure::RequestQueue, &mut host);
            path.transmit(id);
        }
    }
}
