//! Giving each XRC message and event to the target, proxy or handle that it is for.

use std::time::Duration;

use anyverbs_control::Slot;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::{Discard, Packet, PdId};
use anyverbs_wire::{Mtu, Qpn};

use crate::engine::datapath::Datapath;
use crate::engine::objects::async_events::{EventKind, Owner};
use crate::engine::objects::table::{ContextId, QpId};
use crate::engine::xrc::handles::{Handle, HandleState, Handles, XrcQp};
use crate::engine::xrc::mailbox::Mailbox;
use crate::engine::xrc::message::{Call, Message, Reply};
use crate::engine::xrc::proxy::Proxies;
use crate::engine::xrc::target::Targets;
use crate::error::Error;

/// How soon a link that had no room is tried again.
const RETRY: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(crate) struct Xrc {
    mailbox: Mailbox,
    handles: Handles,
    targets: Targets,
    proxies: Proxies,
}

impl Xrc {
    pub fn handles(&mut self) -> &mut Handles {
        &mut self.handles
    }

    /// Makes an XRC receive QP, and returns the first handle to it.
    pub fn create_qp(
        &mut self,
        path: &mut Datapath,
        owner: Owner,
        (pd, xrcd): (PdId, XrcdId),
        mtu: Mtu,
    ) -> Result<XrcQp, Error> {
        let qp = self.targets.create(path, xrcd, mtu, owner.token)?;
        Ok(self.handles.insert(Handle { qp, owner, pd, state: HandleState::Open }))
    }

    /// The id of a QP that this process owns.
    pub fn target_id(&self, qp: Qpn) -> Option<QpId> {
        self.targets.id(qp)
    }

    /// A context of this process that has a handle to a QP of its own.
    pub fn context_with_handle(&self, qp: Qpn) -> Option<ContextId> {
        let (_, token) =
            self.targets.holders(qp)?.iter().find(|(slot, _)| *slot == Slot::of(qp))?;
        Some(self.handles.get(*token).ok()?.owner.context)
    }

    pub fn executors(&self) -> Vec<Slot> {
        self.targets.executors()
    }

    /// Queues a call to a QP's owner, and returns the number of its reply.
    pub fn call(&mut self, qp: Qpn, call: Call) -> u32 {
        let number = self.handles.begin_call(Slot::of(qp));
        self.mailbox.send(Slot::of(qp), &Message::Call { number, qp, call }, &[]);
        number
    }

    /// Queues a request that must wait or be relayed. Returns false if its QP is to take it now.
    #[inline(never)]
    pub fn divert(&mut self, packet: &Packet<'_>) -> Result<bool, Discard> {
        let is_diverted = self.targets.divert(packet)?;
        if is_diverted {
            self.mailbox.activate(packet.header.dest);
        }
        Ok(is_diverted)
    }

    /// Queues a frame that has come for the mailbox.
    pub fn on_frame(&mut self, from: Slot, payload: &[u8]) {
        self.mailbox.on_frame(from, payload.to_vec());
    }

    /// How soon [`run`](Self::run) must be called, even if nothing arrives.
    pub fn timeout(&self) -> Option<Duration> {
        self.mailbox.has_work().then_some(RETRY)
    }

    /// Acts on the messages and events that are queued, and sends what can go.
    pub fn run(&mut self, path: &mut Datapath) {
        let own = path.resources().counters().slot;
        self.route_events(path);
        if !self.mailbox.has_work() {
            return;
        }
        loop {
            while let Some((from, bytes)) = self.mailbox.receive() {
                match Message::decode(&bytes) {
                    Some((message, payload)) => self.on_message(path, from, message, payload),
                    None => path.resources().counters().dropped(Discard::Malformed),
                }
            }
            self.route_events(path);
            for qp in self.mailbox.take_active() {
                match self.targets.relay(qp) {
                    Some(relay) => relay.advance(path, &mut self.mailbox),
                    None => self.proxies.advance(path, &mut self.mailbox, qp),
                }
            }
            self.route_events(path);
            if !self.mailbox.loop_back(own) {
                break;
            }
        }
        self.mailbox.transmit(path.links_mut().shm_mut());
        path.send_batch();
    }

    fn route_events(&mut self, path: &mut Datapath) {
        for (qp, kind) in path.resources_mut().deferred_mut().take_xrc_events() {
            self.mailbox.activate(qp);
            if let Some(kind) = kind.filter(|&kind| !self.proxies.hold_event(qp, kind)) {
                self.broadcast(qp, kind);
            }
        }
    }

    /// Sends an event on its way to every handle, as Linux does.
    fn broadcast(&mut self, qp: Qpn, kind: EventKind) {
        let mut slots = match self.targets.holders(qp) {
            Some(holders) => holders.iter().map(|&(slot, _)| slot).collect(),
            None => Vec::from_iter(self.proxies.contains(qp).then_some(Slot::of(qp))),
        };
        slots.sort();
        slots.dedup();
        for slot in slots {
            self.mailbox.send(slot, &Message::Event(qp, kind.into()), &[]);
        }
    }

    fn on_message(&mut self, path: &mut Datapath, from: Slot, message: Message, payload: &[u8]) {
        let Self { mailbox, handles, targets, proxies } = self;
        match message {
            Message::Call { number, qp, call } => {
                let reply =
                    targets.serve(path, mailbox, from, qp, call).unwrap_or_else(Reply::from);
                mailbox.send(from, &Message::Reply { number, reply }, &[]);
            }
            Message::Reply { number, reply } => handles.on_reply(from, number, reply),
            Message::Event(qp, kind) if from == Slot::of(qp) => {
                handles.raise(path.resources(), qp, kind.into())
            }
            Message::Event(qp, kind) => self.broadcast(qp, kind.into()),
            Message::ToProxy(lease, body)
                if from == Slot::of(lease.qp) && from != path.resources().counters().slot =>
            {
                proxies.on_message(path, mailbox, lease, body, payload)
            }
            Message::ToProxy(..) => path.resources().counters().dropped(Discard::WrongSource),
            Message::ToOwner(lease, body) => {
                if let Some(relay) = targets.relay(lease.qp).filter(|it| it.lease() == lease) {
                    relay.on_message(path, mailbox, from, body, payload);
                }
            }
        }
    }

    /// Another process has ended, or cannot be reached.
    pub fn on_peer_gone(&mut self, path: &mut Datapath, slot: Slot) {
        self.mailbox.forget(slot);
        self.handles.on_owner_gone(path, slot);
        self.proxies.on_owner_gone(path, slot);
        self.targets.on_peer_gone(path, &mut self.mailbox, slot);
        path.resources().deferred().request();
    }
}
