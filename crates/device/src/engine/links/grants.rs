//! How requests and local buffers are named to the grant tables, for both ways of direct access.

use anyverbs_control::{Counters, Slot};
use anyverbs_sys::grant::{Grantor, Target};
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Offer, OneSided};
use anyverbs_wire::{Header, Qpn};

/// What a request's checks have allowed.
pub(crate) struct Grant {
    /// The QP that the responder is connected to. One that it was connected to before a reset may still send to
    /// it, and must get no further than with a packet.
    pub requester: Qpn,
    /// The MR's first address, and its memory.
    pub start: u64,
    pub memory: Region,
}

/// A grant is for one QP, one key and one right. The rights fit in a byte, and make the name differ from 0.
#[inline(always)]
pub(super) fn target(qp: Qpn, &OneSided { target, access, .. }: &OneSided) -> Target {
    Target {
        name: u64::from(access.bits()) << 56 | u64::from(qp.get()) << 32 | u64::from(target.key.0),
        at: target.address,
        length: target.length as usize,
        is_written: access != Access::REMOTE_READ,
    }
}

/// Reads the liveness word of a QP's process.
#[inline(always)]
pub(super) fn liveness(counters: &Counters, qp: Qpn) -> impl Fn() -> u32 {
    move || counters.stats_page.liveness(Slot::of(qp).0)
}

/// The requester's buffer, as a region and an offset in it.
#[inline(always)]
pub(super) fn local_buffer(offer: Offer<'_>) -> Option<(&Region, u64)> {
    offer.local.and_then(|(memory, offset)| Some((memory.downcast_ref()?, offset)))
}

/// Publishes what the checks of the request with this header have allowed.
pub(super) fn publish(
    grants: &mut Grantor,
    counters: &Counters,
    header: &Header,
    Grant { requester, start, memory }: Grant,
) {
    if let Some(request) = OneSided::of_packet(&header.body) {
        let own = counters.stats_page.liveness(counters.slot.0);
        let name = target(header.dest, &request).name;
        grants.grant((name, requester.get()), start, &memory, own);
    }
}

#[cfg(test)]
mod tests {
    use anyverbs_wire::Reth;

    use super::*;

    #[test]
    fn only_a_read_can_do_with_a_mapping_that_is_not_writable() {
        let is_written =
            [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC].map(|access| {
                target(Qpn::new(1), &OneSided { target: Reth::default(), access, atomic: None })
                    .is_written
            });
        assert_eq!(is_written, [false, true, true]);
    }
}
