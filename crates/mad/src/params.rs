//! The parameters that the two ends of a connection exchange.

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
    /// Whether the QP sends requests that are acknowledged.
    pub(crate) fn is_requester(self) -> bool {
        matches!(self, Self::Rc | Self::XrcSend)
    }

    /// Whether the QP acknowledges requests.
    pub(crate) fn is_responder(self) -> bool {
        matches!(self, Self::Rc | Self::XrcReceive)
    }
}

/// One end's connection parameters, like `rdma_conn_param`. UD uses only `qpn` and `private_data`.
///
/// In an event these are the peer's parameters, with `responder_resources` and `initiator_depth`
/// swapped so that they say what this end should use.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Params {
    /// The QP of the end that sends the parameters.
    pub qpn: Qpn,
    /// At most 56 bytes to connect and 196 to accept (UD: 180 and 136). The length is not
    /// transmitted, so an event holds that many, padded with zeros.
    pub private_data: Vec<u8>,
    /// How many READs and atomics the QP serves at once, as responder.
    pub responder_resources: u8,
    /// How many READs and atomics the QP has outstanding at once, as requester.
    pub initiator_depth: u8,
    /// Whether the QP's ACKs carry end-to-end credits.
    pub flow_control: bool,
    /// How often both ends retry after an ACK timeout, at most 7. The active side decides.
    pub retry_count: u8,
    /// How often the other end retries after an RNR NAK; 7 is for ever.
    pub rnr_retry_count: u8,
    /// Whether the QP receives through an SRQ.
    pub srq: bool,
    /// The adapter's vendor options.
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

/// The path to a peer, on port 1 with the default P_Key and service level 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Path {
    /// This end.
    pub source: Gid,
    /// The peer.
    pub dest: Gid,
    /// The path MTU.
    pub mtu: Mtu,
    /// The IP type of service.
    pub traffic_class: u8,
    /// The IPv6 flow label: 20 bits.
    pub flow_label: u32,
    /// The IP time to live.
    pub hop_limit: u8,
    /// How long a packet may be in flight.
    pub packet_lifetime: Timeout,
}

impl Path {
    /// A path with the defaults of Linux 6.1.
    pub(crate) fn new(source: Gid, dest: Gid, mtu: Mtu) -> Self {
        let packet_lifetime = Timeout::saturating(18);
        Self { source, dest, mtu, traffic_class: 0, flow_label: 0, hop_limit: 64, packet_lifetime }
    }
}
