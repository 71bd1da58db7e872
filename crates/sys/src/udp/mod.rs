//! UDP in batches: one system call moves many packets.

mod recv;
mod route;
mod rtnetlink;
mod sender;

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

pub use recv::{Batch, RecvBuffer};
pub use route::{IpRoute, Neighbour, default_hop_limits};
pub use rtnetlink::{InterfaceMonitor, Link, Rtnetlink};
pub use sender::{MAX_RUN, MAX_SEGMENTS, Run, Sender};

/// What sockets ask for; the kernel gives no more than `net.core.rmem_max` and `wmem_max` allow.
const BUFFER: usize = 4 << 20;

/// The fields of the IP header that RDMA programs choose and see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpFields {
    /// The traffic class or type of service.
    pub traffic_class: u8,
    /// The hop limit or time to live. When sending, 0 means the system's default.
    pub hop_limit: u8,
}

/// A socket address. `interface` is the scope of a link-local IPv6 address, and else ignored.
pub fn endpoint(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, interface).into(),
        IpAddr::V4(_) => SocketAddr::new(ip, port),
    }
}

fn set<T>(socket: impl AsFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the value has the size that is given.
    crate::checked(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), size) })
        .map(drop)
}

/// An unconnected socket that never fragments. Linux gives such a socket's IPv4 packets the
/// identification 0, and the packets of a run 0, 1, 2 and so on.
fn socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(
        family,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    if address.is_ipv4() {
        set(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
    } else {
        set(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
    }
    // An address cannot otherwise be bound while duplicate detection runs, or just after it was removed.
    set(&socket, libc::IPPROTO_IP, libc::IP_FREEBIND, 1)?;
    sockopt::set_socket_send_buffer_size(&socket, BUFFER)?;
    Ok(socket)
}

/// Makes a socket's unicast packets leave by an interface, whichever the routing table would choose.
fn set_output_interface(socket: impl AsFd, family: IpAddr, interface: u32) -> io::Result<()> {
    match family {
        IpAddr::V4(_) => set(socket, libc::IPPROTO_IP, libc::IP_UNICAST_IF, interface.to_be()),
        IpAddr::V6(_) => set(socket, libc::IPPROTO_IPV6, libc::IPV6_UNICAST_IF, interface.to_be()),
    }
}

/// Makes a socket queue the ICMP errors for the packets that it sends.
pub fn enable_error_queue(socket: BorrowedFd<'_>, address: IpAddr) -> io::Result<()> {
    // Queued errors are charged to the receive buffer.
    sockopt::set_socket_recv_buffer_size(socket, 1 << 16)?;
    match address {
        IpAddr::V4(_) => set(socket, libc::IPPROTO_IP, libc::IP_RECVERR, 1),
        IpAddr::V6(_) => set(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, 1),
    }
}

/// Takes the oldest error from a socket's error queue: the address that could not be reached, and the
/// errno. That is `ECONNREFUSED` if the host is there and the port is closed.
pub fn take_error(socket: BorrowedFd<'_>) -> Option<(IpAddr, c_int)> {
    /// The start of the one control message, a `sock_extended_err`.
    #[repr(C)]
    struct ErrorCmsg {
        header: libc::cmsghdr,
        errno: c_int,
    }
    // SAFETY: all three are plain data, for which zeros are valid.
    let (mut name, mut cmsg, mut message): (libc::sockaddr_in6, ErrorCmsg, libc::msghdr) =
        unsafe { std::mem::zeroed() };
    (message.msg_name, message.msg_namelen) = ((&raw mut name).cast(), size_of_val(&name) as _);
    (message.msg_control, message.msg_controllen) =
        ((&raw mut cmsg).cast(), size_of::<ErrorCmsg>());
    let flags = libc::MSG_ERRQUEUE | libc::MSG_DONTWAIT;
    // SAFETY: each pointer is valid for the length that goes with it.
    crate::checked(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, flags) }).ok()?;
    Some((ip_of(&name), cmsg.errno))
}

/// The IP address in a `sockaddr_in6`, or in a `sockaddr_in` at its start.
#[inline]
fn ip_of(name: &libc::sockaddr_in6) -> IpAddr {
    match c_int::from(name.sin6_family) {
        // An IPv4 address lies where an IPv6 one has its flow information.
        libc::AF_INET => name.sin6_flowinfo.to_ne_bytes().into(),
        _ => name.sin6_addr.s6_addr.into(),
    }
}

fn receiver(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = socket(address)?;
    let options: &[_] = match address {
        SocketAddr::V4(_) => {
            &[(libc::IPPROTO_IP, libc::IP_RECVTOS), (libc::IPPROTO_IP, libc::IP_RECVTTL)]
        }
        SocketAddr::V6(_) => &[
            (libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS),
            (libc::IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT),
            // RoCEv2 senders leave the UDP checksum at 0.
            (libc::IPPROTO_UDP, libc::UDP_NO_CHECK6_RX),
        ],
    };
    options.iter().try_for_each(|&(level, name)| set(&socket, level, name, 1))?;
    // Without GRO, packets still arrive, one for each call.
    let _ = set(&socket, libc::IPPROTO_UDP, libc::UDP_GRO, 1);
    Ok(socket)
}

/// A socket that gets a copy of what is sent to the multicast `address` on `interface`.
pub fn multicast_receiver(address: SocketAddr, interface: u32) -> io::Result<OwnedFd> {
    let socket = receiver(address)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    net::bind(&socket, &address)?;
    match address.ip() {
        IpAddr::V4(group) => {
            // Otherwise the socket would also get what arrives on interfaces where others have joined.
            set(&socket, libc::IPPROTO_IP, libc::IP_MULTICAST_ALL, 0)?;
            sockopt::set_ip_add_membership_with_ifindex(
                &socket,
                &group,
                &Ipv4Addr::UNSPECIFIED,
                interface,
            )?;
        }
        IpAddr::V6(group) => sockopt::set_ipv6_add_membership(&socket, &group, interface)?,
    }
    Ok(socket)
}

/// The first socket of an `SO_REUSEPORT` group on `address`. It fails if the address is in use. Each
/// packet goes to the member whose position is the packet's byte at `steering_byte`.
pub fn create_reuseport_group(address: SocketAddr, steering_byte: u32) -> io::Result<OwnedFd> {
    // Probe without `SO_REUSEPORT` first: with it, the socket would silently join another program's
    // group.
    net::bind(socket(address)?, &address)?;
    let socket = join_reuseport_group(address)?;
    let instruction = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut code = [
        instruction(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, steering_byte),
        instruction(libc::BPF_RET | libc::BPF_A, 0),
    ];
    let program = libc::sock_fprog { len: 2, filter: code.as_mut_ptr() };
    set(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program)?;
    Ok(socket)
}

/// The next member of a group. Closing a member moves the last one into its position.
pub fn join_reuseport_group(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = receiver(address)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &address)?;
    Ok(socket)
}

/// Empties a member and sizes its buffer, for a new user or for none.
pub fn reset_member(socket: BorrowedFd<'_>, in_use: bool) -> io::Result<()> {
    sockopt::set_socket_recv_buffer_size(socket, 0)?;
    // The loop is bounded: a flood could refill the socket for ever, and what is left does no harm.
    (0..BUFFER / 256).find(|_| net::recv(socket, &mut [0; 1], net::RecvFlags::DONTWAIT).is_err());
    Ok(sockopt::set_socket_recv_buffer_size(socket, if in_use { BUFFER } else { 0 })?)
}

/// The bytes of kernel memory that packets waiting on this socket may take.
pub fn receive_buffer(socket: BorrowedFd<'_>) -> io::Result<usize> {
    Ok(sockopt::socket_recv_buffer_size(socket)?)
}

/// The UDP offloads and buffer size that this kernel supports.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// `UDP_SEGMENT` (GSO): the kernel can split a run into packets.
    pub segmentation: bool,
    /// `UDP_GRO`: one call can receive many packets.
    pub coalescing: bool,
    /// The receive buffer that a socket is granted, and the one that it asks for, in bytes.
    pub buffer: (usize, usize),
}

/// Tries the options on a socket that is never bound.
pub fn capabilities() -> io::Result<Capabilities> {
    let socket = socket((Ipv4Addr::UNSPECIFIED, 0).into())?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    Ok(Capabilities {
        segmentation: set(&socket, libc::IPPROTO_UDP, libc::UDP_SEGMENT, 1024).is_ok(),
        coalescing: set(&socket, libc::IPPROTO_UDP, libc::UDP_GRO, 1).is_ok(),
        // The kernel reports twice what it has granted.
        buffer: (receive_buffer(socket.as_fd())? / 2, BUFFER),
    })
}

/// A blocking socket to `dest` whose packets, like RoCE's, are never fragmented.
pub fn unfragmented(dest: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let socket = std::net::UdpSocket::from(socket(dest)?);
    socket.set_nonblocking(false)?;
    socket.connect(dest)?;
    Ok(socket)
}
