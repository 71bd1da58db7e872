//! RDS itself: formats and state machines, with no I/O and no clock.

pub mod congestion;
pub mod connection;
pub mod credits;
pub mod fragments;
pub mod handshake;
pub mod header;
pub mod message;

#[cfg(test)]
mod tests;

/// The longest datagram, and the longest RDMA transfer.
pub const MAX_MESSAGE: usize = anyverbs_wire::limits::RDS_MESSAGE;

/// How a peer has broken the protocol. Its connection is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// A SEND ends inside its header, or before its fragment does.
    Truncated,
    /// The header's checksum is wrong.
    Checksum,
    /// The message is longer than [`MAX_MESSAGE`].
    TooLong,
    /// A fragment belongs to a different message than the previous fragment.
    Interleaved,
}
