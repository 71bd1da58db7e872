//! A process's side of its sockets, with the rules and errnos of `AF_RDS`. The C hooks and the Rust
//! API are both made of this.

mod handle;
mod line;
mod receive;
mod send;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyverbs_control::tally::{self, Deed};
pub use handle::{Handle, LABEL, Limit, Switch};
pub use line::Line;
pub use receive::{Manner, Sink};
use rustix::fs::{OFlags, fcntl_getfl};
pub use send::Sending;

/// Longer than a sleeping process takes to wake, so that two who talk settle into never sleeping.
const SPIN: Duration = Duration::from_micros(60);
/// After this the spin offers its core to others, who may be what it waits for.
const SELFISH: Duration = Duration::from_micros(2);

/// Waits a moment for another process of this host to make `done` true, and says whether it has.
fn spin_until(done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        match start.elapsed() {
            spent if spent < SELFISH => std::hint::spin_loop(),
            spent if spent < SPIN => std::thread::yield_now(),
            _ => return false,
        }
    }
    true
}

/// Counts a message that was sent or received, for `--summary` and `--require-traffic`.
fn tally(bytes: usize) {
    tally::add(Deed::RdsMessages, 1);
    tally::add(Deed::RdsBytes, bytes as u64);
}

/// Whether calls on a descriptor wait.
pub fn blocks(fd: BorrowedFd<'_>) -> bool {
    fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
}
