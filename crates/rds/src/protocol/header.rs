//! The header that every message has on both transports.

use anyverbs_wire::checksum;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::message::Cookie;
use super::{MAX_MESSAGE, Violation};

/// A message to this port is a ping.
pub const PING_PORT: u16 = 0;
/// A ping from this port is a probe, with which two ends of TCP learn about each other.
pub const PROBE_PORT: u16 = 1;

const RDMA_DONE: u8 = 2;
const RDMA_DESTINATION: u8 = 3;
const PATHS: u8 = 5;
const GENERATION: u8 = 6;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        const CONGESTION_MAP = 1;
        const ACK_REQUIRED = 2;
        const RETRANSMITTED = 4;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub sequence: u64,
    pub ack: u64,
    /// Of the whole message's payload.
    pub length: u32,
    pub source: u16,
    pub dest: u16,
    pub flags: Flags,
    pub credits: u8,
    pub extensions: Extensions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extensions {
    /// The R_Key that the message's RDMA transfer used.
    pub used_key: Option<u32>,
    pub cookie: Option<Cookie>,
    pub paths: Option<u16>,
    pub generation: Option<u32>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    sequence: U64,
    ack: U64,
    length: U32,
    source: U16,
    dest: U16,
    flags: u8,
    credits: u8,
    padding: [u8; 4],
    checksum: U16,
    extensions: [u8; 16],
}

impl Header {
    pub const LEN: usize = 48;

    /// Headers on TCP are not `checksummed`, since TCP has a checksum of its own.
    pub fn encode(&self, checksummed: bool) -> [u8; Self::LEN] {
        let mut layout = Layout {
            sequence: self.sequence.into(),
            ack: self.ack.into(),
            length: self.length.into(),
            source: self.source.into(),
            dest: self.dest.into(),
            flags: self.flags.bits(),
            credits: self.credits,
            padding: [0; 4],
            checksum: U16::ZERO,
            extensions: self.extensions.encode(),
        };
        if checksummed {
            layout.checksum = checksum(layout.as_bytes()).into();
        }
        transmute!(layout)
    }

    pub fn decode(bytes: [u8; Self::LEN], checksummed: bool) -> Result<Self, Violation> {
        let layout: Layout = transmute!(bytes);
        if checksummed && layout.checksum != 0 && checksum(&bytes) != 0 {
            return Err(Violation::Checksum);
        }
        if layout.length.get() as usize > MAX_MESSAGE {
            return Err(Violation::TooLong);
        }
        Ok(Self {
            sequence: layout.sequence.get(),
            ack: layout.ack.get(),
            length: layout.length.get(),
            source: layout.source.get(),
            dest: layout.dest.get(),
            flags: Flags::from_bits_retain(layout.flags),
            credits: layout.credits,
            extensions: Extensions::decode(&layout.extensions),
        })
    }

    /// Whether the header only acknowledges and grants credits, and carries no message.
    pub fn is_ack_only(&self) -> bool {
        (self.source, self.dest, self.length) == (0, 0, 0)
    }
}

impl Extensions {
    /// A message has a key, or a cookie, or a probe's two numbers, so the extensions always fit.
    fn encode(&self) -> [u8; 16] {
        let (mut area, mut at) = ([0; 16], 0);
        let mut put = |kind, body: &[u8]| {
            if let Some([first, rest @ ..]) = area.get_mut(at..=at + body.len()) {
                *first = kind;
                rest.copy_from_slice(body);
                at += 1 + body.len();
            }
        };
        self.used_key.inspect(|key| put(RDMA_DONE, &key.to_be_bytes()));
        // The key comes first, and then the offset.
        self.cookie.inspect(|it| put(RDMA_DESTINATION, &it.0.rotate_left(32).to_be_bytes()));
        self.paths.inspect(|paths| put(PATHS, &paths.to_be_bytes()));
        self.generation.inspect(|number| put(GENERATION, &number.to_be_bytes()));
        area
    }

    fn decode(mut area: &[u8]) -> Self {
        let mut found = Self::default();
        while let [kind, rest @ ..] = area {
            let length = match *kind {
                PATHS => 2,
                1 | RDMA_DONE | GENERATION => 4,
                RDMA_DESTINATION | 4 => 8,
                // The end, or a newer kind, whose length is unknown.
                _ => break,
            };
            let Some((body, rest)) = rest.split_at_checked(length) else { break };
            let number = body.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
            match *kind {
                RDMA_DONE => found.used_key = Some(number as u32),
                RDMA_DESTINATION => found.cookie = Some(Cookie(number.rotate_left(32))),
                PATHS => found.paths = Some(number as u16),
                GENERATION => found.generation = Some(number as u32),
                _ => {}
            }
            area = rest;
        }
        found
    }
}
