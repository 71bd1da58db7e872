//! Listeners, and the way of a request to one.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyverbs_wire::{Mtu, limits};

use super::endpoint::Listener;
use super::ports::{Binding, Port, PortSpace};
use super::{Cm, Endpoint, Stage};
use crate::connection::{Request, RequestKind, Terms};
use crate::format::IpHeader;
use crate::{Dropped, Ece, EventKind, Id, Origin, Params, Path, QpType, Refused, RejectReason};

impl Cm {
    /// Starts to take requests. An unbound id gets an ephemeral port on the IPv4 wildcard.
    ///
    /// At most `backlog` requests (0 means 1,024, the most) wait to be handed out. Further ones
    /// are dropped, and their senders try again. A request from the network is taken only if it
    /// was sent to one of the addresses in `network`; others hear that nobody listens.
    pub fn listen(&mut self, id: Id, backlog: u32, network: Vec<IpAddr>) -> Result<(), Refused> {
        if let Stage::Idle = self.endpoint(id)?.stage {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let endpoint = self.endpoints.get_mut(&id).ok_or(Refused::UnknownId)?;
        if endpoint.af_ib {
            return Err(Refused::AfIb);
        }
        let (Stage::Bound, Some(held)) = (&endpoint.stage, endpoint.binding) else {
            return Err(Refused::WrongState);
        };
        let alone = Binding { shared: false, ..held };
        self.ports.exchange(id, held, alone)?;
        self.ports.listen(id, alone);
        let backlog =
            if backlog == 0 { limits::BACKLOG } else { limits::BACKLOG.min(backlog as usize) };
        endpoint.binding = Some(alone);
        endpoint.stage = Stage::Listening(Listener { backlog, pending: BTreeSet::new(), network });
        Ok(())
    }

    /// How many ids listen on a port number, in any port space.
    pub fn listeners(&self, number: u16) -> usize {
        PortSpace::ALL.map(|space| self.ports.listeners(Port { space, number })).into_iter().sum()
    }

    /// Says that the program is being given the [`EventKind::ConnectRequest`] of this id, which
    /// frees its place in the backlog and lets it outlive its listener. Accepting or rejecting
    /// does so too. If the id is unknown, it went with its listener: skip the event.
    pub fn hand_out(&mut self, request: Id) -> Result<(), Refused> {
        let listener = self.endpoint_mut(request)?.backlog_of.take();
        self.leave_backlog(request, listener);
        Ok(())
    }

    pub(super) fn leave_backlog(&mut self, request: Id, listener: Option<Id>) {
        if let Some(listener) = listener.and_then(|id| self.listener_mut(id)) {
            listener.pending.remove(&request);
        }
    }

    fn listener_mut(&mut self, id: Id) -> Option<&mut Listener> {
        match &mut self.endpoints.get_mut(&id)?.stage {
            Stage::Listening(listener) => Some(listener),
            _ => None,
        }
    }

    pub(super) fn on_request(&mut self, request: &Request) -> Result<(), Dropped> {
        let offered = self.offer(request);
        if let Err(Dropped::Rejected(reason)) = offered {
            self.manager.turn_away(request, reason);
        }
        offered
    }

    fn offer(&mut self, request: &Request) -> Result<(), Dropped> {
        let (listener, port) =
            self.find_listener(request).ok_or(Dropped::Rejected(RejectReason::NO_LISTENER))?;
        let Endpoint { owner, qp_type, .. } = *self.endpoints[&listener];
        let (header, terms, params) = read(request, qp_type)?;

        let has_room = self.listener_mut(listener).is_some_and(|it| it.pending.len() < it.backlog);
        let id = has_room.then(|| self.unused_id().ok()).flatten().ok_or(Dropped::BacklogFull)?;
        if let Some(listener) = self.listener_mut(listener) {
            listener.pending.insert(id);
        }
        let endpoint = Endpoint {
            stage: Stage::Connection(self.manager.admit(request, id, terms)),
            source: Some(SocketAddr::new(header.dest, port.number)),
            dest: Some(header.source),
            backlog_of: Some(listener),
            undecided: true,
            ..Endpoint::new(owner, port.space, qp_type)
        };
        self.insert(id, endpoint);
        self.manager.events.push_back((id, EventKind::ConnectRequest { listener, params }));
        Ok(())
    }

    /// Goes by the address that the packet came to, not by what it says inside.
    fn find_listener(&self, request: &Request) -> Option<(Id, Port)> {
        let port = Port::from_service(match &request.kind {
            RequestKind::Connect(req) => req.service,
            RequestKind::Lookup(req) => req.service,
        })?;
        let local = request.envelope.address.local.ip();
        let id = self.ports.listener(port, local)?;
        let Stage::Listening(listener) = &self.endpoints.get(&id)?.stage else { return None };
        let reachable = match request.envelope.origin {
            Origin::Local => true,
            Origin::Network => listener.network.iter().any(|ip| ip.to_canonical() == local),
        };
        reachable.then_some((id, port))
    }
}

/// Checks a request for a listener with this type of QP, and takes it apart.
fn read(request: &Request, qp_type: QpType) -> Result<(IpHeader, Terms, Params), Dropped> {
    let address = request.envelope.address;
    let (header, terms, params) = match &request.kind {
        RequestKind::Connect(req) if req.acceptor() == Some(qp_type) => {
            let (header, data) = IpHeader::split(&req.private_data)?;
            let params = Params {
                qpn: req.qpn,
                private_data: data.to_vec(),
                responder_resources: req.initiator_depth,
                initiator_depth: req.responder_resources,
                flow_control: req.flow_control,
                retry_count: req.retry_count,
                rnr_retry_count: req.rnr_retry_count,
                srq: req.srq,
                ece: Ece { vendor: req.vendor, options: request.envelope.modifier },
            };
            (header, Terms::proposed(qp_type, req), params)
        }
        RequestKind::Lookup(req) if qp_type == QpType::Ud => {
            let (header, data) = IpHeader::split(&req.private_data)?;
            let path = Path::new(address.local, address.remote, Mtu::default());
            let params = Params { private_data: data.to_vec(), ..Params::default() };
            (header, Terms::new(qp_type, path), params)
        }
        _ => return Err(Dropped::Rejected(RejectReason::BAD_TRANSPORT)),
    };
    // Otherwise a peer could pose as another host, or aim the listener's QP at one.
    let travelled = (address.remote, address.local);
    if header.gids() != travelled || (terms.path.dest, terms.path.source) != travelled {
        return Err(Dropped::Rejected(RejectReason::BAD_GID));
    }
    Ok((header, terms, params))
}
