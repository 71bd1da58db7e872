//! One connection to the daemon.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use anyverbs_control::{Connection, Slot, ToClient};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::outbox::Outbox;

/// A client with this many unread messages is given no new channels until it has read some.
const BACKLOG: usize = 1024;

pub(crate) struct Client {
    pub connection: Connection,
    /// A child may hold the socket open, so the process itself is watched too, where it is visible.
    pub process: Option<OwnedFd>,
    pub handshake_done: bool,
    pub slot: Option<Slot>,
    pub outbox: Outbox,
}

impl Client {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            process: None,
            handshake_done: false,
            slot: None,
            outbox: Outbox::default(),
        }
    }

    /// Ties the client to its process, from its `Hello` on. A credential's connection sends none,
    /// so it lasts for as long as a forked child has it.
    pub fn open_process(&mut self) -> Option<&OwnedFd> {
        let pid = Pid::from_raw(self.connection.peer_pid()? as i32)?;
        Some(self.process.insert(pidfd_open(pid, PidfdFlags::empty()).ok()?))
    }

    pub fn is_backlogged(&self) -> bool {
        self.outbox.len() >= BACKLOG
    }

    /// Whether the client has read nearly all that it was sent. Admin commands must not pile up for a
    /// stopped process.
    pub fn is_responsive(&self) -> bool {
        let unread_bytes = anyverbs_sys::output_queue_len(self.connection.as_fd());
        self.outbox.len() < 16 && unread_bytes.is_ok_and(|bytes| bytes < 16 << 10)
    }

    /// Sends a message now, or when the client has room for it.
    pub fn send(&mut self, message: ToClient, fds: Vec<Rc<OwnedFd>>) {
        self.outbox.push(message, fds);
        self.send_queued();
    }

    pub fn send_queued(&mut self) {
        self.outbox.transmit(&self.connection);
    }
}
