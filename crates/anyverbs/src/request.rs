//! Work for a send queue.

use std::ops::Range;

use anyverbs_transport::{Operation, SendFlags};
use anyverbs_wire::{AtomicOp, Trailer};

use crate::loan::Lent;
use crate::{Buffer, Endpoint, Loan, RemoteAddress};

/// A request for [`QueuePair::post`](crate::QueuePair::post). Each gives one completion, which
/// returns its buffer.
#[derive(Debug)]
#[must_use]
pub struct Request {
    pub(crate) operation: Operation,
    pub(crate) buffer: Buffer,
    pub(crate) flags: SendFlags,
    pub(crate) to: Option<Endpoint>,
    /// What is sent in place of the buffer.
    pub(crate) lent: Option<Lent>,
    pub(crate) followed: bool,
}

impl Request {
    fn new(operation: Operation, buffer: Buffer) -> Self {
        Self {
            operation,
            buffer,
            flags: SendFlags::SIGNALED,
            to: None,
            lent: None,
            followed: false,
        }
    }

    /// Sends the buffer to the peer's next receive.
    pub fn send(buffer: Buffer) -> Self {
        Self::new(Operation::Send(Trailer::None), buffer)
    }

    /// Like [`send`](Self::send), with immediate data for the receive's completion.
    pub fn send_with_immediate(buffer: Buffer, immediate: u32) -> Self {
        Self::new(Operation::Send(Trailer::Immediate(immediate)), buffer)
    }

    /// Sends a range of a loan. The buffer is only carried to the completion, and may be empty.
    ///
    /// # Panics
    /// If the range is not within the loan.
    pub fn send_lent(buffer: Buffer, loan: &Loan<'_>, range: Range<usize>) -> Self {
        Self { lent: Some(loan.part(range)), ..Self::send(buffer) }
    }

    /// Stores the buffer in the peer's memory.
    pub fn write(buffer: Buffer, to: RemoteAddress) -> Self {
        Self::new(Operation::Write(to.remote(), None), buffer)
    }

    /// Like [`write`](Self::write), and then completes the peer's next receive with immediate data.
    pub fn write_with_immediate(buffer: Buffer, to: RemoteAddress, immediate: u32) -> Self {
        Self::new(Operation::Write(to.remote(), Some(immediate)), buffer)
    }

    /// Fills the buffer from the peer's memory.
    pub fn read(buffer: Buffer, from: RemoteAddress) -> Self {
        Self::new(Operation::Read(from.remote()), buffer)
    }

    /// Adds to a word of the peer's. Its old value comes to the buffer's first eight bytes.
    pub fn fetch_add(buffer: Buffer, at: RemoteAddress, add: u64) -> Self {
        Self::new(Operation::Atomic(at.remote(), AtomicOp::FetchAdd(add)), buffer)
    }

    /// Replaces a word of the peer's that equals `compare`. Its old value comes as for `fetch_add`.
    pub fn compare_swap(buffer: Buffer, at: RemoteAddress, compare: u64, swap: u64) -> Self {
        Self::new(Operation::Atomic(at.remote(), AtomicOp::CompareSwap { compare, swap }), buffer)
    }

    /// Makes the request wait for earlier READs and atomics.
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | SendFlags::FENCE, ..self }
    }

    /// Makes the request raise a solicited event at the receiver.
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | SendFlags::SOLICITED, ..self }
    }

    /// Hints that another request follows at once, so that both can be sent together. If none does, this
    /// one is sent at the next poll that finds nothing, or within a few milliseconds.
    pub fn followed(self) -> Self {
        Self { followed: true, ..self }
    }

    /// Addresses a datagram. A UD queue pair needs this, and no other takes it.
    pub fn to(self, receiver: Endpoint) -> Self {
        Self { to: Some(receiver), ..self }
    }
}
