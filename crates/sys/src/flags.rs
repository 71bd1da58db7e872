//! How the two ends of a ring tell each other that they sleep, wait for room or poll.

use std::sync::atomic::Ordering::*;

use crate::mapping::CachePadded;
use crate::primitives::AtomicU32;

/// When a receiver wants its doorbell rung.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// Never: the receiver is awake.
    Awake,
    /// For the next frame.
    Armed,
    /// Wake-up coalescing: only when the sender has to wait for the receiver, which also wakes soon by
    /// itself.
    Coalescing,
}

/// The flags of one lane.
#[repr(C)]
pub struct Flags {
    /// The receiver's [`Sleep`].
    pub(crate) sleep: CachePadded<AtomicU32>,
    /// One more than the core from which the sender has rung the doorbell during a stream, or 0.
    pub(crate) waker_cpu: CachePadded<AtomicU32>,
    /// The sender waits for room.
    pub(crate) wants_room: CachePadded<AtomicU32>,
    /// The receiver is in a loop that polls the ring.
    pub(crate) polling: CachePadded<AtomicU32>,
    /// The receiver has left this ring out of its polls.
    pub(crate) unwatched: CachePadded<AtomicU32>,
}

/// Sets a flag, and returns true if that is a change. An unchanged flag is not written, so its cache line
/// stays shared.
#[inline]
fn change(flag: &AtomicU32, to: u32) -> bool {
    let change = flag.load(Relaxed) != to;
    if change {
        flag.swap(to, SeqCst);
    }
    change
}

impl Flags {
    /// Says when the receiver wants its doorbell rung. Returns true if that is a change.
    pub fn set_sleep(&self, sleep: Sleep) -> bool {
        change(&self.sleep.0, sleep as u32)
    }

    /// When the receiver wants its doorbell rung.
    #[inline(always)]
    pub fn sleep(&self) -> Sleep {
        match self.sleep.0.load(Relaxed) {
            0 => Sleep::Awake,
            1 => Sleep::Armed,
            _ => Sleep::Coalescing,
        }
    }

    /// Whether the receiver sleeps, and the sender must now ring its doorbell.
    ///
    /// No fence orders this after the frame just pushed, because one would cost more than the frame. A
    /// receiver that arms must therefore poll its rings once more, a moment later.
    #[inline(always)]
    pub fn take_armed(&self) -> bool {
        self.sleep() != Sleep::Awake && self.sleep.0.swap(0, SeqCst) != 0
    }

    /// Records the core from which the sender is about to ring the doorbell during a stream.
    pub fn set_waker_cpu(&self, core: u32) {
        self.waker_cpu.0.store(core.wrapping_add(1), Relaxed);
    }

    /// The core that the sender has recorded since the last call, if any.
    pub fn take_waker_cpu(&self) -> Option<u32> {
        self.waker_cpu
            .0
            .load(Relaxed)
            .checked_sub(1)
            .inspect(|_| self.waker_cpu.0.store(0, Relaxed))
    }

    /// Says whether the sender wants to be woken when there is room.
    #[inline]
    pub fn set_wants_room(&self, wants_room: bool) {
        change(&self.wants_room.0, wants_room.into());
    }

    /// Whether the sender waits for room.
    #[inline]
    pub fn wants_room(&self) -> bool {
        self.wants_room.0.load(Relaxed) != 0
    }

    /// Says whether the receiver is polling the ring.
    #[inline]
    pub fn set_polling(&self, polling: bool) {
        self.polling.0.store(polling.into(), Relaxed);
    }

    /// Whether the receiver is polling the ring at this moment.
    #[inline]
    pub fn is_polling(&self) -> bool {
        self.polling.0.load(Relaxed) != 0
    }

    /// Says whether the receiver leaves this ring out of its polls. As with arming, a sender may miss
    /// that by an instant, so the receiver must go on looking for a moment.
    pub fn set_unwatched(&self, unwatched: bool) {
        change(&self.unwatched.0, unwatched.into());
    }

    /// Whether the receiver is awake and polls this ring, so that a new frame needs nothing more.
    #[inline(always)]
    pub fn is_attended(&self) -> bool {
        self.sleep.0.load(Relaxed) | self.unwatched.0.load(Relaxed) == 0
    }

    /// Whether the sender must announce a frame in the receiver's ready set.
    #[inline(always)]
    pub fn is_unwatched(&self) -> bool {
        self.unwatched.0.load(Relaxed) != 0
    }
}
