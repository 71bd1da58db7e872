//! Service ID resolution (SIDR_REQ and SIDR_REP): finding the UD QP of a service.

use std::time::Duration;

use anyverbs_wire::DEFAULT_PKEY;

use super::{
    CloseReason, ConnectionAttrs, Manager, PeerKey, RecvInfo, Request, RequestKind, State, timing,
};
use crate::format::{CommId, IpHeader, Message, SidrRep, SidrReq, padded};
use crate::{DATAGRAM_QKEY, Dropped, EventKind, Id, Params, Refused};

impl Manager {
    pub fn send_sidr_req(
        &mut self,
        now: Duration,
        user: Id,
        attrs: ConnectionAttrs,
        service: u64,
        header: IpHeader,
        params: &Params,
    ) -> Result<CommId, Refused> {
        let private_data = header.join(&params.private_data)?;
        self.open_active(now, user, attrs, State::SidrReqSent, |sender| {
            Message::SidrReq(SidrReq { sender, pkey: DEFAULT_PKEY, service, private_data })
        })
    }

    pub(super) fn on_sidr_req(&mut self, recv: RecvInfo, req: SidrReq) -> Result<Request, Dropped> {
        let Some(id) = self.table.find_by_peer_key(recv, PeerKey::Sidr(req.sender)) else {
            return Ok(Request { recv, kind: RequestKind::Sidr(req) });
        };
        if let State::Lingering(CloseReason::Answered(rep)) = &self.table[id].state {
            self.reply(recv, &Message::SidrRep(SidrRep::clone(rep)));
        }
        Err(Dropped::Duplicate)
    }

    pub(super) fn admit_sidr_req(
        &mut self,
        recv: RecvInfo,
        req: &SidrReq,
        user: Id,
        attrs: ConnectionAttrs,
    ) -> CommId {
        let id = self.open_passive(recv, PeerKey::Sidr(req.sender), Some(user), attrs);
        self.table[id].remote = req.sender;
        self.set_state(id, State::SidrReqReceived { service: req.service });
        id
    }

    pub(super) fn accept_sidr_req(
        &mut self,
        now: Duration,
        id: CommId,
        service: u64,
        params: &Params,
    ) -> Result<(), Refused> {
        let rep = SidrRep {
            qpn: params.qpn,
            qkey: DATAGRAM_QKEY,
            private_data: padded(0, &params.private_data)?,
            ..SidrRep::new(self.table[id].remote, service, SidrRep::FOUND)
        };
        self.send_sidr_rep(now, id, rep);
        Ok(())
    }

    pub(super) fn send_sidr_rep(&mut self, now: Duration, id: CommId, rep: SidrRep) {
        self.send(id, &Message::SidrRep(rep.clone()));
        self.linger(id, now + timing::REPLY_RETENTION, CloseReason::Answered(Box::new(rep)));
    }

    pub(super) fn on_sidr_rep(&mut self, recv: RecvInfo, rep: &SidrRep) -> Result<(), Dropped> {
        let connection = self.table.find(recv, rep.receiver)?;
        let State::SidrReqSent = connection.state else { return Err(Dropped::WrongState) };
        let SidrRep { status, qpn, qkey, .. } = *rep;
        let (path, private_data) = (connection.attrs.path, rep.private_data.to_vec());
        let event = match status {
            SidrRep::FOUND => EventKind::DatagramResolved { qpn, qkey, path, private_data },
            _ => EventKind::DatagramRefused { status, private_data },
        };
        self.push_event(rep.receiver, event);
        self.close(rep.receiver);
        Ok(())
    }
}
