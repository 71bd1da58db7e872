//! What the engine gets in place of the operating system: a virtual clock, and flags for descriptors.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyverbs_control::{EndpointId, Slot, ToDaemon};
use anyverbs_device::engine::platform::{EventSink, Platform, Waker};

/// Slot 0 is the daemon's.
pub fn slot_of(host: usize) -> Slot {
    Slot(host as u8 + 1)
}

pub fn host_in(slot: Slot) -> usize {
    slot.index() - 1
}

/// The virtual time, where the engines can read it. It stands still during a call.
#[derive(Clone, Default)]
pub struct Clock(Arc<AtomicU64>);

impl Clock {
    pub fn set(&self, now: Duration) {
        self.0.store(now.as_nanos() as u64, Relaxed);
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }
}

/// A doorbell, or the readiness of a queue of events.
#[derive(Clone, Debug, Default)]
pub struct Signal(Arc<AtomicBool>);

impl Signal {
    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn take(&self) -> bool {
        self.is_set() && self.0.swap(false, Relaxed)
    }
}

impl Waker for Signal {
    fn wake(&self) {
        self.0.store(true, Relaxed);
    }
}

impl<T> EventSink<T> for Signal {
    fn push(&self, _: T) {
        self.wake();
    }

    /// The programs look at their queues whatever the event was, so a stale one does no harm.
    fn withdraw(&self, _: &dyn Fn(&T) -> bool) {}
}

/// What the daemon hears of a process.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// The process's own end, and its peer's.
    Link([EndpointId; 2]),
    Unlink(usize),
    /// The process has died, and its connection has closed.
    Leave,
}

pub struct Kernel {
    pub host: usize,
    pub clock: Clock,
    pub cpu: u32,
    pub daemon: Sender<(usize, Request)>,
}

impl Platform for Kernel {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn current_cpu(&self) -> u32 {
        self.cpu
    }

    fn tell_daemon(&self, message: &ToDaemon) -> bool {
        let request = match *message {
            ToDaemon::Link(own, peer) => {
                Request::Link([EndpointId::new(slot_of(self.host), own), peer])
            }
            ToDaemon::Unlink(peer) => Request::Unlink(host_in(peer)),
            // This daemon sends a process's pending ACKs only when the process dies.
            ToDaemon::WatchAcks => return true,
            _ => panic!("the engine sends the daemon {message:?}"),
        };
        self.daemon.send((self.host, request)).is_ok()
    }
}
