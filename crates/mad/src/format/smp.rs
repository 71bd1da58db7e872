//! Subnet management packets (SMPs), and their attributes.

use anyverbs_wire::LidPath;

use super::field::{Field, layout};
use super::{DIRECTION_BIT, Mad, Malformed, bits, bytes};

pub(crate) const NOTICE: u16 = 0x02;
pub(crate) const NODE_DESCRIPTION: u16 = 0x10;
pub(crate) const NODE_INFO: u16 = 0x11;
pub(crate) const SWITCH_INFO: u16 = 0x12;
pub(crate) const GUID_INFO: u16 = 0x14;
pub(crate) const PORT_INFO: u16 = 0x15;
pub(crate) const PKEY_TABLE: u16 = 0x16;
pub(crate) const SL_TO_VL: u16 = 0x17;
pub(crate) const VL_ARBITRATION: u16 = 0x18;
pub(crate) const LINEAR_TABLE: u16 = 0x19;
pub(crate) const MULTICAST_TABLE: u16 = 0x1B;
pub(crate) const SM_INFO: u16 = 0x20;
/// A Mellanox vendor attribute, the only one that tells FDR10 from QDR.
pub(crate) const VENDOR_PORT_INFO: u16 = 0xFF90;

/// The maximum hop count of a directed route.
pub(crate) const MAX_HOPS: u8 = 63;
/// The offsets of the initial path and the return path. Entry 0 of each is unused.
pub(crate) const INITIAL_PATH: usize = 128;
pub(crate) const RETURN_PATH: usize = 192;

/// The bytes of one attribute.
pub(crate) type Attribute = [u8; 64];

/// An attribute that `write` fills in.
pub(crate) fn attribute(write: impl FnOnce(&mut [u8])) -> Attribute {
    let mut bytes = [0; 64];
    write(&mut bytes);
    bytes
}

/// The fields of a directed route, without the initial path and the return path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DirectedRoute {
    pub returning: bool,
    pub hop_pointer: u8,
    pub hop_count: u8,
    /// DrSLID: the LID of the requester, if the route starts by LID.
    pub source: Option<u16>,
    /// DrDLID: the LID of the responder, if the route ends by LID.
    pub dest: Option<u16>,
}

impl Mad {
    pub(crate) fn m_key(&self) -> u64 {
        bytes(0, 8).get(self.at(24))
    }

    pub(crate) fn smp_data(&self) -> Attribute {
        std::array::from_fn(|at| self.at(64)[at])
    }

    pub(crate) fn set_smp_data(&mut self, data: &Attribute) {
        self.at_mut(64)[..data.len()].copy_from_slice(data);
    }

    pub(crate) fn directed(&self) -> DirectedRoute {
        let [hop_pointer, hop_count] = self.header.class_specific.to_be_bytes();
        let lid =
            |at| Some(bytes(0, 2).get(self.at(at)) as u16).filter(|&it| it != LidPath::PERMISSIVE);
        let returning = self.header.status & DIRECTION_BIT != 0;
        DirectedRoute { returning, hop_pointer, hop_count, source: lid(32), dest: lid(34) }
    }

    pub(crate) fn set_hop_pointer(&mut self, hop_pointer: u8) {
        self.header.class_specific =
            u16::from(hop_pointer) << 8 | self.header.class_specific & 0xFF;
    }
}

layout! {
    #[derive(Default)]
    pub(crate) struct NodeInfo {
        base_version: u8 = bytes(0, 1),
        class_version: u8 = bytes(1, 1),
        kind: u8 = bytes(2, 1),
        ports: u8 = bytes(3, 1),
        system_guid: u64 = bytes(4, 8),
        guid: u64 = bytes(12, 8),
        port_guid: u64 = bytes(20, 8),
        pkeys: u16 = bytes(28, 2),
        device: u16 = bytes(30, 2),
        revision: u32 = bytes(32, 4),
        local_port: u8 = bytes(36, 1),
        vendor: u32 = bytes(37, 3),
    }
}

layout! {
    /// The omitted fields are 0: there is no random forwarding table, and no partition enforcement.
    #[derive(Default)]
    pub(crate) struct SwitchInfo {
        linear_capacity: u16 = bytes(0, 2),
        multicast_capacity: u16 = bytes(4, 2),
        linear_top: u16 = bytes(6, 2),
        default_ports: [u8; 3] = bytes(8, 3),
        lifetime: u8 = bits(11, 0, 5),
        port_state_changed: bool = bits(11, 5, 1),
        enhanced_port_0: bool = bits(16, 4, 1),
        multicast_top: u16 = bytes(18, 2),
    }
}

layout! {
    #[derive(Default)]
    pub(crate) struct PortInfo {
        m_key: u64 = bytes(0, 8),
        prefix: u64 = bytes(8, 8),
        lid: u16 = bytes(16, 2),
        sm_lid: u16 = bytes(18, 2),
        capabilities: u32 = bytes(20, 4),
        m_key_lease: u16 = bytes(26, 2),
        local_port: u8 = bytes(28, 1),
        width_enabled: u8 = bytes(29, 1),
        width_supported: u8 = bytes(30, 1),
        width_active: u8 = bytes(31, 1),
        speed_supported: u8 = bits(32, 0, 4),
        state: u8 = bits(32, 4, 4),
        physical: u8 = bits(33, 0, 4),
        down_default: u8 = bits(33, 4, 4),
        m_key_protection: u8 = bits(34, 0, 2),
        lmc: u8 = bits(34, 5, 3),
        speed_active: u8 = bits(35, 0, 4),
        speed_enabled: u8 = bits(35, 4, 4),
        neighbour_mtu: u8 = bits(36, 0, 4),
        sm_service_level: u8 = bits(36, 4, 4),
        vl_capacity: u8 = bits(37, 0, 4),
        vl_high_limit: u8 = bytes(38, 1),
        vl_arbitration_high_capacity: u8 = bytes(39, 1),
        vl_arbitration_low_capacity: u8 = bytes(40, 1),
        init_reply: u8 = bits(41, 0, 4),
        mtu_capacity: u8 = bits(41, 4, 4),
        vl_stall_and_hoq_life: u8 = bytes(42, 1),
        operational_vls: u8 = bits(43, 0, 4),
        m_key_violations: u16 = bytes(44, 2),
        guid_capacity: u8 = bytes(50, 1),
        reregister: bool = bits(51, 0, 1),
        subnet_timeout: u8 = bits(51, 3, 5),
        response_time: u8 = bits(52, 3, 5),
        error_thresholds: u8 = bytes(53, 1),
        extended_active: u8 = bits(62, 0, 4),
        extended_supported: u8 = bits(62, 4, 4),
        extended_enabled: u8 = bits(63, 3, 5),
    }
}

/// What a trap reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// A link of the switch has gone up or down.
    LinkChanged,
    /// The port's capability mask has changed to this value.
    Capabilities(u32),
}

impl Notice {
    pub fn number(self) -> u16 {
        match self {
            Self::LinkChanged => 128,
            Self::Capabilities(_) => 144,
        }
    }

    /// The Notice attribute, from the port with this LID on a node of this type.
    pub fn encode(self, lid: u16, node_kind: u8) -> Attribute {
        let (generic, urgent, informational) = (0x80, 1, 4);
        attribute(|data| {
            data[3] = node_kind;
            self.number().write(data, bytes(4, 2));
            lid.write(data, bytes(6, 2));
            match self {
                Self::LinkChanged => {
                    data[0] = generic | urgent;
                    lid.write(data, bytes(10, 2));
                }
                Self::Capabilities(capabilities) => {
                    data[0] = generic | informational;
                    lid.write(data, bytes(12, 2));
                    capabilities.write(data, bytes(16, 4));
                }
            }
        })
    }
}
