//! A socket that only sends.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::{endpoint, socket};
use crate::fork::Private;

/// RoCEv2 source ports are from the upper quarter of the range.
const FIRST_PORT: u16 = 0xC000;
const ATTEMPTS: usize = 100;

/// A socket on a random port. Its multicast does not loop back.
#[derive(Debug)]
pub struct Sender {
    socket: Private,
    /// Its address.
    pub address: SocketAddr,
    /// The index of its interface.
    pub interface: u32,
}

impl Sender {
    /// Opens one on an address of an interface.
    pub fn open(ip: IpAddr, interface: u32) -> io::Result<Self> {
        let socket = socket(SocketAddr::new(ip, 0))?;
        match ip {
            IpAddr::V4(ip) => {
                sockopt::set_ip_multicast_if(&socket, &ip)?;
                sockopt::set_ip_multicast_loop(&socket, false)?;
            }
            IpAddr::V6(_) => {
                sockopt::set_ipv6_multicast_if(&socket, interface)?;
                sockopt::set_ipv6_multicast_loop(&socket, false)?;
            }
        }
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        for _ in 0..ATTEMPTS {
            let address = endpoint(ip, FIRST_PORT | crate::random() as u16, interface);
            match net::bind(&socket, &address) {
                Err(Errno::ADDRINUSE) => {}
                bound => {
                    return Ok(bound.map(|()| Self {
                        socket: socket.into(),
                        address,
                        interface,
                    })?);
                }
            }
        }
        Err(Errno::ADDRNOTAVAIL.into())
    }
}

impl AsFd for Sender {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
