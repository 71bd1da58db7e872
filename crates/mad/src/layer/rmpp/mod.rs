//! RMPP: messages of many segments, sent under a window that the receiver moves.

mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use anyverbs_wire::{Gid, limits};

use super::{Address, MadLayer, Outcome, Received, Rmpp, Transaction, WrId};
use crate::format::rmpp::{ABORT, ACK, DATA, END, Fault, STOP, Segment, VERSION};
use crate::{Dropped, Header, Mad, Method, Refused};
use incoming::Incoming;
pub(super) use outgoing::Outgoing;

/// The most bytes in one message.
pub const LONGEST_MESSAGE: usize = limits::RMPP_MESSAGE;

/// Names a transfer, by the headers of its data segments.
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

    /// The transfer that a MAD from its receiver is about. Such a MAD has the other direction.
    fn opposite(self) -> Self {
        Self { response: !self.response, ..self }
    }
}

/// Ordered, so that those which expire together do so in the same order in every run.
#[derive(Default)]
pub(super) struct Transfers {
    pub outgoing: BTreeMap<Key, (WrId, Outgoing)>,
    incoming: BTreeMap<Key, Incoming>,
    /// What all of `incoming` hold.
    incoming_bytes: usize,
}

impl Transfers {
    pub fn make_room_for(&self, bytes: usize) -> Result<(), Refused> {
        let held: usize = self.outgoing.values().map(|(_, transfer)| transfer.len()).sum();
        let fits =
            self.outgoing.len() < limits::RMPP_TRANSFERS && held + bytes <= limits::RMPP_BYTES;
        if fits { Ok(()) } else { Err(Refused::TooMany("unfinished transfers")) }
    }

    /// Forgets the transfer of a send that has ended.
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
    /// Checks the length of a message that such an agent sends, and says whether the layer is to
    /// cut it into segments.
    pub fn segments(self, message: &[u8]) -> Result<bool, Refused> {
        let wrong = Refused::Length(message.len());
        let mad = Mad::starting(message).ok().filter(|_| message.len() >= END).ok_or(wrong)?;
        let segmented = self == Self::Layer && Segment::of(&mad).is_some();
        let longest = if segmented { LONGEST_MESSAGE } else { Mad::LEN };
        if message.len() <= longest { Ok(segmented) } else { Err(wrong) }
    }
}

impl MadLayer {
    /// Takes a MAD that is part of a transfer.
    pub(super) fn on_segment(
        &mut self,
        now: Duration,
        segment: Segment,
        received: Received,
    ) -> Result<(), Dropped> {
        let key = Key::new(received.address, &received.mad.header);
        if segment.kind != DATA && self.transfers.outgoing.contains_key(&key.opposite()) {
            return self.on_verdict(now, key.opposite(), &segment);
        }
        let taker = self.taker(&received);
        match taker.map(|(agent, _)| self.agents.rmpp(agent)) {
            Ok(Rmpp::Layer) => {}
            // The request has its response, yet the peer may have missed the last ACK.
            Err(_) if self.transfers.incoming.contains_key(&key) => {}
            Err(dropped) if segment.kind != DATA || !segment.first => return Err(dropped),
            _ => return self.route(received),
        }
        let fault = match segment.kind {
            _ if segment.version != VERSION => Fault::Version,
            DATA if segment.first != (segment.number == 1) => Fault::FirstFlag,
            DATA => {
                let asked_anew = matches!(taker, Ok((_, Some(_))));
                return self.on_data(now, key, &segment, received, asked_anew);
            }
            STOP | ABORT => {
                self.forget_incoming(key);
                return Ok(());
            }
            ACK => return Err(Dropped::Segment),
            _ => Fault::Kind,
        };
        self.forget_incoming(key);
        self.tell_sender(received.address, &received.mad, &failure(fault));
        Err(Dropped::Segment)
    }

    /// Answers the sender of `model`.
    fn tell_sender(&mut self, address: Address, model: &Mad, verdict: &Segment) {
        let mut mad = verdict.around(model, &[]);
        mad.header.method = Method(mad.header.method.0 ^ 0x80);
        // One that finds no room is as good as lost, and the sender tries again.
        let _ = self.respond(address, mad);
    }

    pub(super) fn expire_transfers(&mut self, now: Duration) {
        let Transfers { outgoing, incoming, .. } = &self.transfers;
        let due = outgoing.iter().filter(|(_, (_, transfer))| transfer.deadline <= now);
        let stale = incoming.iter().filter(|(_, transfer)| transfer.deadline <= now);
        let (due, stale): (Vec<_>, Vec<_>) =
            (due.map(|(&key, _)| key).collect(), stale.map(|(&key, _)| key).collect());
        due.into_iter().for_each(|key| self.resend_window(now, key));
        stale.into_iter().for_each(|key| self.give_up_incoming(key, Fault::TooSlow));
    }

    fn fail_outgoing(&mut self, key: Key, outcome: Outcome, fault: Option<Fault>) {
        let Some((wr_id, transfer)) = self.transfers.outgoing.remove(&key) else { return };
        if let Some(fault) = fault {
            let _ = self.respond(transfer.address, failure(fault).around(&transfer.model, &[]));
        }
        self.end(wr_id, outcome);
    }
}

fn failure(fault: Fault) -> Segment {
    let kind = if matches!(fault, Fault::NoResources) { STOP } else { ABORT };
    Segment { status: fault as u8, ..Segment::new(kind, 0, 0) }
}
