//! Emulated sockets: RDS and RDMA netlink.

mod hooks;
mod messages;
mod user;

use std::ffi::c_int;

use anyverbs_rds::{Error, Result};
use rustix::io::Errno;

pub use self::messages::Message;
pub use self::user::Pointer;
use crate::boundary::{attempt, os};
use crate::files::{Descriptor, FdKind};
use crate::{netlink, rds};

/// The maximum number of buffers in a message, and of messages in a call.
pub const MAX_IOVECS: usize = libc::UIO_MAXIOV as usize;

/// Runs a call. A failure's errno is set.
pub fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Option<T> {
    let errno = |error: Error| {
        if error.should_report() {
            anyverbs_device::logging::warn(&error);
        }
        os(error.errno())
    };
    attempt(|| call().map_err(errno)).ok()
}

/// An error that carries only an errno.
pub fn refuse<T>(errno: Errno) -> Result<T> {
    Err(Error::new(errno, ""))
}

#[derive(Clone, Copy)]
pub enum Socket {
    Rds(rds::Socket),
    Netlink(netlink::Socket),
}

/// Defines the calls that each family answers for itself.
macro_rules! by_family {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        $(#[$doc])*
        fn $name(self, $($argument: $type),*) -> $result {
            match self {
                Self::Rds(socket) => socket.$name($($argument),*),
                Self::Netlink(socket) => socket.$name($($argument),*),
            }
        }
    )*};
}

impl Socket {
    #[inline]
    pub fn of(descriptor: Descriptor) -> Option<Self> {
        match descriptor.kind {
            FdKind::Rds => Some(Self::Rds(rds::Socket(descriptor))),
            FdKind::Netlink => Some(Self::Netlink(netlink::Socket(descriptor))),
            FdKind::CmChannel | FdKind::MadFile | FdKind::Events => None,
        }
    }

    by_family! {
        fn bind(name: Pointer, length: u32) -> c_int;
        fn connect(name: Pointer, length: u32) -> c_int;
        /// `getsockname` or `getpeername`.
        fn name(peer: bool, name: Pointer, length: Pointer) -> c_int;
        /// `None` leaves the option to the Unix socket behind the descriptor.
        fn set_option(level: c_int, name: c_int, value: Pointer, length: u32) -> Option<c_int>;
        fn get_option(level: c_int, name: c_int, value: Pointer, length: Pointer) -> Option<c_int>;
        fn send(message: &Message, flags: c_int) -> isize;
        /// Receives into a message's buffers, and updates its lengths and flags.
        fn receive(message: &mut Message, flags: c_int) -> isize;
    }
}
