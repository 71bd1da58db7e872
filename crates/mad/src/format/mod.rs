//! The wire formats of MADs. The bytes are untrusted.

mod field;
mod ip;
mod message;
mod numbers;
pub(crate) mod rmpp;
pub(crate) mod smp;

pub(crate) use field::{BitRange, bits, bytes};
use field::{Field, layout};
pub(crate) use ip::IpHeader;
pub use message::ConnectionRef;
pub(crate) use message::{Drep, Dreq, Message, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq, padded};
pub use numbers::{Class, Method, RejectReason, Timeout};
pub(crate) use numbers::{CommId, Status, Subject};

pub(crate) const BASE_VERSION: u8 = 1;
const HEADER_LEN: usize = 24;
/// The D bit in the status of a directed-route SMP: set on the return path.
const DIRECTION_BIT: u16 = 0x8000;

/// Why bytes are not a MAD, or not a message of the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// The MAD is not 256 bytes long.
    #[error("a MAD has 256 bytes, not {0}")]
    Length(usize),
    /// The base version is not 1.
    #[error("base version {0} is unknown")]
    BaseVersion(u8),
    /// The attribute is no message that this connection manager knows.
    #[error("connection message {0:#06x} is unknown")]
    Attribute(u16),
    /// The path MTU's code is not 1 to 5.
    #[error("MTU code {0} is unknown")]
    Mtu(u8),
    /// An MRA or REJ says that it answers a reserved kind of message.
    #[error("it answers a reserved kind of message")]
    Subject,
    /// The version of a request's IP header is not 0.
    #[error("IP header version {0:#04x} is unknown")]
    IpHeaderVersion(u8),
    /// A request's IP header is for neither IPv4 nor IPv6.
    #[error("IP version {0} is unknown")]
    IpVersion(u8),
}

layout! {
    /// The common MAD header, without its base version.
    pub struct Header {
        /// The management class.
        class: Class = bytes(1, 1),
        /// The version of that class.
        class_version: u8 = bytes(2, 1),
        /// What to do with the attribute.
        method: Method = bytes(3, 1),
        /// In a response, 0 or what went wrong.
        status: u16 = bytes(4, 2),
        /// The class-specific field.
        class_specific: u16 = bytes(6, 2),
        /// The transaction ID, which pairs a response with its request. The upper half is the
        /// requesting agent's ID.
        transaction: u64 = bytes(8, 8),
        /// The attribute ID.
        attribute: u16 = bytes(16, 2),
        /// The attribute modifier, which selects an instance of the attribute.
        modifier: u32 = bytes(20, 4),
    }
}

impl Header {
    /// The header's length, including the base version.
    pub const LEN: usize = HEADER_LEN;

    /// The start of a MAD that has this header.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut start = [0; Self::LEN];
        start[0] = BASE_VERSION;
        self.write(&mut start);
        start
    }

    /// Reads the start of a MAD, whatever its base version.
    pub fn decode(message: &[u8]) -> Result<Self, Malformed> {
        Self::read(message.get(..Self::LEN).ok_or(Malformed::Length(message.len()))?)
    }
}

/// One management datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// The part that all classes share.
    pub header: Header,
    /// The class-specific data.
    pub data: [u8; Self::LEN - HEADER_LEN],
}

impl Mad {
    /// The length of every MAD.
    pub const LEN: usize = 256;

    /// A MAD whose other fields are zero.
    pub fn new(class: Class, class_version: u8, method: Method, attribute: u16) -> Self {
        let header = Header {
            class,
            class_version,
            method,
            status: 0,
            class_specific: 0,
            transaction: 0,
            attribute,
            modifier: 0,
        };
        Self { header, data: [0; Self::LEN - HEADER_LEN] }
    }

    /// Reads the payload of a UD SEND.
    pub fn decode(payload: &[u8]) -> Result<Self, Malformed> {
        if payload.len() != Self::LEN {
            return Err(Malformed::Length(payload.len()));
        }
        if payload[0] != BASE_VERSION {
            return Err(Malformed::BaseVersion(payload[0]));
        }
        let data = Field::read(payload, bytes(HEADER_LEN, Self::LEN - HEADER_LEN))?;
        Ok(Self { header: Header::read(payload)?, data })
    }

    /// The payload of a UD SEND.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut payload = [0; Self::LEN];
        payload[..HEADER_LEN].copy_from_slice(&self.header.encode());
        payload[HEADER_LEN..].copy_from_slice(&self.data);
        payload
    }

    /// Reads the first MAD of a message of any length and base version. A short one is padded with zeros.
    pub(crate) fn starting(message: &[u8]) -> Result<Self, Malformed> {
        let (mut data, rest) =
            ([0; Self::LEN - HEADER_LEN], message.get(HEADER_LEN..).unwrap_or(&[]));
        let length = rest.len().min(data.len());
        data[..length].copy_from_slice(&rest[..length]);
        Ok(Self { header: Header::decode(message)?, data })
    }

    /// The bytes from `offset` on, which counts from the start of the MAD as the specification does.
    pub(crate) fn at(&self, offset: usize) -> &[u8] {
        &self.data[offset - HEADER_LEN..]
    }

    pub(crate) fn at_mut(&mut self, offset: usize) -> &mut [u8] {
        &mut self.data[offset - HEADER_LEN..]
    }

    /// Turns a request into its response.
    pub(crate) fn into_response(mut self, failure: Option<Status>) -> Self {
        let direction = if self.header.class == Class::SUBNET_DIRECTED { DIRECTION_BIT } else { 0 };
        self.header.method = Method::GET_RESPONSE;
        self.header.status = failure.map_or(0, |status| status as u16) | direction;
        self
    }

    /// The vendor's OUI. It means something only in a class that has one.
    pub(crate) fn oui(&self) -> u32 {
        u32::from_be_bytes([0, self.data[13], self.data[14], self.data[15]])
    }
}
