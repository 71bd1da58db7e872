//! Cutting a frame into packets.
//!
//! A frame is a run of one message's packets under one header, as if the path MTU were larger.
//! It still takes one PSN for each packet.

use std::ops::Range;

use crate::{Body, Header, Mtu, Position, Trailer};

/// One packet of a frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The packet's own headers.
    pub header: Header,
    /// Its share of the frame's payload.
    pub payload: Range<usize>,
}

impl Header {
    /// The packets of the frame that has this header and `length` bytes of payload.
    #[inline]
    pub fn segments(self, length: usize, mtu: Mtu) -> impl Iterator<Item = Segment> {
        let count = mtu.packets(length as u32);
        let size = mtu.bytes() as usize;
        (0..count).map(move |index| {
            let (starts, ends) = (index == 0, index + 1 == count);
            let narrow =
                |of: Position| Position { first: of.first && starts, last: of.last && ends };
            let body = match self.body {
                Body::Send(position, trailer) => {
                    Body::Send(narrow(position), if ends { trailer } else { Trailer::None })
                }
                Body::Write { target, last, immediate } => Body::Write {
                    target: target.filter(|_| starts),
                    last: last && ends,
                    immediate: immediate.filter(|_| ends),
                },
                Body::ReadResponse(position, aeth) => Body::ReadResponse(narrow(position), aeth),
                other => other,
            };
            let header = Self {
                body,
                psn: self.psn + index,
                solicited: self.solicited && ends,
                ack_request: self.ack_request && ends,
                ..self
            };
            let start = index as usize * size;
            Segment { header, payload: start..length.min(start + size) }
        })
    }
}
