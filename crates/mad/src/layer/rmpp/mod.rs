//! RMPP: multi-segment messages, sent under a sliding window that the receiver advances.

mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use anyverbs_wire::{Gid, limits};

use super::{Address, MadLayer, Outcome, Received, Rmpp, Transaction, WrId};
use crate::format::rmpp::{ABORT, ACK, DATA, HEADER_END, RmppStatus, STOP, Segment, VERSION};
use crate::{Dropped, Header, Mad, Method, Refused};
use incoming::Incoming;
pub(super) use outgoing::Outgoing;

/// The maximum length of a message, in bytes.
pub const MAX_MESSAGE_LEN: usize = limits::RMPP_MESSAGE;

/// Identifies a transfer, by the headers of its data segments.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    peer: (u16, Gid),
    transaction: Transaction,
    response: bool,
}

impl Key {
    fn new(address: Address, header: &Header) -> Self {
        let response = header.method.0 & 0x80 != 0;
        Self { peer: address.peer(), transaction: Transaction::of(header), response }
    }

    /// The key of the transfer that an ACK, STOP or ABORT refers to: the receiver inverts the
    /// response bit.
    fn opposite(self) -> Self {
        Self { response: !self.response, ..self }
    }
}

/// The maps are ordered, so that transfers that expire together do so in the same order in every run.
#[derive(Default)]
pub(super) struct Transfers {
    pub outgoing: BTreeMap<Key, (WrId, Outgoing)>,
    incoming: BTreeMap<Key, Incoming>,
    /// The bytes in all reassembly buffers of `incoming`.
    incoming_bytes: usize,
}

impl Transfers {
    pub fn check_room_for(&self, bytes: usize) -> Result<(), Refused> {
        let held: usize = self.outgoing.values().map(|(_, transfer)| transfer.len()).sum();
        let fits =
            self.outgoing.len() < limits::RMPP_TRANSFERS && held + bytes <= limits::RMPP_BYTES;
        if fits { Ok(()) } else { Err(Refused::TooMany("unfinished transfers")) }
    }

    /// Removes the transfer of a send that has ended.
    pub fn abandon(&mut self, wr_id: WrId, address: Address, header: &Header) {
        let key = Key::new(address, header);
        if self.outgoing.get(&key).is_some_and(|(owner, _)| *owner == wr_id) {
            self.outgoing.remove(&key);
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        let outgoing = self.outgoing.values().map(|(_, transfer)| transfer.deadline);
        outgoing.chain(self.incoming.values().map(|transfer| transfer.deadline)).min()
    }
}

impl Rmpp {
    /// Checks the length of a message from an agent in this mode. Returns whether the layer must
    /// segment it.
    pub fn segments(self, message: &[u8]) -> Result<bool, Refused> {
        let wrong = Refused::Length(message.len());
        let mad =
            Mad::starting(message).ok().filter(|_| message.len() >= HEADER_END).ok_or(wrong)?;
        let segmented = self == Self::Layer && Segment::of(&mad).is_some();
        let max_len = if segmented { MAX_MESSAGE_LEN } else { Mad::LEN };
        if message.len() <= max_len { Ok(segmented) } else { Err(wrong) }
    }
}

impl MadLayer {
    /// Handles a MAD that is part of a transfer.
    pub(super) fn on_segment(
        &mut self,
        now: Duration,
        segment: Segment,
        received: Received,
    ) -> Result<(), Dropped> {
        let key = Key::new(received.address, &received.mad.header);
        if segment.kind != DATA && self.transfers.outgoing.contains_key(&key.opposite()) {
            return self.on_reply(now, key.opposite(), &segment);
        }
        let recipient = self.find_agent(&received);
        match recipient.map(|(agent, _)| self.agents.rmpp(agent)) {
            Ok(Rmpp::Layer) => {}
            // The request has its response, yet the peer may have missed the last ACK.
            Err(_) if self.transfers.incoming.contains_key(&key) => {}
            Err(dropped) if segment.kind != DATA || !segment.first => return Err(dropped),
            _ => return self.route(received),
        }
        let status = match segment.kind {
            _ if segment.version != VERSION => RmppStatus::UnsupportedVersion,
            DATA if segment.first != (segment.number == 1) => RmppStatus::InconsistentFirst,
            DATA => {
                let request_waiting = matches!(recipient, Ok((_, Some(_))));
                return self.on_data(now, key, &segment, received, request_waiting);
            }
            STOP | ABORT => {
                self.remove_incoming(key);
                return Ok(());
            }
            ACK => return Err(Dropped::Segment),
            _ => RmppStatus::BadType,
        };
        self.remove_incoming(key);
        self.reply_to_sender(received.address, &received.mad, &error_segment(status));
        Err(Dropped::Segment)
    }

    /// Sends an ACK, STOP or ABORT to the sender of `template`.
    fn reply_to_sender(&mut self, address: Address, template: &Mad, reply: &Segment) {
        let mut mad = reply.to_mad(template, &[]);
        mad.header.method = Method(mad.header.method.0 ^ 0x80);
        // A reply that cannot be queued counts as lost, and the sender retries.
        let _ = self.respond(address, mad);
    }

    pub(super) fn expire_transfers(&mut self, now: Duration) {
        let Transfers { outgoing, incoming, .. } = &self.transfers;
        let due = outgoing.iter().filter(|(_, (_, transfer))| transfer.deadline <= now);
        let stale = incoming.iter().filter(|(_, transfer)| transfer.deadline <= now);
        let (due, stale): (Vec<_>, Vec<_>) =
            (due.map(|(&key, _)| key).collect(), stale.map(|(&key, _)| key).collect());
        due.into_iter().for_each(|key| self.resend_window(now, key));
        stale.into_iter().for_each(|key| self.abort_incoming(key, RmppStatus::TotalTimeTooLong));
    }

    fn fail_outgoing(&mut self, key: Key, outcome: Outcome, status: Option<RmppStatus>) {
        let Some((wr_id, transfer)) = self.transfers.outgoing.remove(&key) else { return };
        if let Some(status) = status {
            let _ = self
                .respond(transfer.address, error_segment(status).to_mad(&transfer.template, &[]));
        }
        self.end(wr_id, outcome);
    }
}

fn error_segment(status: RmppStatus) -> Segment {
    let kind = if matches!(status, RmppStatus::NoResources) { STOP } else { ABORT };
    Segment { status: status as u8, ..Segment::new(kind, 0, 0) }
}
