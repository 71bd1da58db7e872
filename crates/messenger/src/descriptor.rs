//! The socket pair that lets a stream or a listener be polled like a socket.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyverbs_sys::readiness::Readiness;

/// The end that the program polls. It stays open after its [`ReadinessFd`] has been dropped.
pub(crate) type Descriptor = Arc<UnixStream>;

/// Controls a [`Descriptor`]'s readiness through the other end of the pair.
#[derive(Debug)]
pub(crate) struct ReadinessFd {
    near: Descriptor,
    far: UnixStream,
    state: Readiness,
}

impl ReadinessFd {
    pub fn new() -> io::Result<Self> {
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        Readiness::prepare(near.as_fd())?;
        Ok(Self { near: Arc::new(near), far, state: Readiness::default() })
    }

    pub fn descriptor(&self) -> Descriptor {
        self.near.clone()
    }

    pub fn set(&mut self, readable: bool, writable: bool) {
        let new = Readiness { readable, unwritable: !writable };
        self.state.set(new, Some(self.near.as_fd()), self.far.as_fd());
    }
}

/// From now on the descriptor is readable, writable and hung up.
impl Drop for ReadinessFd {
    fn drop(&mut self) {
        self.set(self.state.readable, true);
        let _ = self.far.shutdown(Shutdown::Both);
    }
}
