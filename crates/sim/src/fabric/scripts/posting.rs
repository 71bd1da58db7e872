//! Lists of requests, messages that need no receive, and a QP's share of an SRQ.

use std::net::{IpAddr, Ipv6Addr};

use anyverbs_control::admin::NetworkPartition;
use anyverbs_device::Error;
use anyverbs_device::engine::event::Tracing;
use anyverbs_transport::{Data, Destination, QpType, Request, Route, SendFlags, Sge};
use rustix::io::Errno;

use super::testbed::*;
use crate::world::address;

/// Posts a SEND for each list, in one call.
fn post_list(bed: &Testbed, qp: Qp, lists: &[Vec<Sge>]) -> Result<(), Error> {
    let (operation, destination, flags) = (SEND, Destination::Peer, SendFlags::SIGNALED);
    bed.call(qp.host, qp.id, |it| {
        it.post_sends(qp.id, |poster| {
            for (id, data) in (0..).zip(lists.iter().map(|sges| Data::Registered(sges))) {
                poster.post(&Request { id, operation, data, destination, flags })?;
            }
            Ok(())
        })
    })
}

fn receive_directly(bed: &Testbed, qp: Qp) -> Vec<u8> {
    let mut into = [0; 8];
    let (_, filled) = bed.call(1, qp.id, |it| it.receive_directly(qp.id, &mut into, 4)).unwrap();
    into[..filled].into()
}

#[test]
fn the_requests_before_a_refused_one_are_sent() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ([a, b], sge) = (bed.pair(QpType::Rc), bed.zeros(0, 8).sge);
    bed.receive(b, 0, &bed.zeros(1, 8));
    assert_refused!(post_list(&bed, a, &[vec![sge], vec![sge; 40]]), Error::Post(_));
    bed.run(SOON);
    assert_eq!(bed.successes(a.cq), [0]);
}

#[test]
fn a_list_of_ever_longer_messages_leaves_in_batches_that_the_kernel_takes() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ([a, b], from, into) = (bed.pair(QpType::Rc), bed.zeros(0, 400), bed.zeros(1, 400));
    (0..100).for_each(|id| bed.receive(b, id, &into));
    // A packet that is longer than the one before begins a run.
    let lists = Vec::from_iter((0..100).map(|it| vec![from.part(0, 4 * it).sge]));
    post_list(&bed, a, &lists).unwrap();
    bed.run(SOON);
    assert_eq!(bed.successes(b.cq), Vec::from_iter(0..100));
}

#[test]
fn a_sender_keeps_to_one_receivers_window_however_many_others_it_sends_to() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let [ends @ [a, b], [other, _]] = [(); 2].map(|()| bed.pair(QpType::Ud));
    bed.hosts[1].is_stopped = true;
    bed.stream(ends, 0..200, 1000);
    bed.run(SOON);
    let sent = bed.waiting(a.cq);
    bed.os(0).send_error = Some(Errno::NOBUFS);
    for host in 0..5000 {
        let dest = IpAddr::from(Ipv6Addr::new(0xFD01, 0, 0, 0, 0, 0, 0, host)).into();
        let route = &Route { dest, ..bed.route([0, 1]) };
        let destination = Destination::Datagram { route, qp: b.number, qkey: QKEY };
        let (data, flags) = (Data::Inline(&[1]), SendFlags::SIGNALED);
        bed.try_post(other, &Request { id: 0, operation: SEND, data, destination, flags }).unwrap();
        assert_eq!(bed.successes(other.cq), [0]);
    }
    bed.run(SOON);
    assert!(sent < 200 && bed.waiting(a.cq) == sent);
}

#[test]
fn a_qp_receives_no_message_directly_that_is_for_another() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let [[a, b], other] = [(); 2].map(|()| bed.pair(QpType::Rc));
    bed.stream(other, 0..1, 4);
    bed.post(a, 0, SEND, &bed.buffer(0, &[1; 4]));
    assert_eq!(receive_directly(&bed, b), [1; 4]);
    assert_eq!(bed.successes(other[1].cq), [0]);
}

#[test]
fn no_message_is_received_directly_past_a_tap_or_an_observer_of_work() {
    for work in [false, true] {
        let tracing = Tracing { work, ..Tracing::default() };
        let mut bed = Testbed::pair_with(Link::Shm, 1, Options { tracing, ..Options::default() });
        let ends = bed.pair(QpType::Rc);
        if !work {
            let partition = NetworkPartition::between(address(0), address(1));
            bed.with_first(1, |it| it.set_partitions(vec![partition]));
        }
        bed.stream(ends, 0..1, 4);
        assert_eq!(receive_directly(&bed, ends[1]), [0; 0]);
    }
}

#[test]
fn a_qp_takes_no_more_receives_from_its_srq_than_its_limit() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let srq = bed.create_srq(1, &bed.srq_spec(1)).unwrap();
    let receiver = bed.create_qp(bed.cq(1), |it| it.srq = Some(srq)).unwrap();
    let ends @ [_, b] = bed.connect([bed.qp(0, QpType::Rc), receiver]);
    for id in 0..3 {
        bed.receive_shared(1, srq, id, &bed.zeros(1, 8));
        bed.send(ends, id, &bed.zeros(0, 8));
    }
    for limit in [2, 3] {
        bed.call(1, b.id, |it| it.limit_shared_receives(b.id, limit)).unwrap();
        bed.run(SOON);
        assert_eq!(bed.waiting(b.cq), limit as usize);
    }
}
