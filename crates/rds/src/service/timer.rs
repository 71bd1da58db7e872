//! The timer that wakes the service at a deadline.
//!
//! A timeout on each `epoll_wait` would have the kernel start and stop a timer for each message. This
//! timer is never postponed, so it may fire for a deadline that no longer holds.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::io::{Errno, Result};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// A timerfd. Watch it edge-triggered, so that it need not be read.
pub struct Timer {
    timer: OwnedFd,
    due: Option<Instant>,
}

impl Timer {
    pub fn new() -> Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self { timer, due: None })
    }

    /// Makes the timer fire no later than `deadline`, which is after `now`.
    pub fn arm(&mut self, deadline: Instant, now: Instant) -> Result<()> {
        if self.due.is_none_or(|due| due <= now || deadline < due) {
            let it_value = (deadline - now).try_into().map_err(|_| Errno::OVERFLOW)?;
            let once = Itimerspec { it_interval: Default::default(), it_value };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
            self.due = Some(deadline);
        }
        Ok(())
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
