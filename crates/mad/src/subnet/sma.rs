//! The subnet management agent: Get and Set of a node's attributes.

use anyverbs_wire::{LidPath, Mtu};

use super::network::{Network, PortEvent};
use super::node::{MAX_MULTICAST_GROUPS, NO_PORT, Port, PortId, physical, state};
use crate::format::Status;
use crate::format::smp::{self, Attribute, NodeInfo, PortInfo, SwitchInfo, attribute};
use crate::{Dropped, Mad, Method};

const MELLANOX: u32 = 0x02C9;

type Answer = Result<Attribute, Status>;

/// One request, as the agent sees it.
struct Request {
    in_port: PortId,
    modifier: u32,
    /// The new value, if the request is a Set.
    set: Option<Attribute>,
    /// The request has the port's M_Key, or none is needed.
    m_key_valid: bool,
}

/// Whether an SMP is for the subnet management agent. All others go to the agent registered for them.
pub(super) fn handles(smp: &Mad) -> bool {
    matches!(smp.header.method, Method::GET | Method::SET) && smp.header.attribute != smp::SM_INFO
}

impl Network {
    /// Executes an SMP that has come in through `in_port`, and returns its response.
    pub fn handle_smp(&mut self, in_port: PortId, mut smp: Mad) -> Result<Mad, Dropped> {
        let (end, sets) = (self.end_port(in_port), smp.header.method == Method::SET);
        let own = &mut self[end].info;
        let m_key_valid = own.m_key == 0 || own.m_key == smp.m_key();
        if !m_key_valid && (sets || own.m_key_protection >= 2) {
            own.m_key_violations = own.m_key_violations.saturating_add(1);
            return Err(Dropped::WrongMkey);
        }
        let set = sets.then(|| smp.smp_data());
        let request = Request { in_port, modifier: smp.header.modifier, set, m_key_valid };
        let answer = match smp.header.class_version {
            1 => self.answer(smp.header.attribute, &request),
            _ => Err(Status::Version),
        };
        // The response to a refused Set carries the current values.
        let shown = answer.or_else(|status| match status {
            Status::Value => self.answer(smp.header.attribute, &Request { set: None, ..request }),
            _ => Err(status),
        });
        smp.set_smp_data(&shown.unwrap_or([0; 64]));
        Ok(smp.into_response(answer.err()))
    }

    fn answer(&mut self, attribute_id: u16, request: &Request) -> Answer {
        let node = &self.nodes[request.in_port.node];
        let (switch, reads) = (node.is_switch(), request.set.is_none());
        match attribute_id {
            smp::NODE_DESCRIPTION if reads => {
                let text = node.description.as_bytes();
                Ok(std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)))
            }
            smp::NODE_INFO if reads => Ok(self.node_info(request.in_port)),
            smp::SWITCH_INFO if switch => self.switch_info(request),
            smp::GUID_INFO => self.guids(request),
            smp::PORT_INFO => self.port_info(request),
            smp::PKEY_TABLE => self.pkeys(request),
            smp::SL_TO_VL => self.sl_to_vl(request),
            smp::VL_ARBITRATION => self.arbitration(request),
            smp::LINEAR_TABLE if switch => self.linear_table(request),
            smp::MULTICAST_TABLE if switch => self.multicast_table(request),
            smp::VENDOR_PORT_INFO if node.vendor == MELLANOX => {
                let fdr10 = self[self.addressed_port(request, request.modifier)?].rate.is_fdr10();
                // Supported, enabled and active.
                Ok(attribute(|data| [7, 11, 15].into_iter().for_each(|at| data[at] = fdr10.into())))
            }
            _ => Err(Status::Attribute),
        }
    }

    /// The port that a modifier names. To an adapter, 0 is the one that the request came through.
    fn addressed_port(&self, request: &Request, number: u32) -> Result<PortId, Status> {
        let (in_port, node) = (request.in_port, &self.nodes[request.in_port.node]);
        match u8::try_from(number) {
            Ok(0) => Ok(self.end_port(in_port)),
            Ok(number) if number <= node.port_count() => Ok(PortId { number, ..in_port }),
            _ => Err(Status::Value),
        }
    }

    fn node_info(&self, in_port: PortId) -> Attribute {
        let node = &self.nodes[in_port.node];
        let info = NodeInfo {
            base_version: 1,
            class_version: 1,
            kind: node.kind as u8,
            ports: node.port_count(),
            system_guid: node.system_guid,
            guid: node.guid,
            port_guid: self[self.end_port(in_port)].guid,
            pkeys: 1,
            device: node.device,
            revision: 0,
            local_port: in_port.number,
            vendor: node.vendor,
        };
        attribute(|data| info.write(data))
    }

    fn switch_info(&mut self, request: &Request) -> Answer {
        let info = &mut self.nodes[request.in_port.node].tables.info;
        if let Some(given) = &request.set {
            let given = SwitchInfo::read(given).ok();
            let given =
                given.filter(|it| it.linear_top < info.linear_capacity).ok_or(Status::Value)?;
            self.rerouted |= given.linear_top != info.linear_top;
            *info = SwitchInfo {
                linear_capacity: info.linear_capacity,
                multicast_capacity: info.multicast_capacity,
                enhanced_port_0: info.enhanced_port_0,
                // Writing a 1 clears it.
                port_state_changed: info.port_state_changed && !given.port_state_changed,
                ..given
            };
        }
        Ok(attribute(|data| info.write(data)))
    }

    /// The table's one entry is the port's own GUID, which no Set changes.
    fn guids(&self, request: &Request) -> Answer {
        let guid = self[self.end_port(request.in_port)].guid.to_be_bytes();
        let block = attribute(|data| data[..8].copy_from_slice(&guid));
        if request.modifier == 0 { Ok(block) } else { Err(Status::Value) }
    }

    fn pkeys(&mut self, request: &Request) -> Answer {
        let (id, switch) =
            (self.end_port(request.in_port), self.nodes[request.in_port.node].is_switch());
        // On a switch only port 0 has a P_Key table. An adapter ignores the port number.
        if request.modifier & if switch { u32::MAX } else { 0xFFFF } != 0 {
            return Err(Status::Value);
        }
        if let Some([high, low, ..]) = request.set {
            self.change(id, |port| port.pkey = u16::from_be_bytes([high, low]));
        }
        Ok(attribute(|data| data[..2].copy_from_slice(&self[id].pkey.to_be_bytes())))
    }

    /// Gets or sets an attribute that is only stored: there are no VL queues here that it could govern.
    fn stored_attribute(
        &mut self,
        request: &Request,
        key: (u16, u32),
        initial: &[u8],
        length: usize,
    ) -> Answer {
        let stored = &mut self.nodes[request.in_port.node].stored;
        let start = |bytes: &[u8]| attribute(|data| data[..bytes.len()].copy_from_slice(bytes));
        stored.extend(request.set.map(|given| (key, start(&given[..length]))));
        Ok(stored.get(&key).copied().unwrap_or_else(|| start(initial)))
    }

    fn sl_to_vl(&mut self, request: &Request) -> Answer {
        let ports = if self.nodes[request.in_port.node].is_switch() {
            self.addressed_port(request, request.modifier >> 8)?;
            self.addressed_port(request, request.modifier & 0xFF)?;
            request.modifier
        } else {
            request.in_port.number.into()
        };
        self.stored_attribute(
            request,
            (smp::SL_TO_VL, ports),
            &[0x01, 0x23, 0x45, 0x67].repeat(2),
            8,
        )
    }

    fn arbitration(&mut self, request: &Request) -> Answer {
        let (block, port) =
            (request.modifier >> 16, self.addressed_port(request, request.modifier & 0xFFFF)?);
        // Eight entries of low priority, and eight of high.
        if !matches!(block, 1 | 3) {
            return Err(Status::Value);
        }
        self.stored_attribute(
            request,
            (smp::VL_ARBITRATION, block << 16 | u32::from(port.number)),
            &[],
            16,
        )
    }

    fn linear_table(&mut self, request: &Request) -> Answer {
        if request.modifier >= u32::from(LidPath::FIRST_MULTICAST) / 64 {
            return Err(Status::Value);
        }
        let (node, start) = (&mut self.nodes[request.in_port.node], request.modifier as usize * 64);
        let table = &mut node.tables.linear;
        if let Some(given) = request.set {
            table.resize(table.len().max(start + given.len()), NO_PORT);
            self.rerouted |= table[start..][..given.len()] != given;
            table[start..][..given.len()].copy_from_slice(&given);
        }
        Ok(std::array::from_fn(|at| table.get(start + at).copied().unwrap_or(NO_PORT)))
    }

    /// A block has 32 multicast LIDs, each with a mask of 16 ports.
    fn multicast_table(&mut self, request: &Request) -> Answer {
        let node = &mut self.nodes[request.in_port.node];
        let (position, first) =
            (request.modifier as usize >> 28, (request.modifier as u16 & 0x1FF) * 32);
        if first >= MAX_MULTICAST_GROUPS || position * 16 > node.port_count().into() {
            return Err(Status::Value);
        }
        let table = &mut node.tables.multicast;
        for (group, bits) in (first..).zip(request.set.iter().flat_map(|it| it.as_chunks().0)) {
            let mask = table.entry(group).or_default();
            self.rerouted |= mask[position] != u16::from_be_bytes(*bits);
            mask[position] = u16::from_be_bytes(*bits);
            if *mask == [0; 16] {
                table.remove(&group);
            }
        }
        Ok(attribute(|data| {
            for (group, bits) in (first..).zip(data.as_chunks_mut().0) {
                *bits = table.get(&group).map_or(0, |mask| mask[position]).to_be_bytes();
            }
        }))
    }

    fn port_info(&mut self, request: &Request) -> Answer {
        // The top bit only says that the requester supports extended speeds.
        let id = self.addressed_port(request, request.modifier & !(1 << 31))?;
        if let Some(given) = &request.set {
            self.set_port_info(id, &PortInfo::read(given).map_err(|_| Status::Value)?)?;
        }
        let mut info = PortInfo { local_port: request.in_port.number, ..self[id].info.clone() };
        if !request.m_key_valid && self[self.end_port(request.in_port)].info.m_key_protection == 1 {
            info.m_key = 0;
        }
        Ok(attribute(|data| info.write(data)))
    }

    /// Checks everything before it changes anything.
    fn set_port_info(&mut self, id: PortId, given: &PortInfo) -> Result<(), Status> {
        let (addressable, cabled) = (self.end_port(id) == id, id.number != 0);
        let mut new = with_link_settings(&self[id].info, given).ok_or(Status::Value)?;
        if addressable {
            new = with_end_port_fields(new, given).ok_or(Status::Value)?;
        }
        let retrains = cabled && (given.state == state::DOWN || given.physical != 0);
        new.state = match (new.state, given.state) {
            (now, 0 | state::DOWN) => now,
            // A switch's port 0 has no link to wait for.
            (now, state::ARMED | state::ACTIVE) if !cabled => now,
            (state::INIT | state::ARMED, state::ARMED) => state::ARMED,
            (state::ARMED | state::ACTIVE, state::ACTIVE) => state::ACTIVE,
            _ => return Err(Status::Value),
        };
        new.physical = match given.physical {
            physical::POLLING | physical::DISABLED if cabled => given.physical,
            0 => new.physical,
            _ => return Err(Status::Value),
        };
        self.change(id, |port: &mut Port| port.info = new);
        if given.reregister {
            self.push_event(id, PortEvent::Reregister);
        }
        if retrains {
            self.retrain(id);
            self.enabled |= given.physical == physical::POLLING;
        }
        Ok(())
    }
}

/// Applies the link fields of a Set. In the enabled masks 0 changes nothing, and all ones enable
/// whatever the port supports.
fn with_link_settings(old: &PortInfo, given: &PortInfo) -> Option<PortInfo> {
    let enabled = |given: u8, all: u8, old: u8, supported: u8| match given {
        0 => Some(old),
        _ if given == all => Some(supported),
        _ => (given & !supported == 0).then_some(given),
    };
    let up_to = |given: u8, old: u8, max: u8| match given {
        0 => Some(old),
        _ => (given <= max).then_some(given),
    };
    const NO_EXTENDED_SPEED: u8 = 30;
    Some(PortInfo {
        width_enabled: enabled(given.width_enabled, 0xFF, old.width_enabled, old.width_supported)?,
        speed_enabled: enabled(given.speed_enabled, 0xF, old.speed_enabled, old.speed_supported)?,
        extended_enabled: match given.extended_enabled {
            NO_EXTENDED_SPEED => 0,
            given => enabled(given, 0x1F, old.extended_enabled, old.extended_supported)?,
        },
        down_default: up_to(given.down_default, old.down_default, physical::POLLING)?,
        neighbour_mtu: up_to(given.neighbour_mtu, old.neighbour_mtu, Mtu::B4096.code())?,
        operational_vls: up_to(given.operational_vls, old.operational_vls, old.vl_capacity)?,
        vl_high_limit: given.vl_high_limit,
        init_reply: given.init_reply,
        vl_stall_and_hoq_life: given.vl_stall_and_hoq_life,
        error_thresholds: given.error_thresholds,
        ..old.clone()
    })
}

/// Applies the fields of a Set that only an end port has.
fn with_end_port_fields(old: PortInfo, given: &PortInfo) -> Option<PortInfo> {
    let last_lid = u32::from(given.lid) + (1 << given.lmc) - 1;
    let unicast = last_lid.max(given.sm_lid.into()) < LidPath::FIRST_MULTICAST.into();
    unicast.then_some(PortInfo {
        m_key: given.m_key,
        m_key_lease: given.m_key_lease,
        m_key_protection: given.m_key_protection,
        m_key_violations: given.m_key_violations,
        prefix: given.prefix,
        lid: given.lid,
        lmc: given.lmc,
        sm_lid: given.sm_lid,
        sm_service_level: given.sm_service_level,
        subnet_timeout: given.subnet_timeout,
        ..old
    })
}
