//! The connection manager's messages. Offsets count from the end of the MAD header.
//!
//! What RoCE has no use for (alternate paths, end-to-end contexts) is sent as zero and
//! ignored on arrival.

use anyverbs_wire::{Gid, Mtu, Psn, Qpn};

use super::field::{Field, bits, bytes, layout};
use super::{Class, CommId, IpHeader, Mad, Malformed, Method, RejectReason, Subject, Timeout};
use crate::{QpType, Refused};

layout! {
    /// REQ: requests a connection.
    pub(crate) struct Req {
        sender: CommId = bytes(0, 4),
        vendor: u32 = bytes(5, 3),
        service: u64 = bytes(8, 8),
        guid: u64 = bytes(16, 8),
        qpn: Qpn = bytes(32, 3),
        responder_resources: u8 = bytes(35, 1),
        initiator_depth: u8 = bytes(39, 1),
        /// How long the receiver may take to answer.
        remote_cm_response_timeout: Timeout = bits(43, 0, 5),
        transport: u8 = bits(43, 5, 2),
        flow_control: bool = bits(43, 7, 1),
        psn: Psn = bytes(44, 3),
        /// How long the sender may take to answer.
        local_cm_response_timeout: Timeout = bits(47, 0, 5),
        retry_count: u8 = bits(47, 5, 3),
        pkey: u16 = bytes(48, 2),
        mtu: Mtu = bits(50, 0, 4),
        rnr_retry_count: u8 = bits(50, 5, 3),
        /// How often either end may resend a message.
        max_cm_retries: u8 = bits(51, 0, 4),
        srq: bool = bits(51, 4, 1),
        extended_transport: u8 = bits(51, 5, 3),
        sender_lid: u16 = bytes(52, 2),
        receiver_lid: u16 = bytes(54, 2),
        sender_gid: Gid = bytes(56, 16),
        receiver_gid: Gid = bytes(72, 16),
        flow_label: u32 = bits(88, 0, 20),
        traffic_class: u8 = bytes(92, 1),
        hop_limit: u8 = bytes(93, 1),
        ack_timeout: Timeout = bits(95, 0, 5),
        private_data: [u8; 92] = bytes(140, 92),
    }
}

impl Req {
    /// The `transport` and `extended_transport` that a connecting QP announces.
    pub fn transport_of(qp_type: QpType) -> Option<(u8, u8)> {
        match qp_type {
            QpType::Rc => Some((0, 0)),
            QpType::Uc => Some((1, 0)),
            QpType::XrcSend => Some((3, 1)),
            QpType::Ud | QpType::XrcReceive => None,
        }
    }

    /// The type of QP that can accept this REQ.
    pub fn acceptor(&self) -> Option<QpType> {
        match (self.transport, self.extended_transport) {
            (0, _) => Some(QpType::Rc),
            (1, _) => Some(QpType::Uc),
            (3, 1) => Some(QpType::XrcReceive),
            _ => None,
        }
    }
}

layout! {
    /// MRA: acknowledges the receipt of a message, and asks for more time to answer it.
    pub(crate) struct Mra {
        sender: CommId = bytes(0, 4),
        receiver: CommId = bytes(4, 4),
        subject: Subject = bits(8, 0, 2),
        timeout: Timeout = bits(9, 0, 5),
    }
}

layout! {
    /// REJ: rejects a connection.
    pub(crate) struct Rej {
        sender: CommId = bytes(0, 4),
        receiver: CommId = bytes(4, 4),
        subject: Subject = bits(8, 0, 2),
        info_length: u8 = bits(9, 0, 7),
        reason: RejectReason = bytes(10, 2),
        info: [u8; 72] = bytes(12, 72),
        private_data: [u8; 148] = bytes(84, 148),
    }
}

impl Rej {
    pub fn new(sender: CommId, receiver: CommId, subject: Subject, reason: RejectReason) -> Self {
        let (info, private_data) = ([0; 72], [0; 148]);
        Self { sender, receiver, subject, info_length: 0, reason, info, private_data }
    }
}

layout! {
    /// REP: accepts a connection.
    pub(crate) struct Rep {
        sender: CommId = bytes(0, 4),
        receiver: CommId = bytes(4, 4),
        qpn: Qpn = bytes(12, 3),
        /// XRC puts its QP here and leaves `qpn` zero.
        xrc_qpn: Qpn = bytes(16, 3),
        psn: Psn = bytes(20, 3),
        /// The vendor's ID is spread over three bytes that were spare.
        vendor_high: u8 = bytes(15, 1),
        vendor_middle: u8 = bytes(19, 1),
        vendor_low: u8 = bytes(23, 1),
        responder_resources: u8 = bytes(24, 1),
        initiator_depth: u8 = bytes(25, 1),
        ack_delay: Timeout = bits(26, 0, 5),
        flow_control: bool = bits(26, 7, 1),
        rnr_retry_count: u8 = bits(27, 0, 3),
        srq: bool = bits(27, 3, 1),
        guid: u64 = bytes(28, 8),
        private_data: [u8; 196] = bytes(36, 196),
    }
}

layout! {
    /// RTU (ready to use): confirms a REP.
    pub(crate) struct Rtu {
        sender: CommId = bytes(0, 4),
        receiver: CommId = bytes(4, 4),
    }
}

layout! {
    /// DREQ: requests a disconnect.
    pub(crate) struct Dreq {
        sender: CommId = bytes(0, 4),
        receiver: CommId = bytes(4, 4),
        receiver_qpn: Qpn = bytes(8, 3),
    }
}

layout! {
    /// DREP: confirms a DREQ.
    pub(crate) struct Drep {
        sender: CommId = bytes(0, 4),
        receiver: CommId = bytes(4, 4),
    }
}

layout! {
    /// SIDR_REQ: asks which UD QP offers a service.
    pub(crate) struct SidrReq {
        sender: CommId = bytes(0, 4),
        pkey: u16 = bytes(4, 2),
        service: u64 = bytes(8, 8),
        private_data: [u8; 216] = bytes(16, 216),
    }
}

layout! {
    /// SIDR_REP: answers a SIDR_REQ.
    pub(crate) struct SidrRep {
        receiver: CommId = bytes(0, 4),
        status: u8 = bytes(4, 1),
        qpn: Qpn = bytes(8, 3),
        service: u64 = bytes(12, 8),
        qkey: u32 = bytes(20, 4),
        private_data: [u8; 136] = bytes(96, 136),
    }
}

impl SidrRep {
    pub const FOUND: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;

    /// An answer that names no QP.
    pub fn new(receiver: CommId, service: u64, status: u8) -> Self {
        Self { receiver, status, qpn: Qpn::default(), service, qkey: 0, private_data: [0; 136] }
    }
}

macro_rules! messages {
    ($($name:ident = $attribute:literal,)*) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub(crate) enum Message {
            $($name($name),)*
        }

        impl Message {
            pub const CLASS_VERSION: u8 = 2;

            /// Reads a MAD of the connection manager's class.
            pub fn decode(mad: &Mad) -> Result<Self, Malformed> {
                match mad.header.attribute {
                    $($attribute => $name::read(&mad.data).map(Self::$name),)*
                    other => Err(Malformed::Attribute(other)),
                }
            }

            pub fn encode(&self, transaction: u64) -> Mad {
                let mut mad = Mad::new(Class::CONNECTION, Self::CLASS_VERSION, Method::SEND, 0);
                mad.header.transaction = transaction;
                match self {
                    $(Self::$name(message) => {
                        mad.header.attribute = $attribute;
                        message.write(&mut mad.data);
                    })*
                }
                mad
            }
        }
    };
}

messages! {
    Req = 0x10,
    Mra = 0x11,
    Rej = 0x12,
    Rep = 0x13,
    Rtu = 0x14,
    Dreq = 0x15,
    Drep = 0x16,
    SidrReq = 0x17,
    SidrRep = 0x18,
}

/// A private-data field with `data` at `offset` and zeros around it.
pub(crate) fn padded<const N: usize>(offset: usize, data: &[u8]) -> Result<[u8; N], Refused> {
    let mut field = [0; N];
    field[offset..]
        .get_mut(..data.len())
        .ok_or(Refused::PrivateData { length: data.len(), room: N - offset })?
        .copy_from_slice(data);
    Ok(field)
}

/// Which connection a message of the connection manager belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionRef {
    /// A REQ or SIDR_REQ, which starts a new connection.
    Request {
        /// The sender's communication ID.
        id: u32,
        /// The source port.
        from: u16,
        /// The destination port.
        to: u16,
    },
    /// The sender's and the receiver's communication ID in any other message; an absent one is 0.
    CommIds([u32; 2]),
}

impl ConnectionRef {
    /// Returns `None` for a MAD that is not a message of the connection manager.
    pub fn of(payload: &[u8]) -> Option<Self> {
        let mad = Mad::decode(payload).ok().filter(|mad| mad.header.class == Class::CONNECTION)?;
        let request = |sender: CommId, service: u64, header: Result<(IpHeader, _), _>| {
            let from = header.ok()?.0.source.port();
            Some(Self::Request { id: sender.0, from, to: service as u16 })
        };
        let (sender, receiver) = match Message::decode(&mad).ok()? {
            Message::Req(it) => {
                return request(it.sender, it.service, IpHeader::split(&it.private_data));
            }
            Message::SidrReq(it) => {
                return request(it.sender, it.service, IpHeader::split(&it.private_data));
            }
            Message::SidrRep(it) => return Some(Self::CommIds([0, it.receiver.0])),
            Message::Mra(Mra { sender, receiver, .. })
            | Message::Rej(Rej { sender, receiver, .. })
            | Message::Rep(Rep { sender, receiver, .. })
            | Message::Rtu(Rtu { sender, receiver })
            | Message::Dreq(Dreq { sender, receiver, .. })
            | Message::Drep(Drep { sender, receiver }) => (sender, receiver),
        };
        Some(Self::CommIds([sender.0, receiver.0]))
    }
}
