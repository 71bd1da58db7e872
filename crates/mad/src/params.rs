//! What the two ends of a connection tell each other.

use anyverbs_wire::{Gid, Mtu, Qpn};

use crate::Timeout;

/// The type of the QP behind an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum QpType {
    /// Reliable connected.
    Rc,
    /// Unreliable connected.
    Uc,
    /// Unreliable datagram. It makes no connection: connecting looks up the listener's QP.
    Ud,
    /// The sending end of XRC, which connects.
    XrcSend,
    /// The receiving end of XRC, which accepts.
    XrcReceive,
}

impl QpType {
    /// Whether it makes requests that are acknowledged.
    pub(crate) fn is_requester(self) -> bool {
        matches!(self, Self::Rc | Self::XrcSend)
    }

    /// Whether it acknowledges requests.
    pub(crate) fn is_responder(self) -> bool {
        matches!(self, Self::Rc | Self::XrcReceive)
    }
}

/// One end's offer. UD uses only `qpn` and `private_data`.
///
/// In an event it is the peer's offer, with the two READ limits swapped so that they say what
/// this end should use.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Params {
    /// The QP of the end that makes the offer.
    pub qpn: Qpn,
    /// At most 56 bytes to connect and 196 to accept (UD: 180 and 136). No length travels, so an
    /// event holds that many, padded with zeros.
    pub private_data: Vec<u8>,
    /// How many READs and atomics it serves at once.
    pub responder_resources: u8,
    /// How many READs and atomics it asks for at once.
    pub initiator_depth: u8,
    /// Whether its acknowledgements carry credits.
    pub flow_control: bool,
    /// How often both ends resend after a timeout, at most 7. The connecting end decides.
    pub retry_count: u8,
    /// How often the other end resends to a receiver that is not ready; 7 is for ever.
    pub rnr_retry_count: u8,
    /// Whether the QP receives through a shared queue.
    pub srq: bool,
    /// What its adapter offers beyond the specification.
    pub ece: Ece,
}

/// Enhanced connection establishment: a vendor's own options, which are only passed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Ece {
    /// The vendor's OUI: 24 bits.
    pub vendor: u32,
    /// The options.
    pub options: u32,
}

/// The way to a peer, on port 1 with the default partition key and service level 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Path {
    /// This end.
    pub source: Gid,
    /// The peer.
    pub dest: Gid,
    /// The most payload in one packet.
    pub mtu: Mtu,
    /// The IP type of service.
    pub traffic_class: u8,
    /// The IPv6 flow label: 20 bits.
    pub flow_label: u32,
    /// The IP time to live.
    pub hop_limit: u8,
    /// How long a packet may be under way.
    pub packet_lifetime: Timeout,
}

impl Path {
    /// A path with the defaults of Linux 6.1.
    pub(crate) fn new(source: Gid, dest: Gid, mtu: Mtu) -> Self {
        let packet_lifetime = Timeout::saturating(18);
        Self { source, dest, mtu, traffic_class: 0, flow_label: 0, hop_limit: 64, packet_lifetime }
    }
}
