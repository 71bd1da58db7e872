//! Executing the requests that another process's XRC receive QP has got for an SRQ of ours.

use anyverbs_control::Slot;
use anyverbs_transport::{
    Discard, Fill, Frame, Link, Packet, PathLimits, Route, SendError, State, limits,
};
use anyverbs_wire::Qpn;

use super::message::{Lease, MAX_PAYLOAD, Message, Request, ToOwner, ToProxy, WireHeader};
use crate::engine::Engine;
use crate::probe::Object;
use crate::{Error, QpId};

/// The responses with a payload that the owner may have to hold, while the requester takes none.
const CREDIT: u32 = 16;

/// Its QP is in the table like any other, but no packet finds it by its number.
pub(super) struct Proxy {
    id: QpId,
    epoch: u32,
    /// The requests that it has taken since the last `Done`.
    taken: u32,
    credit: u32,
}

/// A proxy's link: it collects messages for the owner.
struct Responses {
    lease: Lease,
    credit: u32,
    messages: Vec<Vec<u8>>,
}

impl Link for Responses {
    fn path(&self, _: &Route) -> PathLimits {
        PathLimits { frame: MAX_PAYLOAD as u32, window: None }
    }

    fn send(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), SendError> {
        let credit =
            self.credit.checked_sub((frame.length > 0).into()).ok_or(SendError::Blocked)?;
        let response = ToOwner::Response(WireHeader::new(&frame.header));
        let mut bytes = Message::ToOwner(self.lease, response).encode(&[]);
        let start = bytes.len();
        bytes.resize(start + frame.length, 0);
        fill(0, &mut bytes[start..]).map_err(|denial| SendError::Denied(denial, 0))?;
        self.messages.push(bytes);
        self.credit = credit;
        Ok(())
    }
}

impl Engine {
    pub(super) fn on_owners_message(&mut self, lease: Lease, body: ToProxy, payload: &[u8]) {
        let proxy =
            self.resources.xrc.proxies.get_mut(&lease.qp).filter(|it| it.epoch == lease.epoch);
        match (body, proxy) {
            (ToProxy::Request(request), Some(_)) => self.execute(lease.qp, &request, payload),
            (ToProxy::Request(request), None) => match self.create_proxy(lease, &request) {
                Ok(()) => self.execute(lease.qp, &request, payload),
                Err(error) => {
                    crate::report(format_args!(
                        "XRC receive QP {} stops, since it cannot deliver to this process: {error}",
                        lease.qp
                    ));
                    self.resources.xrc.send(
                        Slot::of(lease.qp),
                        &Message::ToOwner(lease, ToOwner::Stopped),
                        &[],
                    );
                }
            },
            (ToProxy::Credit(count), Some(proxy)) => {
                proxy.credit = proxy.credit.saturating_add(count).min(CREDIT)
            }
            (ToProxy::Release, Some(_)) => self.remove_proxy(lease.qp),
            (_, None) => {}
        }
        self.resources.xrc.activate(lease.qp);
    }

    fn create_proxy(&mut self, lease: Lease, request: &Request) -> Result<(), Error> {
        self.remove_proxy(lease.qp);
        let table = &mut self.qps.table;
        table.check_room(limits::QPS, 0)?;
        let qpc = super::responder(table.next_id(), lease.qp, request.xrcd, request.attributes.mtu);
        let proxy =
            Proxy { id: table.insert(qpc.into()), epoch: lease.epoch, taken: 0, credit: CREDIT };
        self.resources.xrc.proxies.insert(lease.qp, proxy);
        Ok(())
    }

    fn execute(&mut self, qp: Qpn, request: &Request, payload: &[u8]) {
        let Some(proxy) = self.resources.xrc.proxies.get_mut(&qp) else { return };
        let Some(qpc) = self.qps.table.find_mut(proxy.id) else { return };
        proxy.taken = proxy.taken.saturating_add(1);
        let (responder, mut host) = qpc.split(&mut self.resources);
        responder.mirror(&request.attributes);
        if let Some(state) = request.state {
            responder.resume(state);
        }
        let outcome = request.header.decode().ok_or(Discard::Malformed).and_then(|header| {
            responder.receive(&Packet { header, payload, unit: request.unit, grh: None }, &mut host)
        });
        if let Err(reason) = outcome {
            self.counters.dropped(reason);
        }
    }

    /// Sends a proxy's responses, and after the last gives the expected PSN back.
    pub(super) fn advance_proxy(&mut self, qp: Qpn) {
        let Some(&Proxy { id, epoch, taken, credit }) = self.resources.xrc.proxies.get(&qp) else {
            return;
        };
        let Some(qpc) = self.qps.table.find_mut(id) else { return };
        let (lease, (responder, mut host)) = (Lease { qp, epoch }, qpc.split(&mut self.resources));
        let mut link = Responses { lease, credit, messages: Vec::new() };
        let is_done = responder.transmit(&mut host, &mut link).is_ok();
        let last = match responder.state() {
            State::Error if is_done => Some(ToOwner::Stopped),
            _ if is_done && taken > 0 => Some(ToOwner::Done(taken, responder.responder_state())),
            _ => None,
        };
        link.messages.extend(last.map(|body| Message::ToOwner(lease, body).encode(&[])));
        let xrc = &mut self.resources.xrc;
        xrc.outboxes.entry(Slot::of(qp)).or_default().extend(link.messages);
        xrc.proxies.insert(
            qp,
            Proxy { id, epoch, taken: if is_done { 0 } else { taken }, credit: link.credit },
        );
    }

    fn remove_proxy(&mut self, qp: Qpn) {
        let Some(Proxy { id, .. }) = self.resources.xrc.proxies.remove(&qp) else { return };
        if let Ok(mut qpc) = self.qps.table.remove(id) {
            let (responder, mut host) = qpc.split(&mut self.resources);
            responder.move_to_error(&mut host);
            self.resources.on_destroyed(Object::Qp(id.0));
        }
    }

    /// A process has ended, and its QPs with it.
    pub(super) fn remove_proxies(&mut self, owner: Slot) {
        let proxies = self.resources.xrc.proxies.keys().copied();
        for qp in proxies.filter(|&qp| Slot::of(qp) == owner).collect::<Vec<_>>() {
            self.remove_proxy(qp);
        }
    }
}
