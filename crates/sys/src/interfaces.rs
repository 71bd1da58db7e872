//! The network interfaces of this namespace.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType, netdevice};

/// The alias of loopback that the preload library adds to the system's list, and this module omits.
pub const LOOPBACK_ALIAS: &CStr = c"lo:rdma";

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address.
    pub ip: IpAddr,
    /// The interface's name.
    pub interface: String,
    /// The interface's index.
    pub index: u32,
}

/// Every address of every interface.
pub fn addresses() -> io::Result<Vec<Address>> {
    let address = |it: if_addrs::Interface| Address {
        ip: it.ip(),
        index: it.index.unwrap_or(0),
        interface: it.name,
    };
    let real = |it: &if_addrs::Interface| it.name.as_bytes() != LOOPBACK_ALIAS.to_bytes();
    Ok(if_addrs::get_if_addrs()?.into_iter().filter(real).map(address).collect())
}

/// The MTU of an interface.
pub fn mtu(interface: &str) -> io::Result<u32> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // This also refuses a name that is too long for the request.
    netdevice::name_to_index(&socket, interface)?;
    // SAFETY: `ifreq` is plain data, and SIOCGIFMTU fills the member that is read.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
        crate::checked(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &mut request))?;
        Ok(request.ifr_ifru.ifru_mtu as u32)
    }
}
