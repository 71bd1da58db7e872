//! XRC between processes.
//!
//! An XRC receive QP lives in the process that made it, its *owner*, since packets are steered by the
//! top byte of its number. An SRQ's number has its process in the same place. The owner relays each
//! request for another process's SRQ to that process, where a *proxy* executes it: a responder with
//! the QP's number and attributes, and that process's keys and queues. One responder at a time has
//! the expected PSN, and all answers go out through the owner, so both stay in order.
//!
//! Every `ibv_qp` for such a QP is a *handle*, whose verbs are calls to the owner.
//!
//! A pass only queues this work, and [`Engine::run_xrc`] does it before the lock is released.

mod handles;
mod message;
mod proxy;
mod target;
mod verbs;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyverbs_control::Slot;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::{Discard, Frame, Packet, PdId, Qp, QpCap, QpType, Route};
use anyverbs_wire::{Body, Header, Mtu, Position, Psn, Qpn, Service, Trailer};

use crate::engine::Engine;
use crate::objects::{Bindings, QpContext, Resources};
use crate::{ContextId, EventKind, Owner, QpId};
use handles::{Handle, Pending};
use message::Message;
use proxy::Proxy;
use target::Target;
pub use verbs::{XrcQp, XrcdFile};

/// Frames on shared memory for this number carry a [`Message`]. No QP of a process has it.
pub(crate) const MAILBOX: Qpn = Qpn::new(0);

/// How soon a link that had no room is tried again.
const RETRY: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(crate) struct Xrc {
    /// What each domain that is open here, by its local number, is called in the fabric.
    domains: BTreeMap<u32, XrcdId>,
    /// By token.
    handles: BTreeMap<u64, Handle>,
    /// This process's calls that await their reply, by number.
    calls: BTreeMap<u32, Pending>,
    last_call: u32,
    targets: BTreeMap<Qpn, Target>,
    proxies: BTreeMap<Qpn, Proxy>,
    last_epoch: u32,
    /// No request needs a look at its target before this is set.
    has_relayed: bool,

    inbox: VecDeque<(Slot, Vec<u8>)>,
    outboxes: BTreeMap<Slot, VecDeque<Vec<u8>>>,
    events: Vec<(Qpn, EventKind)>,
    /// The targets and proxies that may have something to do.
    active: Vec<Qpn>,
}

impl Xrc {
    pub fn id_of(&self, domain: PdId) -> Option<XrcdId> {
        self.domains.get(&domain.0).copied()
    }

    fn send(&mut self, to: Slot, message: &Message, payload: &[u8]) {
        self.outboxes.entry(to).or_default().push_back(message.encode(payload));
    }

    fn activate(&mut self, qp: Qpn) {
        if !self.active.contains(&qp) {
            self.active.push(qp);
        }
    }

    fn has_work(&self) -> bool {
        !(self.inbox.is_empty()
            && self.outboxes.is_empty()
            && self.events.is_empty()
            && self.active.is_empty())
    }

    /// How soon [`Engine::run_xrc`] must run, even if nothing arrives.
    pub fn timeout(&self) -> Option<Duration> {
        self.has_work().then_some(RETRY)
    }
}

/// The process that has the SRQ with this number.
#[inline]
pub(crate) fn slot_of_srq(number: u32) -> Slot {
    Slot::of(Qpn::new(number))
}

/// A target's or a proxy's QP. It belongs to no context or protection domain.
fn responder(id: QpId, number: Qpn, xrcd: XrcdId, port_mtu: Mtu) -> QpContext {
    let (domain, owner) = (PdId(u32::MAX), Owner { context: ContextId(u32::MAX), token: 0 });
    let qp = Qp::new(number, QpType::XrcReceive, domain, &QpCap::default(), false, false, port_mtu);
    let (send_cq, receive_cq, srq, xrc) = Default::default();
    QpContext::new(
        qp,
        Bindings { id, number, owner, pd: domain, send_cq, receive_cq, srq, xrc, xrcd: Some(xrcd) },
    )
}

impl Resources {
    /// Queues a frame that has come for [`MAILBOX`].
    #[cold]
    pub fn on_xrc_message(&mut self, from: Slot, packet: &Packet<'_>) {
        self.xrc.inbox.push_back((from, packet.payload.to_vec()));
        self.has_deferred_work = true;
    }

    /// A target or a proxy has an event for the handles, or with `None` has stopped.
    #[cold]
    pub fn on_xrc_event(&mut self, qp: Qpn, kind: Option<EventKind>) {
        self.xrc.events.extend(kind.map(|kind| (qp, kind)));
        self.xrc.activate(qp);
        self.has_deferred_work = true;
    }
}

impl Engine {
    /// Acts on the messages and events that are queued, and sends what can go.
    pub fn run_xrc(&mut self) {
        if !self.resources.xrc.has_work() {
            return;
        }
        loop {
            while let Some((from, bytes)) = self.resources.xrc.inbox.pop_front() {
                match Message::decode(&bytes) {
                    Some((message, payload)) => self.on_message(from, message, payload),
                    None => self.counters.dropped(Discard::Malformed),
                }
            }
            for qp in std::mem::take(&mut self.resources.xrc.active) {
                if Slot::of(qp) == self.counters.slot {
                    self.advance_target(qp)
                } else {
                    self.advance_proxy(qp)
                }
            }
            for (qp, kind) in std::mem::take(&mut self.resources.xrc.events) {
                self.broadcast_event(qp, kind);
            }
            let (xrc, own) = (&mut self.resources.xrc, self.counters.slot);
            let Some(to_self) = xrc.outboxes.remove(&own) else { break };
            xrc.inbox.extend(to_self.into_iter().map(|bytes| (own, bytes)));
        }
        self.send_messages();
        self.send_batch();
        if self.resources.xrc.has_work() {
            self.policy.on_post();
        }
    }

    fn on_message(&mut self, from: Slot, message: Message, payload: &[u8]) {
        match message {
            Message::Call { number, qp, call } => self.serve(from, number, qp, call),
            Message::Reply { number, reply } => self.resources.xrc.on_reply(from, number, reply),
            Message::Event(qp, kind) if from == Slot::of(qp) => {
                self.raise_on_handles(qp, kind.into())
            }
            Message::Event(qp, kind) => self.broadcast_event(qp, kind.into()),
            Message::ToProxy(lease, body)
                if from == Slot::of(lease.qp) && from != self.counters.slot =>
            {
                self.on_owners_message(lease, body, payload)
            }
            Message::ToProxy(..) => self.counters.dropped(Discard::WrongSource),
            Message::ToOwner(lease, body) => self.on_proxys_message(from, lease, body, payload),
        }
    }

    /// The messages go past the tap and the subnet: they stay within one adapter.
    fn send_messages(&mut self) {
        let header = Header::new(
            Service::Rc,
            Body::Send(Position::ONLY, Trailer::None),
            MAILBOX,
            Psn::default(),
        );
        let (route, shm) = (&Route::default(), &mut self.links.raw.shm);
        self.resources.xrc.outboxes.retain(|&slot, outbox| {
            while let Some(bytes) = outbox.front() {
                let fill = |at: usize, into: &mut [u8]| {
                    into.copy_from_slice(&bytes[at..][..into.len()]);
                    Ok(())
                };
                let frame = Frame { header, route, length: bytes.len(), mtu: Mtu::B4096 };
                if shm.send(slot, frame, fill).is_err() {
                    return true;
                }
                outbox.pop_front();
            }
            false
        });
    }

    /// Another process has ended, or cannot be reached.
    pub fn forget_xrc_peer(&mut self, slot: Slot) {
        self.resources.xrc.outboxes.remove(&slot);
        self.lose_handles(slot);
        self.remove_proxies(slot);
        self.detach_targets(slot);
        self.resources.has_deferred_work |= self.resources.xrc.has_work();
    }
}
