//! The messages between the processes of an XRC domain, and the QPs that have work.

use std::collections::{BTreeMap, VecDeque};

use anyverbs_control::xrcd::XrcdId;
use anyverbs_control::{EndpointId, Slot};
use anyverbs_transport::{Frame, PdId, Qp, QpCap, QpType, Route};
use anyverbs_wire::{Body, Header, Mtu, Position, Psn, Qpn, Service, Trailer};

use crate::engine::links::shm::Shm;
use crate::engine::objects::async_events::Owner;
use crate::engine::objects::qps::{Bindings, QpContext};
use crate::engine::objects::table::{ContextId, QpId};
use crate::engine::xrc::message::Message;

/// Frames on shared memory for this number carry a [`Message`]. No QP of a process has it.
pub(crate) const MAILBOX: Qpn = Qpn::new(0);

#[derive(Default)]
pub(super) struct Mailbox {
    inbox: VecDeque<(Slot, Vec<u8>)>,
    outboxes: BTreeMap<Slot, VecDeque<Vec<u8>>>,
    /// The targets and proxies that may have something to do.
    active: Vec<Qpn>,
}

/// A target's or a proxy's QP. It belongs to no context or protection domain.
pub(super) fn xrc_responder(id: QpId, number: Qpn, xrcd: XrcdId, port_mtu: Mtu) -> QpContext {
    let (pd, owner) = (PdId(u32::MAX), Owner { context: ContextId(u32::MAX), token: 0 });
    let qp = Qp::new(number, QpType::XrcReceive, pd, &QpCap::default(), false, false, port_mtu);
    let (send_cq, receive_cq, srq, xrc) = Default::default();
    QpContext::new(
        qp,
        Bindings { id, number, owner, pd, send_cq, receive_cq, srq, xrc, xrcd: Some(xrcd) },
    )
}

impl Mailbox {
    pub fn send(&mut self, to: Slot, message: &Message, payload: &[u8]) {
        self.send_encoded(to, message.encode(payload));
    }

    pub fn send_encoded(&mut self, to: Slot, bytes: Vec<u8>) {
        self.outboxes.entry(to).or_default().push_back(bytes);
    }

    pub fn on_frame(&mut self, from: Slot, bytes: Vec<u8>) {
        self.inbox.push_back((from, bytes));
    }

    pub fn receive(&mut self) -> Option<(Slot, Vec<u8>)> {
        self.inbox.pop_front()
    }

    /// Moves the messages for this process itself to the inbox, and says whether there were any.
    pub fn loop_back(&mut self, own: Slot) -> bool {
        let Some(messages) = self.outboxes.remove(&own) else { return false };
        self.inbox.extend(messages.into_iter().map(|bytes| (own, bytes)));
        true
    }

    pub fn forget(&mut self, slot: Slot) {
        self.outboxes.remove(&slot);
    }

    pub fn activate(&mut self, qp: Qpn) {
        if !self.active.contains(&qp) {
            self.active.push(qp);
        }
    }

    pub fn take_active(&mut self) -> Vec<Qpn> {
        std::mem::take(&mut self.active)
    }

    pub fn has_work(&self) -> bool {
        !(self.inbox.is_empty() && self.outboxes.is_empty() && self.active.is_empty())
    }

    /// Sends the messages that fit. They bypass the tap and the subnet, since they stay within one adapter.
    pub fn transmit(&mut self, shm: &mut Shm) {
        let body = Body::Send(Position::ONLY, Trailer::None);
        let (header, route) =
            (Header::new(Service::Rc, body, MAILBOX, Psn::default()), &Route::default());
        self.outboxes.retain(|&slot, outbox| {
            while let Some(bytes) = outbox.front() {
                let frame = Frame { header, route, length: bytes.len(), mtu: Mtu::B4096 };
                let fill = anyverbs_transport::fill_from(bytes);
                if shm.send_to(EndpointId::new(slot, 0), frame, fill).is_err() {
                    return true;
                }
                outbox.pop_front();
            }
            false
        });
    }
}
