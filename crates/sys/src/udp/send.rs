//! Sending a batch.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem};

use rustix::net::addr::SocketAddrArg;

/// The most bytes in a batch: what one IPv4 packet could hold.
pub const MAX_BATCH: usize = 65_507;
/// The most packets in a batch.
pub const MAX_SEGMENTS: usize = 64;

/// The fields of the IP header that RDMA programs choose and see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// The traffic class or type of service.
    pub traffic_class: u8,
    /// The hop limit or time to live. When sending, 0 means the system's default.
    pub hop_limit: u8,
}

/// A control message with up to four bytes of data.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    data: [u8; 8],
}

/// Sends `bytes` as packets of `segment` bytes each, the last of which may be shorter.
pub fn send(
    socket: BorrowedFd<'_>,
    dest: SocketAddr,
    marks: Marks,
    bytes: &[u8],
    segment: usize,
) -> io::Result<()> {
    // SAFETY: both are plain data, for which zeros are valid.
    let (mut controls, mut message): ([Control; 3], libc::msghdr) = unsafe { mem::zeroed() };
    let mut count = 0;
    let mut add = |wanted: bool, level: c_int, kind: c_int, data: &[u8]| {
        if wanted {
            let Control { header, data: room } = &mut controls[count];
            (header.cmsg_level, header.cmsg_type) = (level, kind);
            header.cmsg_len = size_of::<libc::cmsghdr>() + data.len();
            room[..data.len()].copy_from_slice(data);
            count += 1;
        }
    };
    let (level, class, hops) = match dest {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS, libc::IP_TTL),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT),
    };
    add(
        bytes.len() > segment,
        libc::IPPROTO_UDP,
        libc::UDP_SEGMENT,
        &(segment as u16).to_ne_bytes(),
    );
    add(marks.traffic_class != 0, level, class, &c_int::from(marks.traffic_class).to_ne_bytes());
    add(marks.hop_limit != 0, level, hops, &c_int::from(marks.hop_limit).to_ne_bytes());

    let mut vector =
        libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    (message.msg_iov, message.msg_iovlen) = (&mut vector, 1);
    (message.msg_control, message.msg_controllen) =
        (controls.as_mut_ptr().cast(), count * size_of::<Control>());
    // SAFETY: every pointer in the message is valid for its length, and is only read. The raw call
    // is used because libc's is a cancellation point.
    let sent = unsafe {
        dest.with_sockaddr(|name, length| {
            (message.msg_name, message.msg_namelen) = (name.cast_mut().cast(), length);
            libc::syscall(
                libc::SYS_sendmsg,
                socket.as_raw_fd(),
                &raw const message,
                libc::MSG_DONTWAIT,
            )
        })
    };
    crate::checked(sent).map(drop)
}
