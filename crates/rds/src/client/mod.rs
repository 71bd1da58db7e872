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
use anyverbs_device::Spinner;
use anyverbs_sys::lock::Lock;
pub use handle::{BoolOption, Handle, LABEL, Limit};
pub use receive::{ReceiveFlags, Sink};
use rustix::fs::{OFlags, fcntl_getfl};
pub use send::SendArgs;
pub use service_connection::ServiceConnection;

/// Spins until another process of this host makes `is_done` true, and returns false if the caller is to sleep
/// instead. One thread at a time spins for the same thing.
fn spin_until(spinner: &Lock<Spinner>, is_done: impl Fn() -> bool) -> bool {
    spinner.try_lock().and_then(|mut it| it.spin(|| is_done().then_some(()))).is_some()
}

/// Counts a message that was sent or received, for `--summary` and `--require-traffic`.
fn count_message(bytes: usize) {
    run_stats::add(RunCounter::RdsMessages, 1);
    run_stats::add(RunCounter::RdsBytes, bytes as u64);
}

/// Whether a descriptor is in blocking mode.
pub fn blocks(fd: BorrowedFd<'_>) -> bool {
    fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
}
