//! The way of a packet that is addressed by LID, through the switches' forwarding tables.

use std::collections::HashSet;

use anyverbs_wire::LidPath;

use super::network::Network;
use super::node::{NO_PORT, PortId, Tables, state};
use crate::{PortCounter, Volume};

/// No sane route is longer, so a packet that gets this far is going round in circles.
const MOST_HOPS: usize = 64;

/// Which links a packet may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    /// Subnet management: any that is up.
    Management,
    /// All else: those that are Active.
    Data,
}

/// How far a packet gets.
#[derive(Debug, Default)]
pub(super) struct Journey {
    /// The ports that it leaves by, onto their cables.
    pub exits: Vec<PortId>,
    /// The ports at which it arrives to stay: none if it is lost, and many only for a group.
    pub arrivals: Vec<PortId>,
    /// The port that throws it away, and counts that.
    pub loss: Option<(PortId, PortCounter)>,
}

impl Tables {
    fn exit(&self, lid: u16) -> Option<u8> {
        let entry = self.linear.get(usize::from(lid)).filter(|_| lid <= self.info.linear_top);
        entry.copied().filter(|&port| port != NO_PORT)
    }
}

impl Network {
    /// Sends a packet out of a port, and returns the port at the other end.
    pub fn cross(&self, journey: &mut Journey, exit: PortId, lane: Lane) -> Option<PortId> {
        let port = self.nodes[exit.node].ports.get(usize::from(exit.number))?;
        let (least, counter) = match lane {
            Lane::Management => (state::INIT, PortCounter::Vl15Dropped),
            Lane::Data => (state::ACTIVE, PortCounter::PortXmitDiscards),
        };
        let carries = |peer: &PortId| port.info.state.min(self[*peer].info.state) >= least;
        let peer = port.peer.filter(carries);
        match peer {
            Some(_) => journey.exits.push(exit),
            None => journey.loss = Some((exit, counter)),
        }
        peer
    }

    /// Takes a packet from `from` to the port with this LID, and returns where it arrives there.
    pub fn forward(
        &self,
        journey: &mut Journey,
        from: PortId,
        lid: u16,
        lane: Lane,
    ) -> Option<PortId> {
        let owns = |at: PortId| self[self.end_port(at)].path_bits(lid).is_some();
        if owns(from) {
            let ready = lane == Lane::Management || self[from].info.state == state::ACTIVE;
            return ready.then_some(from);
        }
        let mut at = from;
        for hop in 0..MOST_HOPS {
            let node = &self.nodes[at.node];
            let exit = match node.is_switch() {
                true => node.tables.exit(lid),
                false => Some(if hop == 0 { at.number } else { 0 }),
            };
            match exit {
                Some(0) if owns(at) => return Some(at),
                Some(number @ 1..) => at = self.cross(journey, PortId { number, ..at }, lane)?,
                _ if node.is_switch() => break,
                _ => {
                    journey.loss = Some((at, PortCounter::PortRcvErrors));
                    return None;
                }
            }
        }
        journey.loss = Some((at, PortCounter::PortRcvSwitchRelayErrors));
        None
    }

    /// The journey of data to a port's LID or a group's. `flooding` makes every port a member of
    /// every group.
    pub fn journey(&self, from: PortId, lid: u16, flooding: bool) -> Journey {
        let mut journey = Journey::default();
        match lid.checked_sub(LidPath::FIRST_MULTICAST) {
            Some(group) => self.spread(&mut journey, from, group, flooding),
            None => {
                let arrival = self.forward(&mut journey, from, lid, Lane::Data);
                journey.arrivals.extend(arrival);
            }
        }
        let Journey { arrivals, loss, .. } = &mut journey;
        arrivals.retain(|&arrival| {
            let admitted =
                self[self.end_port(from)].shares_partition(&self[self.end_port(arrival)]);
            if !admitted {
                *loss = Some((arrival, PortCounter::PortRcvConstraintErrors));
            }
            admitted
        });
        journey
    }

    fn spread(&self, journey: &mut Journey, from: PortId, group: u16, flooding: bool) {
        if self[from].info.state == state::ACTIVE {
            journey.arrivals.push(from);
        }
        let mut reached = Vec::from_iter(self.cross(journey, from, Lane::Data));
        // Tables that make a loop would multiply a packet without end.
        let mut seen = HashSet::new();
        while let Some(at) = reached.pop() {
            let node = &self.nodes[at.node];
            if !node.is_switch() {
                journey.arrivals.extend(Some(at).filter(|&at| at != from));
            } else if seen.insert(at.node) {
                let mask = node.tables.multicast.get(&group).copied().unwrap_or_default();
                let member = |number: u8| mask[usize::from(number / 16)] >> (number % 16) & 1 != 0;
                let exits = node.cables().map(|(number, ..)| number);
                for number in exits.filter(|&it| it != at.number && (flooding || member(it))) {
                    reached.extend(self.cross(journey, PortId { number, ..at }, Lane::Data));
                }
            }
        }
    }

    /// Counts packets at each port of their journey.
    pub fn count(&mut self, journey: &Journey, volume: Volume) {
        for &exit in &journey.exits {
            self.counters(exit).sent(volume);
            if let Some(peer) = self[exit].peer {
                self.counters(peer).received(volume);
            }
        }
        // What a port sends to itself passes both of its counters.
        if let ([], &[own]) = (&journey.exits[..], &journey.arrivals[..]) {
            self.counters(own).sent(volume);
            self.counters(own).received(volume);
        }
        if let Some((port, counter)) = journey.loss {
            self.counters(port).add(counter, volume.packets);
        }
    }
}
