//! A queue of events with a descriptor that is readable while it holds any.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::event_socket::EventSocket;
use crate::fork::PrivateFd;
use crate::primitives::{AtomicU32, Mutex, MutexGuard};

/// Each event makes the descriptor readable anew, for the sake of `EPOLLET`.
#[derive(Debug)]
pub struct EventQueue<T> {
    state: Mutex<State<T>>,
    socket: EventSocket,
    /// The threads in [`signal`](Self::signal) that have set `is_readable`, and not yet made the socket so.
    signalling: AtomicU32,
}

#[derive(Debug)]
struct State<T> {
    events: VecDeque<T>,
    is_readable: bool,
    /// The readiness is to stay as it is for now.
    deferred: bool,
    /// An event has been added that has not had its edge.
    is_edge_due: bool,
}

impl<T> EventQueue<T> {
    /// An empty queue. Its socket has no peer that could hang up, so dropping the queue wakes nobody.
    pub fn new() -> io::Result<Self> {
        EventSocket::new().map(Self::over)
    }

    /// An empty queue whose descriptor another process waits on. That reports a hang-up when this
    /// process ends, or drops the queue without [`Lingering`](crate::event_socket::Lingering).
    pub fn for_another_process() -> io::Result<Self> {
        EventSocket::for_another_process().map(Self::over)
    }

    fn over(socket: EventSocket) -> Self {
        let events = VecDeque::with_capacity(64);
        let state = State { events, is_readable: false, deferred: false, is_edge_due: false };
        Self { state: Mutex::new(state), socket, signalling: AtomicU32::new(0) }
    }

    /// Drops the queue, except for the writing end of its socket.
    pub fn into_writer(self) -> Option<PrivateFd> {
        self.socket.into_writer()
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `change`, and then updates the descriptor's readiness.
    fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let state = &mut *self.lock();
        let before = state.events.len();
        let result = change(&mut state.events);
        state.is_edge_due |= state.events.len() > before;
        if !state.deferred {
            self.update_readiness(state);
        }
        result
    }

    fn update_readiness(&self, state: &mut State<T>) {
        let has_edge = std::mem::take(&mut state.is_edge_due);
        let was_readable = std::mem::replace(&mut state.is_readable, !state.events.is_empty());
        match (was_readable, state.is_readable) {
            (false, true) => self.socket.set_readable(),
            (true, true) if has_edge => self.socket.signal_edge(),
            (true, false) => {
                // The byte that is to be taken out must have come. Its sender needs no lock for that.
                while self.signalling.load(SeqCst) > 0 && !self.wait(Some(Duration::from_millis(1)))
                {
                }
                self.socket.clear_readable();
            }
            _ => {}
        }
    }

    /// Runs `work`, and updates the descriptor's readiness only afterwards. An event that comes and is
    /// taken meanwhile costs no system call.
    pub fn with_deferred_readiness<R>(&self, work: impl FnOnce() -> R) -> R {
        self.lock().deferred = true;
        let result = work();
        self.lock().deferred = false;
        self.change(|_| result)
    }

    /// Adds an event.
    pub fn push(&self, event: T) {
        self.change(|events| events.push_back(event));
    }

    /// Adds an event, and leaves waking its reader to [`signal`](Self::signal).
    pub fn push_unsignalled(&self, event: T) {
        let state = &mut *self.lock();
        state.events.push_back(event);
        state.is_edge_due = true;
    }

    /// Makes the descriptor show the events. A reader that this wakes may take the caller's core at once, so
    /// the queue is not locked then.
    pub fn signal(&self) {
        let mut state = self.lock();
        if state.is_readable || state.events.is_empty() || state.deferred {
            drop(state);
            return self.change(|_| ());
        }
        (state.is_readable, state.is_edge_due) = (true, false);
        self.signalling.fetch_add(1, SeqCst);
        drop(state);
        self.socket.set_readable();
        self.signalling.fetch_sub(1, SeqCst);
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
        self.lock().events.is_empty()
    }

    /// Waits until there may be an event, for at most `timeout`. Returns whether the descriptor is readable.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        self.socket.wait(timeout)
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
