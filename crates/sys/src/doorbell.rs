//! Waking a thread that sleeps, in this process or another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::fork::PrivateFd;

/// An `eventfd` that never blocks.
#[derive(Debug)]
pub struct Doorbell(PrivateFd);

impl Doorbell {
    /// A doorbell that has not been rung.
    pub fn new() -> io::Result<Self> {
        Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into())
    }

    /// Makes the descriptor readable.
    pub fn ring(&self) {
        // The write fails only when the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Resets the descriptor to not readable.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
