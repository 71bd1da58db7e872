//! An outgoing message, and the RDMA transfer and atomic that it may carry.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::header::Header;

/// Names registered memory to a peer: its key in the low half, and an offset in the high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cookie(pub u64);

impl Cookie {
    pub(crate) fn key(self) -> u32 {
        self.0 as u32
    }
}

/// How an RDMA transfer or an atomic ended. The values are those of `RDS_RDMA_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Status {
    /// The operation was executed once, and its datagram has arrived.
    Success = 0,
    /// The peer has no such cookie, or the range leaves its memory.
    RemoteError = 1,
    /// The sender cancelled the operation, which may have been executed.
    Cancelled = 2,
    /// The connection broke. The operation was executed once or not at all.
    Dropped = 3,
    /// Anything else, such as an atomic that is not aligned to 8 bytes.
    OtherError = 4,
}

/// What an atomic does to a 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds, wrapping.
    FetchAdd(u64),
    /// Stores `swap` if the word equals `compare`.
    CompareSwap {
        /// The value expected.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
    /// Adds to several fields, each of which wraps by itself.
    MaskedFetchAdd {
        /// What to add.
        add: u64,
        /// The top bit of each field, whose carry is lost.
        no_carry: u64,
    },
    /// Stores some bits if some bits are as expected.
    MaskedCompareSwap {
        /// The bits expected.
        compare: u64,
        /// The bits to store.
        swap: u64,
        /// Which bits are compared.
        compare_mask: u64,
        /// Which bits are stored.
        swap_mask: u64,
    },
}

impl Atomic {
    pub(crate) fn adds(self) -> bool {
        matches!(self, Self::FetchAdd(_) | Self::MaskedFetchAdd { .. })
    }

    /// The word's new value.
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd(add) => old.wrapping_add(add),
            Self::CompareSwap { compare, swap } if old == compare => swap,
            Self::MaskedFetchAdd { add, no_carry } => {
                (old & !no_carry).wrapping_add(add & !no_carry) ^ ((old ^ add) & no_carry)
            }
            Self::MaskedCompareSwap { compare, swap, compare_mask, swap_mask }
                if (old ^ compare) & compare_mask == 0 =>
            {
                old & !swap_mask | swap & swap_mask
            }
            Self::CompareSwap { .. } | Self::MaskedCompareSwap { .. } => old,
        }
    }
}

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Stores local bytes at the peer.
    Write,
    /// Fetches the peer's bytes.
    Read,
    /// Updates a word of the peer's, and fetches its old value.
    Atomic(Atomic),
}

/// An RDMA transfer or an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// What the operation does.
    pub action: Action,
    /// The peer's memory.
    pub cookie: Cookie,
    /// The offset in the peer's memory.
    pub offset: u64,
    /// How many bytes move.
    pub length: u32,
    /// The number of local ranges.
    pub vectors: u16,
    /// Returned in the operation's notification.
    pub token: u64,
    /// Whether success is reported too.
    pub notify: bool,
    /// Whether an empty datagram is left out.
    pub silent: bool,
    /// Whether the datagram waits until a read has completed.
    pub fence: bool,
}

impl Operation {
    /// The remote address, relative to the start of the peer's memory region.
    pub(crate) fn address(&self) -> u64 {
        (self.cookie.0 >> 32).wrapping_add(self.offset)
    }
}

/// A range of the sender's memory: the number of its loan, and its length.
pub type Vector = [u64; 2];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Waiting,
    Posted,
    Ended(Status),
}

/// The sender of a message, which is notified when the message ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub socket: u64,
    /// The process whose memory the vectors are in.
    pub process: u32,
    pub zerocopy: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub header: Header,
    /// The payload, and then each operation's vectors.
    pub body: Vec<u8>,
    /// The RDMA transfer and the atomic, which are posted in this order and before the datagram.
    pub operations: [Option<Operation>; 2],
    pub stages: [Stage; 2],
    /// `None` for the stack's own messages, and for a message that was cancelled when partly sent.
    pub origin: Option<Origin>,
}

impl Message {
    pub fn payload(&self) -> &[u8] {
        &self.body[..self.header.length as usize]
    }

    /// Each operation, with its position and stage.
    pub fn steps(&self) -> impl Iterator<Item = (usize, &Operation, Stage)> {
        (0..2).filter_map(|at| Some((at, self.operations[at].as_ref()?, self.stages[at])))
    }

    /// For each local range of an operation, its loan and its position within the transfer.
    pub fn ranges(&self, step: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
        let count = |step: usize| self.operations[step].map_or(0, |it| usize::from(it.vectors));
        let all = self.body[self.header.length as usize..].as_chunks::<16>().0.iter();
        all.skip(step * count(0)).take(count(step)).scan(0usize, |done, &bytes| {
            let [loan, length]: Vector = zerocopy::transmute!(bytes);
            let start = std::mem::replace(done, done.saturating_add(length as usize));
            Some((loan, start..*done))
        })
    }

    /// Whether a datagram follows the operations.
    pub fn has_datagram(&self) -> bool {
        self.header.length > 0
            || self.steps().next().is_none()
            || self.steps().any(|(_, operation, _)| !operation.silent)
    }

    pub fn operations_succeeded(&self) -> bool {
        self.steps().all(|(.., stage)| stage == Stage::Ended(Status::Success))
    }
}
