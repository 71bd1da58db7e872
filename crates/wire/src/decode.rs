//! Bytes into headers. The bytes are untrusted.

use crate::header::opcode::*;
use crate::numbers::MASK_24;
use crate::{
    Aeth, AtomicOp, Body, DEFAULT_PKEY, Header, Nak, Position, Psn, Qpn, Reth, Rkey, Service,
    Syndrome, Trailer,
};

/// Why bytes are not a RoCEv2 packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// It ends inside its headers, padding or CRC.
    #[error("the packet is shorter than its headers")]
    Truncated,
    /// The opcode is unassigned, or not one of its service.
    #[error("opcode {0:#04x} is unknown")]
    Opcode(u8),
    /// The transport version is not 0.
    #[error("transport version {0} is unknown")]
    Version(u8),
    /// The acknowledgement's syndrome is a reserved one.
    #[error("syndrome {0:#04x} is reserved")]
    Syndrome(u8),
    /// It has a payload, and its operation takes none.
    #[error("the operation takes no payload")]
    Payload,
    /// The invariant CRC is wrong.
    #[error("the invariant CRC is wrong (address translation on the path also causes this)")]
    Icrc,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    fn take<const N: usize>(&mut self) -> Result<&'a [u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(bytes)
    }

    #[inline(always)]
    fn u32(&mut self) -> Result<u32, Malformed> {
        Ok(u32::from_be_bytes(*self.take()?))
    }

    #[inline(always)]
    fn u64(&mut self) -> Result<u64, Malformed> {
        Ok(u64::from_be_bytes(*self.take()?))
    }

    #[inline(always)]
    fn reth(&mut self) -> Result<Reth, Malformed> {
        Ok(Reth { address: self.u64()?, key: Rkey(self.u32()?), length: self.u32()? })
    }

    #[inline(always)]
    fn aeth(&mut self) -> Result<Aeth, Malformed> {
        let word = self.take()?;
        let syndrome = match word[0] {
            code @ 0x00..=0x1F => Syndrome::Ack(code),
            code @ 0x20..=0x3F => Syndrome::RnrNak(code & 31),
            0x60 => Syndrome::Nak(Nak::Sequence),
            0x61 => Syndrome::Nak(Nak::InvalidRequest),
            0x62 => Syndrome::Nak(Nak::RemoteAccess),
            0x63 => Syndrome::Nak(Nak::RemoteOperation),
            code => return Err(Malformed::Syndrome(code)),
        };
        Ok(Aeth { syndrome, msn: u32::from_be_bytes(*word) & MASK_24 })
    }

    #[inline(always)]
    fn body(&mut self, opcode: u8) -> Result<Body, Malformed> {
        if opcode == CNP {
            return self.take::<16>().map(|_reserved| Body::Cnp);
        }
        Ok(match opcode & 31 {
            code @ SEND_FIRST..=SEND_ONLY_IMMEDIATE => match step(code - SEND_FIRST) {
                (position, true) => Body::Send(position, Trailer::Immediate(self.u32()?)),
                (position, false) => Body::Send(position, Trailer::None),
            },
            code @ WRITE_FIRST..=WRITE_ONLY_IMMEDIATE => {
                let (position, has_immediate) = step(code - WRITE_FIRST);
                Body::Write {
                    target: if position.first { Some(self.reth()?) } else { None },
                    last: position.last,
                    immediate: if has_immediate { Some(self.u32()?) } else { None },
                }
            }
            READ => Body::Read(self.reth()?),
            RESPONSE_FIRST => Body::ReadResponse(Position::FIRST, self.aeth()?),
            RESPONSE_MIDDLE => Body::ReadResponse(Position::MIDDLE, Aeth::default()),
            RESPONSE_LAST => Body::ReadResponse(Position::LAST, self.aeth()?),
            RESPONSE_ONLY => Body::ReadResponse(Position::ONLY, self.aeth()?),
            ACK => Body::Ack(self.aeth()?),
            ATOMIC_ACK => Body::AtomicAck(self.aeth()?, self.u64()?),
            code @ (COMPARE_SWAP | FETCH_ADD) => {
                let (address, key) = (self.u64()?, Rkey(self.u32()?));
                let (swap, compare) = (self.u64()?, self.u64()?);
                let op = match code {
                    FETCH_ADD => AtomicOp::FetchAdd(swap),
                    _ => AtomicOp::CompareSwap { compare, swap },
                };
                Body::Atomic(address, key, op)
            }
            code @ (SEND_LAST_INVALIDATE | SEND_ONLY_INVALIDATE) => {
                let position = Position { first: code == SEND_ONLY_INVALIDATE, last: true };
                Body::Send(position, Trailer::Invalidate(Rkey(self.u32()?)))
            }
            FLUSH => Body::Flush(self.u32()?, self.reth()?),
            ATOMIC_WRITE => Body::AtomicWrite(self.reth()?),
            _ => return Err(Malformed::Opcode(opcode)),
        })
    }
}

/// The position, and whether immediate data follows, of the nth SEND or WRITE opcode.
#[inline(always)]
fn step(n: u8) -> (Position, bool) {
    (Position { first: n == 0 || n >= 4, last: n >= 2 }, n == 3 || n == 5)
}

impl Header {
    /// Splits a packet, without its CRC, into headers and payload. The padding is cut off.
    #[inline(always)]
    pub fn decode(packet: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        Self::decode_as(Reader(packet).u32()?, packet)
    }

    /// [`decode`](Self::decode), for the commonest headers of each length: RC's SEND Only, ACK and WRITE Only, in the
    /// default partition and without flags. Code that this is inlined into loses its choices by operation, position
    /// and flags.
    #[inline(always)]
    pub fn decode_common<const LENGTH: usize>(headers: [u8; LENGTH]) -> Option<Self> {
        let code = match LENGTH {
            Self::SEND_LEN => SEND_ONLY,
            Self::ACK_LEN if Syndrome::Ack(headers[Self::SEND_LEN]) == Syndrome::ACK => ACK,
            Self::WRITE_LEN => WRITE_ONLY,
            _ => return None,
        };
        let first = u32::from(RC | code) << 24 | u32::from(DEFAULT_PKEY);
        if Reader(&headers).u32() != Ok(first) {
            return None;
        }
        Some(Self::decode_as(first, &headers).ok()?.0)
    }

    /// `first` is the packet's first word.
    #[inline(always)]
    fn decode_as(first: u32, packet: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut reader = Reader(packet);
        let (_, dest, sequence) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let [opcode, flags, ..] = first.to_be_bytes();
        if flags & 15 != 0 {
            return Err(Malformed::Version(flags & 15));
        }
        let service = match (opcode & !31, opcode & 31) {
            (RC, _) => Service::Rc,
            (UC, ..=WRITE_ONLY_IMMEDIATE) => Service::Uc,
            (UD, SEND_ONLY | SEND_ONLY_IMMEDIATE) => {
                Service::Ud { qkey: reader.u32()?, source: Qpn::new(reader.u32()?) }
            }
            (XRC, RESPONSE_FIRST..=ATOMIC_ACK) => Service::Xrc { srq: 0 },
            (XRC, _) => Service::Xrc { srq: reader.u32()? & MASK_24 },
            _ if opcode == CNP => Service::Rc,
            _ => return Err(Malformed::Opcode(opcode)),
        };
        let body = reader.body(opcode)?;
        let pad = usize::from(flags >> 4 & 3);
        let length = reader.0.len().checked_sub(pad).ok_or(Malformed::Truncated)?;
        let takes_payload = matches!(
            body,
            Body::Send(..) | Body::Write { .. } | Body::ReadResponse(..) | Body::AtomicWrite(_)
        );
        if length > 0 && !takes_payload {
            return Err(Malformed::Payload);
        }
        let header = Self {
            service,
            body,
            dest: Qpn::new(dest),
            psn: Psn::new(sequence),
            pkey: first as u16,
            solicited: flags & 0x80 != 0,
            ack_request: sequence >> 31 != 0,
            migrated: flags & 0x40 != 0,
        };
        Ok((header, &reader.0[..length]))
    }
}
