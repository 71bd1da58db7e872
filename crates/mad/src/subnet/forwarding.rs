//! Forwarding of LID-routed packets through the switches' forwarding tables.

use std::collections::HashSet;

use anyverbs_wire::LidPath;

use super::network::Network;
use super::node::{NO_PORT, PortId, Tables, state};
use crate::{PortCounter, TrafficCount};

/// No valid route is longer, so a packet that gets this far is in a forwarding loop.
const MAX_HOPS: usize = 64;

/// A packet's virtual lane, which decides which links it may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum VirtualLane {
    /// VL15, for subnet management: any link that is up.
    Management,
    /// A data VL: only links that are Active.
    Data,
}

/// The ports that a packet passes, and where it is delivered or dropped.
#[derive(Debug, Default)]
pub(super) struct PacketTrace {
    /// The ports that transmit the packet.
    pub out_ports: Vec<PortId>,
    /// The ports that the packet is delivered to: none if it is dropped, and several only for multicast.
    pub destinations: Vec<PortId>,
    /// The port that drops the packet, and the counter of that drop.
    pub loss: Option<(PortId, PortCounter)>,
}

impl Tables {
    fn out_port(&self, lid: u16) -> Option<u8> {
        let entry = self.linear.get(usize::from(lid)).filter(|_| lid <= self.info.linear_top);
        entry.copied().filter(|&port| port != NO_PORT)
    }
}

impl Network {
    /// Sends a packet out of a port, and returns the port at the other end.
    pub fn cross_link(
        &self,
        trace: &mut PacketTrace,
        out_port: PortId,
        lane: VirtualLane,
    ) -> Option<PortId> {
        let port = self.nodes[out_port.node].ports.get(usize::from(out_port.number))?;
        let (min_state, counter) = match lane {
            VirtualLane::Management => (state::INIT, PortCounter::Vl15Dropped),
            VirtualLane::Data => (state::ACTIVE, PortCounter::PortXmitDiscards),
        };
        let carries = |peer: &PortId| port.info.state.min(self[*peer].info.state) >= min_state;
        let peer = port.peer.filter(carries);
        match peer {
            Some(_) => trace.out_ports.push(out_port),
            None => trace.loss = Some((out_port, counter)),
        }
        peer
    }

    /// Forwards a packet from `from` to this LID, and returns the input port at the destination.
    pub fn forward(
        &self,
        trace: &mut PacketTrace,
        from: PortId,
        lid: u16,
        lane: VirtualLane,
    ) -> Option<PortId> {
        let owns = |at: PortId| self[self.end_port(at)].path_bits(lid).is_some();
        if owns(from) {
            let ready = lane == VirtualLane::Management || self[from].info.state == state::ACTIVE;
            return ready.then_some(from);
        }
        let mut at = from;
        for hop in 0..MAX_HOPS {
            let node = &self.nodes[at.node];
            let out_port = if node.is_switch() {
                node.tables.out_port(lid)
            } else {
                Some(if hop == 0 { at.number } else { 0 })
            };
            match out_port {
                Some(0) if owns(at) => return Some(at),
                Some(number @ 1..) => at = self.cross_link(trace, PortId { number, ..at }, lane)?,
                _ if node.is_switch() => break,
                _ => {
                    trace.loss = Some((at, PortCounter::PortRcvErrors));
                    return None;
                }
            }
        }
        trace.loss = Some((at, PortCounter::PortRcvSwitchRelayErrors));
        None
    }

    /// Traces a data packet to a unicast or multicast LID. `flooding` makes every port a member of
    /// every group.
    pub fn trace(&self, from: PortId, lid: u16, flooding: bool) -> PacketTrace {
        let mut trace = PacketTrace::default();
        match lid.checked_sub(LidPath::FIRST_MULTICAST) {
            Some(group) => self.forward_multicast(&mut trace, from, group, flooding),
            None => {
                let in_port = self.forward(&mut trace, from, lid, VirtualLane::Data);
                trace.destinations.extend(in_port);
            }
        }
        let PacketTrace { destinations, loss, .. } = &mut trace;
        destinations.retain(|&in_port| {
            let admitted =
                self[self.end_port(from)].shares_partition(&self[self.end_port(in_port)]);
            if !admitted {
                *loss = Some((in_port, PortCounter::PortRcvConstraintErrors));
            }
            admitted
        });
        trace
    }

    fn forward_multicast(&self, trace: &mut PacketTrace, from: PortId, group: u16, flooding: bool) {
        if self[from].info.state == state::ACTIVE {
            trace.destinations.push(from);
        }
        let mut reached = Vec::from_iter(self.cross_link(trace, from, VirtualLane::Data));
        // A loop in the multicast tables would otherwise replicate a packet without end.
        let mut seen = HashSet::new();
        while let Some(at) = reached.pop() {
            let node = &self.nodes[at.node];
            if !node.is_switch() {
                trace.destinations.extend(Some(at).filter(|&at| at != from));
            } else if seen.insert(at.node) {
                let mask = node.tables.multicast.get(&group).copied().unwrap_or_default();
                let member = |number: u8| mask[usize::from(number / 16)] >> (number % 16) & 1 != 0;
                let out_ports = node.cables().map(|(number, ..)| number);
                for number in out_ports.filter(|&it| it != at.number && (flooding || member(it))) {
                    reached.extend(self.cross_link(
                        trace,
                        PortId { number, ..at },
                        VirtualLane::Data,
                    ));
                }
            }
        }
    }

    /// Counts packets at each port of their trace.
    pub fn count(&mut self, trace: &PacketTrace, traffic: TrafficCount) {
        for &out_port in &trace.out_ports {
            self.counters(out_port).sent(traffic);
            if let Some(peer) = self[out_port].peer {
                self.counters(peer).received(traffic);
            }
        }
        // A loopback packet counts as both transmitted and received.
        if let ([], &[own]) = (&trace.out_ports[..], &trace.destinations[..]) {
            self.counters(own).sent(traffic);
            self.counters(own).received(traffic);
        }
        if let Some((port, counter)) = trace.loss {
            self.counters(port).add(counter, traffic.packets);
        }
    }
}
