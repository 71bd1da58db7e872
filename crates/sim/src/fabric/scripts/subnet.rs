//! Frames that are addressed by LID, on an InfiniBand subnet.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsFd;
use std::sync::Arc;

use anyverbs_control::Traffic;
use anyverbs_control::reachability::{DestIndex, ReachabilityTable, RowIndex};
use anyverbs_transport::{Destination, Discard, QpType, Route};
use anyverbs_wire::{Grh, LidPath, Qpn};

use super::testbed::*;
use crate::fabric::platform::slot_of;

const PREFIX: u64 = 0xFE80 << 48 | 7;

fn port(host: usize) -> RowIndex {
    RowIndex::of(slot_of(host))[0]
}

/// Three ports that reach each other. Host 0 has the LIDs 10 and 11, host 1 has 20 and 21, and so on.
fn subnet() -> (Testbed, ReachabilityTable) {
    let file = Arc::new(ReachabilityTable::create().unwrap());
    let table = ReachabilityTable::open(file.as_fd()).unwrap();
    for host in 0..3 {
        let row = table.row(port(host));
        row.set_port(1, 10 + 10 * host as u16, PREFIX, false);
        (0..3).for_each(|to| row.set_reachable(DestIndex::to(port(to)), [0, 1]));
    }
    (Testbed::with(Link::Shm, vec![Options { subnet: Some(file), ..Options::default() }; 3]), table)
}

fn route(bed: &Testbed, path: [usize; 2], lid: u16) -> Route {
    let lid = Some(LidPath { lid, global: true, ..LidPath::default() });
    Route { lid, port: 1, ..bed.route(path) }
}

#[test]
fn a_direct_write_is_stored_and_counted_only_while_the_subnet_has_a_way_there_and_back() {
    for [from, to] in [[0, 1], [1, 0]] {
        let (mut bed, table) = subnet();
        let [a, b] = [0, 1].map(|host| bed.qp(host, QpType::Rc));
        bed.bring_up(a, b, |[_, rtr, _]| rtr.route = Some(route(&bed, [0, 1], 20)));
        bed.bring_up(b, a, |[_, rtr, _]| rtr.route = Some(route(&bed, [1, 0], 10)));
        bed.run(SOON);
        let target = bed.zeros(1, 8);
        bed.stats_page().clone().run_with_liveness(slot_of(1).0, || {
            for byte in 1..5 {
                assert_eq!(bed.execute(a, target.write(), &bed.buffer(0, &[byte; 8])), None);
                assert_eq!(target.bytes(), [byte; 8]);
            }
            assert_eq!(bed.traffic(0, Traffic::DirectWrites), 2);
            let counts = table.row(port(0)).sent().map(|(_, it)| (it.packets, it.bytes));
            assert_eq!(Vec::from_iter(counts), [(4, 32)]);

            table.row(port(from)).set_reachable(DestIndex::to(port(to)), []);
            bed.post(a, 0, target.write(), &bed.zeros(0, 8));
            bed.run(LONG);
            assert!(bed.outcomes(a.cq)[0].1.is_some());
        });
    }
}

#[test]
fn a_datagram_reaches_only_its_lid_and_names_both_ports_as_the_subnet_has_them() {
    let (mut bed, _table) = subnet();
    let ([a, b], into) = (bed.pair(QpType::Ud), bed.zeros(1, 48));
    (0..2).for_each(|id| bed.receive(b, id, &into));
    for lid in [22, 21] {
        let to =
            Destination::Datagram { route: &route(&bed, [0, 1], lid), qp: b.number, qkey: QKEY };
        bed.post_to(a, to, 0, SEND, &bed.zeros(0, 8));
    }
    bed.run(SOON);
    let senders =
        bed.try_poll(b.cq).unwrap().into_iter().map(|it| it.completion().sender.unwrap().lid);
    let wanted = LidPath { lid: 10, path_bits: 1, global: true, ..LidPath::default() };
    assert_eq!(
        (Vec::from_iter(senders), bed.dropped(0, Discard::NoRoute)),
        (vec![Some(wanted)], 1)
    );
    let source = Grh::decode(into.bytes().first_chunk().unwrap()).unwrap().source;
    assert_eq!(source.0[..8], PREFIX.to_be_bytes());
}

#[test]
fn a_multicast_reaches_only_the_members_that_the_switches_forward_it_to() {
    let (mut bed, table) = subnet();
    let dest = IpAddr::from(Ipv6Addr::new(0xFF12, 0, 0, 0, 0, 0, 0, 1)).into();
    let qps = [0, 1, 2].map(|host| bed.qp(host, QpType::Ud));
    for qp in qps {
        bed.bring_up(qp, qp, |_| {});
        bed.receive(qp, 1, &bed.zeros(qp.host, 48));
        bed.call(qp.host, qp.id, |it| it.attach(qp.id, dest)).unwrap();
    }
    let lid = LidPath::FIRST_MULTICAST;
    table.row(port(0)).set_reachable(DestIndex::to_group(lid).unwrap(), [slot_of(2).0]);
    let route = &Route { dest, ..route(&bed, [0, 0], lid) };
    let to = Destination::Datagram { route, qp: Qpn::MULTICAST, qkey: QKEY };
    bed.post_to(qps[0], to, 0, SEND, &bed.zeros(0, 8));
    bed.run(SOON);
    assert_eq!(qps.map(|qp| bed.waiting(qp.cq)), [1, 0, 1]);
    let received = bed.try_poll(qps[2].cq).unwrap()[0].completion();
    let source = received.sender.and_then(|it| it.lid).map(|it| it.lid);
    assert_eq!((received.id, received.failure, source), (1, None, Some(10)));
    assert_eq!(bed.successes(qps[0].cq), [0]);
}
