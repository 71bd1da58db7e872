//! Forwarding for a process on an InfiniBand adapter. A frame for a LID leaves only if the subnet would
//! carry it, and is counted for the ports on its path. It then goes by shared memory like any other.

use anyverbs_control::reachability::{DestIndex, ReachabilityTable, Row};
use anyverbs_control::{Counters, Slot};
use anyverbs_transport::{Discard, Fill, Frame, Placement, Route, SendError};
use anyverbs_wire::{LidPath, Mtu, Qpn, Service};

use crate::engine::links::shm::Shm;

pub(crate) struct Forwarding {
    table: ReachabilityTable,
    counters: Counters,
}

impl Forwarding {
    pub fn new(table: ReachabilityTable, counters: Counters) -> Self {
        Self { table, counters }
    }

    #[inline]
    fn row(&self) -> Row<'_> {
        self.table.row(self.counters.slot)
    }

    /// Which of a process's LIDs this is, if it is one and the subnet carries data to it.
    #[inline]
    fn admit(&self, to: Slot, lid: u16) -> Option<u8> {
        let path_bits = u8::try_from(lid.wrapping_sub(self.table.row(to).first_lid())).ok()?;
        self.row().is_reachable(DestIndex::to(to), path_bits).then_some(path_bits)
    }

    /// A datagram's route as its receiver is to see it.
    fn as_received(&self, route: &Route, path: LidPath, path_bits: u8) -> Route {
        let (row, mut source) = (self.row(), route.source);
        source.0[..8].copy_from_slice(&row.prefix().to_be_bytes());
        let lid = row.first_lid().wrapping_add(path.path_bits.into());
        Route { source, lid: Some(LidPath { lid, path_bits, ..path }), ..*route }
    }

    /// Sends a frame, or loses it as the subnet would.
    #[inline(never)]
    pub fn send(
        &self,
        shm: &mut Shm,
        path: LidPath,
        frame: Frame<'_>,
        fill: impl Fill,
    ) -> Result<(), SendError> {
        if frame.header.dest == Qpn::MULTICAST {
            return self.send_to_group(shm, path, frame, fill);
        }
        let to = Slot::of(frame.header.dest);
        match (self.admit(to, path.lid), frame.header.service) {
            (Some(path_bits), Service::Ud { .. }) => {
                let route = &self.as_received(frame.route, path, path_bits);
                shm.send(Frame { route, ..frame }, fill)?;
            }
            (Some(_), _) => shm.send(frame, fill)?,
            (None, _) => self.counters.dropped(Discard::NoRoute),
        }
        self.count(DestIndex::to(to), path, frame.mtu, frame.length);
        Ok(())
    }

    #[cold]
    fn send_to_group(
        &self,
        shm: &mut Shm,
        path: LidPath,
        frame: Frame<'_>,
        fill: impl Fill,
    ) -> Result<(), SendError> {
        let row = self.row();
        let lid = if row.floods() { path.lid.min(LidPath::FIRST_MULTICAST) } else { path.lid };
        let Some(dest) = DestIndex::to_group(lid).filter(|_| path.global) else {
            self.counters.dropped(Discard::NoRoute);
            return Ok(());
        };
        let route = &self.as_received(frame.route, path, 0);
        shm.send_to_group(Frame { route, ..frame }, fill, |slot| row.is_reachable(dest, slot.0))?;
        self.count(dest, path, frame.mtu, frame.length);
        Ok(())
    }

    /// Offers a WRITE for storing straight into the peer. That stands for its ACK too, so the
    /// return path must be reachable.
    #[inline(never)]
    pub fn place(&self, shm: &mut Shm, path: LidPath, write: Placement, fill: impl Fill) -> bool {
        let to = Slot::of(write.dest);
        let placed = self.admit(to, path.lid).is_some()
            && self.table.row(to).is_reachable(DestIndex::to(self.counters.slot), path.path_bits)
            && shm.place(write, fill);
        if placed {
            self.count(DestIndex::to(to), path, Mtu::B4096, write.target.length as usize);
        }
        placed
    }

    #[inline]
    fn count(&self, dest: DestIndex, path: LidPath, mtu: Mtu, length: usize) {
        let (packets, padded) = (mtu.packets(length as u32), length.next_multiple_of(4));
        self.row().count(dest, path.lid, packets.into(), padded as u64);
    }
}
