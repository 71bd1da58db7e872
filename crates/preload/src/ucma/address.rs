//! Socket addresses as bytes.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use anyverbs_device::Error;
use anyverbs_mad::PortSpace;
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
        libc::AF_INET6 => {
            let scope = u32::from_ne_bytes([bytes[24], bytes[25], bytes[26], bytes[27]]);
            Ok(Some(SocketAddrV6::new(long.into(), port, 0, scope).into()))
        }
        _ => Err(os(libc::EAFNOSUPPORT)),
    }
}

pub fn required(storage: &(impl IntoBytes + Immutable)) -> Result<SocketAddr> {
    decode(storage)?.ok_or(os(libc::EINVAL))
}

/// Reads an address to bind to, which may be unset. A link-local one must name its interface.
pub fn source(storage: &(impl IntoBytes + Immutable)) -> Result<Option<SocketAddr>> {
    match decode(storage)? {
        Some(SocketAddr::V6(it)) if it.ip().is_unicast_link_local() && it.scope_id() == 0 => {
            Err(Error::Invalid("a link-local address needs its interface, in sin6_scope_id"))
        }
        address => Ok(address),
    }
}

pub fn is_af_ib(storage: &[u64; 16]) -> bool {
    storage.as_bytes().starts_with(&(AF_IB as u16).to_ne_bytes())
}

/// The port space and the port that a `sockaddr_ib` asks for, for an id of the space `own`.
pub fn service(storage: &[u64; 16], own: PortSpace) -> Result<(PortSpace, u16)> {
    const SPACE_MASK: u64 = !0xFFFF;
    let gid = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| storage.as_bytes()[8 + at]));
    if !gid.is_unspecified() && !gid.is_loopback() {
        // Linux looks for the GID on InfiniBand ports only.
        return Err(os(libc::ENODEV));
    }
    let (service, mask) = (u64::from_be(storage[3]), u64::from_be(storage[4]));
    let fits = |&space: &PortSpace| {
        [space, PortSpace::Ib].contains(&own)
            && (service ^ (space as u64) << 16) & mask & SPACE_MASK == 0
    };
    let space = [PortSpace::Ib, PortSpace::Tcp, PortSpace::Udp].into_iter().find(fits);
    Ok((space.ok_or(os(libc::EPROTONOSUPPORT))?, (service & mask) as u16))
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
        bytes[32..40].fill(0xFF);
    }
}
