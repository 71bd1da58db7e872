//! The socket type for Rust programs.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyverbs_control::FabricName;
use anyverbs_device::Config;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use slab::Slab;

use crate::calls::SERVICE;
use crate::client::{
    BoolOption, Handle, Limit, ReceiveFlags, SendArgs, ServiceConnection, Sink, blocks,
};
use crate::error::{of_device, os};
use crate::memory::{Memory, Registration, Request};
use crate::shared::queue::RingSlice;
use crate::shared::records::{Datagram, Notice};
use crate::{Cookie, Error, Result, Status, Transport};

/// This process's connection to a fabric's RDS. Clones share it, and its sockets keep it open.
#[derive(Clone)]
pub struct Stack(Arc<ServiceConnection>);

impl Stack {
    /// Joins the fabric, and uses the network interface, that `anyverbs run` has chosen; without
    /// that, the default fabric and this host only. If RDS is not running there, the `anyverbs`
    /// command is started as its service.
    pub fn open() -> Result<Self> {
        Self::with(&Config::from_env().map_err(of_device)?.or_installed_program())
    }

    /// A private RDS service within this process, which needs no `anyverbs` command. Tests that each
    /// make one can run in parallel.
    pub fn private() -> Result<Self> {
        let name = format!("private-{:016x}", anyverbs_sys::random());
        let fabric = name.parse::<FabricName>().map_err(of_device)?;
        let listener = fabric.listen_as(SERVICE)?;
        anyverbs_sys::spawn::thread("anyverbs-rds", move || {
            if let Err(error) = crate::service::serve(listener.as_fd(), None) {
                anyverbs_device::report(format_args!("the RDS service has failed: {error}"));
            }
        })?;
        Self::with(&Config { fabric, ..Config::default() })
    }

    #[doc(hidden)]
    pub fn with(config: &Config) -> Result<Self> {
        ServiceConnection::open(config).map(Self)
    }

    #[doc(hidden)]
    pub fn service(&self) -> &ServiceConnection {
        &self.0
    }

    /// Makes a socket on an address of this host, which reaches other hosts by RDMA. Port 0 picks
    /// a free one.
    pub fn bind(&self, address: SocketAddr) -> Result<Socket> {
        self.bind_over(address, None)
    }

    /// Makes a socket that reaches other hosts by TCP, and so has no RDMA and no atomics.
    pub fn bind_tcp(&self, address: SocketAddr) -> Result<Socket> {
        self.bind_over(address, Some(Transport::Tcp))
    }

    fn bind_over(&self, address: SocketAddr, transport: Option<Transport>) -> Result<Socket> {
        let (handle, fd) = Handle::create(self.0.clone())?;
        transport.map_or(Ok(()), |transport| handle.set_transport(transport))?;
        handle.set_option(BoolOption::MonitorCongestion, true)?;
        handle.bind(address)?;
        let address = handle.addresses()?[0].unwrap_or(address);
        Ok(Socket { handle: Arc::new(handle), fd, address, pending: Mutex::default() })
    }
}

/// What a socket receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Received {
    /// A datagram, of which the buffer has as much as fits.
    #[non_exhaustive]
    Datagram {
        /// The datagram's full length.
        length: usize,
        /// The sender. A ping is answered from port 0.
        from: SocketAddr,
        /// The cookie that came with the datagram.
        cookie: Option<Cookie>,
    },
    /// A [`Request`] has ended, and its memory is no longer touched.
    #[non_exhaustive]
    Completion {
        /// The request's token.
        token: u64,
        /// How the request ended.
        status: Status,
    },
    /// A port that refused a datagram as congested may take it now.
    Decongested,
}

/// A reliable datagram socket. Its descriptor can be polled: it is readable when
/// [`receive`](Self::receive) has something, and writable below the send limit.
///
/// Dropping it discards the messages that its peers have not acknowledged.
pub struct Socket {
    handle: Arc<Handle>,
    fd: OwnedFd,
    address: SocketAddr,
    /// The token of each request under way.
    pending: Mutex<Slab<u64>>,
}

struct BufferSink<'a> {
    socket: &'a Socket,
    buffer: &'a mut [u8],
    taken: Option<Received>,
}

impl Sink for BufferSink<'_> {
    fn notice(&mut self, notice: Notice) -> Result<bool> {
        if let Notice::Operation(index, status) = notice {
            let request = self.socket.pending().try_remove(index as usize);
            self.taken = request.map(|token| Received::Completion { token, status });
        }
        Ok(false)
    }

    fn cleared(&mut self, _: u64) -> Result<()> {
        self.taken = Some(Received::Decongested);
        Ok(())
    }

    fn datagram(
        &mut self,
        &Datagram { from, cookie, .. }: &Datagram,
        payload: &RingSlice<'_>,
    ) -> Result<usize> {
        let (length, room) = (payload.length(), self.buffer.len());
        payload.read(0, &mut self.buffer[..length.min(room)]);
        self.taken = Some(Received::Datagram { length, from, cookie });
        Ok(length.min(room))
    }
}

impl Socket {
    fn pending(&self) -> MutexGuard<'_, Slab<u64>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The socket's bound address.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Makes calls fail with `WouldBlock` where they would wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> Result<()> {
        rustix::io::ioctl_fionbio(&self.fd, nonblocking).map_err(os)
    }

    /// Makes a receive, and a send that waits for room, fail with `TimedOut` after this long.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        [Timeout::Recv, Timeout::Send]
            .into_iter()
            .try_for_each(|which| sockopt::set_socket_timeout(&self.fd, which, timeout))
            .map_err(os)
    }

    /// Sets how many bytes may await acknowledgement, which also limits a datagram's length, and how
    /// many unread bytes congest the port. Each limit is at most 4 MiB.
    pub fn set_limits(&self, send: u32, receive: u32) -> Result<()> {
        self.handle.set_limit(self.fd.as_fd(), Limit::Send, send)?;
        self.handle.set_limit(self.fd.as_fd(), Limit::Receive, receive)
    }

    fn send(&self, payload: &[u8], to: SocketAddr, message: SendArgs<'_>) -> Result<()> {
        let message = SendArgs { to: Some(to), length: payload.len(), ..message };
        self.handle.send(self.fd.as_fd(), &message, |body| {
            body.write(0, payload);
            Ok(())
        })
    }

    /// Sends a datagram, which arrives once and in order, however long the peer is unreachable.
    /// One for port 0 is a ping.
    pub fn send_to(&self, payload: &[u8], to: SocketAddr) -> Result<()> {
        self.send(payload, to, SendArgs::default())
    }

    /// Sends a datagram with the cookie of a registration.
    pub fn send_cookie(
        &self,
        payload: &[u8],
        to: SocketAddr,
        registration: &Registration,
    ) -> Result<()> {
        self.send(
            payload,
            to,
            SendArgs { cookie: Some(registration.cookie()), ..SendArgs::default() },
        )
    }

    /// Carries out a request at the peer, and then sends the datagram, if there is one. A
    /// [`Received::Completion`] reports the outcome of both.
    pub fn request(&self, request: &Request, payload: Option<&[u8]>, to: SocketAddr) -> Result<()> {
        let (mut operation, local) = request.checked()?;
        let index = self.pending().insert(request.token);
        (operation.token, operation.silent) = (index as u64, payload.is_none());
        let mut operations = [None; 2];
        operations[usize::from(request.is_atomic())] = Some(operation);
        let send = |vectors: &[_]| {
            let message = SendArgs { operations, vectors, ..SendArgs::default() };
            self.send(payload.unwrap_or_default(), to, message)
        };
        let sent = self.handle.with_loans([local], &mut [[0; 2]], send);
        sent.inspect_err(|_| _ = self.pending().remove(index))
    }

    /// Lets peers that learn the cookie read, write and update `memory`, which is at most 1 MiB.
    pub fn register(&self, memory: &Memory) -> Result<Registration> {
        Registration::new(self.handle.clone(), memory)
    }

    /// Drops the messages for an address that are not acknowledged yet.
    pub fn cancel(&self, to: SocketAddr) -> Result<()> {
        self.handle.cancel(to)
    }

    /// Waits for the next datagram or notification. Completions overtake datagrams.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<Received> {
        let (fd, mut sink) = (self.fd.as_fd(), BufferSink { socket: self, buffer, taken: None });
        loop {
            let found = self.handle.receive(fd, ReceiveFlags::default(), &mut sink)?;
            match sink.taken {
                Some(received) => return Ok(received),
                None if found => continue,
                None => {}
            }
            match rustix::net::recv(fd, &mut [0], rustix::net::RecvFlags::PEEK) {
                Err(Errno::AGAIN) if blocks(fd) => {
                    return Err(Error::new(Errno::TIMEDOUT, "nothing has arrived in time"));
                }
                Err(errno) => return Err(Error::new(errno, "nothing has arrived yet")),
                Ok(_) => {}
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // If the service does not answer, the loans keep the memory that it may still write to.
        let _ = self.handle.close();
    }
}

impl std::fmt::Debug for Socket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Socket").field("local_addr", &self.address).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Stack {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stack").finish_non_exhaustive()
    }
}
