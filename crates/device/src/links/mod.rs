//! The two links, and the choice between them.

mod direct;
mod doze;
mod gate;
mod impairment;
mod pace;
mod peer;
mod shm;
mod tag;
mod tap;
mod trail;
mod udp;

use anyverbs_control::Slot;
use anyverbs_transport::{Carriage, Fill, Frame, Link, Placement, Route, Unsent, limits};
use anyverbs_wire::Qpn;

pub(crate) use gate::Forwarding;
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
    pub fn new(wires: RawLinks, tap: Option<Box<Tap>>) -> Self {
        Self { raw: wires, tap, turn: QUANTUM, frames: 0 }
    }

    #[inline(always)]
    pub fn start_turn(&mut self) {
        self.turn = QUANTUM;
    }

    /// Sends what the tap has held back until now, or is in `haste`, and says whether there was any.
    #[inline(always)]
    pub fn release(&mut self, haste: DrainScope) -> bool {
        self.tap.as_mut().is_some_and(|tap| tap.release(&mut self.raw, haste))
    }

    /// The shared-memory link, if frames along `route` go straight to it.
    #[inline(always)]
    pub fn straight(&mut self, route: &Route) -> Option<&mut Shm> {
        (route.local && self.tap.is_none() && self.raw.forwarding.is_none())
            .then_some(&mut self.raw.shm)
    }

    pub fn trail(&self) -> Option<&trail::PacketHistory> {
        self.tap.as_ref()?.trail.as_ref()
    }
}

impl RawLinks {
    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), Unsent> {
        match (frame.route.lid, &self.forwarding) {
            (Some(path), Some(gate)) => gate.send(&mut self.shm, path, frame, fill),
            _ if frame.header.dest == Qpn::MULTICAST => self.send_to_group(frame, fill),
            _ if frame.route.local => self.shm.send(Slot::of(frame.header.dest), frame, fill),
            _ => self.udp.send(frame, fill),
        }
    }

    /// Sends a datagram to this fabric's members of a group, and to the network's.
    #[cold]
    fn send_to_group(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), Unsent> {
        self.shm.send_to_group(frame, &mut fill, |_| true)?;
        if frame.route.local { Ok(()) } else { self.udp.send(frame, fill) }
    }
}

impl Link for Links {
    #[inline(always)]
    fn carriage(&self, route: &Route) -> Carriage {
        match &self.tap {
            _ if !route.local => self.udp.carriage(),
            Some(tap) if tap.is_lossy() => Carriage { window: Some(LOSSY_WINDOW), ..shm::CARRIAGE },
            _ => shm::CARRIAGE,
        }
    }

    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), Unsent> {
        self.turn = self.turn.checked_sub(frame.length).ok_or(Unsent::Blocked)?;
        match &mut self.tap {
            None => self.raw.send(frame, fill)?,
            Some(tap) => tap.send(&mut self.raw, frame, fill)?,
        }
        self.frames = self.frames.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn place(&mut self, route: &Route, write: Placement, fill: impl Fill) -> bool {
        let RawLinks { shm, forwarding: gate, .. } = &mut self.raw;
        match (route.lid, gate) {
            _ if self.tap.is_some() => false,
            (Some(path), Some(gate)) => gate.place(shm, path, write, fill),
            _ => route.local && shm.place(write, fill),
        }
    }
}
