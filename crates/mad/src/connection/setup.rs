//! Connection establishment: REQ, REP and RTU, with MRA while the user has not yet decided.

use std::time::Duration;

use anyverbs_wire::{DEFAULT_PKEY, Psn, Qpn};

use super::{
    CloseReason, ConnectionAttrs, Manager, PeerKey, RecvInfo, Request, RequestKind, State, timing,
};
use crate::format::{CommId, IpHeader, Message, Mra, Rej, Rep, Req, Rtu, Subject, padded};
use crate::{Dropped, Ece, EventKind, Id, Params, QpType, Refused, RejectReason};

/// RoCE has no LIDs.
const PERMISSIVE_LID: u16 = 0xFFFF;

/// The largest value of a three-bit retry count.
const MAX_RETRIES: u8 = 7;

impl Manager {
    pub fn connect(
        &mut self,
        now: Duration,
        user: Id,
        attrs: ConnectionAttrs,
        service: u64,
        header: IpHeader,
        params: &Params,
    ) -> Result<CommId, Refused> {
        let (transport, extended_transport) =
            Req::transport_of(attrs.qp_type).ok_or(Refused::QpType)?;
        let attrs = ConnectionAttrs {
            local_qpn: params.qpn,
            rq_psn: Psn::new(self.random.u32()),
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            retry_count: params.retry_count.min(MAX_RETRIES),
            ece_options: params.ece.options,
            ..attrs
        };
        let req = Req {
            sender: CommId::NONE,
            vendor: params.ece.vendor,
            service,
            guid: self.guid,
            qpn: params.qpn,
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            remote_cm_response_timeout: timing::CM_RESPONSE_TIMEOUT,
            transport,
            flow_control: params.flow_control,
            psn: attrs.rq_psn,
            local_cm_response_timeout: timing::CM_RESPONSE_TIMEOUT,
            retry_count: attrs.retry_count,
            pkey: DEFAULT_PKEY,
            mtu: attrs.path.mtu,
            rnr_retry_count: params.rnr_retry_count.min(MAX_RETRIES),
            max_cm_retries: timing::MAX_CM_RETRIES,
            srq: params.srq,
            extended_transport,
            sender_lid: PERMISSIVE_LID,
            receiver_lid: PERMISSIVE_LID,
            sender_gid: attrs.path.source,
            receiver_gid: attrs.path.dest,
            flow_label: attrs.path.flow_label,
            traffic_class: attrs.path.traffic_class,
            hop_limit: attrs.path.hop_limit,
            ack_timeout: attrs.ack_timeout,
            private_data: header.join(&params.private_data)?,
        };
        self.open_active(now, user, attrs, State::ReqSent, |sender| {
            Message::Req(Req { sender, ..req })
        })
    }

    pub(super) fn on_req(
        &mut self,
        now: Duration,
        recv: RecvInfo,
        req: Req,
    ) -> Result<Request, Dropped> {
        if let Some(id) = self.table.find_by_peer_key(recv, PeerKey::Request(req.sender)) {
            self.on_duplicate_req(recv, id);
            return Err(Dropped::Duplicate);
        }
        if self.evict_stale(now, recv, PeerKey::Qp { guid: req.guid, qpn: req.qpn }) {
            // The remote QP is free now, so without a lingering entry a duplicate REQ would count as new.
            let id = self.admit_req(recv, &req, None, ConnectionAttrs::from_req(QpType::Rc, &req));
            self.send_rej(now, id, Rej::new(id, req.sender, Subject::Req, RejectReason::STALE));
            return Err(Dropped::Rejected(RejectReason::STALE));
        }
        Ok(Request { recv, kind: RequestKind::Connect(req) })
    }

    fn on_duplicate_req(&mut self, recv: RecvInfo, id: CommId) {
        let remote = self.table[id].remote;
        match self.table[id].state {
            State::ReqReceived { .. } => self.send_mra(id, Subject::Req),
            State::Lingering(_) => {
                self.reject_late(recv, id, remote, Subject::Req, RejectReason::STALE);
            }
            // The REP is being resent, or has arrived.
            _ => {}
        }
    }

    /// Ends the stale connection to a remote QP that the peer uses in a new REQ or REP. Returns
    /// whether that connection was established: its packets may then be in flight, and the new one
    /// must be rejected.
    fn evict_stale(&mut self, now: Duration, recv: RecvInfo, qp: PeerKey) -> bool {
        let Some(old) = self.table.find_by_peer_key(recv, qp) else { return false };
        let established = matches!(self.table[old].state, State::Established);
        if established {
            self.send_dreq(now, old);
        } else {
            self.reject_stale(now, old);
        }
        established
    }

    fn reject_stale(&mut self, now: Duration, id: CommId) {
        let rej = Rej::new(id, self.table[id].remote, self.subject(id), RejectReason::STALE);
        self.push_event(id, rej.event());
        self.send_rej(now, id, rej);
    }

    pub(super) fn admit_req(
        &mut self,
        recv: RecvInfo,
        req: &Req,
        user: Option<Id>,
        attrs: ConnectionAttrs,
    ) -> CommId {
        // The user moves its QP to RTR before it accepts, so the PSN is needed now.
        let attrs = ConnectionAttrs { rq_psn: Psn::new(self.random.u32()), ..attrs };
        let id = self.open_passive(recv, PeerKey::Request(req.sender), user, attrs);
        self.table.add_peer_key(id, recv, PeerKey::Qp { guid: req.guid, qpn: req.qpn });
        self.table[id].remote = req.sender;
        let total_timeout =
            timing::total_timeout(req.local_cm_response_timeout, req.max_cm_retries, &attrs.path);
        self.set_state(id, State::ReqReceived { total_timeout });
        id
    }

    /// Accepts the pending REQ, SIDR_REQ or REP.
    pub fn accept(
        &mut self,
        now: Duration,
        id: CommId,
        params: Option<&Params>,
    ) -> Result<(), Refused> {
        match (&self.table[id].state, params) {
            (&State::ReqReceived { total_timeout }, Some(params)) => {
                self.send_rep(now, id, params, total_timeout)
            }
            (&State::SidrReqReceived { service }, Some(params)) => {
                self.accept_sidr_req(now, id, service, params)
            }
            (State::RepReceived, None) => {
                self.set_state(id, State::Established);
                self.send_rtu(id);
                Ok(())
            }
            _ => Err(Refused::WrongState),
        }
    }

    fn send_rep(
        &mut self,
        now: Duration,
        id: CommId,
        params: &Params,
        total_timeout: Duration,
    ) -> Result<(), Refused> {
        self.table[id].attrs.ece_options = params.ece.options;
        let [_, vendor_high, vendor_middle, vendor_low] = params.ece.vendor.to_be_bytes();
        let connection = &self.table[id];
        let (qpn, xrc_qpn) = match connection.attrs.qp_type {
            QpType::XrcReceive => (Qpn::default(), params.qpn),
            _ => (params.qpn, Qpn::default()),
        };
        let rep = Rep {
            sender: id,
            receiver: connection.remote,
            qpn,
            xrc_qpn,
            psn: connection.attrs.rq_psn,
            vendor_high,
            vendor_middle,
            vendor_low,
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            ack_delay: timing::ACK_DELAY,
            flow_control: params.flow_control,
            rnr_retry_count: params.rnr_retry_count.min(MAX_RETRIES),
            srq: params.srq,
            guid: self.guid,
            private_data: padded(0, &params.private_data)?,
        };
        self.send_with_retries(
            id,
            &Message::Rep(rep),
            timing::retry_policy(now, total_timeout),
            State::RepSent,
        )?;
        let attrs = &mut self.table[id].attrs;
        attrs.local_qpn = params.qpn;
        attrs.responder_resources = params.responder_resources;
        attrs.initiator_depth = params.initiator_depth;
        Ok(())
    }

    pub(super) fn on_rep(
        &mut self,
        now: Duration,
        recv: RecvInfo,
        rep: &Rep,
    ) -> Result<(), Dropped> {
        let id = rep.receiver;
        let found = self.table.find(recv, id);
        match found.map(|connection| (&connection.state, connection.remote == rep.sender)) {
            Ok((State::ReqSent, _)) => return self.on_first_rep(now, recv, rep),
            Ok((State::RepReceived, true)) => self.send_mra(id, Subject::Rep),
            Ok((State::Established, true)) => self.send_rtu(id),
            Ok((
                State::DreqSent | State::DreqReceived | State::Lingering(CloseReason::Disconnected),
                true,
            )) => {}
            // Without a REJ the peer's user would wait for a minute.
            _ => {
                let reason = RejectReason::BAD_COMMUNICATION_ID;
                self.reject_late(recv, id, rep.sender, Subject::Rep, reason);
                return Err(Dropped::UnknownConnection);
            }
        }
        Err(Dropped::Duplicate)
    }

    fn on_first_rep(&mut self, now: Duration, recv: RecvInfo, rep: &Rep) -> Result<(), Dropped> {
        let id = rep.receiver;
        self.set_state(id, State::RepReceived);
        let connection = &mut self.table[id];
        connection.remote = rep.sender;
        let attrs = &mut connection.attrs;
        let qpn = if attrs.qp_type == QpType::XrcSend { rep.xrc_qpn } else { rep.qpn };
        attrs.remote_qpn = qpn;
        attrs.sq_psn = rep.psn;
        attrs.responder_resources = rep.initiator_depth;
        attrs.initiator_depth = rep.responder_resources;
        attrs.rnr_retry_count = rep.rnr_retry_count;
        attrs.ack_timeout = timing::ack_timeout(&attrs.path, rep.ack_delay);

        let qp = PeerKey::Qp { guid: rep.guid, qpn };
        if self.evict_stale(now, recv, qp) {
            self.reject_stale(now, id);
            return Err(Dropped::Rejected(RejectReason::STALE));
        }
        self.table.add_peer_key(id, recv, qp);
        let vendor = u32::from_be_bytes([0, rep.vendor_high, rep.vendor_middle, rep.vendor_low]);
        let params = Params {
            qpn,
            private_data: rep.private_data.to_vec(),
            responder_resources: rep.initiator_depth,
            initiator_depth: rep.responder_resources,
            flow_control: rep.flow_control,
            retry_count: 0,
            rnr_retry_count: rep.rnr_retry_count,
            srq: rep.srq,
            ece: Ece { vendor, options: recv.modifier },
        };
        self.push_event(id, EventKind::ConnectResponse(params));
        Ok(())
    }

    fn send_rtu(&mut self, id: CommId) {
        self.send(id, &Message::Rtu(Rtu { sender: id, receiver: self.table[id].remote }));
    }

    pub(super) fn on_rtu(&mut self, recv: RecvInfo, rtu: &Rtu) -> Result<(), Dropped> {
        let id = rtu.receiver;
        if let State::Lingering(CloseReason::Rejected(_)) =
            self.table.find_by_ids(recv, id, rtu.sender)?.state
        {
            self.reject_late(recv, id, rtu.sender, Subject::Other, RejectReason::APPLICATION);
        }
        self.establish(id).map_err(|refused| match refused {
            Refused::AlreadyEstablished => Dropped::Duplicate,
            _ => Dropped::WrongState,
        })
    }

    /// Establishes the connection on any proof that the peer has the REP: an RTU, or data.
    pub fn establish(&mut self, id: CommId) -> Result<(), Refused> {
        match self.table[id].state {
            State::RepSent => {
                self.set_state(id, State::Established);
                self.push_event(id, EventKind::Established);
                Ok(())
            }
            State::Established => Err(Refused::AlreadyEstablished),
            _ => Err(Refused::WrongState),
        }
    }

    fn send_mra(&mut self, id: CommId, subject: Subject) {
        let receiver = self.table[id].remote;
        let mra = Mra { sender: id, receiver, subject, timeout: timing::MRA_SERVICE_TIMEOUT };
        self.send(id, &Message::Mra(mra));
    }

    pub(super) fn on_mra(
        &mut self,
        now: Duration,
        recv: RecvInfo,
        mra: &Mra,
    ) -> Result<(), Dropped> {
        let connection = match mra.subject {
            Subject::Req => self.table.find(recv, mra.receiver),
            _ => self.table.find_by_ids(recv, mra.receiver, mra.sender),
        }?;
        let ((State::ReqSent, Subject::Req, Some(wr_id))
        | (State::RepSent, Subject::Rep, Some(wr_id))) =
            (&connection.state, mra.subject, connection.resend)
        else {
            return Err(Dropped::WrongState);
        };
        // Resends continue and trigger further MRAs, so the wait lasts as long as the peer is alive.
        let total_timeout = timing::total_timeout(mra.timeout, 0, &connection.attrs.path);
        self.layer.extend(wr_id, now + total_timeout);
        Ok(())
    }
}
