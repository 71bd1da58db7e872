//! The links themselves, and the choice between them for a frame.

use std::io;

use anyverbs_control::{Counters, Slot};
use anyverbs_transport::{Discard, Fill, Frame, Offer, Packet, SendError};
use anyverbs_wire::{Gid, Qpn, Service};

use crate::engine::links::forwarding::Forwarding;
use crate::engine::links::shm::Shm;
use crate::engine::links::udp::link::Udp;

/// A failure that the user is to hear of.
#[derive(Debug)]
pub enum LinkError {
    /// The shared memory to another process cannot be mapped.
    Channel(io::Error),
    /// The kernel refuses packets for this address, for another reason than congestion.
    Send(Gid, io::Error),
    /// The capture file cannot be written.
    Capture(io::Error),
}

pub(crate) struct RawLinks {
    shm: Shm,
    udp: Udp,
    /// Only a process on an InfiniBand adapter has this.
    forwarding: Option<Forwarding>,
    counters: Counters,
}

impl RawLinks {
    pub fn new(shm: Shm, udp: Udp, forwarding: Option<Forwarding>, counters: Counters) -> Self {
        Self { shm, udp, forwarding, counters }
    }

    #[inline(always)]
    pub fn shm(&self) -> &Shm {
        &self.shm
    }

    #[inline(always)]
    pub fn shm_mut(&mut self) -> &mut Shm {
        &mut self.shm
    }

    #[inline(always)]
    pub fn udp(&self) -> &Udp {
        &self.udp
    }

    #[inline(always)]
    pub fn udp_mut(&mut self) -> &mut Udp {
        &mut self.udp
    }

    /// Whether frames take the routes of an InfiniBand subnet.
    #[inline(always)]
    pub fn is_on_subnet(&self) -> bool {
        self.forwarding.is_some()
    }

    /// Passes the packets from the network to `deliver`, which may forward them on shared memory.
    pub fn receive_udp(
        &mut self,
        thorough: bool,
        mut deliver: impl FnMut(&Packet<'_>, &mut Shm) -> Result<(), Discard>,
    ) -> bool {
        self.udp.receive(thorough, |packet| deliver(packet, &mut self.shm))
    }

    /// See [`Link::execute`](anyverbs_transport::Link::execute).
    #[inline(always)]
    pub fn execute(&mut self, offer: Offer<'_>, fill: impl Fill) -> Option<u64> {
        match &mut self.forwarding {
            Some(forwarding) => forwarding.execute(&mut self.shm, offer, fill),
            None => self.shm.execute(offer, fill),
        }
    }

    #[inline(always)]
    pub fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        match (frame.route.lid, &self.forwarding) {
            (Some(path), Some(forwarding)) => forwarding.send(&mut self.shm, path, frame, fill),
            _ if frame.header.dest == Qpn::MULTICAST => self.send_to_group(frame, fill),
            _ if self.is_misaddressed(&frame) => {
                self.counters.dropped(Discard::NoRoute);
                Ok(())
            }
            _ if frame.route.local => self.shm.send(frame, fill),
            _ => self.udp.send(frame, fill),
        }
    }

    /// Whether a frame is for a QP on this host whose device lacks the frame's address. A connection's route
    /// has been checked at RTR.
    #[inline(always)]
    fn is_misaddressed(&self, Frame { header, route, .. }: &Frame<'_>) -> bool {
        let is_local_datagram = route.local && matches!(header.service, Service::Ud { .. });
        route.is_misaddressed
            || (is_local_datagram
                && !self.counters.stats_page.has_address(Slot::of(header.dest).0, route.dest))
    }

    /// Sends a datagram to this fabric's members of a group, and to the network's.
    #[cold]
    fn send_to_group(&mut self, frame: Frame<'_>, mut fill: impl Fill) -> Result<(), SendError> {
        // The local members must not get a datagram that is then offered again.
        if !frame.route.local && self.udp.is_congested() {
            return Err(SendError::Blocked);
        }
        let interface = |slot: Slot| self.counters.stats_page.interface(slot.0);
        let own = interface(self.counters.slot);
        let shares_link = |slot| own.zip(interface(slot)).is_none_or(|(own, other)| own == other);
        self.shm.send_to_group(frame, &mut fill, shares_link)?;
        if frame.route.local { Ok(()) } else { self.udp.send(frame, fill) }
    }
}
