//! Messages and descriptors between processes, over abstract Unix sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
    sockopt,
};

use crate::fork::{PrivateFd, above_standard_streams};

/// The most descriptors in one message.
const MAX_FDS: usize = 80;
/// Any user can bind a name, and keep its accept queue full for ever.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

fn socket() -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    Ok(above_standard_streams(socket))
}

/// Takes a name in this network namespace, for as long as the socket is open.
pub fn claim(name: &[u8]) -> io::Result<PrivateFd> {
    let socket = socket()?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    Ok(socket.into())
}

/// Takes a name and listens on it. Accepting does not block.
pub fn listen(name: &[u8]) -> io::Result<PrivateFd> {
    let socket = claim(name)?;
    net::listen(&socket, 1024)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

/// One end of a connection.
#[derive(Debug)]
pub struct Socket(PrivateFd);

impl Socket {
    /// Connects to a name.
    pub fn connect(name: &[u8]) -> io::Result<Self> {
        let (socket, address) = (socket()?, SocketAddrUnix::new_abstract_name(name)?);
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(CONNECT_TIMEOUT))?;
        match retry_on_intr(|| net::connect(&socket, &address)) {
            Ok(()) => Ok(Self(socket.into())),
            Err(Errno::AGAIN) => {
                Err(io::Error::new(io::ErrorKind::TimedOut, "its socket takes no connections"))
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// Both ends of a new connection.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (one, other) = net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((one.into(), other.into()))
    }

    /// Lets forked children keep this end.
    pub fn share_with_children(&self) {
        self.0.share_with_children();
    }

    /// Takes the next connection.
    pub fn accept(listener: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self(net::accept_with(listener, SocketFlags::CLOEXEC)?.into()))
    }

    /// The user at the other end, and its process if that is visible from our pid namespace.
    pub fn peer(&self) -> io::Result<(u32, Option<u32>)> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut size = size_of_val(&peer) as libc::socklen_t;
        let (fd, value) = (self.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the buffer has the size that is given.
        crate::checked(unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut size)
        })?;
        Ok((peer.uid, (peer.pid > 0).then_some(peer.pid as u32)))
    }

    /// Sends a message if there is room for it now.
    pub fn send(&self, message: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(&self.0, &[IoSlice::new(message)], &mut control, flags)?;
        Ok(())
    }

    /// Takes a message if one is waiting. Descriptors that this process has no room for are
    /// missing. The end of the connection is an error.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<(&'a [u8], Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let received = net::recvmsg(&self.0, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights.map(above_standard_streams));
            }
        }
        match received.bytes {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if received.flags.contains(ReturnFlags::TRUNC) => {
                Err(io::ErrorKind::InvalidData.into())
            }
            length => Ok((&buffer[..length], fds)),
        }
    }
}

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
