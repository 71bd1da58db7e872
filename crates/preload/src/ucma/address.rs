//! Socket addresses as bytes.

use std::net::{IpAddr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::boundary::{Result, os};

const AF_IB: i32 = 27;
pub const IB_ADDRESS_LEN: u16 = 48;

/// Reads an address, which may be unset.
pub fn decode(storage: &(impl IntoBytes + Immutable)) -> Result<Option<SocketAddr>> {
    let bytes = storage.as_bytes();
    let port = u16::from_be_bytes([bytes[2], bytes[3]]);
    let long: [u8; 16] = std::array::from_fn(|at| bytes[8 + at]);
    match i32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) {
        libc::AF_UNSPEC => Ok(None),
        libc::AF_INET => Ok(Some(([bytes[4], bytes[5], bytes[6], bytes[7]], port).into())),
        libc::AF_INET6 => Ok(Some((long, port).into())),
        // librdmacm binds to this to learn whether it may use the newer commands.
        AF_IB if long == [0; 16] => Ok(Some((long, 0).into())),
        _ => Err(os(libc::EAFNOSUPPORT)),
    }
}

pub fn required(storage: &(impl IntoBytes + Immutable)) -> Result<SocketAddr> {
    decode(storage)?.ok_or(os(libc::EINVAL))
}

/// Writes an address, and returns its length. A link-local one gets `scope`.
pub fn encode(
    address: Option<SocketAddr>,
    scope: u32,
    storage: &mut (impl IntoBytes + FromBytes),
) -> u16 {
    let (Some(address), bytes) = (address, storage.as_mut_bytes()) else { return 0 };
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    let (family, length) = match address.ip() {
        IpAddr::V4(ip) => {
            bytes[4..8].copy_from_slice(&ip.octets());
            (libc::AF_INET, size_of::<libc::sockaddr_in>())
        }
        IpAddr::V6(ip) => {
            bytes[8..24].copy_from_slice(&ip.octets());
            bytes[24..28]
                .copy_from_slice(&if ip.is_unicast_link_local() { scope } else { 0 }.to_ne_bytes());
            (libc::AF_INET6, size_of::<libc::sockaddr_in6>())
        }
    };
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    length as u16
}

/// Writes an address as a `sockaddr_ib`: its GID, and its port as a service of the space.
pub fn encode_ib(address: Option<SocketAddr>, service: u64, storage: &mut [u64; 16]) {
    let bytes = storage.as_mut_bytes();
    bytes[..2].copy_from_slice(&(AF_IB as u16).to_ne_bytes());
    bytes[2..4].fill(0xFF);
    if let Some(address) = address {
        bytes[8..24].copy_from_slice(&anyverbs_wire::Gid::from(address.ip()).0);
        bytes[24..32].copy_from_slice(&(service | u64::from(address.port())).to_be_bytes());
    }
}
