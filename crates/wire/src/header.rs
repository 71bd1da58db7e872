//! The transport headers of a packet, as one value.

use crate::{DEFAULT_PKEY, Psn, Qpn, Rkey};

/// The base transport header (BTH) and every extended header that its opcode calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The kind of connection.
    pub service: Service,
    /// The operation.
    pub body: Body,
    /// The QP that the packet is for.
    pub dest: Qpn,
    /// The packet's sequence number.
    pub psn: Psn,
    /// The partition key.
    pub pkey: u16,
    /// The receiver is to raise a solicited event.
    pub solicited: bool,
    /// The sender wants an acknowledgement.
    pub ack_request: bool,
    /// The sender's path migration state.
    pub migrated: bool,
}

impl Header {
    /// The longest run of transport headers: an XRC atomic's.
    pub const MAX_LEN: usize = 44;
    /// That of a SEND: the BTH alone.
    pub const SEND_LEN: usize = 12;
    /// That of an ACK: a BTH and an AETH.
    pub const ACK_LEN: usize = 16;
    /// That of a WRITE's first packet: a BTH and a RETH.
    pub const WRITE_LEN: usize = 28;

    /// Whether its partition key matches ours, which has full membership.
    #[inline]
    pub const fn in_default_partition(&self) -> bool {
        self.pkey | 0x8000 == DEFAULT_PKEY
    }

    /// A header in the default partition, with no flag set.
    #[inline]
    pub const fn new(service: Service, body: Body, dest: Qpn, psn: Psn) -> Self {
        Self {
            service,
            body,
            dest,
            psn,
            pkey: DEFAULT_PKEY,
            solicited: false,
            ack_request: false,
            migrated: false,
        }
    }
}

/// The kind of connection, with the header that only that kind carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud {
        /// Must equal the receiver's Q_Key.
        qkey: u32,
        /// The sender's QP.
        source: Qpn,
    },
    /// Extended reliable connection.
    Xrc {
        /// The shared receive queue that a request is for. Responses do not carry it.
        srq: u32,
    },
}

/// What a packet asks or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// Part of a SEND. Only a last part has a trailer.
    Send(Position, Trailer),
    /// Part of a WRITE.
    Write {
        /// Where the whole message goes; present on its first part alone.
        target: Option<Reth>,
        /// Whether the message ends here.
        last: bool,
        /// Immediate data, on a last part.
        immediate: Option<u32>,
    },
    /// A READ request.
    Read(Reth),
    /// A compare-and-swap or a fetch-and-add, on the eight bytes at an address.
    Atomic(u64, Rkey, AtomicOp),
    /// Eight bytes, in the payload, to be stored in one step.
    AtomicWrite(Reth),
    /// A request to make earlier writes visible or durable: the flush header, and a range.
    Flush(u32, Reth),
    /// Part of the answer to a READ. A middle part carries no AETH, and reads as a default one.
    ReadResponse(Position, Aeth),
    /// An ACK or a NAK.
    Ack(Aeth),
    /// The answer to an atomic, with the value that memory held before.
    AtomicAck(Aeth, u64),
    /// A congestion notification packet (CNP): packets of the QP have arrived with an ECN mark. It is of no
    /// service, and reads as RC.
    Cnp,
}

impl Body {
    /// Whether this travels from responder to requester.
    #[inline]
    pub const fn is_response(&self) -> bool {
        matches!(self, Self::ReadResponse(..) | Self::Ack(_) | Self::AtomicAck(..))
    }

    /// Where in its message the packet stands.
    #[inline]
    pub const fn position(&self) -> Position {
        match *self {
            Self::Send(position, _) | Self::ReadResponse(position, _) => position,
            Self::Write { target, last, .. } => Position { first: target.is_some(), last },
            _ => Position::ONLY,
        }
    }
}

/// Where in its message a packet stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// It begins the message.
    pub first: bool,
    /// It ends the message.
    pub last: bool,
}

impl Position {
    /// The start of a longer message.
    pub const FIRST: Self = Self { first: true, last: false };
    /// Neither end.
    pub const MIDDLE: Self = Self { first: false, last: false };
    /// The end of a longer message.
    pub const LAST: Self = Self { first: false, last: true };
    /// A whole message.
    pub const ONLY: Self = Self { first: true, last: true };
}

/// What a SEND delivers beside its payload: immediate data, or a key to invalidate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trailer {
    /// Nothing.
    #[default]
    None,
    /// Four bytes for the receive completion, as a big-endian number.
    Immediate(u32),
    /// A key that the receiver is to invalidate.
    Invalidate(Rkey),
}

/// The RDMA extended transport header (RETH): a range of the responder's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    /// The first byte.
    pub address: u64,
    /// The key that covers the range.
    pub key: Rkey,
    /// The length of the whole message.
    pub length: u32,
}

/// What an atomic does to its eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Adds, wrapping.
    FetchAdd(u64),
    /// Stores `swap` if memory holds `compare`.
    CompareSwap {
        /// The value expected.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
}

/// The ACK extended transport header (AETH).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aeth {
    /// ACK, RNR NAK or NAK.
    pub syndrome: Syndrome,
    /// The message sequence number: how many messages the responder has finished, in 24 bits.
    pub msn: u32,
}

/// The AETH's syndrome: what the responder did with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// ACK: the request was executed. The five bits are a credit code.
    Ack(u8),
    /// RNR NAK: no receive was posted. The five bits are the RNR timer code.
    RnrNak(u8),
    /// NAK: the request was refused.
    Nak(Nak),
}

impl Syndrome {
    /// An ACK that gives no end-to-end credits.
    pub const ACK: Self = Self::Ack(31);
}

impl Default for Syndrome {
    fn default() -> Self {
        Self::ACK
    }
}

/// Why a responder refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    /// PSN sequence error: a packet is missing. This is the only NAK that is not fatal.
    Sequence = 0,
    /// The request breaks the protocol, or the QP does not allow it.
    InvalidRequest,
    /// The key, range or rights are wrong.
    RemoteAccess,
    /// The responder failed on its own side.
    RemoteOperation,
}

/// The parts of an opcode: its operation in the low five bits, and its service in the high three.
pub(crate) mod opcode {
    pub const SEND_FIRST: u8 = 0x00;
    pub const SEND_ONLY: u8 = 0x04;
    pub const SEND_ONLY_IMMEDIATE: u8 = 0x05;
    pub const WRITE_FIRST: u8 = 0x06;
    pub const WRITE_ONLY: u8 = 0x0A;
    pub const WRITE_ONLY_IMMEDIATE: u8 = 0x0B;
    pub const READ: u8 = 0x0C;
    pub const RESPONSE_FIRST: u8 = 0x0D;
    pub const RESPONSE_MIDDLE: u8 = 0x0E;
    pub const RESPONSE_LAST: u8 = 0x0F;
    pub const RESPONSE_ONLY: u8 = 0x10;
    pub const ACK: u8 = 0x11;
    pub const ATOMIC_ACK: u8 = 0x12;
    pub const COMPARE_SWAP: u8 = 0x13;
    pub const FETCH_ADD: u8 = 0x14;
    pub const SEND_LAST_INVALIDATE: u8 = 0x16;
    pub const SEND_ONLY_INVALIDATE: u8 = 0x17;
    pub const FLUSH: u8 = 0x1C;
    pub const ATOMIC_WRITE: u8 = 0x1D;

    pub const RC: u8 = 0x00;
    pub const UC: u8 = 0x20;
    pub const UD: u8 = 0x60;
    pub const XRC: u8 = 0xA0;

    /// A whole opcode.
    pub const CNP: u8 = 0x81;
}
