//! Finding the UD QP behind a service: SIDR_REQ and SIDR_REP.

use std::time::Duration;

use anyverbs_wire::DEFAULT_PKEY;

use super::{Ending, Envelope, Manager, Name, Request, RequestKind, State, Terms, timing};
use crate::format::{CommId, IpHeader, Message, SidrRep, SidrReq, padded};
use crate::{DATAGRAM_QKEY, Dropped, EventKind, Id, Params, Refused};

impl Manager {
    pub fn look_up(
        &mut self,
        now: Duration,
        user: Id,
        terms: Terms,
        service: u64,
        header: IpHeader,
        params: &Params,
    ) -> Result<CommId, Refused> {
        let private_data = header.join(&params.private_data)?;
        self.start(now, user, terms, State::LookupSent, |sender| {
            Message::SidrReq(SidrReq { sender, pkey: DEFAULT_PKEY, service, private_data })
        })
    }

    pub(super) fn on_sidr_req(
        &mut self,
        envelope: Envelope,
        req: SidrReq,
    ) -> Result<Request, Dropped> {
        let Some(id) = self.table.holder(envelope, Name::Lookup(req.sender)) else {
            return Ok(Request { envelope, kind: RequestKind::Lookup(req) });
        };
        if let State::Lingering(Ending::Answered(rep)) = &self.table[id].state {
            self.answer(envelope, &Message::SidrRep(SidrRep::clone(rep)));
        }
        Err(Dropped::Duplicate)
    }

    pub(super) fn admit_lookup(
        &mut self,
        envelope: Envelope,
        req: &SidrReq,
        user: Id,
        terms: Terms,
    ) -> CommId {
        let id = self.open(envelope, Name::Lookup(req.sender), Some(user), terms);
        self.table[id].remote = req.sender;
        self.enter(id, State::LookupReceived { service: req.service });
        id
    }

    pub(super) fn accept_lookup(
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
        self.say(id, &Message::SidrRep(rep.clone()));
        self.linger(id, now + timing::KEEP_ANSWER, Ending::Answered(Box::new(rep)));
    }

    pub(super) fn on_sidr_rep(&mut self, envelope: Envelope, rep: &SidrRep) -> Result<(), Dropped> {
        let connection = self.table.addressed(envelope, rep.receiver)?;
        let State::LookupSent = connection.state else { return Err(Dropped::WrongState) };
        let SidrRep { status, qpn, qkey, .. } = *rep;
        let (path, private_data) = (connection.terms.path, rep.private_data.to_vec());
        let event = match status {
            SidrRep::FOUND => EventKind::DatagramResolved { qpn, qkey, path, private_data },
            _ => EventKind::DatagramRefused { status, private_data },
        };
        self.tell(rep.receiver, event);
        self.close(rep.receiver);
        Ok(())
    }
}
