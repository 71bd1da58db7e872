//! The error type, which has both the message and the errno of a failed call.

use std::borrow::Cow;
use std::io;
use std::net::IpAddr;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// Why a call failed. No queued message is lost because of an error.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    errno: i32,
    reason: Cow<'static, str>,
    /// Linux would not have failed the call, so the errno alone would puzzle the user.
    surprising: bool,
}

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) const GONE: Self = Self {
        errno: Errno::NETDOWN.raw_os_error(),
        reason: Cow::Borrowed("the RDS service has ended, and its sockets with it"),
        surprising: true,
    };

    #[doc(hidden)]
    pub const FAULT: Self = Self::new(Errno::FAULT, "the memory is not mapped, or is protected");

    pub(crate) fn off_network(from: IpAddr, to: IpAddr) -> Self {
        let why = format!(
            "RDS peer {to} is on another host, and the socket on {from} is not on the network; run the program with `anyverbs run --net IFACE`, and bind to an address of that interface"
        );
        Self::advice(Errno::NETUNREACH, why)
    }

    #[doc(hidden)]
    pub const fn new(errno: Errno, reason: &'static str) -> Self {
        Self { errno: errno.raw_os_error(), reason: Cow::Borrowed(reason), surprising: false }
    }

    #[doc(hidden)]
    pub fn advice(errno: Errno, reason: impl ToString) -> Self {
        Self { errno: errno.raw_os_error(), reason: reason.to_string().into(), surprising: true }
    }

    /// What an `AF_RDS` socket would set `errno` to.
    pub fn errno(&self) -> i32 {
        self.errno
    }

    /// The errno's kind. A congested port, which is `ENOBUFS`, counts as `WouldBlock`.
    pub fn kind(&self) -> io::ErrorKind {
        match Errno::from_raw_os_error(self.errno) {
            Errno::NOBUFS => io::ErrorKind::WouldBlock,
            errno => errno.kind(),
        }
    }

    #[doc(hidden)]
    pub fn should_report(&self) -> bool {
        self.surprising
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(Errno::IO.raw_os_error());
        Self { errno, reason: error.to_string().into(), surprising: false }
    }
}

/// Converts an error of the device, or of reaching a server. Its message tells the user what to change.
pub fn of_device(error: impl Into<anyverbs_device::Error>) -> Error {
    let error = error.into();
    Error::advice(Errno::from_raw_os_error(error.errno()), error)
}

/// The error of a system call.
pub(crate) fn os(errno: Errno) -> Error {
    io::Error::from(errno).into()
}
