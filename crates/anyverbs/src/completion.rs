//! Work completions.

use anyverbs_device::Cqe;
use anyverbs_transport::WcOpcode;
use anyverbs_wire::{Grh, Trailer};

use crate::cq::Posted;
use crate::{Buffer, Endpoint, Status};

/// Why a request or a receive failed. Its message names the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Failure(anyverbs_transport::Failure);

impl Failure {
    /// The work completion status that verbs report for this failure.
    pub fn status(self) -> Status {
        self.0.status()
    }
}

/// The work completion of a request or a receive.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The id that the work was posted with (`wr_id`).
    pub id: u64,
    /// The number of the queue pair.
    pub qp: u32,
    /// Whether the work was a receive.
    pub is_receive: bool,
    /// Why the work failed, if it did.
    pub failure: Option<Failure>,
    /// The posted buffer, whether the work failed or not. A receive's holds the message, or nothing if a
    /// WRITE with immediate data completed it.
    pub buffer: Buffer,
    /// The length of the message or the WRITE.
    pub length: usize,
    /// The immediate data that a receive got.
    pub immediate: Option<u32>,
    /// The sender of a received datagram, to which a reply can be addressed.
    pub sender: Option<Endpoint>,
}

impl Completion {
    pub(crate) fn new(entry: &Cqe, Posted { id, mut buffer, local, .. }: Posted) -> Self {
        let done = &entry.completion();
        let header = if done.sender.is_some() { Grh::LEN } else { 0 };
        let grh = done.sender.and_then(|_| buffer.whole().first_chunk().and_then(Grh::decode));
        match done.opcode {
            WcOpcode::Receive => buffer.set_range(header, done.length as usize),
            WcOpcode::ReceiveWrite => buffer.set_range(0, 0),
            _ => {}
        }
        Self {
            id,
            qp: entry.number().get(),
            is_receive: done.opcode.is_receive(),
            failure: done.failure.map(Failure),
            buffer,
            length: done.length as usize - header,
            immediate: match done.trailer {
                Trailer::Immediate(data) => Some(data),
                _ => None,
            },
            sender: done.sender.zip(grh).zip(local).map(|((sender, grh), local)| Endpoint {
                address: grh.source.ip(),
                qp: sender.qp.get(),
                ..local
            }),
        }
    }

    /// The completion itself, unless it reports a failure.
    pub fn ok(self) -> Result<Self, Failure> {
        self.failure.map_or(Ok(self), Err)
    }
}
