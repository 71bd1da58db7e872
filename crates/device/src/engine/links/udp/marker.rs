//! The packets of [pacing](crate::engine::policy::pacing). Each is a UD SEND with a Q_Key from the range that
//! only privileged programs can set, so any other RoCE stack drops it.

use anyverbs_control::Slot;
use anyverbs_wire::{Body, Header, Position, Psn, Service, Trailer};

const QKEY: u32 = 0xFFFF_A7B5;

/// A count of bytes, on its way to a receiver or back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Marker {
    pub from: Slot,
    pub to: Slot,
    pub count: u32,
    pub is_echo: bool,
}

impl Marker {
    pub fn encode(self) -> Header {
        let service = Service::Ud { qkey: QKEY, source: self.from.qp(self.is_echo.into()) };
        let body = Body::Send(Position::ONLY, Trailer::Immediate(self.count));
        Header::new(service, body, self.to.qp(0), Psn::default())
    }

    #[inline]
    pub fn decode(header: &Header) -> Option<Self> {
        let (Service::Ud { qkey: QKEY, source }, Body::Send(_, Trailer::Immediate(count))) =
            (header.service, header.body)
        else {
            return None;
        };
        let (from, to) = (Slot::of(source), Slot::of(header.dest));
        Some(Self { from, to, count, is_echo: source != from.qp(0) })
    }

    pub fn echo(self) -> Self {
        Self { from: self.to, to: self.from, count: self.count, is_echo: true }
    }
}
