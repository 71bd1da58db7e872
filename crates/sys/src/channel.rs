//! The memory that a pair of processes shares: one lane in each direction.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::*};

use crate::grant::{Grantee, Grantor, Table};
use crate::mapping::{Apart, Mapping, Shareable};
use crate::ring::{Consumer, Producer, Ring};

#[repr(C)]
pub(crate) struct Lane {
    /// The receiver sleeps, and wants its doorbell rung.
    armed: Apart<AtomicU32>,
    /// The sender waits for room.
    starved: Apart<AtomicU32>,
    /// The receiver is in a loop that watches the ring.
    polling: Apart<AtomicU32>,
    pub grants: Apart<Table>,
    pub ring: Ring,
}

#[repr(C)]
struct Layout([Lane; 2]);

// SAFETY: a lane is atomics and `UnsafeCell`s of bytes.
unsafe impl Shareable for Layout {}

/// One lane, kept mapped.
#[derive(Clone)]
pub(crate) struct LaneRef {
    _mapping: Arc<Mapping<Layout>>,
    lane: std::ptr::NonNull<Lane>,
}

// SAFETY: it is a shared reference to a `Sync` value, with the mapping that holds that value.
unsafe impl Send for LaneRef {}

impl std::ops::Deref for LaneRef {
    type Target = Lane;

    #[inline(always)]
    fn deref(&self) -> &Lane {
        // SAFETY: the lane lies in the mapping, which `self` keeps.
        unsafe { self.lane.as_ref() }
    }
}

/// Which end of a channel a process is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// One of two.
    First,
    /// The other.
    Second,
    /// Both: the process talks to itself.
    Both,
}

/// Memory for a new channel.
pub fn create() -> io::Result<OwnedFd> {
    Mapping::<Layout>::create("anyverbs-channel")
}

/// The sending half of one end.
pub struct Outbound {
    /// The frames to the peer.
    pub ring: Producer,
    /// What the peer allows us to write directly.
    pub grants: Grantee,
    lane: LaneRef,
}

/// The receiving half of one end.
pub struct Inbound {
    /// The frames from the peer.
    pub ring: Consumer,
    /// What we allow the peer to write directly.
    pub grants: Grantor,
    lane: LaneRef,
}

/// Maps one end of a channel.
pub fn open(file: BorrowedFd<'_>, end: End) -> io::Result<(Outbound, Inbound)> {
    let mapping = Arc::new(Mapping::<Layout>::open(file)?);
    let lane =
        |index: usize| LaneRef { lane: (&mapping.0[index]).into(), _mapping: mapping.clone() };
    let (out, into) = match end {
        End::First => (lane(0), lane(1)),
        End::Second => (lane(1), lane(0)),
        End::Both => (lane(0), lane(0)),
    };
    Ok((
        Outbound { ring: Producer::new(out.clone()), grants: Grantee::new(out.clone()), lane: out },
        Inbound {
            ring: Consumer::new(into.clone()),
            grants: Grantor::new(into.clone()),
            lane: into,
        },
    ))
}

impl Outbound {
    /// Whether the peer sleeps and the caller must now ring its doorbell.
    ///
    /// No fence orders this after the frame just pushed, because one would cost more than the
    /// frame. A receiver that arms must therefore look at its rings once more, a moment later.
    #[inline(always)]
    pub fn take_armed(&self) -> bool {
        self.lane.armed.0.load(Relaxed) != 0 && self.lane.armed.0.swap(0, SeqCst) != 0
    }

    /// Whether the peer is watching the ring at this moment.
    #[inline]
    pub fn peer_is_polling(&self) -> bool {
        self.lane.polling.0.load(Relaxed) != 0
    }

    /// Says whether we want to be woken when there is room.
    #[inline]
    pub fn set_starved(&self, starved: bool) {
        if self.lane.starved.0.load(Relaxed) != u32::from(starved) {
            self.lane.starved.0.store(starved.into(), SeqCst);
        }
    }
}

impl Inbound {
    /// Says whether we want our doorbell rung for the next frame. Returns true if that is a change.
    pub fn set_armed(&self, armed: bool) -> bool {
        let change = self.lane.armed.0.load(Relaxed) != u32::from(armed);
        if change {
            self.lane.armed.0.store(armed.into(), SeqCst);
        }
        change
    }

    /// Says whether we are watching the ring.
    #[inline]
    pub fn set_polling(&self, polling: bool) {
        self.lane.polling.0.store(polling.into(), Relaxed);
    }

    /// Whether the peer waits for room.
    #[inline]
    pub fn peer_is_starved(&self) -> bool {
        self.lane.starved.0.load(Relaxed) != 0
    }
}
