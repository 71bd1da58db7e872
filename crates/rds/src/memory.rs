//! Memory for RDMA and atomics in Rust programs.

use std::ops::Range;
use std::sync::Arc;

use anyverbs_sys::memory::Region;
use rustix::io::Errno;

use crate::client::Handle;
use crate::protocol::MAX_MESSAGE;
use crate::protocol::message::{Action, Operation};
use crate::{Atomic, Cookie, Error, Result};

const OUTSIDE: Error = Error::new(Errno::INVAL, "the bytes are not within the memory");

/// Zeroed pages that RDMA may change at any moment, so they are copied and never borrowed.
/// Clones share them.
#[derive(Clone, Debug)]
pub struct Memory(Region);

impl Memory {
    /// Allocates `size` bytes.
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self(Region::allocate(size)?))
    }

    /// Copies bytes out.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.0.read(offset, into).map_err(|_| OUTSIDE)
    }

    /// Copies bytes in.
    pub fn write_at(&self, offset: u64, from: &[u8]) -> Result<()> {
        self.0.write(offset, from).map_err(|_| OUTSIDE)
    }
}

/// Memory that peers can access, until the registration or its socket is dropped.
pub struct Registration {
    handle: Arc<Handle>,
    cookie: Cookie,
}

impl Registration {
    pub(crate) fn new(handle: Arc<Handle>, memory: &Memory) -> Result<Self> {
        Ok(Self { cookie: handle.register(&memory.0, false)?, handle })
    }

    /// The cookie by which a peer addresses the memory.
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A closed socket has no cookies. The loan keeps the pages until the service has released them.
        let _ = self.handle.free(self.cookie);
    }
}

impl std::fmt::Debug for Registration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registration").field("cookie", &self.cookie).finish_non_exhaustive()
    }
}

/// An RDMA transfer or an atomic, between local memory and an offset under a peer's cookie.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    action: Action,
    memory: Memory,
    range: Range<u64>,
    remote: (Cookie, u64),
    pub(crate) token: u64,
}

impl Request {
    fn new(action: Action, memory: &Memory, range: Range<u64>, remote: (Cookie, u64)) -> Self {
        Self { action, memory: memory.clone(), range, remote, token: 0 }
    }

    /// Stores a range of `memory`, at most 1 MiB, at the peer.
    pub fn write(memory: &Memory, range: Range<u64>, cookie: Cookie, offset: u64) -> Self {
        Self::new(Action::Write, memory, range, (cookie, offset))
    }

    /// Fetches from the peer into a range of `memory`. The request's datagram waits until the read completes.
    pub fn read(memory: &Memory, range: Range<u64>, cookie: Cookie, offset: u64) -> Self {
        Self::new(Action::Read, memory, range, (cookie, offset))
    }

    /// Updates an aligned word of the peer's, and puts its old value into `memory` at `at`.
    pub fn atomic(atomic: Atomic, memory: &Memory, at: u64, cookie: Cookie, offset: u64) -> Self {
        Self::new(Action::Atomic(atomic), memory, at..at.saturating_add(8), (cookie, offset))
    }

    /// Sets the number that comes back in the request's completion.
    pub fn token(self, token: u64) -> Self {
        Self { token, ..self }
    }

    pub(crate) fn is_atomic(&self) -> bool {
        matches!(self.action, Action::Atomic(_))
    }

    /// Validates the request, and returns its operation and its local memory.
    pub(crate) fn checked(&self) -> Result<(Operation, Region)> {
        let length = self.range.end.saturating_sub(self.range.start);
        let local = self.memory.0.part(self.range.start, length).map_err(|_| OUTSIDE)?;
        if length == 0 || (self.is_atomic() && length != 8) {
            return Err(Error::new(Errno::INVAL, "the range is empty"));
        }
        if length > MAX_MESSAGE as u64 {
            return Err(Error::new(Errno::MSGSIZE, "one transfer moves at most 1 MiB"));
        }
        let (action, (cookie, offset), length) = (self.action, self.remote, length as u32);
        let operation = Operation {
            action,
            cookie,
            offset,
            length,
            vectors: 1,
            token: 0,
            notify: true,
            silent: false,
            fence: true,
        };
        Ok((operation, local))
    }
}
