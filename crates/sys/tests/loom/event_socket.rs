//! A model of the socket under an event queue, and the queue's tests.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use loom::sync::atomic::AtomicU32;
use loom::thread;

use crate::events::EventQueue;
use crate::fork::PrivateFd;

/// Each system call is one step on the count of the queued bytes.
#[derive(Debug)]
pub struct EventSocket(AtomicU32);

impl EventSocket {
    pub fn new() -> io::Result<Self> {
        Ok(Self(AtomicU32::new(0)))
    }

    pub fn for_another_process() -> io::Result<Self> {
        Self::new()
    }

    pub fn into_writer(self) -> Option<PrivateFd> {
        None
    }

    pub fn as_fd(&self) -> BorrowedFd<'_> {
        unreachable!("the model has no descriptor")
    }

    pub fn set_readable(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn clear_readable(&self) {
        let _ = self.0.fetch_update(SeqCst, SeqCst, |bytes| bytes.checked_sub(1));
    }

    pub fn signal_edge(&self) {
        self.set_readable();
        self.clear_readable();
    }

    pub fn wait(&self, _: Option<Duration>) -> bool {
        // Unlike a load, this always sees the latest count, as the kernel does.
        let is_readable = self.0.fetch_add(0, SeqCst) > 0;
        if !is_readable {
            thread::yield_now();
        }
        is_readable
    }
}

/// Runs `other` against a thread that signals an event late, and then empties the queue.
fn race_a_late_signal(other: fn(&EventQueue<u8>) -> usize, events: usize) {
    crate::model(3, move || {
        let queue = Arc::new(EventQueue::new().unwrap());
        let signaller = queue.clone();
        let signaller = thread::spawn(move || {
            signaller.push_unsignalled(0);
            signaller.signal();
        });
        let taken = other(&queue);
        signaller.join().unwrap();
        for left in (0..=events - taken).rev() {
            assert_eq!(queue.wait(None), left > 0, "with {left} events");
            assert_eq!(queue.pop(drop).is_some(), left > 0);
        }
    });
}

#[test]
fn an_event_that_is_taken_before_its_signal_leaves_the_descriptor_unreadable() {
    race_a_late_signal(|queue| queue.pop(drop).iter().count(), 1);
}

#[test]
fn events_that_come_and_go_during_a_late_signal_leave_the_descriptor_readable_while_any_is_queued()
{
    let other = |queue: &EventQueue<u8>| {
        queue.push(1);
        let taken = [(); 2].map(|()| queue.pop(drop)).iter().flatten().count();
        queue.push_unsignalled(2);
        queue.signal();
        taken
    };
    race_a_late_signal(other, 3);
}

#[test]
fn a_late_signal_that_meets_deferred_readiness_is_not_lost() {
    race_a_late_signal(|queue| queue.with_deferred_readiness(|| queue.pop(drop).iter().count()), 1);
}
