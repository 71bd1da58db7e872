//! Names on Unix sockets that say what a socket stands for.
//!
//! The kernel keeps a name with the socket, so it is there on every copy of the descriptor and in
//! every process, however the copy was made.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::net::{self, SocketAddrUnix};

/// How every such name begins. The kind follows, and then the id in hexadecimal.
const PREFIX: &[u8] = b"anyverbs-file/";

/// What a socket stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// A letter, which whoever made the socket has chosen.
    pub kind: u8,
    /// Unique among labelled sockets. The top byte is 0.
    pub id: u64,
}

impl Label {
    /// Gives a new label to a socket that has no name yet.
    pub fn attach(socket: BorrowedFd<'_>, kind: u8) -> io::Result<Self> {
        // The inode keeps ids apart where the kernel refuses random bits.
        let id = (crate::random() ^ rustix::fs::fstat(socket)?.st_ino) & u64::MAX >> 8;
        let name = [PREFIX, &[kind], format!("/{id:x}").as_bytes()].concat();
        net::bind(socket, &SocketAddrUnix::new_abstract_name(&name)?)?;
        Ok(Self { kind, id })
    }

    /// The label of any descriptor. This is one system call, and leaves `errno` alone.
    pub fn of(fd: BorrowedFd<'_>) -> Option<Self> {
        let address = SocketAddrUnix::try_from(net::getsockname(fd).ok()?).ok()?;
        let [kind, b'/', id @ ..] = address.abstract_name()?.strip_prefix(PREFIX)? else {
            return None;
        };
        Some(Self { kind: *kind, id: u64::from_str_radix(str::from_utf8(id).ok()?, 16).ok()? })
    }
}
