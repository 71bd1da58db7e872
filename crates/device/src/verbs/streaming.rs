//! Receiving SENDs into a caller's own bytes, with neither a receive nor a completion.

use anyverbs_control::Slot;

use crate::delivery::deliver_by_call;
use crate::engine::{Engine, ProgressMode};
use crate::links::{Origin, PASS_BYTES};
use crate::schedule::List;
use crate::{Device, Error, QpId};

impl Device {
    /// Runs a pass in which a queue pair's plain SENDs of up to `longest` bytes go into `into`,
    /// until one cannot. Returns how many did, and their bytes.
    pub fn receive_directly(
        &self,
        id: QpId,
        into: &mut [u8],
        longest: usize,
    ) -> Result<(usize, usize), Error> {
        let mut guard = self.lock()?;
        let Engine { qps, resources, schedule, links, .. } = &mut *guard;
        let qpc = qps.table.get(id)?;
        let (number, attributes) = (qpc.bindings.number, qpc.qp.attributes());
        let peer = Origin::Local(Slot::of(attributes.dest));
        let cq = qpc.bindings.receive_cq.and_then(|cq| resources.cqs.find(cq));
        let is_first_in_line = cq.is_some_and(|cq| cq.entries.is_empty() && !cq.overrun);
        let is_watched = resources.probe.is_some() || links.tap.is_some();
        if !is_first_in_line || is_watched || !attributes.route.local {
            return Ok((0, 0));
        }
        let (mut messages, mut filled, mut open) = (0, 0, true);
        // A message that might not fit is left in the ring, for the caller's next bytes.
        let enough = PASS_BYTES.min(into.len().saturating_sub(longest) + 1);
        let moved = links.raw.shm.receive(false, enough, |packet, origin, wants_grant| {
            if open && packet.header.dest == number && !packet.header.body.is_response() {
                let room = into[filled..].get_mut(..packet.payload.len());
                if let Some(room) = room.filter(|room| (1..=longest).contains(&room.len()))
                    && let Some(qpc) = qps.table.find_mut(id).filter(|_| origin == peer)
                    && qpc.qp.receive_directly(packet)
                {
                    anyverbs_sys::memory::copy(room, packet.payload);
                    (messages, filled) = (messages + 1, filled + room.len());
                    schedule.add(List::Ready, qpc);
                    return Ok(None);
                }
                open = false;
            }
            deliver_by_call((qps, resources, schedule), &mut links.tap, packet, origin, wants_grant)
        });
        let moved = guard.finish_progress(ProgressMode::Program, moved);
        guard.count_program_pass(moved);
        Ok((messages, filled))
    }
}
