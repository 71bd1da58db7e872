//! The IP addresses at the start of a request's private data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyverbs_wire::Gid;

use super::field::{Field, bits, bytes, layout};
use super::{Malformed, padded};
use crate::Refused;

const LEN: usize = 36;

layout! {
    struct Raw {
        version: u8 = bytes(0, 1),
        ip_version: u8 = bits(1, 0, 4),
        source_port: u16 = bytes(2, 2),
        source: [u8; 16] = bytes(4, 16),
        dest: [u8; 16] = bytes(20, 16),
    }
}

/// Both addresses are of one family. The destination's port is in the service ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IpHeader {
    pub source: SocketAddr,
    pub dest: IpAddr,
}

impl IpHeader {
    /// Splits a private-data field into the header and the program's share.
    pub fn split<const N: usize>(field: &[u8; N]) -> Result<(Self, &[u8]), Malformed> {
        let raw = Raw::read(field)?;
        if raw.version != 0 {
            return Err(Malformed::IpHeaderVersion(raw.version));
        }
        let address = |octets: [u8; 16]| match raw.ip_version {
            4 => Ok(IpAddr::V4(Ipv4Addr::from(u128::from_be_bytes(octets) as u32))),
            6 => Ok(IpAddr::V6(Ipv6Addr::from(octets))),
            other => Err(Malformed::IpVersion(other)),
        };
        let source = SocketAddr::new(address(raw.source)?, raw.source_port);
        Ok((Self { source, dest: address(raw.dest)? }, &field[LEN..]))
    }

    /// A private-data field that holds the header and then `data`.
    pub fn join<const N: usize>(&self, data: &[u8]) -> Result<[u8; N], Refused> {
        // Unlike in a GID, an IPv4 address follows twelve zero bytes.
        let octets = |ip| match ip {
            IpAddr::V4(v4) => v4.to_ipv6_compatible().octets(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let raw = Raw {
            version: 0,
            ip_version: if self.dest.is_ipv4() { 4 } else { 6 },
            source_port: self.source.port(),
            source: octets(self.source.ip()),
            dest: octets(self.dest),
        };
        let mut field = padded(LEN, data)?;
        raw.write(&mut field);
        Ok(field)
    }

    /// The source and the destination.
    pub fn gids(&self) -> (Gid, Gid) {
        (self.source.ip().into(), self.dest.into())
    }
}
