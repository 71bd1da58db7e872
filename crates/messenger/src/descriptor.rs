//! A descriptor that polls as a socket does, for something that is none.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// One end of a socket pair: readable while a byte waits in it, and writable unless we have filled it.
#[derive(Clone, Debug)]
pub(crate) struct Descriptor(Arc<UnixStream>);

/// The other end, and what the descriptor shows now.
#[derive(Debug)]
pub(crate) struct Signal {
    shown: Descriptor,
    hidden: UnixStream,
    readable: bool,
    writable: bool,
}

/// More than a quarter of the smallest send buffer, above which Linux calls a socket unwritable.
const BALLAST: usize = 2048;

impl Signal {
    pub fn new() -> io::Result<Self> {
        let (shown, hidden) = UnixStream::pair()?;
        shown.set_nonblocking(true)?;
        hidden.set_nonblocking(true)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&shown, 0)?;
        Ok(Self { shown: Descriptor(Arc::new(shown)), hidden, readable: false, writable: true })
    }

    pub fn descriptor(&self) -> Descriptor {
        self.shown.clone()
    }

    /// A call here fails only if the program has read or written the descriptor itself.
    pub fn show(&mut self, readable: bool, writable: bool) {
        let (mut shown, mut hidden) = (&*self.shown.0, &self.hidden);
        match (std::mem::replace(&mut self.readable, readable), readable) {
            (false, true) => drop(hidden.write(&[0])),
            (true, false) => drop(shown.read(&mut [0])),
            _ => {}
        }
        match (std::mem::replace(&mut self.writable, writable), writable) {
            (false, true) => drop(hidden.read(&mut [0; BALLAST])),
            (true, false) => drop(shown.write(&[0; BALLAST])),
            _ => {}
        }
    }
}

/// From now on the descriptor is readable, writable and hung up.
impl Drop for Signal {
    fn drop(&mut self) {
        self.show(self.readable, true);
        let _ = self.hidden.shutdown(Shutdown::Both);
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
