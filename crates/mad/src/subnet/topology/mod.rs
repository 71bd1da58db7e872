//! Topologies as text, as `ibnetdiscover` prints them and as ibsim reads them.

mod ibsim;
mod line;
mod report;
mod show;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use anyverbs_wire::limits;

use super::Rate;
use super::names::{self, parse_guid};
use super::network::Network;
use super::node::{Node, NodeType, PortId};
use ibsim::{Defaults, Enabled};
use line::{Cable, Heading, Line, Setting};

/// libibumad supports no adapter with more ports.
const MAX_ADAPTER_PORTS: u8 = 9;

/// Why a topology cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}: {cause}")]
pub struct TopologyError {
    /// The line number, counted from 1.
    pub line: usize,
    /// What is wrong there.
    pub cause: String,
}

/// A cable as one of its ends lists it.
struct Listed {
    line: usize,
    from: PortId,
    /// The full name of a node or an alias, and the node's port.
    peer: (String, u8),
    rate: Option<Rate>,
    enabled: Enabled,
}

#[derive(Default)]
struct Reader {
    network: Network,
    line: usize,
    /// The settings for the next node, each with its line number.
    settings: HashMap<Setting, (u64, usize)>,
    defaults: Defaults,
    /// The position of each node by its quoted name, with the line that it is on.
    by_name: HashMap<String, (usize, usize)>,
    names: Vec<String>,
    /// The line that each GUID is on. A node may share its GUID with one of its ports.
    node_guids: HashMap<u64, usize>,
    port_guids: HashMap<u64, usize>,
    listed: Vec<Listed>,
    by_port: HashMap<PortId, usize>,
    aliases: HashMap<String, (PortId, Enabled)>,
    ports: usize,
}

pub(super) fn read(text: &str) -> Result<Network, TopologyError> {
    let (mut reader, mut report, mut count) = (Reader::default(), Vec::new(), 0);
    for text in text.lines().flat_map(|line| line.split('\r')) {
        count += 1;
        reader.at_line(count, |reader| {
            match line::parse(text)? {
                Line::Nothing => {}
                Line::Port(port) => report.push((count, port)),
                Line::Settings(settings) => reader
                    .settings
                    .extend(settings.into_iter().map(|(name, value)| (name, (value, count)))),
                Line::Node(heading) => reader.add_node(&heading)?,
                Line::Cable(cable) => reader.add_cable(&cable)?,
                Line::Alias(alias) => reader.add_alias(&alias)?,
                Line::Link(ends) => reader.add_link(ends)?,
                Line::Guids(kind, start, offset) => {
                    reader.defaults.begin_guids(kind, start, offset)
                }
                Line::Enabled(new) => reader.defaults.enabled = new.or(reader.defaults.enabled),
                Line::Module(name) => reader.defaults.module = name.into(),
            }
            Ok(())
        })?;
    }
    (reader.settings, reader.defaults) = Default::default();
    report::read(&mut reader, &report)?;
    if reader.names.is_empty() {
        let cause = "the file ends, and has no Switch or Ca line; give what `ibnetdiscover` prints \
                     without options or with -p";
        return Err(TopologyError { line: count.max(1), cause: cause.into() });
    }
    for at in 0..reader.listed.len() {
        reader.at_line(reader.listed[at].line, |reader| reader.join(at))?;
    }
    // Drop the events and traps that connecting the links has queued.
    Ok(Network { nodes: reader.network.nodes, ..Network::default() })
}

/// The GUID that a name such as `S-0002c90200412740` stands for. `S-1` and `H-1` are only names.
fn names_a_guid(name: &str) -> Option<u64> {
    parse_guid(name).filter(|_| name.len() >= 8)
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

impl Reader {
    fn at_line(
        &mut self,
        line: usize,
        step: impl FnOnce(&mut Self) -> Result<(), String>,
    ) -> Result<(), TopologyError> {
        self.line = line;
        step(self).map_err(|cause| TopologyError { line: self.line, cause })
    }

    fn add_node(&mut self, heading: &Heading<'_>) -> Result<(), String> {
        let (&Heading { kind, ports, .. }, line) = (heading, self.line);
        let (name, settings) =
            (self.defaults.qualify(heading.name), std::mem::take(&mut self.settings));
        let setting = |name| settings.get(&name).map(|&(value, _)| value);
        let counted = self.defaults.take_guid(kind, ports);
        let implied = names_a_guid(&name).or(counted).unwrap_or_else(|| names::guid_for(&name));
        let (guid, guid_line) = settings.get(&Setting::Guid).copied().unwrap_or((implied, line));
        // An error must name the line that has the GUID.
        self.line = guid_line;
        unique(&mut self.node_guids, "node", guid, guid_line)?;
        self.line = line;
        if let Some((_, first)) = self.by_name.insert(name.clone(), (self.names.len(), line)) {
            return Err(format!("the GUID or name {name:?} is repeated; line {first} has it too"));
        }
        self.ports += usize::from(ports);
        if self.ports > limits::TOPOLOGY_PORTS {
            return Err(format!(
                "the topology has more than its limit of {} ports",
                limits::TOPOLOGY_PORTS
            ));
        }
        if kind != NodeType::Switch && ports > MAX_ADAPTER_PORTS {
            return Err(format!("an adapter has at most {MAX_ADAPTER_PORTS} ports, not {ports}"));
        }

        let mut description = heading.description.unwrap_or(&name).replace(char::is_control, " ");
        while description.len() > names::MAX_DESCRIPTION_LEN {
            description.pop();
        }
        let mut node = Node::new(kind, guid, ports, description);
        node.system_guid = setting(Setting::SystemGuid).unwrap_or(guid);
        node.vendor = setting(Setting::Vendor).unwrap_or(0) as u32;
        node.device = setting(Setting::Device).unwrap_or(0) as u16;
        if kind == NodeType::Switch {
            node.tables.info.enhanced_port_0 = heading.enhanced;
            node.ports[0].guid = setting(Setting::PortGuid).unwrap_or(guid);
            unique(&mut self.port_guids, "port", node.ports[0].guid, line)?;
        }
        self.network.nodes.push(node);
        self.names.push(name);
        Ok(())
    }

    /// A port of the node whose lines are being read.
    fn own_port(&self, number: u8) -> Result<PortId, String> {
        let node = self.names.len().checked_sub(1).filter(|_| self.settings.is_empty());
        self.port(node.ok_or("this port has no Switch or Ca line above it")?, number)
    }

    fn add_cable(&mut self, cable: &Cable<'_>) -> Result<(), String> {
        self.list(self.own_port(cable.port)?, cable)
    }

    fn list(&mut self, from: PortId, cable: &Cable<'_>) -> Result<(), String> {
        if let Some(earlier) = self.by_port.insert(from, self.listed.len()) {
            let first = self.listed[earlier].line;
            return Err(format!("port {} is repeated; line {first} has it too", from.number));
        }
        self.claim_guid(from, cable.guid)?;
        self.listed.push(Listed {
            line: self.line,
            from,
            peer: (self.defaults.qualify(cable.peer), cable.peer_port),
            rate: cable.rate,
            enabled: cable.enabled.or(self.defaults.enabled),
        });
        Ok(())
    }

    fn claim_guid(&mut self, port: PortId, given: Option<u64>) -> Result<(), String> {
        if self.network.nodes[port.node].is_switch() {
            return Ok(());
        }
        let port = &mut self.network[port];
        port.guid = given.unwrap_or(port.guid);
        unique(&mut self.port_guids, "port", port.guid, self.line)
    }

    fn add_alias(&mut self, alias: &Cable<'_>) -> Result<(), String> {
        let (port, name) = (self.own_port(alias.port)?, format!("@{}", alias.peer));
        self.claim_guid(port, alias.guid)?;
        let enabled = alias.enabled.or(self.defaults.enabled);
        match self.aliases.insert(self.defaults.qualify(&name), (port, enabled)) {
            Some(_) => Err(format!("the alias {:?} is repeated", alias.peer)),
            None => Ok(()),
        }
    }

    fn add_link(&mut self, [one, other]: [(&str, u8); 2]) -> Result<(), String> {
        for ((name, port), (peer, peer_port)) in [(one, other), (other, one)] {
            let (node, _) = self.node(&self.defaults.qualify(name))?;
            self.list(self.port(node, port)?, &Cable { peer, peer_port, ..Cable::default() })?;
        }
        Ok(())
    }

    fn node(&self, name: &str) -> Result<(usize, usize), String> {
        self.by_name.get(name).copied().ok_or_else(|| format!("the file has no node {name:?}"))
    }

    fn port(&self, node: usize, number: u8) -> Result<PortId, String> {
        match self.network.nodes[node].port_count() {
            count if (1..=count).contains(&number) => Ok(PortId { node, number }),
            count => {
                Err(format!("{:?} has ports 1 to {count}, and no port {number}", self.names[node]))
            }
        }
    }

    /// The port that a cable leads to, with the link's rate and options at that end. Both ends must
    /// list a cable, unless one is an alias.
    fn far_end(&self, listed: &Listed) -> Result<(PortId, Option<Rate>, Enabled), String> {
        let Listed { from, peer: (ref name, number), .. } = *listed;
        if let Some(&(to, enabled)) = self.aliases.get(name) {
            if self.network[to].peer.is_some() || self.by_port.contains_key(&to) {
                return Err(format!("the port of the alias {name:?} has another link"));
            }
            return Ok((to, None, enabled));
        }
        let (node, heading) = self.node(name)?;
        let to = self.port(node, number)?;
        let back = self.by_port.get(&to).map(|&at| &self.listed[at]).ok_or_else(|| {
            format!("{name:?}, on line {heading}, lists no link at its port {number}")
        })?;
        let (peer, peer_port) = &back.peer;
        if to == from {
            return Err("it leads from a port to itself".into());
        }
        if (peer, *peer_port) != (&self.names[from.node], from.number) {
            return Err(format!(
                "line {} joins port {number} of {name:?} to port {peer_port} of {peer:?} instead",
                back.line
            ));
        }
        Ok((to, back.rate, back.enabled))
    }

    fn join(&mut self, at: usize) -> Result<(), String> {
        let near = &self.listed[at];
        let (to, rate, enabled) =
            self.far_end(near).map_err(|why| format!("dangling link: {why}"))?;
        let (from, rate) = (near.from, near.rate.or(rate).or(near.enabled.agree(enabled)));
        let rate = rate.ok_or("the two ends of this link have no width or no speed in common")?;
        if self.network[from].peer.is_none() {
            [from, to].into_iter().for_each(|end| self.network[end].set_rate(rate));
            self.network.connect(from, to);
        }
        Ok(())
    }
}
