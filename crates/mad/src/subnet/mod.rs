//! A virtual InfiniBand subnet: adapters and switches, their cables, and their management agents.
//!
//! This module delivers MADs through the subnet, but not data. The data path asks which ports a LID
//! reaches and reports what it has moved, so that data follows the forwarding tables and shows in
//! the counters.

mod delivery;
mod directed;
mod forwarding;
mod names;
mod network;
mod node;
mod one_switch;
mod rate;
mod sma;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyverbs_wire::LidPath;
use foldhash::HashMap;

use crate::format::smp::Notice;
use crate::{AgentEvent, AgentId, MadLayer, TrafficCount};
use delivery::MadPort;
pub use directed::check_directed_route;
pub use names::NameError;
use network::Network;
pub use network::PortEvent;
use node::IS_SM;
pub use node::{MAX_MULTICAST_GROUPS, NodeView, PortId, PortView, physical, state};
pub use rate::Rate;
pub use topology::TopologyError;

/// A locally administered OUI, which no program takes for that of a card that it knows.
pub const VENDOR: u32 = 0x02_A9E5;
/// The part number that goes with it.
pub const DEVICE: u16 = 0xA9E5;

/// One subnet.
pub struct Subnet {
    network: Network,
    /// The subnet was loaded from a topology, so only a real subnet manager brings it up.
    loaded: bool,
    /// The MAD state of the end ports, each created on first use.
    mad_ports: HashMap<PortId, MadPort>,
    /// The ports whose layers may have something to send or to report.
    dirty: BTreeSet<PortId>,
    deadlines: HashMap<PortId, Duration>,
    events: VecDeque<(PortId, AgentId, AgentEvent)>,
    /// Counts traps, for their transaction IDs.
    traps: u32,
}

impl Subnet {
    fn of(network: Network, loaded: bool) -> Self {
        let (mad_ports, dirty, deadlines, events) = Default::default();
        Self { network, loaded, mad_ports, dirty, deadlines, events, traps: 0 }
    }

    /// Reads a topology as `ibnetdiscover` prints it or ibsim reads it. Its links are left in Init.
    pub fn load(topology: &str) -> Result<Self, TopologyError> {
        Ok(Self::of(topology::read(topology)?, true))
    }

    /// Whether it is from a topology.
    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// The MAD layer of a port. Calls on it take effect at the next [`run`](Self::run).
    pub fn layer(&mut self, port: PortId) -> &mut MadLayer {
        self.dirty.insert(port);
        &mut self.mad_ports.entry(port).or_default().layer
    }

    /// The next event of an agent that has been registered on a port's layer.
    pub fn poll_event(&mut self) -> Option<(PortId, AgentId, AgentEvent)> {
        self.events.pop_front()
    }

    /// The next change to an adapter's port.
    pub fn poll_port_event(&mut self) -> Option<(PortId, PortEvent)> {
        self.network.events.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.deadlines.values().min().copied()
    }

    /// Resends or fails the requests whose deadline has passed.
    pub fn handle_timeout(&mut self, now: Duration) {
        let due: Vec<_> = self.deadlines.extract_if(|_, deadline| *deadline <= now).collect();
        due.into_iter().for_each(|(port, _)| self.layer(port).handle_timeout(now));
    }

    /// Pulls the cable at a port, or plugs it in again.
    pub fn set_cable(&mut self, port: PortId, plugged: bool) {
        if self.network[port].pulled == plugged {
            for end in [Some(port), self.network[port].peer].into_iter().flatten() {
                self.network[end].pulled = !plugged;
            }
            self.network.retrain(port);
            self.configure();
        }
    }

    /// Takes all links down.
    pub fn pull_all_cables(&mut self) {
        self.loaded = true;
        for node in 0..self.network.nodes.len() {
            for number in 1..=self.network.nodes[node].port_count() {
                self.set_cable(PortId { node, number }, false);
            }
        }
        self.network.notices.clear();
    }

    /// Sets a port's IsSM capability bit. Returns false if the bit already had that value.
    pub fn set_sm_running(&mut self, port: PortId, running: bool) -> bool {
        let capabilities = &mut self.network[port].info.capabilities;
        if (*capabilities & IS_SM != 0) == running {
            return false;
        }
        *capabilities ^= IS_SM;
        let notice = Notice::Capabilities(*capabilities);
        self.network.notices.push_back((port, notice));
        self.network.rerouted = true;
        self.configure();
        true
    }

    /// An adapter, as it is now.
    pub fn node(&self, node: usize) -> NodeView {
        self.network.nodes[node].view()
    }

    /// A port, as it is now.
    pub fn port(&self, port: PortId) -> PortView {
        self.network.nodes[port.node].port_view(port.number)
    }

    /// Whether the routes of data may have changed since the last call.
    pub fn take_rerouted(&mut self) -> bool {
        std::mem::take(&mut self.network.rerouted)
    }

    /// Whether every port is in every multicast group, as it is when no subnet manager handles joins.
    pub fn floods(&self) -> bool {
        self.is_self_managed()
    }

    /// The LIDs of the groups that some switch forwards.
    pub fn groups(&self) -> BTreeSet<u16> {
        let groups = self.network.nodes.iter().flat_map(|node| node.tables.multicast.keys());
        groups.map(|group| LidPath::FIRST_MULTICAST + group).collect()
    }

    fn trace(&self, from: PortId, lid: u16) -> forwarding::PacketTrace {
        self.network.trace(from, lid, lid >= LidPath::FIRST_MULTICAST && self.floods())
    }

    /// The ports that data for a LID reaches.
    pub fn destinations(&self, from: PortId, lid: u16) -> Vec<PortId> {
        self.trace(from, lid).destinations
    }

    /// Counts data that has been sent to a LID, at each port that passes or drops it.
    pub fn count(&mut self, from: PortId, lid: u16, packets: u64, bytes: u64) {
        let traffic = TrafficCount { packets, bytes, multicast: lid >= LidPath::FIRST_MULTICAST };
        self.network.count(&self.trace(from, lid), traffic);
    }
}
