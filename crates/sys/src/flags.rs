//! How the two ends of a ring tell each other that they sleep, wait or watch.

use std::sync::atomic::Ordering::*;

use crate::mapping::Apart;
use crate::primitives::AtomicU32;

/// The flags of one lane.
#[repr(C)]
pub struct Flags {
    /// The receiver sleeps, and wants its doorbell rung.
    pub(crate) armed: Apart<AtomicU32>,
    /// The sender waits for room.
    pub(crate) starved: Apart<AtomicU32>,
    /// The receiver is in a loop that watches the ring.
    pub(crate) polling: Apart<AtomicU32>,
}

/// Sets a flag, and returns true if that is a change. One that stays as it is keeps its cache line.
#[inline]
fn change(flag: &AtomicU32, to: bool) -> bool {
    let change = flag.load(Relaxed) != u32::from(to);
    if change {
        flag.swap(to.into(), SeqCst);
    }
    change
}

impl Flags {
    /// Says whether the receiver wants its doorbell rung for the next frame. Returns true if that
    /// is a change.
    pub fn set_armed(&self, armed: bool) -> bool {
        change(&self.armed.0, armed)
    }

    /// Whether the receiver sleeps, and the sender must now ring its doorbell.
    ///
    /// No fence orders this after the frame just pushed, because one would cost more than the
    /// frame. A receiver that arms must therefore look at its rings once more, a moment later.
    #[inline(always)]
    pub fn take_armed(&self) -> bool {
        self.armed.0.load(Relaxed) != 0 && self.armed.0.swap(0, SeqCst) != 0
    }

    /// Says whether the sender wants to be woken when there is room.
    #[inline]
    pub fn set_starved(&self, starved: bool) {
        change(&self.starved.0, starved);
    }

    /// Whether the sender waits for room.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.starved.0.load(Relaxed) != 0
    }

    /// Says whether the receiver is watching the ring.
    #[inline]
    pub fn set_polling(&self, polling: bool) {
        self.polling.0.store(polling.into(), Relaxed);
    }

    /// Whether the receiver is watching the ring at this moment.
    #[inline]
    pub fn is_polling(&self) -> bool {
        self.polling.0.load(Relaxed) != 0
    }
}
