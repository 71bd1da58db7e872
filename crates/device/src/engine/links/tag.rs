//! What a frame on shared memory carries beside its header: a tag, and perhaps addresses.

use anyverbs_transport::{Discard, Frame, Packet};
use anyverbs_wire::{Grh, Header, ICRC_LEN, LidPath, Mtu, padding};

/// A frame's tag: the sender's MTU code, or 0 for a single packet, and three flags.
const MTU_BITS: u8 = 7;
/// The payload starts with a routing header.
pub(super) const ADDRESSED: u8 = 1 << 3;
/// The sender of this WRITE would like to store the next one itself.
pub(super) const WANTS_GRANT: u8 = 1 << 4;
/// The routing header is followed by the LIDs.
const BY_LID: u8 = 1 << 5;

/// The tag of a frame, without flags.
#[inline(always)]
pub(super) fn of_frame(frame: &Frame<'_>) -> u8 {
    if frame.mtu.packets(frame.length as u32) == 1 { 0 } else { frame.mtu.code() }
}

/// The length of what comes before the payload of a frame with this tag.
#[inline(always)]
pub(super) fn address_length(tag: u8) -> usize {
    usize::from(tag & ADDRESSED != 0) * Grh::LEN + usize::from(tag & BY_LID != 0) * LidPath::LEN
}

pub(super) fn addressed(lid: Option<LidPath>) -> u8 {
    if lid.is_some() { ADDRESSED | BY_LID } else { ADDRESSED }
}

/// Returns the frame, and how many packets it stands for.
#[inline(always)]
pub(super) fn unpack<'a>(
    tag: u8,
    header: Header,
    mut payload: &'a [u8],
    grh: &'a mut Option<Grh>,
) -> Result<(Packet<'a>, u32), Discard> {
    if tag & ADDRESSED != 0 {
        let (bytes, rest) = payload.split_first_chunk().ok_or(Discard::Malformed)?;
        (*grh, payload) = (Grh::decode(bytes), rest);
        if let Some(grh) = grh.as_mut().filter(|_| tag & BY_LID != 0) {
            let (&bytes, rest) = payload.split_first_chunk().ok_or(Discard::Malformed)?;
            (grh.lid, payload) = (Some(LidPath::decode(bytes)), rest);
        }
    }
    let (unit, packets) = match tag & MTU_BITS {
        0 => (u32::MAX, 1),
        code => {
            let mtu = Mtu::from_code(code).ok_or(Discard::Malformed)?;
            (mtu.bytes(), mtu.packets(payload.len() as u32))
        }
    };
    Ok((Packet { header, payload, unit, grh: grh.as_ref() }, packets))
}

/// The routing header that a datagram would have had on the wire.
pub(super) fn grh(frame: &Frame<'_>) -> Grh {
    let (route, headers) = (frame.route, frame.header.encode(0, &mut [0; Header::MAX_LEN]));
    Grh {
        source: route.source,
        dest: route.dest,
        traffic_class: route.traffic_class,
        flow_label: route.flow_label,
        hop_limit: route.hop_limit,
        length: (8 + headers + frame.length + padding(frame.length) + ICRC_LEN) as u16,
        lid: route.lid,
    }
}
