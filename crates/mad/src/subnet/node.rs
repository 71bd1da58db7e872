//! Nodes and their ports.

use std::collections::{BTreeMap, HashMap};

use anyverbs_wire::{DEFAULT_PKEY, Gid, LidPath, Mtu};
use serde::{Deserialize, Serialize};

use super::Rate;
use crate::PortCounters;
use crate::format::smp::{Attribute, PortInfo, SwitchInfo};

/// How many multicast groups a switch forwards.
pub const GROUPS: u16 = 1024;
/// In a forwarding table: the LID is not forwarded.
pub(super) const NO_PORT: u8 = 0xFF;

pub(super) const IS_MANAGER: u32 = 1 << 1;
const TRAPS: u32 = 1 << 3;
const SL_MAPPING: u32 = 1 << 6;
const SYSTEM_GUID: u32 = 1 << 11;
const EXTENDED_SPEEDS: u32 = 1 << 14;
const CAPABILITY_NOTICE: u32 = 1 << 22;
const REREGISTRATION: u32 = 1 << 25;

/// A port's logical state, as PortInfo, sysfs and the verbs number it.
pub mod state {
    /// There is no link.
    pub const DOWN: u8 = 1;
    /// The link carries subnet management only.
    pub const INIT: u8 = 2;
    /// The port has been configured.
    pub const ARMED: u8 = 3;
    /// The link carries everything.
    pub const ACTIVE: u8 = 4;
}

/// A port's physical state, numbered likewise.
pub mod physical {
    /// It looks for a peer.
    pub const POLLING: u8 = 2;
    /// It has been switched off.
    pub const DISABLED: u8 = 3;
    /// It has a peer.
    pub const LINK_UP: u8 = 5;
}

/// Names a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortId {
    /// Its node's position in the subnet.
    pub node: usize,
    /// Its number there.
    pub number: u8,
}

/// What a node is. The values are those of NodeInfo.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Adapter = 1,
    Switch = 2,
    /// It is managed like an adapter, and routes nothing.
    Router = 3,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Port {
    pub guid: u64,
    pub rate: Rate,
    /// The other end of its cable.
    pub peer: Option<PortId>,
    pub pulled: bool,
    pub info: PortInfo,
    pub pkey: u16,
}

/// What only a switch has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Tables {
    pub info: SwitchInfo,
    /// The way out for each LID, as far as it has been set.
    pub linear: Vec<u8>,
    /// For each group, counted from the first, a bit for each way out.
    pub multicast: BTreeMap<u16, [u16; 16]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Node {
    pub kind: Kind,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor: u32,
    pub device: u16,
    pub description: String,
    /// By number. Port 0 is a switch's own, and on other nodes only fills the place.
    pub ports: Vec<Port>,
    pub counters: Vec<PortCounters>,
    pub tables: Tables,
    /// Attributes that have been set and change nothing here, by ID and modifier.
    pub kept: HashMap<(u16, u32), Attribute>,
}

impl Port {
    fn new(guid: u64, capabilities: u32) -> Self {
        let (link_local, eight_lanes, quarter_second) = (0xFE80 << 48, 4, 16);
        let info = PortInfo {
            prefix: link_local,
            capabilities,
            state: state::DOWN,
            physical: physical::POLLING,
            down_default: physical::POLLING,
            neighbour_mtu: Mtu::B4096.code(),
            mtu_capacity: Mtu::B4096.code(),
            lane_capacity: eight_lanes,
            lanes: eight_lanes,
            high_capacity: 8,
            low_capacity: 8,
            guid_capacity: 1,
            response_time: quarter_second,
            ..PortInfo::default()
        };
        let rate = Rate::default();
        let mut port = Self { guid, rate, peer: None, pulled: false, info, pkey: DEFAULT_PKEY };
        port.set_rate(rate);
        port
    }

    /// Makes it a port whose best rate is that of its link.
    pub fn set_rate(&mut self, rate: Rate) {
        let (info, (speed, extended)) = (&mut self.info, rate.port_info_codes());
        let up_to = |bit: u8| bit | bit.saturating_sub(1);
        self.rate = rate;
        (info.width_active, info.speed_active, info.extended_active) =
            (rate.width_code(), speed, extended);
        (info.width_supported, info.speed_supported, info.extended_supported) =
            (rate.width_code() | 1, up_to(speed), up_to(extended));
        (info.width_enabled, info.speed_enabled, info.extended_enabled) =
            (info.width_supported, info.speed_supported, info.extended_supported);
    }

    /// Whether it has a link, and waits to be configured.
    pub fn waits(&self) -> bool {
        matches!(self.info.state, state::INIT | state::ARMED)
    }

    /// Which of its LIDs this is, if it is one.
    pub fn path_bits(&self, lid: u16) -> Option<u8> {
        let offset = lid.checked_sub(self.info.lid).filter(|_| self.info.lid != 0)?;
        (offset >> self.info.lmc == 0).then_some(offset as u8)
    }

    /// The LID that it sends from.
    pub fn lid(&self, path_bits: u8) -> u16 {
        self.info.lid + u16::from(path_bits) % (1 << self.info.lmc)
    }

    /// Whether the two are of one partition, and one of them is a full member.
    pub fn shares_partition(&self, other: &Self) -> bool {
        const FULL: u16 = 0x8000;
        (self.pkey ^ other.pkey) & !FULL == 0
            && self.pkey & !FULL != 0
            && (self.pkey | other.pkey) & FULL != 0
    }
}

impl Node {
    /// A node with no cables.
    pub fn new(kind: Kind, guid: u64, ports: u8, description: String) -> Self {
        let common = TRAPS | SL_MAPPING | SYSTEM_GUID | EXTENDED_SPEEDS;
        let port = |number: u8| match kind {
            Kind::Switch => Port::new(guid, if number == 0 { common } else { 0 }),
            _ => Port::new(
                guid.wrapping_add(number.into()),
                common | CAPABILITY_NOTICE | REREGISTRATION,
            ),
        };
        let mut node = Self {
            kind,
            guid,
            system_guid: guid,
            vendor: 0,
            device: 0,
            description,
            ports: (0..=ports).map(port).collect(),
            counters: vec![PortCounters::default(); usize::from(ports) + 1],
            tables: Tables::default(),
            kept: HashMap::new(),
        };
        if node.is_switch() {
            let (own, switch) = (&mut node.ports[0].info, &mut node.tables.info);
            (own.state, own.physical) = (state::ACTIVE, physical::LINK_UP);
            (switch.linear_capacity, switch.multicast_capacity) =
                (LidPath::FIRST_MULTICAST, GROUPS);
        }
        node
    }

    pub fn is_switch(&self) -> bool {
        self.kind == Kind::Switch
    }

    pub fn port_count(&self) -> u8 {
        (self.ports.len() - 1) as u8
    }

    /// The port that has the LID and the agents for what arrives at port `arrival`.
    pub fn end_port(&self, arrival: u8) -> u8 {
        if self.is_switch() { 0 } else { arrival }
    }

    /// The ports that have a cable, each with its number and its other end.
    pub fn cables(&self) -> impl Iterator<Item = (u8, &Port, PortId)> {
        let numbered = self.ports.iter().zip(0..=u8::MAX);
        numbered.filter_map(|(port, number)| Some((number, port, port.peer?)))
    }
}

/// What programs can know of a port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortView {
    /// The lower half of its GID.
    pub guid: u64,
    /// The upper half.
    pub prefix: u64,
    /// Its first LID, or 0.
    pub lid: u16,
    /// It has two to this power of LIDs.
    pub lmc: u8,
    /// The subnet manager's LID, or 0.
    pub sm_lid: u16,
    /// The service level on which that is reached.
    pub sm_service_level: u8,
    /// One of [`state`].
    pub state: u8,
    /// One of [`physical`].
    pub physical: u8,
    /// The capability mask of PortInfo.
    pub capabilities: u32,
    /// The code of its link's MTU.
    pub mtu: u8,
    /// The code of the longest time that a packet takes through the subnet.
    pub subnet_timeout: u8,
    /// The one entry of its P_Key table.
    pub pkey: u16,
    /// Its link's rate.
    pub rate: Rate,
    /// Its counters.
    pub counters: PortCounters,
}

impl PortView {
    /// Its GID.
    pub fn gid(&self) -> Gid {
        gid(self.prefix, self.guid)
    }
}

pub(super) fn gid(prefix: u64, guid: u64) -> Gid {
    Gid((u128::from(prefix) << 64 | u128::from(guid)).to_be_bytes())
}

/// What programs can know of an adapter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeView {
    /// Its GUID.
    pub guid: u64,
    /// That of the system that it is part of.
    pub system_guid: u64,
    /// Its description.
    pub description: String,
    /// Its ports, from number 1 on.
    pub ports: Vec<PortView>,
    /// The position in `ports` of the one that the verbs use: the first that has a cable.
    pub data_port: usize,
}

impl Node {
    pub fn data_port(&self) -> u8 {
        self.cables().next().map_or(1, |(number, ..)| number)
    }

    pub fn port_view(&self, number: u8) -> PortView {
        let Port { guid, rate, pkey, ref info, .. } = self.ports[usize::from(number)];
        PortView {
            guid,
            prefix: info.prefix,
            lid: info.lid,
            lmc: info.lmc,
            sm_lid: info.sm_lid,
            sm_service_level: info.sm_service_level,
            state: info.state,
            physical: info.physical,
            capabilities: info.capabilities,
            mtu: info.neighbour_mtu,
            subnet_timeout: info.subnet_timeout,
            pkey,
            rate,
            counters: self.counters[usize::from(number)].clone(),
        }
    }

    pub fn view(&self) -> NodeView {
        NodeView {
            guid: self.guid,
            system_guid: self.system_guid,
            description: self.description.clone(),
            ports: (1..=self.port_count()).map(|number| self.port_view(number)).collect(),
            data_port: usize::from(self.data_port() - 1),
        }
    }
}
