//! The numbers that MADs carry, each a type of its own.

use std::time::Duration;

/// A management class.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Class(pub u8);

impl Class {
    /// Subnet management, routed by LID.
    pub const SUBNET: Self = Self(0x01);
    /// Subnet administration.
    pub const ADMINISTRATION: Self = Self(0x03);
    /// Performance management.
    pub const PERFORMANCE: Self = Self(0x04);
    /// Connection management.
    pub const CONNECTION: Self = Self(0x07);
    /// Subnet management along a directed route.
    pub const SUBNET_DIRECTED: Self = Self(0x81);

    /// Whether the class is subnet management, which alone uses QP0.
    pub fn belongs_on_qp0(self) -> bool {
        matches!(self, Self::SUBNET | Self::SUBNET_DIRECTED)
    }

    /// Whether this is a vendor class whose MADs carry an OUI.
    pub(crate) fn has_oui(self) -> bool {
        matches!(self.0, 0x30..=0x4F)
    }

    /// If the class uses RMPP, the length of the headers that each segment repeats.
    pub fn segment_headers(self) -> Option<usize> {
        match self.0 {
            0x03 => Some(56),
            // Device management, device administration and boot services.
            0x06 | 0x10 | 0x12 => Some(64),
            _ => self.has_oui().then_some(40),
        }
    }
}

/// A management method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Method(pub u8);

impl Method {
    /// Reads an attribute.
    pub const GET: Self = Self(0x01);
    /// Writes an attribute.
    pub const SET: Self = Self(0x02);
    /// A message that has no response.
    pub const SEND: Self = Self(0x03);
    /// Reports an event, unsolicited.
    pub const TRAP: Self = Self(0x05);
    /// Tells the sender of a trap to stop repeating it.
    pub const TRAP_REPRESS: Self = Self(0x07);
    /// Answers a Get or a Set.
    pub const GET_RESPONSE: Self = Self(0x81);

    /// Whether a MAD with this method is routed by transaction ID, to the agent that sent the request.
    pub fn is_response(self) -> bool {
        self.0 & 0x80 != 0 || self == Self::TRAP_REPRESS
    }
}

/// Why a request was not carried out: the status of its response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Version = 0x04,
    Method = 0x08,
    /// The combination of method and attribute is not supported.
    Attribute = 0x0C,
    /// A field or the modifier is out of range.
    Value = 0x1C,
}

/// A communication ID: one end's identifier of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct CommId(pub u32);

impl CommId {
    /// The placeholder for an ID that is not yet known or not assigned.
    pub const NONE: Self = Self(0);
}

/// The message that an MRA or a REJ answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Req,
    Rep,
    Other,
}

impl Subject {
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Req, Self::Rep, Self::Other].get(usize::from(code)).copied()
    }
}

/// Why a connection was rejected. A peer may send any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RejectReason(pub u16);

impl RejectReason {
    /// The active side gave up.
    pub const TIMEOUT: Self = Self(4);
    /// The REP matches no outstanding REQ.
    pub const BAD_COMMUNICATION_ID: Self = Self(6);
    /// Nobody listens on that port.
    pub const NO_LISTENER: Self = Self(8);
    /// The listener is for another type of QP.
    pub const BAD_TRANSPORT: Self = Self(9);
    /// The QP is part of a stale connection.
    pub const STALE: Self = Self(10);
    /// The addresses in the request differ from those of its packet.
    pub const BAD_GID: Self = Self(12);
    /// The program rejected, or went away.
    pub const APPLICATION: Self = Self(28);
    /// The program lacks a vendor's option that the peer asked for.
    pub const VENDOR_OPTION: Self = Self(35);
}

/// A time of 4.096 µs × 2^code, with a code from 0 to 31.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(from = "u8")]
pub struct Timeout(u8);

impl From<u8> for Timeout {
    fn from(code: u8) -> Self {
        Self::saturating(code)
    }
}

impl Timeout {
    /// Clamps the code to 31.
    pub const fn saturating(code: u8) -> Self {
        Self(if code > 31 { 31 } else { code })
    }

    /// The code.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The time.
    pub const fn duration(self) -> Duration {
        Duration::from_nanos(4096 << self.0)
    }

    pub(crate) fn doubled(self) -> Self {
        Self::saturating(self.0 + 1)
    }

    pub(crate) fn halved(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The code nearest to the sum of both times.
    pub(crate) fn plus(self, other: Self) -> Self {
        let longer = self.max(other);
        if self.0.abs_diff(other.0) <= 1 { longer.doubled() } else { longer }
    }
}
