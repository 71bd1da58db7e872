//! The two links, and the choice between them.

mod coalescing;
mod copy_strategy;
mod direct;
mod forwarding;
mod history;
mod impairment;
mod peer;
mod shm;
mod tag;
mod tap;
mod udp;

use anyverbs_control::Slot;
use anyverbs_transport::{Fill, Frame, Link, PathLimits, Placement, Route, SendError, limits};
use anyverbs_wire::Qpn;

pub(crate) use forwarding::Forwarding;
pub(crate) use impairment::DrainScope;
pub(crate) use peer::{Delivery, PASS_BYTES, RING_PASSES};
pub(crate) use shm::Shm;
pub(crate) use tap::{Recorder, Tap};
pub(crate) use udp::Udp;

/// The most sockets that packets arrive on.
pub(crate) const MAX_SOCKETS: usize = limits::GIDS + limits::GROUPS as usize;

/// One queue pair sends at most this many bytes before others, and the other direction, get a turn.
const QUANTUM: usize = 256 << 10;

/// What a QP may have in flight on shared memory, when packets are lost on purpose.
const LOSSY_WINDOW: u32 = 256 << 10;

/// Where a packet came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A process of this fabric.
    Local(Slot),
    /// The address in its routing header.
    Addressed,
}

pub(crate) struct RawLinks {
    pub shm: Shm,
    pub udp: Udp,
    /// Only a process on an InfiniBand adapter has one.
    pub forwarding: Option<Forwarding>,
}

pub(crate) struct Links {
    pub raw: RawLinks,
    pub tap: Option<Box<Tap>>,
    /// What is left of the current turn.
    turn: usize,
    /// Counts the frames sent.
    pub frames: u32,
}

impl std::ops::Deref for Links {
    type Target = RawLinks;

    #[inline(always)]
    fn deref(&self) -> &RawLinks {
        &self.raw
    }
}

impl std::ops::DerefMut for Links {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut RawLinks {
        &mut self.raw
    }
}

impl Links {
    pub fn new(raw: RawLinks, tap: Option<Box<Tap>>) -> Self {
        Self { raw, tap, turn: QUANTUM, frames: 0 }
    }

    #[inline(always)]
    pub fn start_turn(&mut self) {
        self.turn = QUANTUM;
    }

    /// Sends what the tap has held back until now, or is in `scope`, and says whether there was any.
    #[inline(always)]
    pub fn release(&mut self, scope: DrainScope) -> bool {
        self.tap.as_mut().is_some_and(|tap| tap.release(&mut self.raw, scope))
    }

    /// The shared-memory link, if frames along `route` go straight to it.
    #[inline(always)]
    pub fn straight(&mut self, route: &Route) -> Option<&mut Shm> {
        (route.local && self.tap.is_none() && self.raw.forwarding.is_none())
            .then_some(&mut self.raw.shm)
    }

    pub fn history(&self) -> Option<&history::PacketHistory> {
        self.tap.as_ref()?.history.as_ref()
    }
}

impl RawLinks {
    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        match (frame.route.lid, &self.forwarding) {
            (Some(path), Some(forwarding)) => forwarding.send(&mut self.shm, path, frame, fill),
            _ if frame.header.dest == Qpn::MULTICAST => self.send_to_group(frame, fill),
            _ if frame.route.local => self.shm.send(Slot::of(frame.header.dest), frame, fill),
            _ => self.udp.send(frame, fill),
        }
    }

    /// Sends a datagram to this fabric's members of a group, and to the network's.
    #[cold]
    fn send_to_group(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), SendError> {
        self.shm.send_to_group(frame, &mut fill, |_| true)?;
        if frame.route.local { Ok(()) } else { self.udp.send(frame, fill) }
    }
}

impl Link for Links {
    #[inline(always)]
    fn path(&self, route: &Route) -> PathLimits {
        match &self.tap {
            _ if !route.local => self.udp.path(),
            Some(tap) if tap.is_lossy() => {
                PathLimits { window: Some(LOSSY_WINDOW), ..shm::CARRIAGE }
            }
            _ => shm::CARRIAGE,
        }
    }

    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        self.turn = self.turn.checked_sub(frame.length).ok_or(SendError::Blocked)?;
        match &mut self.tap {
            None => self.raw.send(frame, fill)?,
            Some(tap) => tap.send(&mut self.raw, frame, fill)?,
        }
        self.frames = self.frames.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn place(&mut self, route: &Route, write: Placement, fill: impl Fill) -> bool {
        let RawLinks { shm, forwarding, .. } = &mut self.raw;
        match (route.lid, forwarding) {
            _ if self.tap.is_some() => false,
            (Some(path), Some(forwarding)) => forwarding.place(shm, path, write, fill),
            _ => route.local && shm.place(write, fill),
        }
    }
}
