//! The two links, and the choice between them.

mod direct;
mod gate;
mod pace;
mod shm;
mod udp;

use anyverbs_control::Slot;
use anyverbs_transport::{Carriage, Fill, Frame, Link, Route, Unsent, limits};
use anyverbs_wire::{Qpn, Reth};

pub(crate) use gate::Gate;
pub(crate) use shm::{Delivery, Shm};
pub(crate) use udp::Udp;

/// The most sockets that packets arrive on.
pub(crate) const MOST_SOCKETS: usize = limits::GIDS + limits::GROUPS as usize;

/// One queue pair sends at most this many bytes before others, and the other direction, get a turn.
const TURN: usize = 256 << 10;

/// Where a packet came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A process of this fabric.
    Local(Slot),
    /// The address in its routing header.
    Addressed,
}

pub(crate) struct Links {
    pub shm: Shm,
    pub udp: Udp,
    /// Only a process on an InfiniBand adapter has one.
    gate: Option<Gate>,
    /// What is left of the current turn.
    turn: usize,
    /// Counts the frames sent.
    pub frames: u32,
}

impl Links {
    pub fn new(shm: Shm, udp: Udp, gate: Option<Gate>) -> Self {
        Self { shm, udp, gate, turn: TURN, frames: 0 }
    }

    #[inline(always)]
    pub fn start_turn(&mut self) {
        self.turn = TURN;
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
        if route.local { shm::CARRIAGE } else { self.udp.carriage() }
    }

    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), Unsent> {
        self.turn = self.turn.checked_sub(frame.length).ok_or(Unsent::Blocked)?;
        match (frame.route.lid, &self.gate) {
            (Some(path), Some(gate)) => gate.send(&mut self.shm, path, frame, fill)?,
            _ if frame.header.dest == Qpn::MULTICAST => self.send_to_group(frame, fill)?,
            _ if frame.route.local => self.shm.send(Slot::of(frame.header.dest), frame, fill)?,
            _ => self.udp.send(frame, fill)?,
        }
        self.frames = self.frames.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn place(&mut self, route: &Route, dest: Qpn, target: Reth, fill: impl Fill) -> bool {
        match (route.lid, &self.gate) {
            (Some(path), Some(gate)) => gate.place(&mut self.shm, path, dest, target, fill),
            _ => route.local && self.shm.place(dest, target, fill),
        }
    }
}
