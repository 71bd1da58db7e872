//! Making a connection: REQ, REP and RTU, with MRA while a user takes its time.

use std::time::Duration;

use anyverbs_wire::{DEFAULT_PKEY, Psn, Qpn};

use super::{Ending, Envelope, Manager, Name, Request, RequestKind, State, Terms, timing};
use crate::format::{CommId, IpHeader, Message, Mra, Rej, Rep, Req, Rtu, Subject, padded};
use crate::{Dropped, Ece, EventKind, Id, Params, QpType, Refused, RejectReason};

/// RoCE has no LIDs.
const PERMISSIVE_LID: u16 = 0xFFFF;

/// The most that the three bits of a retry count hold.
const MAX_RETRIES: u8 = 7;

impl Manager {
    pub fn connect(
        &mut self,
        now: Duration,
        user: Id,
        terms: Terms,
        service: u64,
        header: IpHeader,
        params: &Params,
    ) -> Result<CommId, Refused> {
        let (transport, extended_transport) =
            Req::transport_of(terms.qp_type).ok_or(Refused::QpType)?;
        let terms = Terms {
            local_qpn: params.qpn,
            receive_psn: Psn::new(self.random.u32()),
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            retry_count: params.retry_count.min(MAX_RETRIES),
            ece_options: params.ece.options,
            ..terms
        };
        let req = Req {
            sender: CommId::NONE,
            vendor: params.ece.vendor,
            service,
            guid: self.guid,
            qpn: params.qpn,
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            receiver_timeout: timing::RESPONSE,
            transport,
            flow_control: params.flow_control,
            psn: terms.receive_psn,
            sender_timeout: timing::RESPONSE,
            retry_count: terms.retry_count,
            pkey: DEFAULT_PKEY,
            mtu: terms.path.mtu,
            rnr_retry_count: params.rnr_retry_count.min(MAX_RETRIES),
            resends: timing::RESENDS,
            srq: params.srq,
            extended_transport,
            sender_lid: PERMISSIVE_LID,
            receiver_lid: PERMISSIVE_LID,
            sender_gid: terms.path.source,
            receiver_gid: terms.path.dest,
            flow_label: terms.path.flow_label,
            traffic_class: terms.path.traffic_class,
            hop_limit: terms.path.hop_limit,
            ack_timeout: terms.ack_timeout,
            private_data: header.join(&params.private_data)?,
        };
        self.start(now, user, terms, State::ReqSent, |sender| Message::Req(Req { sender, ..req }))
    }

    pub(super) fn on_req(
        &mut self,
        now: Duration,
        envelope: Envelope,
        req: Req,
    ) -> Result<Request, Dropped> {
        if let Some(id) = self.table.holder(envelope, Name::Request(req.sender)) {
            self.on_duplicate_req(envelope, id);
            return Err(Dropped::Duplicate);
        }
        if self.evict_stale(now, envelope, Name::Qp { guid: req.guid, qpn: req.qpn }) {
            // The QP is free now, so only a record keeps a duplicate from being taken as new.
            let id = self.admit_req(envelope, &req, None, Terms::proposed(QpType::Rc, &req));
            self.send_rej(now, id, Rej::new(id, req.sender, Subject::Req, RejectReason::STALE));
            return Err(Dropped::Rejected(RejectReason::STALE));
        }
        Ok(Request { envelope, kind: RequestKind::Connect(req) })
    }

    fn on_duplicate_req(&mut self, envelope: Envelope, id: CommId) {
        let remote = self.table[id].remote;
        match self.table[id].state {
            State::ReqReceived { .. } => self.ask_for_time(id, Subject::Req),
            State::Lingering(_) => {
                self.reject_late(envelope, id, remote, Subject::Req, RejectReason::STALE);
            }
            // The REP is being resent, or has arrived.
            _ => {}
        }
    }

    /// Ends the connection that holds a QP which the peer now offers anew. Says whether that
    /// connection was established: its packets may then be under way, and the offer must fail.
    fn evict_stale(&mut self, now: Duration, envelope: Envelope, qp: Name) -> bool {
        let Some(old) = self.table.holder(envelope, qp) else { return false };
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
        self.tell(id, rej.event());
        self.send_rej(now, id, rej);
    }

    pub(super) fn admit_req(
        &mut self,
        envelope: Envelope,
        req: &Req,
        user: Option<Id>,
        terms: Terms,
    ) -> CommId {
        // The user moves its QP to RTR before it accepts, so the PSN is needed now.
        let terms = Terms { receive_psn: Psn::new(self.random.u32()), ..terms };
        let id = self.open(envelope, Name::Request(req.sender), user, terms);
        self.table.claim(id, envelope, Name::Qp { guid: req.guid, qpn: req.qpn });
        self.table[id].remote = req.sender;
        let allowance = timing::allowance(req.sender_timeout, req.resends, &terms.path);
        self.enter(id, State::ReqReceived { allowance });
        id
    }

    /// Says yes to whatever the peer sent last.
    pub fn accept(
        &mut self,
        now: Duration,
        id: CommId,
        params: Option<&Params>,
    ) -> Result<(), Refused> {
        match (&self.table[id].state, params) {
            (&State::ReqReceived { allowance }, Some(params)) => {
                self.send_rep(now, id, params, allowance)
            }
            (&State::LookupReceived { service }, Some(params)) => {
                self.accept_lookup(now, id, service, params)
            }
            (State::RepReceived, None) => {
                self.enter(id, State::Established);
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
        allowance: Duration,
    ) -> Result<(), Refused> {
        self.table[id].terms.ece_options = params.ece.options;
        let [_, vendor_high, vendor_middle, vendor_low] = params.ece.vendor.to_be_bytes();
        let connection = &self.table[id];
        let (qpn, xrc_qpn) = match connection.terms.qp_type {
            QpType::XrcReceive => (Qpn::default(), params.qpn),
            _ => (params.qpn, Qpn::default()),
        };
        let rep = Rep {
            sender: id,
            receiver: connection.remote,
            qpn,
            xrc_qpn,
            psn: connection.terms.receive_psn,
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
        self.ask(id, &Message::Rep(rep), timing::patience(now, allowance), State::RepSent)?;
        let terms = &mut self.table[id].terms;
        terms.local_qpn = params.qpn;
        terms.responder_resources = params.responder_resources;
        terms.initiator_depth = params.initiator_depth;
        Ok(())
    }

    pub(super) fn on_rep(
        &mut self,
        now: Duration,
        envelope: Envelope,
        rep: &Rep,
    ) -> Result<(), Dropped> {
        let id = rep.receiver;
        let found = self.table.addressed(envelope, id);
        match found.map(|connection| (&connection.state, connection.remote == rep.sender)) {
            Ok((State::ReqSent, _)) => return self.on_first_rep(now, envelope, rep),
            Ok((State::RepReceived, true)) => self.ask_for_time(id, Subject::Rep),
            Ok((State::Established, true)) => self.send_rtu(id),
            Ok((
                State::DreqSent | State::DreqReceived | State::Lingering(Ending::Disconnected),
                true,
            )) => {}
            // Without an answer the peer's user would wait for a minute.
            _ => {
                let reason = RejectReason::BAD_COMMUNICATION_ID;
                self.reject_late(envelope, id, rep.sender, Subject::Rep, reason);
                return Err(Dropped::UnknownConnection);
            }
        }
        Err(Dropped::Duplicate)
    }

    fn on_first_rep(
        &mut self,
        now: Duration,
        envelope: Envelope,
        rep: &Rep,
    ) -> Result<(), Dropped> {
        let id = rep.receiver;
        self.enter(id, State::RepReceived);
        let connection = &mut self.table[id];
        connection.remote = rep.sender;
        let terms = &mut connection.terms;
        let qpn = if terms.qp_type == QpType::XrcSend { rep.xrc_qpn } else { rep.qpn };
        terms.remote_qpn = qpn;
        terms.send_psn = rep.psn;
        terms.responder_resources = rep.initiator_depth;
        terms.initiator_depth = rep.responder_resources;
        terms.rnr_retry_count = rep.rnr_retry_count;
        terms.ack_timeout = timing::ack_timeout(&terms.path, rep.ack_delay);

        let qp = Name::Qp { guid: rep.guid, qpn };
        if self.evict_stale(now, envelope, qp) {
            self.reject_stale(now, id);
            return Err(Dropped::Rejected(RejectReason::STALE));
        }
        self.table.claim(id, envelope, qp);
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
            ece: Ece { vendor, options: envelope.modifier },
        };
        self.tell(id, EventKind::ConnectResponse(params));
        Ok(())
    }

    fn send_rtu(&mut self, id: CommId) {
        self.say(id, &Message::Rtu(Rtu { sender: id, receiver: self.table[id].remote }));
    }

    pub(super) fn on_rtu(&mut self, envelope: Envelope, rtu: &Rtu) -> Result<(), Dropped> {
        let id = rtu.receiver;
        if let State::Lingering(Ending::Rejected(_)) =
            self.table.between(envelope, id, rtu.sender)?.state
        {
            self.reject_late(envelope, id, rtu.sender, Subject::Other, RejectReason::APPLICATION);
        }
        self.establish(id).map_err(|refused| match refused {
            Refused::AlreadyEstablished => Dropped::Duplicate,
            _ => Dropped::WrongState,
        })
    }

    /// Takes any proof that the peer has the REP.
    pub fn establish(&mut self, id: CommId) -> Result<(), Refused> {
        match self.table[id].state {
            State::RepSent => {
                self.enter(id, State::Established);
                self.tell(id, EventKind::Established);
                Ok(())
            }
            State::Established => Err(Refused::AlreadyEstablished),
            _ => Err(Refused::WrongState),
        }
    }

    fn ask_for_time(&mut self, id: CommId, subject: Subject) {
        let receiver = self.table[id].remote;
        let mra = Mra { sender: id, receiver, subject, timeout: timing::DECIDING };
        self.say(id, &Message::Mra(mra));
    }

    pub(super) fn on_mra(
        &mut self,
        now: Duration,
        envelope: Envelope,
        mra: &Mra,
    ) -> Result<(), Dropped> {
        let connection = match mra.subject {
            Subject::Req => self.table.addressed(envelope, mra.receiver),
            _ => self.table.between(envelope, mra.receiver, mra.sender),
        }?;
        let ((State::ReqSent, Subject::Req, Some(wr_id))
        | (State::RepSent, Subject::Rep, Some(wr_id))) =
            (&connection.state, mra.subject, connection.resend)
        else {
            return Err(Dropped::WrongState);
        };
        // Resends go on and draw further MRAs, so the wait lasts while the peer is alive.
        let allowance = timing::allowance(mra.timeout, 0, &connection.terms.path);
        self.layer.extend(wr_id, now + allowance);
        Ok(())
    }
}
