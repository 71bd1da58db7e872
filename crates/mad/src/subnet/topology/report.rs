//! The report of `ibnetdiscover -p`, which has a line for each port and none for nodes.

use std::collections::{HashMap, HashSet};

use super::line::{self, Cable, Heading};
use super::{Reader, TopologyError};
use crate::subnet::Rate;
use crate::subnet::node::NodeType;

/// `CA 2 1 0x0002c903000e0b73`: the node's type, and the port's LID, number and GUID.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct End {
    kind: NodeType,
    number: u8,
    guid: u64,
}

/// `CA 2 1 0xb73 4x EDR - SW 1 7 0x740 ( 'node HCA-1' - 'leaf1' )`, or `SW 1 8 0x740 4x ??? 'leaf1'`
pub(super) struct PortLine<'a> {
    own: End,
    description: &'a str,
    rate: Option<Rate>,
    peer: Option<End>,
}

fn end(words: &[&str]) -> Option<End> {
    let [kind, lid, number, guid, ..] = *words else { return None };
    let kind = match kind {
        "SW" => NodeType::Switch,
        "CA" => NodeType::Adapter,
        "RT" => NodeType::Router,
        _ => return None,
    };
    lid.parse::<u16>().ok()?;
    let number = number.parse().ok().filter(|number| (1..=254).contains(number))?;
    Some(End { kind, number, guid: u64::from_str_radix(guid.strip_prefix("0x")?, 16).ok()? })
}

/// Whether a line starts as those of the report do.
pub(super) fn is_port_line(text: &str) -> bool {
    let words: Vec<_> = text.split_whitespace().take(4).collect();
    matches!(words[..], ["SW" | "CA" | "RT", _, number, ..] if number.parse::<u32>().is_ok())
}

pub(super) fn parse(text: &str) -> Option<PortLine<'_>> {
    let (ends, quoted) = text.split_once('\'')?;
    let words: Vec<_> = ends.split_whitespace().collect();
    let own = end(&words)?;
    let rate = words.get(4..6).and_then(|rate| Rate::parse(&rate.concat()));
    let (peer, description) = match words.iter().position(|&word| word == "-") {
        Some(dash) => (Some(end(&words[dash + 1..])?), quoted.split_once("' - '")?.0),
        None => (None, quoted.rsplit_once('\'')?.0),
    };
    Some(PortLine { own, description, rate, peer })
}

/// Gives `reader` the nodes and cables that these lines, each with its number, describe.
///
/// The report has only port GUIDs. A switch's node GUID equals its port GUID. An adapter's node
/// GUID is taken to be the port GUID minus the port number, as most vendors assign it, unless a
/// port has that GUID.
pub(super) fn read(
    reader: &mut Reader,
    lines: &[(usize, PortLine<'_>)],
) -> Result<(), TopologyError> {
    let (mut nodes, mut positions) = (Vec::<Vec<_>>::new(), HashMap::new());
    for numbered @ (_, PortLine { own, description, .. }) in lines {
        let below = if own.kind == NodeType::Switch { 0 } else { own.number };
        let key = (own.kind, own.guid.wrapping_sub(below.into()), *description);
        let position = *positions.entry(key).or_insert(nodes.len());
        nodes.resize_with(nodes.len().max(position + 1), Vec::new);
        nodes[position].push(numbered);
    }
    let mut taken: HashSet<_> = lines.iter().map(|(_, it)| it.own.guid).chain([0]).collect();
    let mut names = HashMap::new();
    for ports in &nodes {
        let End { kind, number, guid } = ports[0].1.own;
        let below = guid.wrapping_sub(number.into());
        let guid = if kind != NodeType::Switch && taken.insert(below) { below } else { guid };
        names.extend(ports.iter().map(|(_, port)| (port.own, format!("{guid:#018x}"))));
    }

    for ports in &nodes {
        let (line, first) = ports[0];
        // The description must parse the same after it has been printed between double quotes.
        let quoted = format!("\"{}\"", first.description);
        let heading = Heading {
            kind: first.own.kind,
            ports: ports.iter().map(|(_, port)| port.own.number).max().unwrap_or(1),
            name: &names[&first.own],
            description: line::description(&quoted).map(|(description, _)| description),
            enhanced: false,
        };
        reader.at_line(*line, |reader| reader.add_node(&heading))?;
        for &&(line, PortLine { own, rate, peer, .. }) in ports {
            let Some(peer) = peer else { continue };
            reader.at_line(line, |reader| {
                let missing = || {
                    let End { number, guid, .. } = peer;
                    format!("dangling link: the file has no line for port {number} of {guid:#018x}")
                };
                let (port, guid, peer_port) = (own.number, Some(own.guid), peer.number);
                let peer = names.get(&peer).ok_or_else(missing)?;
                reader.add_cable(&Cable { port, guid, peer, peer_port, rate, ..Cable::default() })
            })?;
        }
    }
    Ok(())
}
