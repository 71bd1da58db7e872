//! Executing the requests that another process's XRC receive QP has got for an SRQ of ours.

use std::collections::BTreeMap;

use anyverbs_control::Slot;
use anyverbs_transport::{
    Discard, Fill, Frame, Link, Packet, PathLimits, Route, SendError, State, limits,
};
use anyverbs_wire::Qpn;

use crate::engine::datapath::Datapath;
use crate::engine::event::{Event, Object};
use crate::engine::objects::async_events::EventKind;
use crate::engine::objects::table::QpId;
use crate::engine::xrc::mailbox::{Mailbox, xrc_responder};
use crate::engine::xrc::message::{
    Lease, MAX_PAYLOAD, Message, Request, ToOwner, ToProxy, WireHeader,
};
use crate::error::Error;

/// The responses with a payload that the owner may have to hold, while the requester takes none.
const CREDIT: u32 = 16;

/// A proxy's QP is in the table like any other, but no packet finds it by its number.
struct Proxy {
    id: QpId,
    epoch: u32,
    /// The requests that the proxy has taken since the last `Done`.
    taken: u32,
    credit: u32,
    /// The event of the error that has stopped the proxy.
    error: Option<EventKind>,
}

/// A proxy's link: it turns responses into messages for the owner.
struct Responses<'a> {
    lease: Lease,
    credit: &'a mut u32,
    mailbox: &'a mut Mailbox,
}

impl Link for Responses<'_> {
    fn path(&self, _: &Route) -> PathLimits {
        PathLimits::lossless(MAX_PAYLOAD as u32)
    }

    fn send(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), SendError> {
        let credit =
            self.credit.checked_sub((frame.length > 0).into()).ok_or(SendError::Blocked)?;
        let response = ToOwner::Response(WireHeader::new(&frame.header));
        let mut bytes = Message::ToOwner(self.lease, response).encode(&[]);
        let start = bytes.len();
        bytes.resize(start + frame.length, 0);
        fill(0, &mut bytes[start..]).map_err(|denial| SendError::Denied(denial, 0))?;
        self.mailbox.send_encoded(Slot::of(self.lease.qp), bytes);
        *self.credit = credit;
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Proxies(BTreeMap<Qpn, Proxy>);

impl Proxies {
    pub fn contains(&self, qp: Qpn) -> bool {
        self.0.contains_key(&qp)
    }

    /// Keeps a proxy's error event until the owner has been told to stop, so that a program which gets the
    /// event finds the QP in the error state. Returns false for any other event.
    pub fn hold_event(&mut self, qp: Qpn, kind: EventKind) -> bool {
        let is_error =
            matches!(kind, EventKind::QpFatal | EventKind::QpAccess | EventKind::QpInvalidRequest);
        self.0.get_mut(&qp).filter(|_| is_error).map(|proxy| proxy.error = Some(kind)).is_some()
    }

    pub fn on_message(
        &mut self,
        path: &mut Datapath,
        mailbox: &mut Mailbox,
        lease: Lease,
        body: ToProxy,
        payload: &[u8],
    ) {
        let proxy = self.0.get_mut(&lease.qp).filter(|it| it.epoch == lease.epoch);
        match (body, proxy) {
            (ToProxy::Request(request), Some(proxy)) => proxy.execute(path, &request, payload),
            (ToProxy::Request(request), None) => match self.create(path, lease, &request) {
                Ok(proxy) => proxy.execute(path, &request, payload),
                Err(error) => {
                    path.emit(Event::XrcProxyFailed(lease.qp, &error));
                    mailbox.send(
                        Slot::of(lease.qp),
                        &Message::ToOwner(lease, ToOwner::Stopped),
                        &[],
                    );
                }
            },
            (ToProxy::Credit(count), Some(proxy)) => {
                proxy.credit = proxy.credit.saturating_add(count).min(CREDIT)
            }
            (ToProxy::Release, Some(_)) => self.remove(path, lease.qp),
            (_, None) => {}
        }
        mailbox.activate(lease.qp);
    }

    fn create(
        &mut self,
        path: &mut Datapath,
        lease: Lease,
        request: &Request,
    ) -> Result<&mut Proxy, Error> {
        self.remove(path, lease.qp);
        path.qps().check_room(limits::QPS, 0)?;
        let make = |id| xrc_responder(id, lease.qp, request.xrcd, request.attributes.mtu);
        let proxy = Proxy {
            id: path.qps_mut().insert_unnumbered(make),
            epoch: lease.epoch,
            taken: 0,
            credit: CREDIT,
            error: None,
        };
        Ok(self.0.entry(lease.qp).or_insert(proxy))
    }

    /// Sends a proxy's responses, and after the last gives the expected PSN back.
    pub fn advance(&mut self, path: &mut Datapath, mailbox: &mut Mailbox, qp: Qpn) {
        let Some(Proxy { id, epoch, taken, credit, error }) = self.0.get_mut(&qp) else { return };
        let Some((responder, mut host)) = path.with_host(*id) else { return };
        let lease = Lease { qp, epoch: *epoch };
        if responder.transmit(&mut host, &mut Responses { lease, credit, mailbox }).is_err() {
            return;
        }
        let last = match (responder.state(), std::mem::take(taken)) {
            (State::Error, _) => ToOwner::Stopped,
            (_, 0) => return,
            (_, taken) => ToOwner::Done(taken, responder.responder_state()),
        };
        mailbox.send(Slot::of(qp), &Message::ToOwner(lease, last), &[]);
        if let Some(kind) = error.take() {
            mailbox.send(Slot::of(qp), &Message::Event(qp, kind.into()), &[]);
        }
    }

    fn remove(&mut self, path: &mut Datapath, qp: Qpn) {
        let Some(Proxy { id, .. }) = self.0.remove(&qp) else { return };
        path.move_to_error(id, None);
        if path.remove_proxy(id) {
            path.emit(Event::Destroyed(Object::Qp(id.0)));
        }
    }

    /// A process has ended, and its QPs with it.
    pub fn on_owner_gone(&mut self, path: &mut Datapath, owner: Slot) {
        for qp in self.0.keys().copied().filter(|&qp| Slot::of(qp) == owner).collect::<Vec<_>>() {
            self.remove(path, qp);
        }
    }
}

impl Proxy {
    fn execute(&mut self, path: &mut Datapath, request: &Request, payload: &[u8]) {
        let Some((responder, mut host)) = path.with_host(self.id) else { return };
        self.taken = self.taken.saturating_add(1);
        responder.mirror(&request.attributes);
        if let Some(state) = request.state {
            responder.resume(state);
        }
        let outcome = request.header.decode().ok_or(Discard::Malformed).and_then(|header| {
            responder.receive(&Packet { header, payload, unit: request.unit, grh: None }, &mut host)
        });
        if let Err(reason) = outcome {
            path.resources().counters().dropped(reason);
        }
    }
}
