//! The header of RMPP, which carries a message in many segments.

use super::field::{Field, layout};
use super::{HEADER_LEN, Mad, Malformed, bits, bytes};

/// The offset in a MAD at which the RMPP header ends. Payload lengths count from there.
pub(crate) const HEADER_END: usize = 36;
pub(crate) const VERSION: u8 = 1;

pub(crate) const DATA: u8 = 1;
pub(crate) const ACK: u8 = 2;
pub(crate) const STOP: u8 = 3;
pub(crate) const ABORT: u8 = 4;

/// Why a transfer is stopped or aborted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RmppStatus {
    NoResources = 1,
    TotalTimeTooLong = 118,
    InconsistentFirst = 120,
    BadType = 121,
    WindowTooSmall = 122,
    SegmentTooHigh = 123,
    UnsupportedVersion = 125,
    TooManyRetries = 126,
}

layout! {
    /// The RMPP header, which follows the common MAD header.
    pub(crate) struct Segment {
        version: u8 = bytes(0, 1),
        kind: u8 = bytes(1, 1),
        response_time: u8 = bits(2, 0, 5),
        last: bool = bits(2, 5, 1),
        first: bool = bits(2, 6, 1),
        active: bool = bits(2, 7, 1),
        status: u8 = bytes(3, 1),
        /// The segment number, from 1. In an ACK, the last segment that has arrived in order.
        number: u32 = bytes(4, 4),
        /// The payload length. In an ACK, the last segment that may be sent.
        length: u32 = bytes(8, 4),
    }
}

impl Segment {
    pub fn new(kind: u8, number: u32, length: u32) -> Self {
        const NOT_STATED: u8 = 0x1F;
        Self {
            version: VERSION,
            kind,
            response_time: NOT_STATED,
            last: false,
            first: false,
            active: true,
            status: 0,
            number,
            length,
        }
    }

    /// The header of a MAD that is part of a transfer.
    pub fn of(mad: &Mad) -> Option<Self> {
        mad.header.class.segment_headers()?;
        Self::read(&mad.data).ok().filter(|segment| segment.active)
    }

    /// A MAD with this RMPP header, the other headers of `template`, and `data`.
    pub fn to_mad(&self, template: &Mad, data: &[u8]) -> Mad {
        let headers = template.header.class.segment_headers().unwrap_or(HEADER_END);
        let mut mad = template.clone();
        mad.data[..HEADER_END - HEADER_LEN].fill(0);
        self.write(&mut mad.data);
        mad.at_mut(headers).fill(0);
        mad.at_mut(headers)[..data.len()].copy_from_slice(data);
        mad
    }
}
