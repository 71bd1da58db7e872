//! Threads wait as tasks do, by a waker, so that each operation is written once.

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static WAKER: Waker = own_waker();
}

fn own_waker() -> Waker {
    Arc::new(ThreadWaker(thread::current())).into()
}

/// Sleeps between calls of `poll` until that is ready, or until `deadline`.
pub(crate) fn sleep_on<T>(
    deadline: Option<Instant>,
    mut poll: impl FnMut(&Waker) -> Poll<T>,
) -> Poll<T> {
    // The thread-local is gone if a stream is used while its thread exits.
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| own_waker());
    loop {
        let polled = poll(&waker);
        match deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
            _ if polled.is_ready() => return polled,
            Some(None) => return polled,
            Some(Some(left)) => thread::park_timeout(left),
            None => thread::park(),
        }
    }
}

/// Adds a waker to a list, unless it is there.
pub(crate) fn add_waker(wakers: &mut Vec<Waker>, waker: &Waker) {
    if !wakers.iter().any(|known| known.will_wake(waker)) {
        wakers.push(waker.clone());
    }
}
