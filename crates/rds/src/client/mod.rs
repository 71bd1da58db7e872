//! A process's side of its sockets, with the rules and errnos of `AF_RDS`. Both the C hooks and the
//! Rust API are built on this module.

mod capture;
mod faults;
mod handle;
mod receive;
mod send;
mod service_connection;

use std::os::fd::BorrowedFd;

use anyverbs_control::run_stats::{self, RunCounter};
pub use handle::{BoolOption, Handle, LABEL, Limit};
pub use receive::{ReceiveFlags, Sink};
use rustix::fs::{OFlags, fcntl_getfl};
pub use send::SendArgs;
pub use service_connection::ServiceConnection;

/// Counts a message that was sent or received, for `--summary` and `--require-traffic`.
fn count_message(bytes: usize) {
    run_stats::add(RunCounter::RdsMessages, 1);
    run_stats::add(RunCounter::RdsBytes, bytes as u64);
}

/// Whether a descriptor is in blocking mode.
pub fn blocks(fd: BorrowedFd<'_>) -> bool {
    fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
}
