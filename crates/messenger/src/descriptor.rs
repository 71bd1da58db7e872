//! A readiness descriptor, which lets a stream or a listener be polled like a socket.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// One end of a socket pair: readable while a byte is queued in it, and writable unless we have filled it.
#[derive(Clone, Debug)]
pub(crate) struct Descriptor(Arc<UnixStream>);

/// Controls a [`Descriptor`]'s readiness through the other end of the pair.
#[derive(Debug)]
pub(crate) struct Readiness {
    near: Descriptor,
    far: UnixStream,
    readable: bool,
    writable: bool,
}

/// More than a quarter of the smallest send buffer, above which Linux calls a socket unwritable.
const FILLER_LEN: usize = 2048;

impl Readiness {
    pub fn new() -> io::Result<Self> {
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        far.set_nonblocking(true)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&near, 0)?;
        Ok(Self { near: Descriptor(Arc::new(near)), far, readable: false, writable: true })
    }

    pub fn descriptor(&self) -> Descriptor {
        self.near.clone()
    }

    /// Sets the readiness. The I/O here fails only if the program has read or written the descriptor itself.
    pub fn set(&mut self, readable: bool, writable: bool) {
        let (mut near, mut far) = (&*self.near.0, &self.far);
        match (std::mem::replace(&mut self.readable, readable), readable) {
            (false, true) => drop(far.write(&[0])),
            (true, false) => drop(near.read(&mut [0])),
            _ => {}
        }
        match (std::mem::replace(&mut self.writable, writable), writable) {
            (false, true) => drop(far.read(&mut [0; FILLER_LEN])),
            (true, false) => drop(near.write(&[0; FILLER_LEN])),
            _ => {}
        }
    }
}

/// From now on the descriptor is readable, writable and hung up.
impl Drop for Readiness {
    fn drop(&mut self) {
        self.set(self.readable, true);
        let _ = self.far.shutdown(Shutdown::Both);
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
