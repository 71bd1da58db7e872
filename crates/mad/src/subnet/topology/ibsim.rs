//! ibsim's extensions to `ibnetdiscover`'s format: link options, GUID ranges and modules.

use std::collections::HashMap;

use crate::subnet::Rate;
use crate::subnet::node::NodeType;

/// The widths, speeds and extended speeds that a port has enabled, as PortInfo's masks.
#[derive(Clone, Copy, Default)]
pub(super) struct Enabled([Option<u8>; 3]);

impl Enabled {
    /// Sets an option of one link, such as `w=1`, or of all following links, such as `width=1`.
    /// Other options are ignored. Returns `None` if the value is out of range.
    pub fn set(&mut self, name: &str, value: Option<u64>) -> Option<()> {
        const QDR: u8 = 4;
        let mask = value.and_then(|value| u8::try_from(value).ok());
        match (name, mask) {
            ("w" | "width", Some(1..=31)) => self.0[0] = mask,
            ("s", Some(0)) => self.0[1] = Some(QDR),
            ("s" | "speed", Some(1..=7)) => self.0[1] = mask,
            ("e" | "extspeed", Some(0..=15)) => self.0[2] = mask,
            ("w" | "width" | "s" | "speed" | "e" | "extspeed", _) => return None,
            _ => {}
        }
        Some(())
    }

    pub fn or(self, defaults: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].or(defaults.0[at])))
    }

    /// The best rate that both ends of a link have enabled, if there is one.
    pub fn agree(self, other: Self) -> Option<Rate> {
        let [width, speed, extended] = std::array::from_fn(|at| match (self.0[at], other.0[at]) {
            (Some(one), Some(other)) => Some(one & other),
            (one, other) => one.or(other),
        });
        Rate::best_of(width, speed, extended)
    }
}

/// The settings that hold until they are changed.
#[derive(Default)]
pub(super) struct Defaults {
    pub enabled: Enabled,
    /// The namespace of node names, so that one file can be included many times.
    pub module: String,
    /// For each node type, the first and the next GUID of its range.
    ranges: HashMap<NodeType, (u64, u64)>,
}

impl Defaults {
    /// Makes the next GUIDs of a node type count up from `start`, or from `offset` past the last start.
    pub fn begin_guids(&mut self, kind: NodeType, start: Option<u64>, offset: u64) {
        let (first, next) = self.ranges.entry(kind).or_insert(((kind as u64) << 20, 0));
        *first = start.unwrap_or(*first);
        *next = first.wrapping_add(offset);
    }

    /// The GUID of the next node, if its type has a range. An adapter's ports take the GUIDs that follow.
    pub fn take_guid(&mut self, kind: NodeType, ports: u8) -> Option<u64> {
        let (_, next) = self.ranges.get_mut(&kind)?;
        let count = if kind == NodeType::Switch { 1 } else { 1 + u64::from(ports) };
        Some(std::mem::replace(next, next.wrapping_add(count)))
    }

    /// The full form of a name: `module#node`, or `module@alias`.
    pub fn qualify(&self, name: &str) -> String {
        match name.find(['#', '@']) {
            None if !self.module.is_empty() => format!("{}#{name}", self.module),
            Some(0) if name.starts_with('@') => format!("{}{name}", self.module),
            _ => name.into(),
        }
    }
}
