//! Ceph's handshake record: five fields in hex with colons between them, and a NUL.

use std::net::{IpAddr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub qp: u32,
    /// The first PSN that the sender of the record sends.
    pub psn: u32,
    /// The receiver's queue pair as the sender knows it: 0 in the first record.
    pub peer_qp: u32,
    pub address: IpAddr,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the peer's record is garbled: byte {0} is '{byte}', where {2} belongs", byte = .1.escape_ascii())]
    Byte(usize, u8, &'static str),
    #[error("the peer's record is garbled: {0:#x} is no {1}")]
    Number(u32, &'static str),
}

impl Record {
    pub const LEN: usize = 65;

    pub fn encode(&self) -> String {
        let gid = match self.address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let Self { qp, psn, peer_qp, .. } = self;
        // The first field is a LID, which RoCE does not have.
        format!("0000:{qp:08x}:{psn:08x}:{peer_qp:08x}:{:032x}\0", gid.to_bits())
    }

    /// Reads the bytes that have come so far. It gives `None` while they may yet become a record.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, ParseError> {
        let (mut fields, mut field) = ([0u128; 5], 0);
        for (offset, &byte) in bytes.iter().enumerate().take(Self::LEN) {
            let garbled = |wanted| ParseError::Byte(offset, byte, wanted);
            match (offset, byte) {
                (4 | 13 | 22 | 31, b':') => field += 1,
                (4 | 13 | 22 | 31, _) => return Err(garbled("a colon")),
                (64, 0) => return Self::of(fields).map(Some),
                (64, _) => return Err(garbled("a NUL")),
                _ => {
                    let digit = char::from(byte).to_digit(16).ok_or(garbled("a hex digit"))?;
                    fields[field] = fields[field] << 4 | u128::from(digit);
                }
            }
        }
        Ok(None)
    }

    fn of([_lid, qp, psn, peer_qp, gid]: [u128; 5]) -> Result<Self, ParseError> {
        let number = |value: u128, min, what| {
            if (min..1 << 24).contains(&value) {
                Ok(value as u32)
            } else {
                Err(ParseError::Number(value as u32, what))
            }
        };
        Ok(Self {
            // Numbers 0 and 1 are those of the management queue pairs.
            qp: number(qp, 2, "queue pair number")?,
            psn: number(psn, 0, "packet sequence number")?,
            peer_qp: number(peer_qp, 0, "queue pair number")?,
            address: Ipv6Addr::from_bits(gid).to_canonical(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "0000:00000011:00a1b2c3:00000000:00000000000000000000ffff0a000001\0";

    #[test]
    fn a_record_is_65_bytes_and_is_none_until_the_last() {
        let record = Record { qp: 0x11, psn: 0xa1b2c3, peer_qp: 0, address: [10, 0, 0, 1].into() };
        assert_eq!((record.encode().as_str(), TEXT.len()), (TEXT, Record::LEN));
        assert_eq!(Record::decode(TEXT.as_bytes()), Ok(Some(record)));
        for length in 0..Record::LEN {
            assert_eq!(Record::decode(&TEXT.as_bytes()[..length]), Ok(None));
        }
        let other = Record { address: "fd00::1:2".parse().unwrap(), ..record };
        assert_eq!(Record::decode(other.encode().as_bytes()), Ok(Some(other)));
    }

    #[test]
    fn a_wrong_byte_is_found_as_soon_as_it_comes() {
        for offset in 0..Record::LEN {
            let bytes = [&TEXT.as_bytes()[..offset], b"+"].concat();
            assert!(
                matches!(Record::decode(&bytes), Err(ParseError::Byte(at, ..)) if at == offset)
            );
        }
    }

    #[test]
    fn numbers_have_24_bits_and_a_queue_pair_is_not_0() {
        for (good, bad) in
            [(":00000011", ":00000000"), (":00000011", ":01000011"), (":00a", ":01a")]
        {
            let decoded = Record::decode(TEXT.replace(good, bad).as_bytes());
            assert!(matches!(decoded, Err(ParseError::Number(..))), "{bad}");
        }
    }
}
