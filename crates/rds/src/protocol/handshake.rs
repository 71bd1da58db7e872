//! The private data that the two ends of the IB transport exchange through the connection manager.

use std::net::IpAddr;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version that we propose: the first in which the type of service has an effect.
pub const VERSION: [u8; 2] = [4, 1];
const MIN_VERSION: [u8; 2] = [3, 1];
/// A bit for each minor version of ours.
const MINORS: u16 = 0b11;
/// What offers bare fragments. It stands in padding, which Linux sends as zeros and does not read.
const BARE_FRAGMENTS: [u8; 4] = *b"nohd";

/// The private data of a rejection for want of a common version.
pub const INCOMPATIBLE: [u8; 4] = 1u32.to_ne_bytes();

/// The connection manager's port for an address.
pub fn port(ip: IpAddr) -> u16 {
    if ip.is_ipv4() { 18634 } else { 16385 }
}

/// The private data of a connect request or reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    pub version: [u8; 2],
    pub tos: u8,
    /// The last sequence number received, so that the peer does not retransmit up to there.
    pub ack: u64,
    /// The receives that are posted, or 0 to go without credits.
    pub credits: u32,
    /// This end takes [bare fragments](super::fragments::may_be_bare).
    pub takes_bare_fragments: bool,
}

/// What follows the two addresses.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Tail {
    version: [u8; 2],
    minors: U16,
    tos: u8,
    reserved: [u8; 3],
    ack: U64,
    credits: U32,
    padding: [u8; 4],
}

impl PrivateData {
    pub fn encode(&self, own: IpAddr, peer: IpAddr) -> Vec<u8> {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let tail = Tail {
            version: self.version,
            minors: MINORS.into(),
            tos: self.tos,
            reserved: [0; 3],
            ack: self.ack.into(),
            credits: self.credits.into(),
            padding: if self.takes_bare_fragments { BARE_FRAGMENTS } else { [0; 4] },
        };
        [&octets(own), &octets(peer), tail.as_bytes()].concat()
    }

    /// The peer's private data, with the highest common version, if there is one. The addresses in the
    /// data are ignored: the connection manager's are used instead.
    pub fn decode(bytes: &[u8], own: IpAddr) -> Option<Self> {
        let (tail, _) =
            Tail::read_from_prefix(bytes.get(if own.is_ipv4() { 8 } else { 32 }..)?).ok()?;
        let version = match tail.version {
            MIN_VERSION => MIN_VERSION,
            [0, _] => [4, 0],
            [4, _] => [4, (tail.minors.get() & MINORS).checked_ilog2()? as u8],
            _ => return None,
        };
        Some(Self {
            version,
            tos: tail.tos,
            ack: tail.ack.get(),
            credits: tail.credits.get(),
            takes_bare_fragments: tail.padding == BARE_FRAGMENTS,
        })
    }
}
