//! The default subnet, without a topology: one switch, to which adapters are connected on demand.
//!
//! While no subnet manager runs, the subnet assigns LIDs and routes itself.

use super::names::{self, NameError};
use super::network::Network;
use super::node::{IS_SM, NO_PORT, Node, NodeType, PortId, state};
use super::{DEVICE, Subnet, VENDOR};

const SWITCH: usize = 0;
/// The maximum number of ports of a switch.
pub(super) const PORTS: u8 = 254;

fn node(kind: NodeType, ports: u8, description: &str) -> Node {
    let node = Node::new(kind, names::guid_for(description), ports, description.into());
    Node { vendor: VENDOR, device: DEVICE, ..node }
}

impl Subnet {
    /// A switch, and nothing else yet.
    pub fn one_switch() -> Self {
        let nodes = vec![node(NodeType::Switch, PORTS, "anyverbs switch")];
        let mut subnet = Self::of(Network { nodes, ..Network::default() }, false);
        subnet.configure();
        subnet
    }

    pub(super) fn plug_in(&mut self, name: &str) -> Result<usize, NameError> {
        if !(1..=names::MAX_DESCRIPTION_LEN).contains(&name.len())
            || name.contains(char::is_control)
        {
            return Err(NameError::Invalid);
        }
        let (new, network) = (self.network.nodes.len(), &mut self.network);
        let number = u8::try_from(new).ok().filter(|&it| it <= PORTS).ok_or(NameError::Full)?;
        let mut adapter = node(NodeType::Adapter, 1, name);
        // The port GUID equals the node GUID, so that the next GUID is free for another node.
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
        !self.loaded && !ports.any(|port| port.info.capabilities & IS_SM != 0)
    }

    /// Whether a port has just been connected, and a running subnet manager has yet to activate it.
    pub fn is_awaiting_sm(&self, port: PortId) -> bool {
        !self.loaded && !self.is_self_managed() && self.network[port].needs_configuration()
    }

    /// If the subnet is its own manager, gives each unconfigured port a LID and a route, and
    /// activates it.
    pub(super) fn configure(&mut self) {
        if !self.is_self_managed() {
            return;
        }
        let network = &mut self.network;
        for node in 0..network.nodes.len() {
            let id = network.end_port(PortId { node, number: 1 });
            if network[id].info.lid != 0 && !network[id].needs_configuration() {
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
                if network[end].needs_configuration() {
                    network.change(end, |port| port.info.state = state::ACTIVE);
                }
            }
        }
    }
}
