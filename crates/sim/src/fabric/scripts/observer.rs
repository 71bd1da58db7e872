//! What the engine tells its observer, and the requesters of its host, about work and failures.

use anyverbs_device::engine::event::Tracing;
use anyverbs_device::engine::objects::drop_record::DropReason;
use anyverbs_transport::{Denial, Discard, Failure, QpType, State, Status};
use anyverbs_wire::Qpn;

use super::testbed::*;
use crate::fabric::platform::slot_of;

#[test]
fn an_observer_sees_the_work_and_the_packets_that_it_asks_for_in_their_order() {
    for (link, work, packets) in [
        (Link::Shm, true, false),
        (Link::Shm, false, true),
        (Link::Shm, true, true),
        (Link::Udp, true, true),
    ] {
        let tracing = Tracing { work, packets, sent: packets, all_writes: false };
        let mut bed = Testbed::with(link, vec![Options { tracing, ..Options::default() }; 2]);
        let ends = bed.pair(QpType::Rc);
        bed.stream(ends, 7..8, 5);
        bed.run(SOON);
        assert_eq!(ends.map(|qp| bed.successes(qp.cq)), [[7]; 2]);
        let from = |host| Seen::Arrived((link == Link::Shm).then(|| slot_of(host)));
        for (host, traffic) in [(0, [Seen::Sent(5), from(1)]), (1, [from(0), Seen::Sent(0)])] {
            let mut wanted = Vec::from_iter(work.then_some(Seen::Posted(7)));
            wanted.extend(traffic.into_iter().filter(|_| packets));
            wanted.extend(work.then_some(Seen::Polled(7)));
            assert_eq!(bed.hosts[host].seen.take(), wanted);
        }
    }
}

#[test]
fn both_ends_learn_why_a_request_was_refused_until_the_qp_is_connected_anew() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ([a, b], write) = (bed.pair(QpType::Rc), bed.zeros(1, 8).write());
    let reason = |bed: &Testbed, qp| {
        let read = bed.with_first(0, |it| it.snapshot().resources.errors().drop_records().read(qp));
        read.map(|record| record.reason)
    };
    bed.receive(b, 0, &bed.zeros(1, 8));
    assert_eq!(bed.execute(a, write, &bed.zeros(0, 9)), Some(Failure::RefusedAccess));
    assert_eq!(
        bed.hosts[0].seen.take(),
        [Seen::Failed(Failure::RefusedAccess, Some(write), false)]
    );
    let (failure, seen) = (Failure::RequestAccess(Denial::Range), bed.hosts[1].seen.take());
    assert_eq!(seen.len(), 3, "{seen:?}");
    assert!(seen.contains(&Seen::Dropped(Discard::Refused, Some(failure))));
    assert!(seen.contains(&Seen::Failed(failure, None, true)));
    assert!(seen.contains(&Seen::Failed(Failure::Flushed, None, false)));

    let Some(found @ DropReason::Memory(_)) = reason(&bed, b.number) else { panic!("no record") };
    assert!(found.is_refusal() && !DropReason::NoReceive.is_refusal());
    assert!(found.predicate().contains("end 1 past MR"), "{}", found.predicate());
    // This number shares the record's place.
    assert_eq!(
        [a.number, Qpn::new(b.number.get() ^ 1 << 15)].map(|qp| reason(&bed, qp)),
        [None; 2]
    );
    bed.move_to(b, State::Reset);
    bed.bring_up(b, a, |_| {});
    assert_eq!(reason(&bed, b.number), None);
}

#[test]
fn the_records_of_a_flush_are_bounded() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ([a, _], buffer) = (bed.pair(QpType::Rc), bed.zeros(0, 8));
    (0..1500).for_each(|id| bed.receive(a, id, &buffer));
    bed.move_to(a, State::Error);
    assert_eq!((bed.hosts[0].seen.take().len(), bed.waiting(a.cq)), (1024, 1500));
}

#[test]
fn the_chosen_request_fails_with_the_chosen_status() {
    let options = Options { failing_requests: vec![(2, Status::General)], ..Options::default() };
    let mut bed = Testbed::pair_with(Link::Shm, 0, options);
    let ([a, _], write, source) = (bed.pair(QpType::Rc), bed.zeros(1, 8).write(), bed.zeros(0, 8));
    let failures = [(); 3].map(|()| bed.execute(a, write, &source));
    assert_eq!(failures, [None, Some(Failure::Injected(Status::General)), Some(Failure::Flushed)]);
}

#[test]
fn a_datagram_for_a_local_qp_that_nobody_has_made_is_pointed_out() {
    for link in LINKS {
        let mut bed = Testbed::new(link, 2);
        let ([a, b], buffer) = (bed.pair(QpType::Ud), bed.zeros(0, 8));
        let stranger = Qp { number: Qpn::new(b.number.get() ^ 1 << 15), ..b };
        [b, stranger].into_iter().for_each(|to| bed.send([a, to], 0, &buffer));
        let wanted =
            Vec::from_iter((link == Link::Shm).then_some(Seen::ForeignQp(stranger.number)));
        assert_eq!(bed.hosts[0].seen.take(), wanted);
    }
}
