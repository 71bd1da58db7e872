//! A queue of events with a descriptor that is readable while it holds any.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::fork::Private;

/// The descriptor is a socket, because programs choose whether it blocks: we can still clear it
/// without blocking, and a `recv` with `MSG_PEEK` waits on it as `read` does on a kernel's.
#[derive(Debug)]
pub struct EventQueue<T> {
    events: Mutex<VecDeque<T>>,
    reader: OwnedFd,
    writer: Private,
}

impl<T> EventQueue<T> {
    /// An empty queue.
    pub fn new() -> io::Result<Self> {
        let (reader, writer) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { events: Mutex::new(VecDeque::with_capacity(64)), reader, writer: writer.into() })
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<T>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `change`, and makes the descriptor follow.
    fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut events = self.lock();
        let was_empty = events.is_empty();
        let result = change(&mut events);
        // These fail only if the program has closed or read the descriptor behind our back.
        match (was_empty, events.is_empty()) {
            (true, false) => {
                let _ = net::send(&self.writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            (false, true) => drop(net::recv(&self.reader, &mut [0], RecvFlags::DONTWAIT)),
            _ => {}
        }
        result
    }

    /// Adds an event.
    pub fn push(&self, event: T) {
        self.change(|events| events.push_back(event));
    }

    /// Takes the oldest event and passes it to `take`, which no [`remove`](Self::remove) overlaps.
    pub fn pop<R>(&self, take: impl FnOnce(T) -> R) -> Option<R> {
        self.change(|events| events.pop_front().map(take))
    }

    /// Takes out the events that `unwanted` picks.
    pub fn remove(&self, mut unwanted: impl FnMut(&T) -> bool) -> VecDeque<T> {
        self.change(|events| {
            let mut removed = VecDeque::new();
            for _ in 0..events.len() {
                let Some(event) = events.pop_front() else { break };
                if unwanted(&event) { removed.push_back(event) } else { events.push_back(event) }
            }
            removed
        })
    }

    /// Whether there is no event.
    pub fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    /// Waits until there may be an event, for at most `timeout`.
    pub fn wait(&self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An interrupted wait is a short one.
        let _ =
            rustix::event::poll(&mut [PollFd::new(&self.reader, PollFlags::IN)], timeout.as_ref());
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
