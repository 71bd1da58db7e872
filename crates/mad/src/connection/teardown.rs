//! Connection teardown: REJ, DREQ, DREP and time-wait.

use std::time::Duration;

use anyverbs_wire::limits;

use super::{CloseReason, Manager, PeerKey, RecvInfo, State, timing};
use crate::format::{CommId, Drep, Dreq, Message, Rej, SidrRep, Subject, padded};
use crate::{Dropped, EventKind, Failure, Refused, RejectReason};

impl Rej {
    pub(super) fn event(&self) -> EventKind {
        EventKind::Rejected { reason: self.reason, private_data: self.private_data.to_vec() }
    }
}

impl Manager {
    /// Rejects a connection that is not yet established, or a SIDR_REQ.
    pub fn reject(
        &mut self,
        now: Duration,
        id: CommId,
        reason: RejectReason,
        data: &[u8],
    ) -> Result<(), Refused> {
        let remote = self.table[id].remote;
        match self.table[id].state {
            State::ReqSent | State::ReqReceived { .. } | State::RepSent | State::RepReceived => {
                let mut rej = Rej::new(id, remote, self.subject(id), reason);
                rej.private_data = padded(0, data)?;
                if reason == RejectReason::TIMEOUT {
                    // The remote communication ID is unknown, so the peer finds the request by this
                    // end's GUID and ID.
                    rej.info = padded(0, &self.guid.to_be_bytes())?;
                    rej.info_length = 8;
                }
                self.send_rej(now, id, rej);
            }
            State::SidrReqReceived { service } => {
                let mut rep = SidrRep::new(remote, service, SidrRep::REJECTED);
                rep.private_data = padded(0, data)?;
                self.send_sidr_rep(now, id, rep);
            }
            _ => return Err(Refused::WrongState),
        }
        Ok(())
    }

    /// The message that a REJ would now answer.
    pub(super) fn subject(&self, id: CommId) -> Subject {
        match self.table[id].state {
            State::ReqReceived { .. } => Subject::Req,
            State::RepReceived => Subject::Rep,
            _ => Subject::Other,
        }
    }

    pub(super) fn send_rej(&mut self, now: Duration, id: CommId, rej: Rej) {
        self.send(id, &Message::Rej(rej.clone()));
        self.linger(id, now + timing::REPLY_RETENTION, CloseReason::Rejected(Box::new(rej)));
    }

    /// Rejects a message for a connection that has ended: with the earlier REJ if there was one,
    /// else with `reason`.
    pub(super) fn reject_late(
        &mut self,
        recv: RecvInfo,
        id: CommId,
        receiver: CommId,
        subject: Subject,
        reason: RejectReason,
    ) {
        let rej = match self.table.find(recv, id).map(|connection| &connection.state) {
            Ok(State::Lingering(CloseReason::Rejected(rej))) => {
                Rej { receiver, subject, ..Rej::clone(rej) }
            }
            _ => Rej::new(id, receiver, subject, reason),
        };
        self.reply(recv, &Message::Rej(rej));
    }

    pub(super) fn on_rej(
        &mut self,
        now: Duration,
        recv: RecvInfo,
        rej: &Rej,
    ) -> Result<(), Dropped> {
        let id = match rej.receiver {
            CommId::NONE => self.table.find_by_peer_key(recv, PeerKey::Request(rej.sender)),
            id => Some(id),
        };
        let id = id.ok_or(Dropped::UnknownConnection)?;
        let connection = self.table.find(recv, id)?;
        match connection.state {
            State::ReqSent => {}
            _ if connection.remote != rej.sender => return Err(Dropped::UnknownConnection),
            // The REQ was answered, so this REJ is for a stray duplicate of it.
            _ if rej.subject == Subject::Req => return Err(Dropped::WrongState),
            State::ReqReceived { .. }
            | State::RepSent
            | State::RepReceived
            | State::Established => {}
            State::DreqSent => {
                self.disconnected(now, id, None);
                return Ok(());
            }
            _ => return Err(Dropped::WrongState),
        }
        self.push_event(id, rej.event());
        self.abandon(now, id);
        Ok(())
    }

    /// Sends a DREQ, or the DREP for a received one. In other states, as in Linux, it does nothing.
    pub fn disconnect(&mut self, now: Duration, id: CommId) {
        match self.table[id].state {
            State::Established => self.send_dreq(now, id),
            State::DreqReceived => {
                self.send(id, &Message::Drep(Drep { sender: id, receiver: self.table[id].remote }));
                self.time_wait(now, id);
            }
            _ => {}
        }
    }

    pub(super) fn send_dreq(&mut self, now: Duration, id: CommId) {
        self.table.release_qp(id);
        let connection = &mut self.table[id];
        connection.transaction = self.agent.transaction(id.0);
        let receiver_qpn = connection.attrs.remote_qpn;
        let dreq = Dreq { sender: id, receiver: connection.remote, receiver_qpn };
        let retry_policy = timing::request_retry_policy(now, &connection.attrs.path);
        if self.send_with_retries(id, &Message::Dreq(dreq), retry_policy, State::DreqSent).is_err()
        {
            self.disconnected(now, id, Some(Failure::NoRoute));
        }
    }

    pub(super) fn on_dreq(
        &mut self,
        now: Duration,
        recv: RecvInfo,
        dreq: &Dreq,
    ) -> Result<(), Dropped> {
        let id = dreq.receiver;
        let drep = Message::Drep(Drep { sender: id, receiver: dreq.sender });
        let Ok(connection) = self.table.find_by_ids(recv, id, dreq.sender) else {
            self.reply(recv, &drep);
            return Err(Dropped::UnknownConnection);
        };
        if connection.attrs.local_qpn != dreq.receiver_qpn {
            return Err(Dropped::WrongQpn);
        }
        match connection.state {
            State::RepSent | State::Established => {
                if let State::RepSent = connection.state {
                    // The RTU was lost or overtaken. Users expect Established before Disconnected.
                    self.push_event(id, EventKind::Established);
                }
                self.set_state(id, State::DreqReceived);
                self.table.release_qp(id);
                self.table[id].transaction = recv.transaction;
                self.push_event(id, EventKind::Disconnected(None));
                Ok(())
            }
            // The DREQs crossed. The local user has already disconnected, so the DREP need not wait.
            State::DreqSent => {
                self.reply(recv, &drep);
                self.disconnected(now, id, None);
                Ok(())
            }
            State::Lingering(_) | State::Closed => {
                self.reply(recv, &drep);
                Err(Dropped::Duplicate)
            }
            State::DreqReceived => Err(Dropped::Duplicate),
            _ => Err(Dropped::WrongState),
        }
    }

    pub(super) fn on_drep(
        &mut self,
        now: Duration,
        recv: RecvInfo,
        drep: &Drep,
    ) -> Result<(), Dropped> {
        match self.table.find_by_ids(recv, drep.receiver, drep.sender)?.state {
            State::DreqSent => self.disconnected(now, drep.receiver, None),
            State::Lingering(_) => return Err(Dropped::Duplicate),
            _ => return Err(Dropped::WrongState),
        }
        Ok(())
    }

    /// Detaches the user. The connection stays for as long as it takes to notify the peer.
    pub fn release(&mut self, now: Duration, id: CommId) {
        self.table[id].user = None;
        let reason = match self.table[id].state {
            State::ReqSent => RejectReason::TIMEOUT,
            State::ReqReceived { .. }
            | State::RepSent
            | State::RepReceived
            | State::SidrReqReceived { .. } => RejectReason::APPLICATION,
            State::Established | State::DreqReceived => return self.disconnect(now, id),
            State::SidrReqSent | State::Closed => return self.close(id),
            State::DreqSent | State::Lingering(_) => return,
        };
        let rejected = self.reject(now, id, reason, &[]);
        debug_assert_eq!(rejected, Ok(()));
    }

    pub(super) fn disconnected(&mut self, now: Duration, id: CommId, failure: Option<Failure>) {
        self.push_event(id, EventKind::Disconnected(failure));
        self.time_wait(now, id);
    }

    fn time_wait(&mut self, now: Duration, id: CommId) {
        let until = now + limits::CM_WAIT.min(self.table[id].attrs.ack_timeout.duration());
        self.linger(id, until, CloseReason::Disconnected);
    }

    /// Ends a connection without sending a message to the peer.
    pub(super) fn abandon(&mut self, now: Duration, id: CommId) {
        if self.table.is_passive(id) {
            self.linger(id, now + timing::REPLY_RETENTION, CloseReason::Abandoned);
        } else {
            self.close(id);
        }
    }

    pub(super) fn linger(&mut self, id: CommId, until: Duration, reason: CloseReason) {
        if self.lingering.len() >= limits::TIMEWAIT_CONNECTIONS {
            self.expire_next_lingering();
        }
        // The peer may reconnect with the same QP at once. Duplicates are detected by communication ID.
        self.table.release_qp(id);
        self.set_state(id, State::Lingering(reason));
        self.lingering.insert((until, id));
    }

    pub(super) fn expire_next_lingering(&mut self) {
        let Some((_, id)) = self.lingering.pop_first() else { return };
        if let State::Lingering(CloseReason::Disconnected) = self.table[id].state {
            self.push_event(id, EventKind::TimeWaitExit);
        }
        self.close(id);
    }

    pub(super) fn close(&mut self, id: CommId) {
        self.set_state(id, State::Closed);
        match self.table[id].user {
            Some(_) => self.table.release_peer_keys(id),
            None => self.table.remove(id),
        }
    }
}
