//! The messages that wait to be sent to one client.
//!
//! Linux counts the descriptors that a user has sent and nobody has received yet, over all of that user's
//! sockets, and refuses to send more (`ETOOMANYREFS`) while they exceed the sender's `ulimit -n`. So each
//! client has a small window of descriptors in flight, and clients that are stopped cannot use up what
//! the others need.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use anyverbs_control::{Connection, Slot, ToClient};
use rustix::io::Errno;

/// The most descriptors in flight to one client, unless a single message has more. The windows of a full
/// fabric together stay below the usual `ulimit -n` of 1,024.
const WINDOW: usize = 4;

/// A socket with fewer bytes than this in its output queue holds no message. The test is not for 0: Linux
/// wakes the sender just before it takes the last byte of a message that was read off the count.
const EMPTY_QUEUE: u64 = 64;

#[derive(Default)]
pub(crate) struct Outbox {
    messages: VecDeque<(ToClient, Vec<Rc<OwnedFd>>)>,
    /// The descriptors in `messages`, which the daemon has to keep open.
    queued_fds: usize,
    /// The descriptors sent since the socket was last seen empty.
    fds_in_flight: usize,
    /// The kernel has refused descriptors. A refused send itself makes epoll report the socket as
    /// writable, so to try again on that event would be a busy loop.
    paused: bool,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn queued_fds(&self) -> usize {
        self.queued_fds
    }

    /// Whether the last of these messages that is about `peer` says that it has gone.
    pub fn says_gone(&self, peer: Slot) -> bool {
        let last = self.messages.iter().rev().find_map(|(message, _)| match *message {
            ToClient::Gone(slot) if slot == peer => Some(true),
            ToClient::Linked(_, endpoint, _) if endpoint.slot() == peer => Some(false),
            _ => None,
        });
        last == Some(true)
    }

    /// Whether a message with this many descriptors would be sent at once.
    pub fn has_room_for(&self, fds: usize) -> bool {
        self.is_empty() && self.fits_window(fds)
    }

    fn fits_window(&self, fds: usize) -> bool {
        fds == 0 || self.fds_in_flight == 0 || self.fds_in_flight + fds <= WINDOW
    }

    pub fn push(&mut self, message: ToClient, fds: Vec<Rc<OwnedFd>>) {
        self.queued_fds += fds.len();
        self.messages.push_back((message, fds));
    }

    /// Lets the next [`transmit`](Self::transmit) try descriptors that the kernel has refused.
    pub fn resume(&mut self) {
        self.paused = false;
    }

    /// Sends as many messages as may go now, in order.
    pub fn transmit(&mut self, connection: &Connection) {
        if self.fds_in_flight > 0
            && anyverbs_sys::output_queue_len(connection.as_fd()).unwrap_or(0) < EMPTY_QUEUE
        {
            self.fds_in_flight = 0;
        }
        while let Some((message, fds)) = self.messages.front()
            && !self.paused
            && self.fits_window(fds.len())
        {
            let fds: Vec<_> = fds.iter().map(|fd| fd.as_fd()).collect();
            match connection.try_send(message, &fds) {
                Ok(()) => {
                    self.fds_in_flight += fds.len();
                    self.queued_fds -= fds.len();
                    self.messages.pop_front();
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if Errno::from_io_error(&error) == Some(Errno::TOOMANYREFS) => {
                    self.paused = true
                }
                // A client that has missed a message cannot go on, so disconnect it.
                Err(_) => {
                    let _ = rustix::net::shutdown(connection, rustix::net::Shutdown::Both);
                    *self = Self::default();
                }
            }
        }
    }
}
