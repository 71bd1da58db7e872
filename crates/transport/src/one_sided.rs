//! Requests that need nothing of the responder but its memory, and carrying them out without a packet.

use anyverbs_wire::{AtomicOp, Body, Reth};

use crate::requester::reth;
use crate::send_queue::Wqe;
use crate::{Access, Failure, Host, Link, Offer, Operation, Qp};

/// A request waits for those before it if they are all for its key, as far back as this.
const STREAM: usize = 32;

/// A WRITE, a READ or an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OneSided {
    /// The responder's memory.
    pub target: Reth,
    /// The right that it takes, which tells a WRITE from a READ.
    pub access: Access,
    /// The operation, if it is an atomic.
    pub atomic: Option<AtomicOp>,
}

impl OneSided {
    /// The request that a packet begins, if it names any memory.
    #[inline(always)]
    pub fn of_packet(body: &Body) -> Option<Self> {
        let (target, access, atomic) = match *body {
            Body::Write { target, .. } => (target?, Access::REMOTE_WRITE, None),
            Body::Read(target) => (target, Access::REMOTE_READ, None),
            Body::Atomic(address, key, op) => {
                (Reth { address, key, length: 8 }, Access::REMOTE_ATOMIC, Some(op))
            }
            _ => return None,
        };
        (target.length > 0).then_some(Self { target, access, atomic })
    }

    fn of_wqe(wqe: &Wqe) -> Option<Self> {
        let (remote, access, atomic) = match wqe.operation {
            Operation::Write(remote, None) => (remote, Access::REMOTE_WRITE, None),
            Operation::Read(remote) => (remote, Access::REMOTE_READ, None),
            Operation::Atomic(remote, op) if wqe.length == 8 => {
                (remote, Access::REMOTE_ATOMIC, Some(op))
            }
            _ => return None,
        };
        let target = reth(remote, 0, wqe.length);
        (wqe.length > 0 && wqe.failure.is_none()).then_some(Self { target, access, atomic })
    }
}

/// What has become of a new WQE that was offered to a link with direct access.
pub(crate) enum Offered {
    /// It is to go as packets.
    Declined,
    /// It is to be offered again, when those before it have completed.
    Waiting,
    Done(Result<(), Failure>),
}

impl Qp {
    /// Offers the new WQE at the cursor to a link that can reach some of the responder's memory.
    #[inline(never)]
    pub(crate) fn offer(&mut self, host: &mut impl Host, link: &mut impl Link) -> Offered {
        let (cursor, dest, entries) =
            (self.requester.cursor, self.attributes.dest, &self.sends.entries);
        let Some(request) = OneSided::of_wqe(&entries[cursor]) else { return Offered::Declined };
        if cursor == 0 {
            let outcome = self.execute_oldest(&request, host, link);
            // The cause is the local buffer or the thread, so the next ones would have waited in vain too.
            if outcome.is_none() && link.is_mapped(dest, &request) {
                self.requester.without_waiting = u8::MAX;
            }
            return outcome.map_or(Offered::Declined, Offered::Done);
        }
        if self.requester.without_waiting > 0 {
            self.requester.without_waiting -= 1;
            return Offered::Declined;
        }
        // It must not overtake. Unless it waits, a stream would always have requests outstanding.
        let has_same_key = |index| {
            OneSided::of_wqe(&entries[index]).is_some_and(|it| it.target.key == request.target.key)
        };
        let waits = link.is_mapped(dest, &request)
            && (cursor.saturating_sub(STREAM)..cursor).rev().all(has_same_key);
        if waits { Offered::Waiting } else { Offered::Declined }
    }

    #[inline(always)]
    fn execute_oldest(
        &self,
        request: &OneSided,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Option<Result<(), Failure>> {
        let (wqe, storage) = (&self.sends.entries[0], self.sends.data());
        let access = wqe.operation.local_access();
        let local = storage
            .buffer(wqe)
            .only_range(0, wqe.length as usize, access)
            .and_then(|range| host.lend(range));
        // An atomic must not be executed if there is no place for its result.
        if wqe.operation.fetches() && local.is_none() {
            return None;
        }
        let fill = |offset, into: &mut [u8]| storage.gather(wqe, host, offset, into);
        let (route, dest) = (&self.attributes.route, self.attributes.dest);
        let offer = Offer { route, source: self.number, dest, request, local };
        let original = link.execute(offer, fill)?.to_ne_bytes();
        let stored =
            request.atomic.map_or(Ok(()), |_| storage.buffer(wqe).scatter(host, 0, &original));
        Some(stored.map_err(Failure::LocalMemory))
    }
}
