//! The stream.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyverbs::Loan;

use crate::Messenger;
use crate::descriptor::Descriptor;
use crate::dispatcher::{Dispatcher, Interest, Key, Source};
use crate::driver::Driver;
use crate::protocol::StreamError;

/// A write of this many chunks that may block is sent from the caller's own bytes.
const LONG_WRITE: usize = 16;

/// A reliable stream of bytes in each direction. A shared reference reads and writes too.
///
/// A read gives 0 only after the peer has shut down or closed, and an error if it has died. Each
/// write is sent at once and in a chunk of its own, so wrap many small ones in a `BufWriter`.
///
/// Dropping it closes it in the background, within [`Options::linger`](crate::Options::linger).
pub struct Stream {
    messenger: Messenger,
    pub(crate) key: Key,
    /// The local address and the peer's.
    addresses: [SocketAddr; 2],
    nonblocking: bool,
    timeout: Option<Duration>,
    descriptor: OnceLock<Descriptor>,
}

impl Stream {
    pub(crate) fn new(messenger: Messenger, key: Key, addresses: [SocketAddr; 2]) -> Self {
        Self {
            messenger,
            key,
            addresses,
            nonblocking: false,
            timeout: None,
            descriptor: OnceLock::new(),
        }
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.messenger.0.driver
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.addresses[1]
    }

    /// Makes a read or write that would wait fail with [`ErrorKind::WouldBlock`].
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.nonblocking = nonblocking;
    }

    /// Makes a blocking read, write or close fail with [`ErrorKind::TimedOut`] after this long.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// A descriptor for `poll` and `epoll`, and for nothing else. It is readable or writable while
    /// that call would not wait, and hung up once the connection is over. The first call makes it.
    pub fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        // Take the lock first, so that two concurrent first calls get the same descriptor.
        let mut dispatcher = self.driver().lock();
        if let Some(descriptor) = self.descriptor.get() {
            return Ok(descriptor.as_fd());
        }
        let made = dispatcher.descriptor(self.key)?;
        Ok(self.descriptor.get_or_init(|| made).as_fd())
    }

    /// Ends the writing direction: the peer reads all that was written, and then 0. Reading goes on.
    pub fn shutdown(&self) {
        self.driver().lock().shut_down(self.key);
    }

    /// Closes the stream, and waits until the peer's messenger has every byte that was written,
    /// however long the peer takes to make room for them. What has not been read is dropped.
    pub fn close(self) -> io::Result<()> {
        self.wait(Interest::Close, |dispatcher| dispatcher.close(self.key))
    }

    /// Ends the connection at once. What is in flight may be lost, and the peer gets an error.
    pub fn abort(self) {
        self.driver().lock().fail(self.key, StreamError::Stopped);
    }

    #[inline]
    fn wait<T>(
        &self,
        interest: Interest,
        call: impl FnMut(&mut Dispatcher) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        let polling = self.messenger.0.options.polling;
        match self.driver().wait((self.key, interest), polling, self.timeout, call) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(ErrorKind::TimedOut.into()),
        }
    }

    /// Sends a loan and waits until the peer has it or the stream has failed. The next call reports a
    /// failure.
    fn write_lent(&self, loan: &Loan<'_>, length: usize) -> io::Result<usize> {
        let send = |from| self.wait(Interest::Write, |it| it.write(self.key, from));
        let mut count = send(Source::Lent(loan, 0, length))?;
        while count < length {
            // The next write meets the error again.
            let Ok(more) = send(Source::Lent(loan, count, length)) else { break };
            count += more;
        }
        self.wait(Interest::LoansReturned, |it| {
            if it.has_returned_loans(self.key) { Poll::Ready(Ok(count)) } else { Poll::Pending }
        })
    }

    #[inline]
    fn transfer(
        &self,
        interest: Interest,
        call: impl FnMut(&mut Dispatcher) -> Poll<io::Result<usize>>,
    ) -> io::Result<usize> {
        if !self.nonblocking {
            return self.wait(interest, call);
        }
        let Poll::Ready(outcome) = self.driver().attempt(call) else {
            // A caller with a descriptor may now sleep on it, so arm the CQs. Any other caller will
            // poll again.
            if self.descriptor.get().is_some() {
                self.driver().lock().hand_over();
            }
            return Err(ErrorKind::WouldBlock.into());
        };
        outcome
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.driver().lock().orphan(self.key, Instant::now() + self.messenger.0.options.linger);
    }
}

impl Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.transfer(Interest::Read, |dispatcher| dispatcher.read(self.key, into))
    }
}

impl Write for &Stream {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        let chunk = self.messenger.0.options.chunk_size;
        if from.len() >= LONG_WRITE * chunk && !self.nonblocking && self.timeout.is_none() {
            let lent = &from[..from.len().min(Loan::LONGEST)];
            let pd = &self.messenger.0.queues.pd;
            // Bytes that cannot be registered can still be copied.
            if let Ok(written) = pd.lend(lent, |loan| self.write_lent(loan, lent.len())) {
                return written;
            }
        }
        self.transfer(Interest::Write, |it| it.write(self.key, Source::Copied(from)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl Write for Stream {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        (&*self).write(from)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [local, peer] = &self.addresses;
        f.debug_struct("Stream").field("local", local).field("peer", peer).finish_non_exhaustive()
    }
}
