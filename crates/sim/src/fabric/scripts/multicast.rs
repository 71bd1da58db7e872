//! Multicast groups.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::Ordering::SeqCst;

use anyverbs_device::Error;
use anyverbs_transport::{Destination, Discard, QpType, Route, State, limits};
use anyverbs_wire::{Body, Flow, Gid, Header, Position, Psn, Qpn, Service, Trailer};

use super::testbed::*;
use crate::fabric::platform::slot_of;
use crate::world::{encode, flow};

fn group(number: u16) -> Gid {
    IpAddr::from(Ipv6Addr::new(0xFF0E, 0, 0, 0, 0, 0, 0, number)).into()
}

/// A UD QP in RTS, with receives.
fn member(bed: &Testbed, host: usize) -> Qp {
    let (qp, into) = (bed.qp(host, QpType::Ud), bed.zeros(host, 5000));
    bed.bring_up(qp, qp, |_| {});
    (0..500).for_each(|id| bed.receive(qp, id, &into));
    qp
}

fn attach(bed: &Testbed, qp: Qp, group: Gid) -> Result<(), Error> {
    bed.call(qp.host, qp.id, |it| it.attach(qp.id, group))
}

fn detach(bed: &Testbed, qp: Qp, group: Gid) -> Result<(), Error> {
    bed.call(qp.host, qp.id, |it| it.detach(qp.id, group))
}

fn send(bed: &mut Testbed, qp: Qp, dest: Gid, count: u64) {
    let (route, buffer) = (&Route { dest, ..bed.route([qp.host; 2]) }, bed.zeros(qp.host, 4096));
    let to = Destination::Datagram { route, qp: Qpn::MULTICAST, qkey: QKEY };
    (0..count).for_each(|id| bed.post_to(qp, to, id, SEND, &buffer));
    bed.run(SOON);
}

#[test]
fn a_datagram_reaches_each_member_once_on_any_endpoint_and_nobody_else() {
    let options = Options { extra_cores: 2, ..Options::default() };
    let mut bed = Testbed::with(Link::Shm, vec![options; 3]);
    let (sender, qps) = (member(&bed, 0), [0, 1, 1, 1, 1, 2].map(|host| member(&bed, host)));
    for (index, number) in [(0, 1), (1, 1), (1, 1), (3, 1), (4, 1), (4, 2), (5, 2)] {
        attach(&bed, qps[index], group(number)).unwrap();
    }
    let arrivals = |bed: &mut Testbed, number| {
        send(bed, sender, group(number), 1);
        qps.map(|qp| bed.successes(qp.cq).len())
    };
    assert_eq!(arrivals(&mut bed, 1), [1, 1, 0, 1, 1, 0]);
    assert_eq!(arrivals(&mut bed, 2), [0, 0, 0, 0, 1, 1]);
    let endpoints = |bed: &Testbed| bed.stats_page().multicast_endpoints(slot_of(1).0).load(SeqCst);
    assert_eq!(endpoints(&bed), 0b101);

    [3, 4].into_iter().for_each(|index| detach(&bed, qps[index], group(1)).unwrap());
    assert_eq!((arrivals(&mut bed, 1), endpoints(&bed)), ([1, 1, 0, 0, 0, 0], 0b001));
    assert_eq!(arrivals(&mut bed, 2), [0, 0, 0, 0, 1, 1]);
}

#[test]
fn members_wait_together_for_a_slow_one_and_go_on_without_a_stopped_one() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let [sender, quick, slow] = [0, 1, 2].map(|host| member(&bed, host));
    [quick, slow].into_iter().for_each(|qp| attach(&bed, qp, group(1)).unwrap());
    bed.hosts[2].is_stopped = true;
    send(&mut bed, sender, group(1), 200);
    assert!((100..200).contains(&bed.waiting(quick.cq)));
    bed.hosts[2].is_stopped = false;
    bed.run(SOON);
    assert_eq!([quick, slow].map(|qp| bed.successes(qp.cq).len()), [200; 2]);

    bed.hosts[2].is_stopped = true;
    send(&mut bed, sender, group(1), 200);
    bed.run(LONG);
    assert_eq!(bed.successes(quick.cq).len(), 200);
}

#[test]
fn a_group_is_sent_to_and_listened_to_on_the_network_while_it_has_members() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let [sender, own, first, second] = [0, 0, 1, 1].map(|host| member(&bed, host));
    attach(&bed, own, group(1)).unwrap();
    // The member on the sender's host must not get a datagram anew each time that the socket refuses it.
    bed.os(0).send_error = Some(rustix::io::Errno::AGAIN);
    send(&mut bed, sender, group(1), 3);
    bed.os(0).send_error = None;
    bed.run(SOON);
    assert_eq!(bed.successes(own.cq), [0, 1, 2]);

    for (qp, number) in [(first, 1), (second, 1), (first, 2)] {
        attach(&bed, qp, group(number)).unwrap();
    }
    let listeners =
        |bed: &Testbed| Vec::from_iter(bed.os(1).groups.iter().map(|it| Gid::from(it.ip())));
    assert_eq!(listeners(&bed), [group(1), group(2)]);
    detach(&bed, first, group(2)).unwrap();
    let packets = std::mem::take(&mut bed.os(0).to_groups);
    bed.os(1).from_groups = packets;
    bed.run(SOON);
    assert_eq!([first, second].map(|qp| bed.waiting(qp.cq)), [3; 2]);
    detach(&bed, first, group(1)).unwrap();
    assert_eq!(listeners(&bed), [group(1)]);
    detach(&bed, second, group(1)).unwrap();
    assert_eq!(listeners(&bed), []);
}

#[test]
fn only_a_ud_qp_joins_only_so_many_groups_and_is_busy_until_it_has_left_them() {
    let bed = Testbed::new(Link::Shm, 1);
    let (qp, other, last) = (member(&bed, 0), member(&bed, 0), limits::GROUPS as u16);
    assert_refused!(attach(&bed, bed.qp(0, QpType::Rc), group(0)), Error::Invalid(_));
    assert_refused!(attach(&bed, qp, bed.route([0, 0]).dest), Error::Invalid(_));
    assert_refused!(detach(&bed, qp, group(0)), Error::Invalid(_));
    (0..last).for_each(|number| attach(&bed, qp, group(number)).unwrap());
    attach(&bed, other, group(0)).unwrap();
    detach(&bed, qp, group(0)).unwrap();
    assert_refused!(attach(&bed, qp, group(last)), Error::Exhausted(..));
    detach(&bed, other, group(0)).unwrap();
    attach(&bed, qp, group(last)).unwrap();

    assert_refused!(bed.call(0, qp.id, |it| it.destroy_qp(qp.id)), Error::Busy(_));
    bed.endpoints(0).call_all(|all| Ok(all.begin_close(bed.hosts[0].context))).unwrap();
    bed.destroy(qp);
}

#[test]
fn a_pacing_marker_for_a_group_is_not_echoed() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let qp = member(&bed, 1);
    attach(&bed, qp, group(1)).unwrap();
    let service = Service::Ud { qkey: 0xFFFF_A7B5, source: slot_of(0).qp(0) };
    let body = Body::Send(Position::ONLY, Trailer::Immediate(0));
    let header = Header::new(service, body, Qpn::MULTICAST, Psn::new(0));
    let flow = Flow { dest: bed.os(1).groups[0], ..flow([0, 1]) };
    bed.os(1).from_groups.push_back((flow.source, encode(flow, header, &[])));
    bed.run(SOON);
    assert!(bed.os(1).from_groups.is_empty() && bed.dropped(1, Discard::BadIcrc) == 0);
    assert_eq!((bed.os(1).sends.len(), bed.hosts[1].seen.take()), (0, vec![]));
}

#[test]
fn a_member_that_makes_room_wakes_the_sender_that_waits_for_it() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ([sender, slow], other) = ([0, 1].map(|host| member(&bed, host)), bed.pair(QpType::Uc));
    attach(&bed, slow, group(1)).unwrap();
    bed.hosts[1].is_stopped = true;
    // This fits the ring, and leaves no room for the datagram.
    bed.stream(other, 0..1, (512 << 10) - 2048);
    bed.run(SOON);
    send(&mut bed, sender, group(1), 1);
    assert_eq!([other[0], sender].map(|qp| bed.waiting(qp.cq)), [1, 0]);
    bed.hosts[1].is_stopped = false;
    bed.run(millis(1));
    assert_eq!(bed.waiting(slow.cq), 1);
}

#[test]
fn a_datagram_reaches_no_member_on_another_interface() {
    let mut bed = Testbed::new(Link::Shm, 4);
    let qps = [0, 1, 2, 3].map(|host| member(&bed, host));
    for (qp, interface) in qps.into_iter().zip([Some(1), Some(1), Some(2), None]) {
        bed.stats_page().publish_interface(slot_of(qp.host).0, interface);
    }
    qps[1..].iter().for_each(|&qp| attach(&bed, qp, group(1)).unwrap());
    send(&mut bed, qps[0], group(1), 1);
    assert_eq!([1, 2, 3].map(|host| bed.waiting(qps[host].cq)), [1, 0, 1]);
}

#[test]
fn datagrams_for_a_group_on_the_network_wait_for_no_echo_and_no_timer() {
    let mut bed = Testbed::new(Link::Udp, 1);
    let sender = member(&bed, 0);
    // They are many times what a QP sends in one turn, and the thread is to send them.
    bed.move_to(sender, State::Sqd);
    send(&mut bed, sender, group(1), 1000);
    bed.move_to(sender, State::Rts);
    bed.run(millis(1));
    assert_eq!(bed.os(0).to_groups.len(), 1000);
}
