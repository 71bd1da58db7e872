//! Typed messages on a socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyverbs_sys::seqpacket::Socket;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Users;

const MAX_MESSAGE: usize = 4096;
/// The timeout of a send or a receive. A daemon answers at once, unless it has been stopped.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The time between attempts to send descriptors while the user has too many in flight.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// One end of the connection between a process and its daemon.
#[derive(Debug)]
pub struct Connection(Socket);

impl Connection {
    /// Wraps a socket, unless another user is at its other end.
    pub fn new(socket: Socket) -> io::Result<Self> {
        Self::among(socket, &Users::default())
    }

    /// Wraps a socket, unless the user at its other end is neither ours nor one of `users`.
    pub fn among(socket: Socket, users: &Users) -> io::Result<Self> {
        if !users.admits(socket.peer()?.0) {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "its socket belongs to another user",
            ));
        }
        Ok(Self(socket))
    }

    /// Wraps either end of a socket pair, of which a server's client has handed one to the server.
    /// The user is not checked again.
    pub fn adopted(socket: Socket) -> Self {
        Self(socket)
    }

    pub(crate) fn share_with_children(&self) {
        self.0.share_with_children();
    }

    /// The process at the other end, if it is visible from here.
    pub fn peer_pid(&self) -> Option<u32> {
        self.0.peer().ok()?.1
    }

    /// Sends a message, or fails with `WouldBlock`. A message with descriptors fails with `ETOOMANYREFS`
    /// while this user has more of them in flight, on any sockets, than `ulimit -n`.
    pub fn try_send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut buffer = [0; MAX_MESSAGE];
        self.0.send(postcard::to_slice(message, &mut buffer).map_err(io::Error::other)?, fds)
    }

    /// Takes a message, or fails with `WouldBlock`.
    pub fn try_receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut buffer = [0; MAX_MESSAGE];
        let (bytes, fds) = self.0.receive(&mut buffer)?;
        Ok((postcard::from_bytes(bytes).map_err(io::Error::other)?, fds))
    }

    /// Sends a message, waiting a bounded time for room, also among the descriptors in flight.
    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.retry_until_timeout(PollFlags::OUT, || self.try_send(message, fds))
    }

    pub(crate) fn send_encoded(&self, message: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.retry_until_timeout(PollFlags::OUT, || self.0.send(message, fds))
    }

    /// Waits a bounded time for a message.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.retry_until_timeout(PollFlags::IN, || self.try_receive())
    }

    fn retry_until_timeout<T>(
        &self,
        ready: PollFlags,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let start = Instant::now();
        loop {
            let expired = start.elapsed() > TIMEOUT;
            match attempt() {
                // No event says that descriptors were received elsewhere, and the socket stays writable.
                Err(error)
                    if Errno::from_io_error(&error) == Some(Errno::TOOMANYREFS) && !expired =>
                {
                    std::thread::sleep(RETRY_INTERVAL)
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if expired => {
                    return Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer"));
                }
                // The result of `poll` does not matter: the next attempt shows whether the socket is
                // ready.
                Err(_) => drop(rustix::event::poll(
                    &mut [PollFd::new(self, ready)],
                    Some(&Timespec { tv_sec: 1, tv_nsec: 0 }),
                )),
                done => return done,
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
