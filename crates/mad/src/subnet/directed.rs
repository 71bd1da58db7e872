//! Directed routes: SMPs that list their output ports, and so need no LIDs and no forwarding tables.
//!
//! A route may also start by LID, up to a switch, and end by LID, from one.

use anyverbs_wire::LidPath;

use super::forwarding::{PacketTrace, VirtualLane};
use super::network::Network;
use super::node::PortId;
use crate::format::smp::{DirectedRoute, INITIAL_PATH, MAX_HOPS, RETURN_PATH};
use crate::{Class, Mad, Refused};

impl DirectedRoute {
    /// Whether the hop count and the hop pointer are those of an SMP that is yet to leave.
    fn is_at_start(self) -> bool {
        self.hop_count <= MAX_HOPS
            && self.hop_pointer == if self.returning { self.hop_count + 1 } else { 0 }
    }

    /// The destination LID of the final LID-routed part, and whether there is an initial LID-routed part.
    fn lid_routed_parts(self) -> (Option<u16>, bool) {
        if self.returning {
            (self.source, self.dest.is_some())
        } else {
            (self.dest, self.source.is_some())
        }
    }

    /// The offsets in the MAD of the path's entries, in the order in which they are used.
    fn path_offsets(self) -> impl Iterator<Item = usize> {
        let (list, hop_count) =
            (if self.returning { RETURN_PATH } else { INITIAL_PATH }, usize::from(self.hop_count));
        (1..=hop_count)
            .map(move |hop| list + if self.returning { hop_count + 1 - hop } else { hop })
    }
}

/// Refuses a directed-route SMP that cannot leave the adapter's port with this number.
pub fn check_directed_route(message: &[u8], port: u8) -> Result<(), Refused> {
    let mad = Mad::starting(message).map_err(|_| Refused::Length(message.len()))?;
    let route = mad.directed();
    if mad.header.class != Class::SUBNET_DIRECTED || route.lid_routed_parts().1 {
        return Ok(());
    }
    let leaves =
        route.is_at_start() && route.path_offsets().take(1).all(|at| mad.at(at)[0] == port);
    if leaves { Ok(()) } else { Err(Refused::DirectedRoute) }
}

impl Network {
    /// Forwards an SMP along its route. Returns the port at which it arrives, and its source LID.
    pub fn forward_directed(
        &self,
        trace: &mut PacketTrace,
        from: PortId,
        path: LidPath,
        mad: &mut Mad,
    ) -> Option<(PortId, u16)> {
        let route = Some(mad.directed()).filter(|route| route.is_at_start())?;
        let (final_lid, starts_by_lid) = route.lid_routed_parts();
        let (mut at, mut source) = (from, LidPath::PERMISSIVE);
        if starts_by_lid {
            at = self.forward(trace, from, path.lid, VirtualLane::Management)?;
            source = self[from].lid(path.path_bits);
        }
        for (hop, entry) in route.path_offsets().enumerate() {
            let out_port = PortId { number: mad.at(entry)[0], ..at };
            // Adapters forward nothing.
            if !self.nodes[at.node].is_switch() && (hop > 0 || out_port != from) {
                return None;
            }
            (at, source) =
                (self.cross_link(trace, out_port, VirtualLane::Management)?, LidPath::PERMISSIVE);
            if !route.returning {
                mad.at_mut(RETURN_PATH)[hop + 1] = at.number;
            }
        }
        mad.set_hop_pointer(if route.returning { 0 } else { route.hop_count + 1 });
        let here = &self[self.end_port(at)];
        match final_lid.filter(|&lid| here.path_bits(lid).is_none()) {
            None => Some((at, source)),
            Some(_) if !self.nodes[at.node].is_switch() => None,
            Some(lid) => {
                Some((self.forward(trace, at, lid, VirtualLane::Management)?, here.lid(0)))
            }
        }
    }
}
