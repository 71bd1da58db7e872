//! The subnet that there is without a topology: one switch, which adapters plug into as they come.
//!
//! While no subnet manager runs, it does that work itself.

use super::names::{self, NameError};
use super::network::Network;
use super::node::{IS_MANAGER, Kind, NO_PORT, Node, PortId, state};
use super::{DEVICE, Subnet, VENDOR};

const SWITCH: usize = 0;
/// As many as a switch can have.
pub(super) const PORTS: u8 = 254;

fn node(kind: Kind, ports: u8, description: &str) -> Node {
    let node = Node::new(kind, names::guid_for(description), ports, description.into());
    Node { vendor: VENDOR, device: DEVICE, ..node }
}

impl Subnet {
    /// A switch, and nothing else yet.
    pub fn one_switch() -> Self {
        let nodes = vec![node(Kind::Switch, PORTS, "anyverbs switch")];
        let mut subnet = Self::of(Network { nodes, ..Network::default() }, false);
        subnet.configure();
        subnet
    }

    pub(super) fn plug_in(&mut self, name: &str) -> Result<usize, NameError> {
        if !(1..=names::LONGEST).contains(&name.len()) || name.contains(char::is_control) {
            return Err(NameError::Invalid);
        }
        let (new, network) = (self.network.nodes.len(), &mut self.network);
        let number = u8::try_from(new).ok().filter(|&it| it <= PORTS).ok_or(NameError::Full)?;
        let mut adapter = node(Kind::Adapter, 1, name);
        // Its port has the same GUID, so that the next number is free for another node.
        if let Some(guid) = names::parse_guid(name).filter(|&guid| guid != 0) {
            (adapter.guid, adapter.system_guid, adapter.ports[1].guid) = (guid, guid, guid);
        }
        network.nodes.push(adapter);
        network.connect(PortId { node: SWITCH, number }, PortId { node: new, number: 1 });
        self.configure();
        Ok(new)
    }

    /// Whether the subnet is its own manager.
    pub(super) fn is_self_managed(&self) -> bool {
        let mut ports = self.network.nodes.iter().flat_map(|node| &node.ports);
        !self.loaded && !ports.any(|port| port.info.capabilities & IS_MANAGER != 0)
    }

    /// Whether a port has just plugged in, and a subnet manager that runs is yet to bring it up.
    pub fn is_settling(&self, port: PortId) -> bool {
        !self.loaded && !self.is_self_managed() && self.network[port].waits()
    }

    /// If the subnet is its own manager, gives each port that waits a LID and a route.
    pub(super) fn configure(&mut self) {
        if !self.is_self_managed() {
            return;
        }
        let network = &mut self.network;
        for node in 0..network.nodes.len() {
            let id = network.end_port(PortId { node, number: 1 });
            if network[id].info.lid != 0 && !network[id].waits() {
                continue;
            }
            network.rerouted = true;
            if network[id].info.lid == 0 {
                let ports = || network.nodes.iter().flat_map(|node| &node.ports);
                let free = (1..).find(|&lid| ports().all(|port| port.path_bits(lid).is_none()));
                network.change(id, |port| (port.info.lid, port.info.lmc) = (free.unwrap_or(0), 0));
            }
            let (lid, peer) = (network[id].info.lid, network[id].peer);
            let tables = &mut network.nodes[SWITCH].tables;
            tables.info.linear_top = tables.info.linear_top.max(lid);
            tables.linear.resize(tables.linear.len().max(usize::from(lid) + 1), NO_PORT);
            tables.linear[usize::from(lid)] = peer.map_or(0, |peer| peer.number);
            for end in peer.into_iter().chain([id]) {
                if network[end].waits() {
                    network.change(end, |port| port.info.state = state::ACTIVE);
                }
            }
        }
    }
}
