//! The nodes together: their links, and what follows when one changes.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use super::node::{Kind, Node, Port, PortId, physical, state};
use crate::format::smp::Notice;
use crate::{PortCounter, PortCounters};

/// What the programs on a port are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortEvent {
    /// It has become Active.
    Active,
    /// It is Active no more.
    Down,
    /// It has other LIDs.
    Lid,
    /// It has another P_Key.
    Pkey,
    /// It has another subnet manager.
    Manager,
    /// The subnet manager has forgotten what they had registered with it.
    Reregister,
    /// It has another GID.
    Gid,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Network {
    pub nodes: Vec<Node>,
    pub events: VecDeque<(PortId, PortEvent)>,
    /// The traps that ports have yet to send.
    pub notices: VecDeque<(PortId, Notice)>,
    /// Something has changed on which the way of data depends.
    pub rerouted: bool,
    /// A Set has switched a port on, which is like plugging its cable in.
    pub enabled: bool,
}

impl Index<PortId> for Network {
    type Output = Port;

    fn index(&self, id: PortId) -> &Port {
        &self.nodes[id.node].ports[usize::from(id.number)]
    }
}

impl IndexMut<PortId> for Network {
    fn index_mut(&mut self, id: PortId) -> &mut Port {
        &mut self.nodes[id.node].ports[usize::from(id.number)]
    }
}

impl Network {
    /// The port that has the LID and the agents for what arrives at `id`.
    pub fn end_port(&self, id: PortId) -> PortId {
        PortId { number: self.nodes[id.node].end_port(id.number), ..id }
    }

    pub fn counters(&mut self, id: PortId) -> &mut PortCounters {
        &mut self.nodes[id.node].counters[usize::from(id.number)]
    }

    /// Changes a port, and tells its programs what they would notice.
    pub fn change(&mut self, id: PortId, change: impl FnOnce(&mut Port)) {
        let before = self[id].clone();
        change(&mut self[id]);
        let (old, new) = (&before.info, &self[id].info);
        let (was_active, active) = (old.state == state::ACTIVE, new.state == state::ACTIVE);
        let news = [
            (PortEvent::Lid, (old.lid, old.lmc) != (new.lid, new.lmc)),
            (PortEvent::Gid, old.prefix != new.prefix),
            (PortEvent::Pkey, before.pkey != self[id].pkey),
            (
                PortEvent::Manager,
                (old.sm_lid, old.sm_service_level) != (new.sm_lid, new.sm_service_level),
            ),
            (PortEvent::Active, active && !was_active),
            (PortEvent::Down, was_active && !active),
        ];
        for (event, _) in news.into_iter().filter(|&(_, happened)| happened) {
            self.rerouted = true;
            self.tell(id, event);
        }
    }

    pub fn tell(&mut self, id: PortId, event: PortEvent) {
        if self.nodes[id.node].kind == Kind::Adapter {
            self.events.push_back((id, event));
        }
    }

    /// Takes a port's link down, and then up to Init if its cable and both of its ends allow.
    pub fn retrain(&mut self, id: PortId) {
        let ends = [Some(id), self[id].peer].into_iter().flatten();
        let usable = |port: &Port| {
            port.peer.is_some() && !port.pulled && port.info.physical != physical::DISABLED
        };
        let up = ends.clone().all(|end| usable(&self[end]));
        for end in ends {
            let was_up = self[end].info.state != state::DOWN;
            self.change(end, |Port { info, .. }| {
                info.state = if up { state::INIT } else { state::DOWN };
                if info.physical != physical::DISABLED {
                    info.physical = if up { physical::LINK_UP } else { physical::POLLING };
                }
            });
            self.counters(end).add(PortCounter::LinkDowned, was_up.into());
            if (was_up || up) && self.nodes[end.node].is_switch() {
                self.nodes[end.node].tables.info.port_state_changed = true;
                self.notices.push_back((self.end_port(end), Notice::LinkChanged));
            }
        }
    }

    /// Lays a cable between two free ports.
    pub fn connect(&mut self, one: PortId, other: PortId) {
        (self[one].peer, self[other].peer) = (Some(other), Some(one));
        self.retrain(one);
    }
}
