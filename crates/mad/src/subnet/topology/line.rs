//! One line of a topology.

use super::ibsim::Enabled;
use super::names_a_guid;
use super::report::{self, PortLine};
use crate::subnet::Rate;
use crate::subnet::node::NodeType;

/// The commands of ibsim's console that leave nodes and cables as they are.
const HARMLESS: [&str; 8] =
    ["attached", "baselid", "dump", "help", "route", "start", "verbose", "wait"];
/// The maximum number of characters of a line that an error message quotes.
const MAX_QUOTED_CHARS: usize = 60;

pub(super) enum Line<'a> {
    Nothing,
    Settings(Vec<(Setting, u64)>),
    Node(Heading<'a>),
    Cable(Cable<'a>),
    Port(PortLine<'a>),
    /// `switchguids=0x200000` or `hcaguids+16`: a start, or an offset from the last one.
    Guids(NodeType, Option<u64>, u64),
    /// `width=3`
    Enabled(Enabled),
    /// `module="rack1"`
    Module(&'a str),
    /// `@[3] "uplink"`: a name by which another module's link finds this port.
    Alias(Cable<'a>),
    /// `do Link "a"[1] "leaf"[2]`: a cable that neither end lists.
    Link([(&'a str, u8); 2]),
}

/// What a line such as `vendid=0x2c9` says of the next node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Setting {
    Vendor,
    Device,
    SystemGuid,
    Guid,
    /// The GUID of a switch's port 0.
    PortGuid,
}

/// `Switch 36 "S-0002c90200412740"  # "leaf1" enhanced port 0 lid 2 lmc 0`
pub(super) struct Heading<'a> {
    pub kind: NodeType,
    pub ports: u8,
    pub name: &'a str,
    pub description: Option<&'a str>,
    pub enhanced: bool,
}

/// `[1](2c903000e0b73)  "S-0002c90200412740"[7]  # lid 4 lmc 0 "leaf1" lid 2 4xEDR`
#[derive(Clone, Copy, Default)]
pub(super) struct Cable<'a> {
    pub port: u8,
    pub guid: Option<u64>,
    pub peer: &'a str,
    pub peer_port: u8,
    pub rate: Option<Rate>,
    pub enabled: Enabled,
}

/// The unparsed remainder of a line.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|it: char| it.is_whitespace() || "\"#=+([".contains(it));
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest;
        word
    }

    fn skip(&mut self, mark: char) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    fn between(&mut self, open: char, close: char) -> Option<&'a str> {
        let (inside, rest) = self.0.trim_start().strip_prefix(open)?.split_once(close)?;
        self.0 = rest;
        Some(inside)
    }

    fn guid(&mut self) -> Option<Option<u64>> {
        self.between('(', ')').map_or(Some(None), |inside| hex(inside.trim()).map(Some))
    }

    /// A port's number, and its GUID if that is given.
    fn port(&mut self) -> Option<(u8, Option<u64>)> {
        let number = self.between('[', ']')?.trim().parse().ok()?;
        // With `--grouping`, the number on the front of the chassis.
        self.between('[', ']');
        Some((number, self.guid()?))
    }

    /// `"leaf"[7]`. As in ibsim, a port that is not given is 1.
    fn node_and_port(&mut self) -> Option<(&'a str, u8)> {
        let node = self.between('"', '"')?;
        Some((node, if self.0.trim_start().starts_with('[') { self.port()?.0 } else { 1 }))
    }

    /// What comes before the comment, and the comment.
    fn split(self) -> (&'a str, &'a str) {
        self.0.split_once('#').unwrap_or((self.0, ""))
    }
}

fn hex(text: &str) -> Option<u64> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(digits, 16).ok()
}

/// ibsim reads what has no `0x` as decimal. GUIDs are also written as bare hexadecimal digits.
fn number(text: &str) -> Option<u64> {
    let is_padded = text.len() == 16 || text.starts_with('0');
    text.parse().ok().filter(|_| !is_padded).or_else(|| hex(text))
}

pub(super) fn parse(text: &str) -> Result<Line<'_>, String> {
    const GUID: &str = "a GUID in hexadecimal";
    let text = text.trim();
    let (word, rest) =
        text.split_at(text.find(|it: char| !it.is_alphabetic()).unwrap_or(text.len()));
    let (word, mut rest) = (word.to_ascii_lowercase(), Scanner(rest));
    let assigns = rest.0.trim_start().starts_with('=');
    let (line, form) = match word.as_str() {
        _ if report::is_port_line(text) => {
            (report::parse(text).map(Line::Port), "a whole line of `ibnetdiscover -p`")
        }
        "" if text.starts_with('[') => {
            (cable(rest).map(Line::Cable), r#"a link, such as [1] "S-0002c90200412740"[7]"#)
        }
        "" if rest.skip('@') => {
            (cable(rest).map(Line::Alias), r#"an alias, such as @[1] "uplink""#)
        }
        "switch" => (heading(NodeType::Switch, rest), "Switch, 1 to 254 ports and a quoted GUID"),
        "ca" | "hca" => {
            (heading(NodeType::Adapter, rest), "Ca, its number of ports and a quoted GUID")
        }
        "rt" => (heading(NodeType::Router, rest), "Rt, its number of ports and a quoted GUID"),
        "vendid" => (setting(Setting::Vendor, 24, rest), "vendid= and 24 bits in hexadecimal"),
        "devid" => (setting(Setting::Device, 16, rest), "devid= and 16 bits in hexadecimal"),
        "sysimgguid" => (setting(Setting::SystemGuid, 64, rest), GUID),
        "switchguid" | "caguid" | "rtguid" | "routerguid" if assigns => {
            (setting(Setting::Guid, 64, rest), GUID)
        }
        "switchguid" | "switchguids" => (guids(NodeType::Switch, rest), GUID),
        "caguid" | "caguids" | "hcaguids" => (guids(NodeType::Adapter, rest), GUID),
        "rtguid" | "rtguids" => (guids(NodeType::Router, rest), GUID),
        "width" | "speed" | "extspeed" if rest.skip('=') => {
            let mut enabled = Enabled::default();
            let line = enabled.set(&word, number(rest.word())).map(|()| Line::Enabled(enabled));
            (line, "a mask: of widths from 1 to 31, of speeds 1 to 7, of extended speeds 0 to 15")
        }
        "module" if rest.skip('=') => (rest.between('"', '"').map(Line::Module), "a quoted name"),
        "include" => (None, "the quoted name of a file, at the start of the line"),
        "do" => {
            (command(rest), r#"do Link "a"[1] "b"[2], or a command that changes no node or port"#)
        }
        // A misspelt heading would give its links to the node above.
        _ if !word.is_empty() && heading(NodeType::Switch, rest).is_some() => {
            (None, "Switch, Ca or Rt")
        }
        // Like ibsim, ignore all other lines: comments, warnings, prompts and chassis headings.
        _ => return Ok(Line::Nothing),
    };
    line.ok_or_else(|| {
        let start: String = text.replace('\t', " ").chars().take(MAX_QUOTED_CHARS).collect();
        format!("cannot read {start:?}; expected {form}")
    })
}

fn setting(name: Setting, bits: u32, mut rest: Scanner<'_>) -> Option<Line<'_>> {
    let value =
        rest.skip('=').then(|| number(rest.word()))?.filter(|it| it >> 1 >> (bits - 1) == 0)?;
    let port_guid = rest.guid()?.map(|guid| (Setting::PortGuid, guid));
    Some(Line::Settings([(name, value)].into_iter().chain(port_guid).collect()))
}

fn guids(kind: NodeType, mut rest: Scanner<'_>) -> Option<Line<'_>> {
    if rest.skip('=') {
        Some(Line::Guids(kind, Some(number(rest.word())?), 0))
    } else {
        Some(Line::Guids(kind, None, rest.skip('+').then(|| number(rest.word()))??))
    }
}

fn command(mut rest: Scanner<'_>) -> Option<Line<'_>> {
    match rest.word().to_ascii_lowercase().as_str() {
        "link" => Some(Line::Link([rest.node_and_port()?, rest.node_and_port()?])),
        other => HARMLESS.contains(&other).then_some(Line::Nothing),
    }
}

fn heading(kind: NodeType, mut rest: Scanner<'_>) -> Option<Line<'_>> {
    let ports = rest.word();
    let ports = ports.parse().ok().or_else(|| ports.starts_with("0x").then(|| hex(ports))?);
    let ports = ports.filter(|ports| (1..=254).contains(ports))? as u8;
    let name = rest.between('"', '"')?;
    let (_, comment) = rest.split();
    // After a name that is not a GUID, an unquoted comment is not a description.
    let bare = names_a_guid(name).and_then(|_| bare_description(comment));
    let (description, after) = description(comment).or(bare).unzip();
    let enhanced = after.is_some_and(|after| Scanner(after).word() == "enhanced");
    Some(Line::Node(Heading { kind, ports, name, description, enhanced }))
}

/// A description without quotes, as early releases of `ibnetdiscover` print it, and what follows it.
fn bare_description(comment: &str) -> Option<(&str, &str)> {
    let keywords = [" enhanced port ", " base port ", " lid ", " lmc ", "#", "\""];
    let end = keywords.iter().filter_map(|words| comment.find(words)).min();
    let (description, after) = comment.split_at(end.unwrap_or(comment.len()));
    Some((description.trim(), after)).filter(|(description, _)| !description.is_empty())
}

/// The quoted text that a comment starts with, and what follows it. The text has no escapes, so it
/// ends at the first quote that is followed by a keyword of `ibnetdiscover` or by another comment.
pub(super) fn description(comment: &str) -> Option<(&str, &str)> {
    let (_, text) = comment.split_once('"')?;
    let mut ends = text.match_indices('"').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let keywords = |after: &str| {
        // Control characters are printed as spaces, and the printed topology must parse the same.
        let mut words = after.split(|it: char| it.is_whitespace() || it.is_control());
        matches!(words.find(|word| !word.is_empty()), None | Some("#" | "base" | "enhanced"))
    };
    ends.clone().find(|(_, after)| keywords(after)).or_else(|| ends.next())
}

fn cable(mut rest: Scanner<'_>) -> Option<Cable<'_>> {
    let (port, guid) = rest.port()?;
    let (peer, peer_port) = rest.node_and_port()?;
    let all = rest.0;
    let (options, comment) = rest.split();
    // The rate follows the peer's LID, or stands alone. A description may look like one too.
    let words: Vec<_> = options.split_whitespace().chain(comment.split_whitespace()).collect();
    let after_lid = words.windows(3).rev().filter(|it| it[0] == "lid").map(|it| it[2]);
    let alone = options.split_whitespace().chain(words.last().copied());
    let rate = after_lid.chain(alone).find_map(Rate::parse);

    let mut enabled = Enabled::default();
    for (name, value) in assignments(options) {
        enabled.set(name, value)?;
    }
    // ibsim reads options within a comment too, where one that makes no sense may be prose.
    for (name, value) in assignments(all.rsplit('"').next().unwrap_or(all)) {
        let _ = enabled.set(name, value);
    }
    Some(Cable { port, guid, peer, peer_port, rate, enabled })
}

/// Each `name=number` of a text.
fn assignments(text: &str) -> impl Iterator<Item = (&str, Option<u64>)> {
    let is_gap = |it: char| !it.is_alphanumeric();
    text.split('=').zip(text.split('=').skip(1)).map(move |(before, after)| {
        let name = before.trim_end().rsplit(is_gap).next().unwrap_or_default();
        (name, after.trim_start().split(is_gap).next().and_then(number))
    })
}
