//! A socket that only sends.

use std::cell::Cell;
use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketAddrAny, sockopt};

use super::{IpFields, endpoint, set, set_output_interface, socket};
use crate::fork::PrivateFd;

/// The most bytes in a run: what one IPv4 packet could hold.
pub const MAX_RUN: usize = 65_507;
/// The most packets in a run, and the most runs in one call.
pub const MAX_SEGMENTS: usize = 64;

/// RoCEv2 source ports are from the upper quarter of the range.
const FIRST_PORT: u16 = 0xC000;
const ATTEMPTS: usize = 100;

/// One GSO send: packets of one size, of which the last may be shorter. The kernel takes them as one
/// buffer.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The bytes of all the packets.
    pub length: usize,
    /// The bytes of the first packet.
    pub segment: usize,
}

/// The `UDP_SEGMENT` control message, which has a run split into its packets.
#[repr(C)]
struct GsoCmsg {
    header: libc::cmsghdr,
    segment: u16,
    /// The kernel reads the padding, so memcheck wants it initialised.
    padding: [u8; 6],
}

/// A socket on a random port. Its multicast does not loop back.
#[derive(Debug)]
pub struct Sender {
    socket: PrivateFd,
    /// Its address.
    pub address: SocketAddr,
    /// The index of its interface.
    pub interface: u32,
    /// The values in the socket's options. They seldom change, and passing them with each call costs
    /// more.
    ip_fields: Cell<IpFields>,
}

impl Sender {
    /// Opens a socket on an address of an interface. Like a card, it sends through that interface only.
    pub fn open(ip: IpAddr, interface: u32) -> io::Result<Self> {
        let socket = socket(SocketAddr::new(ip, 0))?;
        set_output_interface(&socket, ip, interface)?;
        match ip {
            IpAddr::V4(ip) => {
                sockopt::set_ip_multicast_if_with_ifindex(&socket, &ip, &ip, interface)?;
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
                        ip_fields: Cell::default(),
                    })?);
                }
            }
        }
        Err(Errno::ADDRNOTAVAIL.into())
    }

    /// Sends one packet.
    pub fn send(&self, dest: SocketAddr, ip_fields: IpFields, packet: &[u8]) -> io::Result<()> {
        self.set_ip_fields(ip_fields)?;
        net::sendto(self, packet, SendFlags::DONTWAIT, &dest)?;
        Ok(())
    }

    /// Sends the runs that follow each other in `bytes`, in one call, and returns how many have left.
    /// An error is that of the first.
    pub fn send_runs(
        &self,
        dest: SocketAddr,
        ip_fields: IpFields,
        mut bytes: &[u8],
        runs: &[Run],
    ) -> io::Result<usize> {
        if let [only] = runs
            && only.length == only.segment
        {
            return self.send(dest, ip_fields, &bytes[..only.length]).map(|()| 1);
        }
        self.set_ip_fields(ip_fields)?;
        let (dest, count) = (SocketAddrAny::from(dest), runs.len().min(MAX_SEGMENTS));
        let mut parts = [const { mem::MaybeUninit::uninit() }; MAX_SEGMENTS];
        let mut messages = [const { mem::MaybeUninit::uninit() }; MAX_SEGMENTS];
        for ((run, part), message) in runs.iter().zip(&mut parts).zip(&mut messages) {
            let own;
            (own, bytes) = bytes.split_at(run.length);
            // SAFETY: both are plain data, for which zeros are valid.
            let (mut header, mut all): (libc::cmsghdr, libc::mmsghdr) = unsafe { mem::zeroed() };
            header.cmsg_len = mem::offset_of!(GsoCmsg, segment) + size_of::<u16>();
            (header.cmsg_level, header.cmsg_type) = (libc::IPPROTO_UDP, libc::UDP_SEGMENT);
            let (vector, cmsg) = part.write((
                libc::iovec { iov_base: own.as_ptr().cast_mut().cast(), iov_len: own.len() },
                GsoCmsg { header, segment: run.segment as u16, padding: [0; 6] },
            ));
            let it = &mut all.msg_hdr;
            (it.msg_name, it.msg_namelen) = (dest.as_ptr().cast_mut().cast(), dest.addr_len());
            (it.msg_iov, it.msg_iovlen) = (vector, 1);
            if run.length > run.segment {
                (it.msg_control, it.msg_controllen) =
                    (ptr::from_mut(cmsg).cast(), size_of::<GsoCmsg>());
            }
            message.write(all);
        }
        let (fd, flags) = (self.as_fd().as_raw_fd(), libc::MSG_DONTWAIT);
        // SAFETY: `count` messages have been written, and each of their pointers is valid for its
        // length. The raw call is used because libc's is a cancellation point.
        let sent =
            unsafe { libc::syscall(libc::SYS_sendmmsg, fd, messages.as_mut_ptr(), count, flags) };
        crate::checked(sent).map(|sent| sent as usize)
    }

    fn set_ip_fields(&self, ip_fields: IpFields) -> io::Result<()> {
        if ip_fields == self.ip_fields.get() {
            return Ok(());
        }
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
        let limit = if ip_fields.hop_limit == 0 { -1 } else { c_int::from(ip_fields.hop_limit) };
        set(self, level, class, c_int::from(ip_fields.traffic_class))?;
        hops.into_iter().try_for_each(|name| set(self, level, name, limit))?;
        self.ip_fields.set(ip_fields);
        Ok(())
    }
}

impl AsFd for Sender {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
