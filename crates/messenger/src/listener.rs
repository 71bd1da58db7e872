//! The listener. Each handshake has a thread of its own, so that a slow one holds up no other.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::descriptor::{Descriptor, ReadinessFd};
use crate::handshake::{self, Incoming};
use crate::link::{Link, Queues};
use crate::messenger::with_address;
use crate::wait::{add_waker, sleep_on};
use crate::{Messenger, Setup, Stream};

/// The maximum handshakes that are under way, or done and not accepted. Further peers wait.
const BACKLOG: usize = 1024;

/// The pause after a failure to take a connection, such as a lack of descriptors, which tends to last.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Takes connections on a port. Dropping it aborts those that have not been accepted.
///
/// Its descriptor is readable while [`accept`](Self::accept) would not wait.
pub struct Listener {
    backlog: Arc<Backlog>,
    address: SocketAddr,
    descriptor: Descriptor,
    nonblocking: bool,
    /// The acceptor thread, which exits when the `ReadinessFd` is dropped.
    acceptor: Option<(ReadinessFd, JoinHandle<()>)>,
}

struct Backlog {
    /// `None` once the listener is dropped, so that no handshake keeps the messenger alive.
    open: Mutex<Option<Open>>,
    room: Condvar,
}

struct Open {
    messenger: Messenger,
    under_way: usize,
    done: VecDeque<io::Result<Stream>>,
    wakers: Vec<Waker>,
    readiness: ReadinessFd,
}

enum ListenSocket {
    Tcp(TcpListener),
    Cm(anyverbs::Listener),
}

impl ListenSocket {
    fn bind(messenger: &Messenger, address: SocketAddr) -> io::Result<(SocketAddr, Self)> {
        if messenger.0.options.setup == Setup::ConnectionManager {
            let listener = anyverbs::Listener::bind(messenger.0.queues.pd.device(), address)?;
            return Ok((listener.local_addr(), Self::Cm(listener)));
        }
        let listener = TcpListener::bind(address)?;
        rustix::net::listen(&listener, BACKLOG as i32)?;
        listener.set_nonblocking(true)?;
        Ok((listener.local_addr()?, Self::Tcp(listener)))
    }

    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(listener) => listener.as_fd(),
            Self::Cm(listener) => listener.as_fd(),
        }
    }

    fn take(&self) -> io::Result<Option<(SocketAddr, Incoming)>> {
        match self {
            Self::Tcp(listener) => match listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                taken => taken.map(|(socket, peer)| Some((peer, Incoming::Tcp(socket)))),
            },
            Self::Cm(listener) => {
                Ok(listener.try_request()?.map(|it| (it.peer_addr(), Incoming::Cm(it))))
            }
        }
    }
}

impl Backlog {
    fn lock(&self) -> MutexGuard<'_, Option<Open>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for room in the backlog and reserves it. Returns false if the listener is dropped first.
    fn reserve(&self) -> bool {
        let is_full = |open: &mut Option<Open>| {
            open.as_ref().is_some_and(|open| open.under_way + open.done.len() >= BACKLOG)
        };
        let waited = self.room.wait_while(self.lock(), is_full);
        let mut open = waited.unwrap_or_else(PoisonError::into_inner);
        open.as_mut().map(|open| open.under_way += 1).is_some()
    }

    /// Puts a handshake's outcome into the room that was reserved for it.
    fn fill(&self, link: io::Result<Link>) {
        let mut locked = self.lock();
        let Some(open) = &mut *locked else { return };
        open.under_way -= 1;
        open.done.push_back(open.messenger.clone().adopt(link));
        open.readiness.set(true, true);
        let wakers = std::mem::take(&mut open.wakers);
        drop(locked);
        wakers.into_iter().for_each(Waker::wake);
    }

    fn serve(
        self: Arc<Self>,
        port: ListenSocket,
        stop: Descriptor,
        queues: Queues,
        timeout: Duration,
    ) {
        while self.reserve() {
            let taken = loop {
                let mut fds = [stop.as_fd(), port.as_fd()]
                    .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
                // After `EINTR` the loop just runs again.
                let _ = poll(&mut fds, None);
                if !fds[0].revents().is_empty() {
                    return;
                } else if let Some(taken) = port.take().transpose() {
                    break taken;
                }
            };
            let started = taken.and_then(|(peer, incoming)| {
                let (backlog, queues) = (self.clone(), queues.clone());
                thread::Builder::new().name("messenger-hello".into()).spawn(move || {
                    let link = handshake::accept(&queues, incoming, timeout);
                    backlog.fill(link.map_err(|error| with_address("cannot accept", peer, error)));
                })
            });
            if let Err(error) = started {
                self.fill(Err(error));
                thread::sleep(ACCEPT_BACKOFF);
            }
        }
    }
}

impl Listener {
    pub(crate) fn bind(messenger: &Messenger, address: SocketAddr) -> io::Result<Self> {
        let (address, port) = ListenSocket::bind(messenger, address)?;
        let (readiness, stop) = (ReadinessFd::new()?, ReadinessFd::new()?);
        let descriptor = readiness.descriptor();
        let (messenger, done, wakers) = (messenger.clone(), VecDeque::new(), Vec::new());
        let (queues, timeout) = (messenger.0.queues.clone(), messenger.0.options.timeout);
        let open = Mutex::new(Some(Open { messenger, under_way: 0, done, wakers, readiness }));
        let backlog = Arc::new(Backlog { open, room: Condvar::new() });
        let (its_backlog, stopped) = (backlog.clone(), stop.descriptor());
        let thread = thread::Builder::new()
            .name("messenger-port".into())
            .spawn(move || its_backlog.serve(port, stopped, queues, timeout))?;
        Ok(Self {
            backlog,
            address,
            descriptor,
            nonblocking: false,
            acceptor: Some((stop, thread)),
        })
    }

    /// The address that the listener is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Makes an accept that would wait fail with [`ErrorKind::WouldBlock`].
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.nonblocking = nonblocking;
    }

    /// Waits for the next handshake to end, which need not be the one that began first. An error is
    /// that of one peer, whose address it names, and the listener goes on.
    pub fn accept(&self) -> io::Result<Stream> {
        let accepted = if self.nonblocking {
            self.take(None)
        } else {
            sleep_on(None, |waker| self.take(Some(waker)))
        };
        match accepted {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(ErrorKind::WouldBlock.into()),
        }
    }

    pub(crate) fn take(&self, waker: Option<&Waker>) -> Poll<io::Result<Stream>> {
        let mut locked = self.backlog.lock();
        let open = locked.as_mut().expect("the listener has not been dropped");
        let Some(outcome) = open.done.pop_front() else {
            if let Some(waker) = waker {
                add_waker(&mut open.wakers, waker);
            }
            return Poll::Pending;
        };
        open.readiness.set(!open.done.is_empty(), true);
        self.backlog.room.notify_one();
        Poll::Ready(outcome)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let open = self.backlog.lock().take();
        self.backlog.room.notify_one();
        if let Some((stop, thread)) = self.acceptor.take() {
            drop(stop);
            // Join the thread, so that the port is free when this returns.
            let _ = thread.join();
        }
        if let Some(open) = open {
            open.done.into_iter().flatten().for_each(Stream::abort);
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listener").field("local", &self.address).finish_non_exhaustive()
    }
}
