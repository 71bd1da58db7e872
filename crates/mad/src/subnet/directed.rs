//! Directed routes: SMPs that list the ports to leave by, and so need no LIDs and no tables.
//!
//! A route may also start by LID, up to a switch, and end by LID, from one.

use anyverbs_wire::LidPath;

use super::forwarding::{Journey, Lane};
use super::network::Network;
use super::node::PortId;
use crate::format::smp::{Directed, INITIAL_PATH, MOST_HOPS, RETURN_PATH};
use crate::{Class, Mad, Refused};

impl Directed {
    /// Whether the hop count and the hop pointer are those of an SMP that is yet to leave.
    fn is_at_start(self) -> bool {
        self.hops <= MOST_HOPS && self.pointer == if self.returning { self.hops + 1 } else { 0 }
    }

    /// The LID that the last leg goes to, and whether the first leg goes by LID.
    fn legs(self) -> (Option<u16>, bool) {
        match self.returning {
            false => (self.dest, self.source.is_some()),
            true => (self.source, self.dest.is_some()),
        }
    }

    /// The entries of the list of ports, in the order in which they are used.
    fn steps(self) -> impl Iterator<Item = usize> {
        let (list, hops) =
            (if self.returning { RETURN_PATH } else { INITIAL_PATH }, usize::from(self.hops));
        (1..=hops).map(move |hop| list + if self.returning { hops + 1 - hop } else { hop })
    }
}

/// Refuses a directed-route SMP that cannot leave the adapter's port with this number.
pub fn check_directed_route(message: &[u8], port: u8) -> Result<(), Refused> {
    let mad = Mad::starting(message).map_err(|_| Refused::Length(message.len()))?;
    let route = mad.directed();
    if mad.header.class != Class::SUBNET_DIRECTED || route.legs().1 {
        return Ok(());
    }
    let leaves = route.is_at_start() && route.steps().take(1).all(|at| mad.at(at)[0] == port);
    if leaves { Ok(()) } else { Err(Refused::DirectedRoute) }
}

impl Network {
    /// Takes an SMP along its route. Returns where it arrives, and the LID that it comes from.
    pub fn direct(
        &self,
        journey: &mut Journey,
        from: PortId,
        path: LidPath,
        mad: &mut Mad,
    ) -> Option<(PortId, u16)> {
        let route = Some(mad.directed()).filter(|route| route.is_at_start())?;
        let (last_leg, starts_by_lid) = route.legs();
        let (mut at, mut source) = (from, LidPath::PERMISSIVE);
        if starts_by_lid {
            at = self.forward(journey, from, path.lid, Lane::Management)?;
            source = self[from].lid(path.path_bits);
        }
        for (hop, entry) in route.steps().enumerate() {
            let exit = PortId { number: mad.at(entry)[0], ..at };
            // Adapters forward nothing.
            if !self.nodes[at.node].is_switch() && (hop > 0 || exit != from) {
                return None;
            }
            (at, source) = (self.cross(journey, exit, Lane::Management)?, LidPath::PERMISSIVE);
            if !route.returning {
                mad.at_mut(RETURN_PATH)[hop + 1] = at.number;
            }
        }
        mad.set_hop_pointer(if route.returning { 0 } else { route.hops + 1 });
        let here = &self[self.end_port(at)];
        match last_leg.filter(|&lid| here.path_bits(lid).is_none()) {
            None => Some((at, source)),
            Some(_) if !self.nodes[at.node].is_switch() => None,
            Some(lid) => Some((self.forward(journey, at, lid, Lane::Management)?, here.lid(0))),
        }
    }
}
