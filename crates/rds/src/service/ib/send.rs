//! The send ring: fragments, acknowledgements, RDMA and atomics. One signalled completion retires
//! the unsignalled entries before it.

use std::collections::VecDeque;

use anyverbs_transport::{
    self as verbs, Completion, Data, Destination, Failure, Remote, Request, SendFlags, Sge,
};
use anyverbs_wire::{AtomicOp, Rkey, Trailer};

use super::queues::{FlowControl, Queues};
use super::{ENTRY_SIZE, header_offset, receive};
use crate::protocol::MAX_MESSAGE;
use crate::protocol::connection::Transport;
use crate::protocol::fragments::{FRAGMENT, may_be_bare};
use crate::protocol::header::Header;
use crate::protocol::message::{Action, Atomic, Message, Operation, Stage, Status};
use crate::service::counters::Counter;
use crate::service::host::Host;
use crate::service::link::{LinkContext, LinkError};

pub const ENTRIES: u32 = 256;
const MAX_UNSIGNALLED: u32 = 16;
/// The size of the staging area. Operations' local bytes pass through it, so that nothing is written to
/// a program's memory after the program has cancelled them or closed its socket.
const STAGING: u64 = 2 * MAX_MESSAGE as u64;
const RING: u64 = ENTRIES as u64 * ENTRY_SIZE;
pub const BYTES: u64 = RING + STAGING;

/// An operation that has been posted.
#[derive(Clone, Copy)]
struct Posted {
    entry: u64,
    sequence: u64,
    step: usize,
    operation: Operation,
    local: Sge,
    /// For a masked atomic, the value that the word is assumed to have.
    guess: u64,
}

#[derive(Default)]
pub struct Sender {
    /// Entry numbers never wrap. `next` is the next to use, and `oldest` the oldest that is not retired.
    next: u64,
    oldest: u64,
    unsignalled: u32,
    /// The work requests that have not been posted yet.
    batch: Vec<(u64, verbs::Operation, Sge, SendFlags)>,
    completions: VecDeque<Completion>,
    operations: VecDeque<Posted>,
    staged: u64,
    scratch: Vec<u8>,
}

fn is_masked(operation: &Operation) -> bool {
    matches!(
        operation.action,
        Action::Atomic(Atomic::MaskedFetchAdd { .. } | Atomic::MaskedCompareSwap { .. })
    )
}

impl Sender {
    fn has_room(&self) -> bool {
        self.next - self.oldest < ENTRIES.into()
    }

    /// Whether anything waits for a send completion. If not, completions stay in the CQ and wake nobody.
    pub fn is_waiting(&self) -> bool {
        self.next - self.oldest > (ENTRIES / 2).into() || !self.operations.is_empty()
    }

    fn add(&mut self, operation: verbs::Operation, local: Sge, mut flags: SendFlags) -> u64 {
        if self.unsignalled == MAX_UNSIGNALLED {
            flags |= SendFlags::SIGNALED;
        }
        self.unsignalled =
            if flags.contains(SendFlags::SIGNALED) { 0 } else { self.unsignalled + 1 };
        self.batch.push((self.next, operation, local, flags));
        self.next += 1;
        self.next - 1
    }

    fn post(&mut self, posted: Posted) {
        let remote = Remote {
            address: posted.operation.address(),
            key: Rkey(posted.operation.cookie.key()),
        };
        let swap = |compare, swap| {
            verbs::Operation::Atomic(remote, AtomicOp::CompareSwap { compare, swap })
        };
        let operation = match posted.operation.action {
            Action::Write => verbs::Operation::Write(remote, None),
            Action::Read => verbs::Operation::Read(remote),
            Action::Atomic(Atomic::FetchAdd(add)) => {
                verbs::Operation::Atomic(remote, AtomicOp::FetchAdd(add))
            }
            Action::Atomic(Atomic::CompareSwap { compare, swap: new }) => swap(compare, new),
            // The standard has no opcode for masked atomics, so compare-and-swap is retried until the
            // guess is right.
            Action::Atomic(masked) => swap(posted.guess, masked.apply(posted.guess)),
        };
        let entry = self.add(operation, posted.local, SendFlags::SIGNALED);
        self.operations.push_back(Posted { entry, ..posted });
    }

    fn scratch(&mut self, local: Sge) -> &mut [u8] {
        self.scratch.resize(self.scratch.len().max(local.length as usize), 0);
        &mut self.scratch[..local.length as usize]
    }

    /// Retires what has completed.
    pub fn complete(&mut self, queues: &Queues, cx: &mut LinkContext<'_>) -> Result<(), LinkError> {
        queues.poll(false, &mut self.completions)?;
        while let Some(Completion { id, failure, .. }) = self.completions.pop_front() {
            self.oldest = id + 1;
            cx.host.counters.add(Counter::IbTxCqEvent, failure.is_none().into());
            if let Some(&posted) = self.operations.front().filter(|posted| posted.entry == id) {
                self.operations.pop_front();
                let status = match failure {
                    None => self.finish_operation(queues, cx, posted),
                    Some(Failure::RefusedAccess) => Some(Status::RemoteError),
                    Some(Failure::RefusedAsInvalid | Failure::PeerFailed) => {
                        Some(Status::OtherError)
                    }
                    Some(_) => Some(Status::Dropped),
                };
                status.inspect(|&status| {
                    cx.connection.on_operation(posted.sequence, posted.step, status)
                });
            }
            failure.map_or(Ok(()), |_| Err(LinkError(None)))?;
        }
        Ok(())
    }

    /// Copies an operation's result to its sender. Returns `None` if the operation is retried, or its
    /// message has ended.
    fn finish_operation(
        &mut self,
        queues: &Queues,
        cx: &LinkContext<'_>,
        posted: Posted,
    ) -> Option<Status> {
        let message = cx.connection.find(posted.sequence)?;
        if posted.operation.action == Action::Write || message.origin.is_none() {
            return Some(Status::Success);
        }
        let bytes = self.scratch(posted.local);
        queues.memory.read(posted.local.address, bytes).ok()?;
        if let (Action::Atomic(atomic), Some(&old)) = (posted.operation.action, bytes.first_chunk())
        {
            let old = u64::from_ne_bytes(old);
            if is_masked(&posted.operation) && old != posted.guess && atomic.apply(old) != old {
                self.post(Posted { guess: old, ..posted });
                return None;
            }
        }
        let scattered = cx.host.memory.scatter(message, posted.step, bytes);
        Some(scattered.map_or(Status::OtherError, |()| Status::Success))
    }

    /// Sends the connection's queued messages, and an ACK-only header if a pending ACK was not piggybacked.
    pub fn transmit(
        &mut self,
        queues: &Queues,
        flow: &mut FlowControl,
        cx: &mut LinkContext<'_>,
    ) -> Result<(), LinkError> {
        let (host, ack) = (&*cx.host, cx.connection.ack());
        let mut transmitter = Transmitter { sender: self, queues, flow, host, ack };
        cx.connection.transmit(host.map(cx.key.local), &mut transmitter);
        // Linux has at most one ACK in flight. Here that would cost a wake-up for the ACK's completion,
        // and leave the peer's senders waiting for a round trip.
        let ack_pending = transmitter.flow.is_ack_pending();
        let acked = ack_pending && transmitter.send(&Header::default(), &[], Part::WHOLE);
        host.counters.add(Counter::IbAckSent, acked.into());
        host.counters.add(Counter::IbAckSendDelayed, (ack_pending && !acked).into());
        if self.batch.is_empty() {
            return Ok(());
        }
        let posted = queues.device().post_sends(queues.qp()?, |poster| {
            self.batch.drain(..).try_for_each(|(id, operation, sge, flags)| {
                let (data, destination) = (Data::Registered(&[sge]), Destination::Peer);
                Ok(poster.post(&Request { id, operation, data, destination, flags })?)
            })
        });
        host.counters.add(Counter::IbAckSendFailure, (acked && posted.is_err()).into());
        Ok(posted?)
    }
}

/// Which part of a message a SEND has.
#[derive(Clone, Copy)]
struct Part {
    is_last: bool,
    /// See [`may_be_bare`].
    may_be_bare: bool,
}

impl Part {
    const WHOLE: Self = Self { is_last: true, may_be_bare: false };
}

struct Transmitter<'a> {
    sender: &'a mut Sender,
    queues: &'a Queues,
    flow: &'a mut FlowControl,
    host: &'a Host,
    ack: u64,
}

impl Transmitter<'_> {
    /// Adds one SEND, if the ring and the credits allow.
    fn send(&mut self, header: &Header, payload: &[u8], part: Part) -> bool {
        let counters = &self.host.counters;
        if !self.sender.has_room() {
            counters.count(Counter::IbTxRingFull);
            return false;
        }
        let Some(credits) = self.flow.credits.spend() else {
            counters.count(Counter::IbTxThrottle);
            return false;
        };
        counters.add(Counter::IbTxCreditUpdates, (credits > 0).into());
        let ack_requested = std::mem::take(&mut self.flow.ack_requested);
        counters
            .add(Counter::IbAckSendPiggybacked, (ack_requested && !header.is_ack_only()).into());
        let needs_header = credits > 0 || ack_requested || self.flow.last_ack_sent != self.ack;
        self.flow.last_ack_sent = self.ack;
        let at = receive::BYTES + header_offset(self.sender.next % u64::from(ENTRIES));
        let write = |at, bytes: &[u8]| {
            self.queues.memory.write(at, bytes).expect("a fragment fits its entry");
        };
        write(at + Header::LEN as u64, payload);
        let local = if part.may_be_bare && self.flow.sends_bare_fragments && !needs_header {
            self.queues.sge(at + Header::LEN as u64, payload.len())
        } else {
            write(at, &Header { ack: self.ack, credits, ..*header }.encode(true));
            self.queues.sge(at, Header::LEN + payload.len())
        };
        let solicited = part.is_last || self.flow.credits.are_low();
        let flags = if solicited { SendFlags::SOLICITED } else { SendFlags::empty() };
        self.sender.add(verbs::Operation::Send(Trailer::None), local, flags);
        true
    }

    /// Nothing may overtake a masked atomic, which can take several tries.
    fn is_blocked(&self) -> bool {
        self.sender.operations.back().is_some_and(|posted| is_masked(&posted.operation))
    }
}

impl Transport for Transmitter<'_> {
    fn data(&mut self, header: &Header, payload: &[u8], sent: &mut usize) -> bool {
        while !self.is_blocked() {
            let end = payload.len().min(*sent + FRAGMENT);
            let may_be_bare = may_be_bare(*sent, payload.len());
            let part = Part { is_last: end == payload.len(), may_be_bare };
            if !self.send(header, &payload[*sent..end], part) {
                break;
            }
            *sent = end;
            if end == payload.len() {
                return true;
            }
        }
        false
    }

    fn start(&mut self, message: &Message, step: usize) -> Stage {
        let (blocked, sender) = (self.is_blocked(), &mut *self.sender);
        if sender.operations.is_empty() {
            sender.staged = 0;
        }
        let fits = |it: &Operation| sender.staged + u64::from(it.length) <= STAGING;
        let operation =
            message.operations[step].filter(|it| fits(it) && sender.has_room() && !blocked);
        let Some(operation) = operation else { return Stage::Waiting };
        let local =
            self.queues.sge(receive::BYTES + RING + sender.staged, operation.length as usize);
        if operation.action == Action::Write {
            let bytes = sender.scratch(local);
            let gathered = self.host.memory.gather(message, step, bytes);
            if gathered.and_then(|()| self.queues.memory.write(local.address, bytes).ok()).is_none()
            {
                return Stage::Ended(Status::OtherError);
            }
        }
        sender.staged += u64::from(operation.length).next_multiple_of(64);
        sender.post(Posted {
            entry: 0,
            sequence: message.header.sequence,
            step,
            operation,
            local,
            guess: 0,
        });
        if let Action::Atomic(atomic) = operation.action {
            let counter = if atomic.adds() { Counter::IbAtomicFadd } else { Counter::IbAtomicCswp };
            self.host.counters.count(counter);
        }
        Stage::Posted
    }
}
