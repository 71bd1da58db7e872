//! RoCEv2 as bytes: headers, the invariant CRC, and the numbers that they carry.
//!
//! Every other crate depends on this one, so the [`limits`] of all are here too.
//!
//! This crate does no I/O, reads no clock and keeps no connection state.

#![forbid(unsafe_code)]

mod decode;
mod encode;
mod ethernet;
mod grh;
mod header;
mod icrc;
mod lid;
pub mod limits;
mod numbers;
mod segment;

pub use decode::Malformed;
pub use grh::{Grh, checksum};
pub use header::{Aeth, AtomicOp, Body, Header, Nak, Position, Reth, Service, Syndrome, Trailer};
pub use icrc::{Flow, corrupt_icrc};
pub use lid::LidPath;
pub use numbers::{Gid, Lkey, Mtu, Psn, Qpn, Rkey};
pub use segment::Segment;

/// The UDP port that RoCEv2 packets are sent to.
pub const UDP_PORT: u16 = 4791;

/// The default partition key, with full membership.
pub const DEFAULT_PKEY: u16 = 0xFFFF;

/// The length of the invariant CRC that ends every packet.
pub const ICRC_LEN: usize = 4;

/// How many zero bytes follow a payload, to end it on a four-byte boundary.
pub const fn padding(payload: usize) -> usize {
    payload.wrapping_neg() % 4
}

/// Tells the compiler that the branch which calls this is rare, so that it keeps that branch's work off the
/// usual path. Rust has this as `std::hint::cold_path` only from 1.95 on.
#[cold]
#[inline]
pub fn cold_path() {}
