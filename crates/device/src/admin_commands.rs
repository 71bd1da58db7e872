//! What `anyverbs stat` asks of a running process, and what `anyverbs fault` does to it.

use anyverbs_control::admin::{
    AdminCommand, Description, MAX_LISTED_REGIONS, NetworkPartition, Peer, QpDescription, Reply,
};
use anyverbs_control::{Counter, Slot};
use anyverbs_mad::subnet::PortEvent;
use anyverbs_transport::{Qp, QpType, ReceiveQueue, State};

use crate::engine::Engine;
use crate::links::Tap;
use crate::{DebugOptions, EventKind, Port};

impl Engine {
    pub fn execute_admin_command(&mut self, command: AdminCommand, port: &Port) -> Reply {
        match command {
            // The thread panics once it has replied.
            AdminCommand::Barrier | AdminCommand::Panic => {}
            AdminCommand::Describe => return Reply::Described(self.describe(port).into()),
            AdminCommand::Inventory => return Reply::Inventory(self.inventory()),
            AdminCommand::Port(up) if up == self.is_port_down() => {
                self.tap().down = !up;
                self.on_port_event(if up { PortEvent::Active } else { PortEvent::Down });
            }
            AdminCommand::Port(_) => {}
            AdminCommand::StopQp(number) => {
                let Some(id) = self.qps.by_qpn(number).map(|qpc| qpc.bindings.id) else {
                    return Reply::NoSuchQp;
                };
                self.move_to_error(vec![id], Some(EventKind::QpFatal));
            }
            AdminCommand::Fail => self.fail(),
        }
        self.run_deferred();
        Reply::Done
    }

    pub fn on_partitions(&mut self, partitions: Vec<NetworkPartition>) {
        if !partitions.is_empty() || self.links.tap.is_some() {
            self.tap().partitions = partitions;
        }
    }

    pub fn is_port_down(&self) -> bool {
        self.links.tap.as_ref().is_some_and(|tap| tap.down)
    }

    fn tap(&mut self) -> &mut Tap {
        self.links.shm.revoke_grants();
        self.links
            .tap
            .get_or_insert_with(|| Tap::new(self.counters.clone(), &DebugOptions::default()))
    }

    fn describe(&self, port: &Port) -> Description {
        let count = |(counter, &before): (Counter, _)| {
            counter.of(&self.counters.stats_page, self.counters.slot.0).wrapping_sub(before)
        };
        let regions = || self.resources.keys.regions();
        let total = |(count, bytes): (u64, u64), length| (count + 1, bytes.saturating_add(length));
        // The others are proxies for other processes' XRC receive QPs.
        let is_own = |qp: &&Qp| Slot::of(qp.number()) == self.counters.slot;
        let own_qps = self.qps.table.iter().map(|(_, qpc)| &qpc.qp).filter(is_own);
        Description {
            address: port.gids().first().map(|entry| entry.gid.ip()),
            active: !self.failed && !self.is_port_down(),
            counters: Counter::all().zip(&self.inherited).map(count).collect(),
            qps: own_qps.map(describe).collect(),
            regions: regions().take(MAX_LISTED_REGIONS).collect(),
            registered: regions().map(|region| region.length).fold((0, 0), total),
        }
    }
}

fn describe(qp: &Qp) -> QpDescription {
    let (number, route) = (qp.attributes().dest, qp.attributes().route);
    let connected = qp.qp_type() != QpType::Ud && !matches!(qp.state(), State::Reset | State::Init);
    let lid = route.lid.map(|path| path.lid);
    QpDescription {
        number: qp.number(),
        kind: qp.qp_type(),
        state: qp.state(),
        peer: (connected && number.get() != 0).then_some(Peer {
            number,
            address: route.dest.ip(),
            lid,
            local: route.local,
        }),
        sends: qp.outstanding().len() as u32,
        receives: qp.receive_queue().map_or(0, ReceiveQueue::posted),
    }
}
