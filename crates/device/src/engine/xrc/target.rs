//! The XRC receive QPs that this process owns, and the calls of their handles.

use std::collections::BTreeMap;

use anyverbs_control::Slot;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::{Discard, Packet, State};
use anyverbs_wire::{Header, Mtu, Qpn, Service};

use crate::engine::datapath::Datapath;
use crate::engine::event::{Event, Object};
use crate::engine::objects::qps::QpReport;
use crate::engine::objects::table::{QpId, slot_of_srq};
use crate::engine::xrc::mailbox::{Mailbox, xrc_responder};
use crate::engine::xrc::message::{Call, Lease, NO_SUCH_QP, Reply};
use crate::engine::xrc::relay::Relay;
use crate::error::Error;

struct Target {
    id: QpId,
    /// The process and the token of each handle. The QP ends with the last.
    holders: Vec<(Slot, u64)>,
    /// There from the first request of a connection that is for another process.
    relay: Option<Relay>,
}

#[derive(Default)]
pub(super) struct Targets {
    targets: BTreeMap<Qpn, Target>,
    last_epoch: u32,
}

impl Targets {
    /// Makes a QP, with one handle in this process.
    pub fn create(
        &mut self,
        path: &mut Datapath,
        xrcd: XrcdId,
        mtu: Mtu,
        token: u64,
    ) -> Result<Qpn, Error> {
        let (id, qp) = path.insert_qp(|id, number| xrc_responder(id, number, xrcd, mtu));
        self.targets.insert(qp, Target { id, holders: vec![(Slot::of(qp), token)], relay: None });
        path.emit(Event::Created(Object::Qp(id.0)));
        Ok(qp)
    }

    pub fn id(&self, qp: Qpn) -> Option<QpId> {
        Some(self.targets.get(&qp)?.id)
    }

    /// The handles to a QP, each as its process and token.
    pub fn holders(&self, qp: Qpn) -> Option<&[(Slot, u64)]> {
        Some(&self.targets.get(&qp)?.holders)
    }

    pub fn relay(&mut self, qp: Qpn) -> Option<&mut Relay> {
        self.targets.get_mut(&qp)?.relay.as_mut()
    }

    /// The processes that are executing requests for our QPs.
    pub fn executors(&self) -> Vec<Slot> {
        self.targets.values().filter_map(|target| target.relay.as_ref()?.executor()).collect()
    }

    /// Queues a request, if it is for another process or must wait behind one that was. Returns false if
    /// the QP is to take the request now.
    pub fn divert(&mut self, packet: &Packet<'_>) -> Result<bool, Discard> {
        let Header { service: Service::Xrc { srq }, dest: qp, body, .. } = packet.header else {
            return Ok(false);
        };
        // The daemon has no SRQ, and the QP itself refuses a request for one.
        let to =
            Some(slot_of_srq(srq)).filter(|&slot| slot != Slot::DAEMON).unwrap_or(Slot::of(qp));
        if body.is_response() || (to == Slot::of(qp) && self.last_epoch == 0) {
            return Ok(false);
        }
        let Some(Target { relay, .. }) = self.targets.get_mut(&qp) else { return Ok(false) };
        if to == Slot::of(qp) && relay.as_ref().is_none_or(Relay::is_idle) {
            return Ok(false);
        }
        let relay = relay.get_or_insert_with(|| {
            self.last_epoch = self.last_epoch.wrapping_add(1).max(1);
            Relay::new(Lease { qp, epoch: self.last_epoch })
        });
        relay.push(to, packet).map(|()| true)
    }

    /// Carries out a verb on a handle in the process `from`.
    pub fn serve(
        &mut self,
        path: &mut Datapath,
        mailbox: &mut Mailbox,
        from: Slot,
        qp: Qpn,
        call: Call,
    ) -> Result<Reply, Error> {
        let target = self.targets.get_mut(&qp).ok_or(NO_SUCH_QP)?;
        let id = target.id;
        match call {
            Call::Open(token, xrcd) if path.qps_mut().get(id)?.bindings().xrcd == Some(xrcd) => {
                target.holders.push((from, token))
            }
            Call::Open(..) => return Err(NO_SUCH_QP),
            _ if !target.holders.iter().any(|&(slot, _)| slot == from) => return Err(NO_SUCH_QP),
            Call::Close(token) => {
                self.remove_holders(path, mailbox, qp, |holder| holder == (from, token));
                return Ok(Reply::Closed);
            }
            Call::Modify(attr) => {
                path.send_delayed_acks();
                if path.modify(id, &attr)? == State::Reset {
                    target.end_connection(mailbox);
                }
            }
            Call::Query => {}
        }
        Ok(Reply::Qp(QpReport::of(path.qps_mut().get(id)?.qp()).into()))
    }

    /// Forgets the handles that are `gone`, and destroys the QP if they were its last.
    fn remove_holders(
        &mut self,
        path: &mut Datapath,
        mailbox: &mut Mailbox,
        qp: Qpn,
        gone: impl Fn((Slot, u64)) -> bool,
    ) {
        let Some(target) = self.targets.get_mut(&qp) else { return };
        target.holders.retain(|&holder| !gone(holder));
        if !target.holders.iter().any(|&(slot, _)| slot == Slot::of(qp)) {
            // A QP that only other processes keep is no leak of this one.
            path.emit(Event::Destroyed(Object::Qp(target.id.0)));
        }
        if target.holders.is_empty() {
            path.send_delayed_acks();
            target.end_connection(mailbox);
            let _ = path.remove_qp(target.id);
            self.targets.remove(&qp);
        }
    }

    /// A process has ended, and its handles and SRQs with it.
    pub fn on_peer_gone(&mut self, path: &mut Datapath, mailbox: &mut Mailbox, slot: Slot) {
        for qp in self.targets.keys().copied().collect::<Vec<_>>() {
            if let Some(relay) = self.relay(qp) {
                relay.on_proxy_gone(path, slot);
            }
            self.remove_holders(path, mailbox, qp, |(holder, _)| holder == slot);
        }
    }
}

impl Target {
    fn end_connection(&mut self, mailbox: &mut Mailbox) {
        if let Some(mut relay) = self.relay.take() {
            relay.release_proxies(mailbox);
        }
    }
}
