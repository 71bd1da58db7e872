//! The descriptor of an [event queue](crate::events). Like the kernel's event files, it is never writable.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::fork::PrivateFd;
use crate::label::Label;
use crate::readiness::Readiness;
use crate::unwritable::Sink;

/// The kind in the [`Label`] of a queue that is read in its own process.
pub const LABEL: u8 = b'e';

const EMPTY: Readiness = Readiness { readable: false, unwritable: true };
const READABLE: Readiness = Readiness { readable: true, ..EMPTY };

/// It is a socket, because programs choose whether it blocks: we can still clear it without blocking, and a
/// `recv` with `MSG_PEEK` waits on it as `read` does on a kernel's file.
#[derive(Debug)]
pub(crate) struct EventSocket {
    reader: PrivateFd,
    peer: Peer,
}

/// What the reader is connected to.
#[derive(Debug)]
enum Peer {
    Itself { _sink: Arc<Sink> },
    Writer(PrivateFd),
}

impl EventSocket {
    pub fn new() -> io::Result<Self> {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Label::attach(socket.as_fd(), LABEL)?;
        let _sink = Sink::for_socket(socket.as_fd())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        Ok(Self { reader: socket.into(), peer: Peer::Itself { _sink } })
    }

    pub fn for_another_process() -> io::Result<Self> {
        let (reader, writer) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Readiness::prepare(reader.as_fd())?;
        Readiness::default().set(EMPTY, Some(reader.as_fd()), writer.as_fd());
        Ok(Self { reader: reader.into(), peer: Peer::Writer(writer.into()) })
    }

    pub fn into_writer(self) -> Option<PrivateFd> {
        match self.peer {
            Peer::Itself { .. } => None,
            Peer::Writer(writer) => Some(writer),
        }
    }

    fn far(&self) -> BorrowedFd<'_> {
        match &self.peer {
            Peer::Itself { .. } => self.reader.as_fd(),
            Peer::Writer(writer) => writer.as_fd(),
        }
    }

    /// Queues a byte.
    pub fn set_readable(&self) {
        { EMPTY }.set(READABLE, None, self.far());
    }

    /// Takes that byte out again.
    pub fn clear_readable(&self) {
        { READABLE }.set(EMPTY, Some(self.as_fd()), self.far());
    }

    /// Makes a readable socket readable anew, for the sake of `EPOLLET`.
    pub fn signal_edge(&self) {
        READABLE.signal_edge(Some(self.as_fd()), self.far());
    }

    /// Returns whether the socket is readable, or has become so within `timeout`.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An interrupted wait just returns early.
        rustix::event::poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.as_ref()) == Ok(1)
    }
}

impl AsFd for EventSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

/// The far ends of sockets whose files programs have closed. A thread may still be waiting on such
/// a socket, and a hang-up would wake it, which closing a file of the kernel's does not.
#[derive(Debug, Default)]
pub struct Lingering(Vec<PrivateFd>);

impl Lingering {
    /// Keeps a socket open while its peer is, and closes those whose peers have gone by now.
    pub fn keep(&mut self, socket: impl Into<Option<PrivateFd>>) {
        self.0.extend(socket.into());
        self.0.retain(|socket| {
            let mut hangup = [PollFd::new(socket, PollFlags::RDHUP)];
            rustix::event::poll(&mut hangup, Some(&Timespec::default())) == Ok(0)
        });
    }
}
