//! Topologies as text, in the format that `ibnetdiscover` prints.

mod line;
mod show;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use anyverbs_wire::limits;

use super::names::{self, parse_guid};
use super::network::Network;
use super::node::{Kind, Node, PortId};
use line::{Cable, Heading, Line, Setting};

/// libibumad knows no adapter with more.
const MOST_ADAPTER_PORTS: u8 = 9;

/// Why a topology cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}: {cause}")]
pub struct TopologyError {
    /// Where, counted from 1.
    pub line: usize,
    /// What is wrong there.
    pub cause: String,
}

/// A cable as one of its ends lists it.
struct Listed<'a> {
    line: usize,
    from: PortId,
    cable: Cable<'a>,
}

#[derive(Default)]
struct Reader<'a> {
    network: Network,
    line: usize,
    /// What has been said of the next node, and on which line.
    settings: HashMap<Setting, (u64, usize)>,
    /// The position of each node by its quoted name, with the line that it is on.
    by_name: HashMap<&'a str, (usize, usize)>,
    names: Vec<&'a str>,
    /// The line that each GUID is on. A node may share its own with one of its ports.
    node_guids: HashMap<u64, usize>,
    port_guids: HashMap<u64, usize>,
    listed: Vec<Listed<'a>>,
    by_port: HashMap<PortId, usize>,
    ports: usize,
}

pub(super) fn read(text: &str) -> Result<Network, TopologyError> {
    let mut reader = Reader::default();
    for text in text.lines().flat_map(|line| line.split('\r')) {
        reader.line += 1;
        let taken = line::parse(text).and_then(|line| reader.take(line));
        taken.map_err(|cause| TopologyError { line: reader.line, cause })?;
    }
    if reader.names.is_empty() {
        let cause = "the file ends, and has no Switch or Ca line; give what `ibnetdiscover` prints \
                     when it is run without options";
        return Err(TopologyError { line: reader.line.max(1), cause: cause.into() });
    }
    for at in 0..reader.listed.len() {
        reader.join(at).map_err(|cause| TopologyError { line: reader.listed[at].line, cause })?;
    }
    if let Some(&(_, line)) = reader.settings.values().min_by_key(|(_, line)| line) {
        let cause = "no Switch or Ca line follows; the file seems to be cut off".into();
        return Err(TopologyError { line, cause });
    }
    // Nothing has happened yet that anyone should be told of.
    Ok(Network { nodes: reader.network.nodes, ..Network::default() })
}

fn unique(
    seen: &mut HashMap<u64, usize>,
    what: &str,
    guid: u64,
    line: usize,
) -> Result<(), String> {
    match seen.insert(guid, line) {
        _ if guid == 0 => Err(format!("a {what} GUID cannot be 0")),
        Some(first) => {
            Err(format!("{what} GUID {guid:#018x} is repeated; line {first} has it too"))
        }
        None => Ok(()),
    }
}

impl<'a> Reader<'a> {
    fn take(&mut self, line: Line<'a>) -> Result<(), String> {
        match line {
            Line::Nothing => {}
            Line::Settings(settings) => {
                let line = self.line;
                self.settings
                    .extend(settings.into_iter().map(|(name, value)| (name, (value, line))));
            }
            Line::Node(heading) => self.add_node(&heading)?,
            Line::Cable(cable) => self.add_cable(cable)?,
        }
        Ok(())
    }

    fn add_node(&mut self, heading: &Heading<'a>) -> Result<(), String> {
        let (&Heading { kind, ports, name, .. }, line) = (heading, self.line);
        let settings = std::mem::take(&mut self.settings);
        let setting = |name| settings.get(&name).map(|&(value, _)| value);
        let named = parse_guid(name).unwrap_or_else(|| names::guid_for(name));
        let (guid, guid_line) = settings.get(&Setting::Guid).copied().unwrap_or((named, line));
        // The error is to name the line that has the GUID.
        self.line = guid_line;
        unique(&mut self.node_guids, "node", guid, guid_line)?;
        self.line = line;
        if let Some((_, first)) = self.by_name.insert(name, (self.names.len(), line)) {
            return Err(format!("the GUID or name {name:?} is repeated; line {first} has it too"));
        }
        self.ports += usize::from(ports);
        if self.ports > limits::TOPOLOGY_PORTS {
            return Err(format!(
                "the topology has more than its limit of {} ports",
                limits::TOPOLOGY_PORTS
            ));
        }
        if kind != Kind::Switch && ports > MOST_ADAPTER_PORTS {
            return Err(format!("an adapter has at most {MOST_ADAPTER_PORTS} ports, not {ports}"));
        }

        let mut description = heading.description.unwrap_or(name).replace(char::is_control, " ");
        while description.len() > names::LONGEST {
            description.pop();
        }
        let mut node = Node::new(kind, guid, ports, description);
        node.system_guid = setting(Setting::SystemGuid).unwrap_or(guid);
        node.vendor = setting(Setting::Vendor).unwrap_or(0) as u32;
        node.device = setting(Setting::Device).unwrap_or(0) as u16;
        if kind == Kind::Switch {
            node.tables.info.enhanced_port_0 = heading.enhanced;
            node.ports[0].guid = setting(Setting::PortGuid).unwrap_or(guid);
            unique(&mut self.port_guids, "port", node.ports[0].guid, line)?;
        }
        self.network.nodes.push(node);
        self.names.push(name);
        Ok(())
    }

    fn add_cable(&mut self, cable: Cable<'a>) -> Result<(), String> {
        let node = self.names.len().checked_sub(1).filter(|_| self.settings.is_empty());
        let node = node.ok_or("this port has no Switch or Ca line above it")?;
        let from = self.port(node, cable.port)?;
        if let Some(earlier) = self.by_port.insert(from, self.listed.len()) {
            let first = self.listed[earlier].line;
            return Err(format!("port {} is repeated; line {first} has it too", cable.port));
        }
        if !self.network.nodes[node].is_switch() {
            let port = &mut self.network[from];
            port.guid = cable.guid.unwrap_or(port.guid);
            unique(&mut self.port_guids, "port", port.guid, self.line)?;
        }
        self.listed.push(Listed { line: self.line, from, cable });
        Ok(())
    }

    fn port(&self, node: usize, number: u8) -> Result<PortId, String> {
        match self.network.nodes[node].port_count() {
            count if (1..=count).contains(&number) => Ok(PortId { node, number }),
            count => {
                Err(format!("{:?} has ports 1 to {count}, and no port {number}", self.names[node]))
            }
        }
    }

    /// Lays a cable, which both of its ends must list.
    fn join(&mut self, at: usize) -> Result<(), String> {
        let Listed { from, cable: Cable { peer: name, peer_port: number, rate, .. }, .. } =
            self.listed[at];
        let dangling = |why: String| format!("dangling link: {why}");
        let &(node, heading) = (self.by_name.get(name))
            .ok_or_else(|| dangling(format!("the file has no node {name:?}")))?;
        let to = self.port(node, number).map_err(dangling)?;
        let back = self.by_port.get(&to).map(|&at| &self.listed[at]).ok_or_else(|| {
            dangling(format!("{name:?}, on line {heading}, lists no link at its port {number}"))
        })?;
        let Cable { peer, peer_port, .. } = back.cable;
        if to == from {
            return Err(dangling("it leads from a port to itself".into()));
        }
        if (peer, peer_port) != (self.names[from.node], from.number) {
            return Err(dangling(format!(
                "line {} joins port {number} of {name:?} to port {peer_port} of {peer:?} instead",
                back.line
            )));
        }
        if self.network[from].peer.is_none() {
            let rate = rate.or(back.cable.rate).unwrap_or_default();
            [from, to].into_iter().for_each(|end| self.network[end].set_rate(rate));
            self.network.connect(from, to);
        }
        Ok(())
    }
}
