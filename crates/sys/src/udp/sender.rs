//! A socket that only sends.

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{self, SendFlags, sockopt};

use super::{Marks, endpoint, set, socket};
use crate::fork::Private;

/// The most bytes in a batch: what one IPv4 packet could hold.
pub const MAX_BATCH: usize = 65_507;
/// The most packets in a batch.
pub const MAX_SEGMENTS: usize = 64;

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
    /// The options in force. They seldom change, and passing them with each call costs more.
    marks: Cell<Marks>,
    segment: Cell<usize>,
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
                        marks: Cell::default(),
                        segment: Cell::new(0),
                    })?);
                }
            }
        }
        Err(Errno::ADDRNOTAVAIL.into())
    }

    /// Sends `bytes` as packets of `segment` bytes each, the last of which may be shorter.
    pub fn send(
        &self,
        dest: SocketAddr,
        marks: Marks,
        bytes: &[u8],
        segment: usize,
    ) -> io::Result<()> {
        let (segment, current) =
            (if bytes.len() > segment { segment } else { 0 }, self.segment.get());
        // One packet passes whole under any size that holds it.
        if segment != current && !(segment == 0 && bytes.len() < current) {
            set(self, libc::IPPROTO_UDP, libc::UDP_SEGMENT, segment as c_int)?;
            self.segment.set(segment);
        }
        if marks != self.marks.get() {
            self.mark(marks)?;
        }
        net::sendto(self, bytes, SendFlags::DONTWAIT, &dest)?;
        Ok(())
    }

    fn mark(&self, marks: Marks) -> io::Result<()> {
        let (level, class, hops) = match self.address {
            SocketAddr::V4(_) => {
                (libc::IPPROTO_IP, libc::IP_TOS, [libc::IP_TTL, libc::IP_MULTICAST_TTL])
            }
            SocketAddr::V6(_) => (
                libc::IPPROTO_IPV6,
                libc::IPV6_TCLASS,
                [libc::IPV6_UNICAST_HOPS, libc::IPV6_MULTICAST_HOPS],
            ),
        };
        let limit = if marks.hop_limit == 0 { -1 } else { c_int::from(marks.hop_limit) };
        set(self, level, class, c_int::from(marks.traffic_class))?;
        hops.into_iter().try_for_each(|name| set(self, level, name, limit))?;
        self.marks.set(marks);
        Ok(())
    }
}

impl AsFd for Sender {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
