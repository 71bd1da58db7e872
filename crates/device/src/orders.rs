//! What `anyverbs stat` asks of a running process, and what `anyverbs fault` does to it.

use anyverbs_control::inquiry::{
    Cut, Description, MOST_REGIONS, Order, Peer, QpDescription, Reply,
};
use anyverbs_control::{Counter, Slot};
use anyverbs_mad::subnet::PortEvent;
use anyverbs_transport::{Kind, Qp, ReceiveQueue, State};

use crate::engine::Engine;
use crate::links::Tap;
use crate::{EventKind, Port, Probes};

impl Engine {
    pub fn obey(&mut self, order: Order, port: &Port) -> Reply {
        match order {
            // The thread panics once it has replied.
            Order::Listen | Order::Panic => {}
            Order::Describe => return Reply::Described(self.describe(port).into()),
            Order::Inventory => return Reply::Inventory(self.inventory()),
            Order::Port(up) if up == self.is_port_down() => {
                self.tap().down = !up;
                self.on_port_event(if up { PortEvent::Active } else { PortEvent::Down });
            }
            Order::Port(_) => {}
            Order::StopQp(number) => {
                let Some(id) = self.qps.by_qpn(number).map(|queued| queued.bindings.id) else {
                    return Reply::NoSuchQp;
                };
                self.move_to_error(vec![id], Some(EventKind::QpFatal));
            }
            Order::Fail => self.fail(),
        }
        self.run_deferred();
        Reply::Done
    }

    pub fn on_cuts(&mut self, cuts: Vec<Cut>) {
        if !cuts.is_empty() || self.links.tap.is_some() {
            self.tap().partitions = cuts;
        }
    }

    pub fn is_port_down(&self) -> bool {
        self.links.tap.as_ref().is_some_and(|tap| tap.down)
    }

    fn tap(&mut self) -> &mut Tap {
        self.links.shm.revoke_grants();
        self.links.tap.get_or_insert_with(|| Tap::new(self.counters.clone(), &Probes::default()))
    }

    fn describe(&self, port: &Port) -> Description {
        let count = |(counter, &before): (Counter, _)| {
            counter.of(&self.counters.board, self.counters.slot.0).wrapping_sub(before)
        };
        let regions = || self.resources.keys.regions();
        let total = |(count, bytes): (u64, u64), length| (count + 1, bytes.saturating_add(length));
        // The others are proxies for other processes' XRC receive QPs.
        let is_own = |qp: &&Qp| Slot::of(qp.number()) == self.counters.slot;
        let own_qps = self.qps.table.iter().map(|(_, queued)| &queued.qp).filter(is_own);
        Description {
            address: port.gids().first().map(|entry| entry.gid.ip()),
            active: !self.failed && !self.is_port_down(),
            counters: Counter::all().zip(&self.inherited).map(count).collect(),
            qps: own_qps.map(describe).collect(),
            regions: regions().take(MOST_REGIONS).collect(),
            registered: regions().map(|region| region.length).fold((0, 0), total),
        }
    }
}

fn describe(qp: &Qp) -> QpDescription {
    let (number, route) = (qp.attributes().dest, qp.attributes().route);
    let connected = qp.kind() != Kind::Ud && !matches!(qp.state(), State::Reset | State::Init);
    let lid = route.lid.map(|path| path.lid);
    QpDescription {
        number: qp.number(),
        kind: qp.kind(),
        state: qp.state(),
        peer: (connected && number.get() != 0).then_some(Peer {
            number,
            address: route.dest.ip(),
            lid,
            local: route.local,
        }),
        sends: qp.outstanding().len() as u32,
        receives: qp.receive_queue().map_or(0, ReceiveQueue::held),
    }
}
