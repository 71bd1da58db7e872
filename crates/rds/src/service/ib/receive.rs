//! The receive ring. Its queue fires only for a message's last fragment, so one turn retires a
//! batch of entries, each by its own completion.

use std::collections::VecDeque;
use std::time::Duration;

use anyverbs_device::Error;
use anyverbs_transport::{Completion, Sge};

use super::queues::{Account, Queues};
use super::{SLOT, slot};
use crate::protocol::Violation;
use crate::protocol::fragments::FRAGMENT;
use crate::protocol::header::{Flags, Header};
use crate::service::counters::Counter;
use crate::service::link::{Arriving, Broken, Ends, Progress, STALL};

/// Four times the fragments of the longest message, none of which wakes us.
pub const ENTRIES: u32 = 1024;
pub const BYTES: u64 = ENTRIES as u64 * SLOT;

pub struct Receiver {
    completions: VecDeque<Completion>,
    /// The entries to post again.
    free: Vec<(u64, Sge)>,
    arriving: Arriving,
}

impl Receiver {
    pub fn new(queues: &Queues) -> Result<Self, Error> {
        let mut receiver =
            Self { completions: VecDeque::new(), free: Vec::new(), arriving: Arriving::default() };
        (0..ENTRIES).for_each(|entry| receiver.recycle(queues, entry.into()));
        receiver.post(queues).map(|()| receiver)
    }

    fn recycle(&mut self, queues: &Queues, entry: u64) {
        self.free.push((entry, queues.sge(slot(entry), Header::LEN + FRAGMENT)));
    }

    fn post(&mut self, queues: &Queues) -> Result<(), Error> {
        let receives = self.free.iter().map(|(entry, sge)| (*entry, std::slice::from_ref(sge)));
        queues.device().post_receives(queues.qp()?, receives)?;
        self.free.clear();
        Ok(())
    }

    /// Arms the queue and retires what it holds. With a wait, it wants another turn without an event.
    pub fn advance(
        &mut self,
        queues: &Queues,
        account: &mut Account,
        ends: &mut Ends<'_>,
    ) -> Progress {
        // The queue is as long as the ring, so one poll after the arming empties it.
        queues.arm(true, !ends.host.wake_always)?;
        queues.poll(true, &mut self.completions)?;
        let exhausted = self.completions.len() == ENTRIES as usize;
        ends.host.counters.add(Counter::IbRxRingEmpty, exhausted.into());
        let mut wait: Option<Duration> = None;
        loop {
            let asks = self
                .arriving
                .assembly
                .whole()
                .is_some_and(|(it, _)| it.flags.contains(Flags::ACK_REQUIRED));
            if !self.arriving.pass_on(ends) {
                // The entries stay taken, and that holds the peer back.
                wait = Some(STALL);
                break;
            }
            account.asked |= asks;
            ends.host.counters.add(Counter::RecvAckRequired, asks.into());
            let Some(completion) = self.completions.pop_front() else { break };
            self.take(queues, account, ends, completion)?;
            self.recycle(queues, completion.id);
        }
        ends.host.counters.add(Counter::IbRxRefillFromCq, (!self.free.is_empty()).into());
        self.post(queues)?;
        Ok(wait)
    }

    fn take(
        &mut self,
        queues: &Queues,
        account: &mut Account,
        ends: &mut Ends<'_>,
        completion: Completion,
    ) -> Result<(), Broken> {
        completion.failure.map_or(Ok(()), |_| Err(Broken(None)))?;
        account.heard = true;
        let (at, counters, mut bytes) =
            (slot(completion.id), &ends.host.counters, [0; Header::LEN]);
        counters.count(Counter::IbRxCqEvent);
        let length =
            (completion.length as usize).checked_sub(Header::LEN).ok_or(Violation::Truncated)?;
        queues.memory.read(at, &mut bytes).map_err(|_| Broken(None))?;
        let header = Header::decode(bytes, true)?;
        ends.connection.on_ack(header.ack);
        account.credits.on_received(header.credits);
        counters.add(Counter::IbRxCreditUpdates, (header.credits > 0).into());
        if header.is_bare() {
            counters.count(Counter::IbAckReceived);
            return Ok(());
        }
        self.arriving.note_time();
        let room = self.arriving.assembly.fragment(header, length)?;
        queues.memory.read(at + Header::LEN as u64, room).map_err(|_| Broken(None))
    }
}
