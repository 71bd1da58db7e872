//! Progress on the network by a program's own event loop, in place of the device's thread.
//!
//! On one core that saves two changes of thread for each packet that completes something.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::engine::ProgressMode;
use crate::schedule::List;
use crate::{Device, Error};

impl Device {
    /// Returns the sockets, which the thread stops watching. From now on the caller must
    /// [`drive`](Self::drive) when one is readable, and ask for [`timeout`](Self::timeout) before
    /// it sleeps. It must join no multicast group.
    pub fn take_over(&self) -> Result<Vec<impl AsFd + use<>>, Error> {
        let mut engine = self.lock()?;
        engine.policy.driven = true;
        engine.policy.on_new_socket();
        Ok(engine.links.udp.sockets().collect())
    }

    /// Takes in what has arrived on the socket at position `readable`, or on all, and sends what
    /// can go. For one socket, ACKs wait for a reply to travel with, until the call before the sleep.
    pub fn drive(&self, readable: Option<usize>) -> Result<(), Error> {
        let mut engine = self.lock()?;
        readable.inspect(|&position| engine.links.udp.on_readable(position));
        engine.progress(if readable.is_some() {
            ProgressMode::Program
        } else {
            ProgressMode::Thorough
        });
        Ok(())
    }

    /// Acts on the timers that have expired, and says how soon to [`drive`](Self::drive) in any case.
    pub fn poll_timeout(&self) -> Result<Option<Duration>, Error> {
        let mut engine = self.lock()?;
        let now = engine.now();
        engine.send_delayed_acks();
        engine.run_timers(now, true);
        let busy = engine.schedule.len(List::Blocked) > 0;
        let deadline = if busy { Some(now) } else { engine.deadline };
        Ok(deadline.map(|deadline| deadline.saturating_sub(now)))
    }

    /// Waits until the device's thread has begun a new turn and the verb under way has ended. Neither
    /// then goes by the number that a descriptor had before this call.
    pub fn synchronize(&self) {
        /// The thread may have ended with the daemon.
        const TIMEOUT: Duration = Duration::from_secs(1);
        let (doorbell, start) = (&self.shared.doorbell, Instant::now());
        let is_ringing = || {
            let mut polled = [PollFd::new(doorbell, PollFlags::IN)];
            rustix::event::poll(&mut polled, Some(&Timespec::default())) != Ok(0)
        };
        // The thread clears the doorbell between two turns.
        doorbell.ring();
        while is_ringing() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_micros(50));
        }
        drop(self.lock());
    }
}
