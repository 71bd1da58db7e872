//! Changes of the port, and addresses that a device does not have.

use std::io;

use anyverbs_control::NetAddress;
use anyverbs_control::devices::Wildcard;
use anyverbs_control::stats_page::StatsPage;
use anyverbs_device::{Error, EventKind};
use anyverbs_mad::subnet::PortEvent;
use anyverbs_transport::{Destination, Discard, Failure, QpType, Route};
use anyverbs_wire::Mtu;

use super::testbed::*;
use crate::fabric::platform::slot_of;
use crate::world::address;

fn arrives(bed: &mut Testbed, ends: [Qp; 2]) -> bool {
    bed.stream(ends, 0..1, 8);
    bed.run(SOON);
    bed.successes(ends[1].cq) == [0]
}

/// Gives `host` the address of the host `like`, at a position in its GID table.
fn set_address(bed: &Testbed, host: usize, position: u8, like: usize) -> io::Result<()> {
    // Nothing reads the listener, so any descriptor will do.
    let (address, listener) =
        (NetAddress { ip: address(like), interface: 0 }, StatsPage::create()?);
    bed.with_first(host, |it| it.set_address(position, address, listener))
}

#[test]
fn each_change_of_the_port_raises_its_event() {
    let bed = Testbed::new(Link::Shm, 1);
    for (change, event) in [
        (PortEvent::Active, EventKind::PortActive),
        (PortEvent::Down, EventKind::PortDown),
        (PortEvent::Lid, EventKind::LidChanged),
        (PortEvent::Pkey, EventKind::PkeyChanged),
        (PortEvent::Manager, EventKind::ManagerChanged),
        (PortEvent::Reregister, EventKind::Reregister),
        (PortEvent::Gid, EventKind::GidChanged),
    ] {
        bed.with_first(0, |it| it.on_port_event(1, change));
        assert_eq!(bed.events(0), [(event, 0)]);
    }
}

#[test]
fn no_packet_passes_a_port_that_is_down_even_on_an_endpoint_that_is_newer() {
    for (link, host) in LINKS.into_iter().flat_map(|link| [(link, 0), (link, 1)]) {
        let mut bed =
            Testbed::pair_with(link, host, Options { extra_cores: 1, ..Options::default() });
        let set_down =
            |bed: &Testbed, cause| bed.endpoints(host).tell_all(|it| it.set_port_down(cause));
        let early = bed.pair(QpType::Uc);
        set_down(&bed, Some("the cable is out")).unwrap();
        let pairs = [early, bed.pair(QpType::Uc)];
        assert_eq!(pairs.map(|ends| arrives(&mut bed, ends)), [false; 2]);
        set_down(&bed, None).unwrap();
        assert_eq!(pairs.map(|ends| arrives(&mut bed, ends)), [true; 2]);
    }
}

#[test]
fn a_lower_mtu_bounds_datagrams_and_new_connections_and_leaves_old_ones_their_own() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let qps = [QpType::Ud, QpType::Rc].map(|kind| bed.pair(kind)[0]);
    bed.with_first(0, |it| it.set_mtu(Mtu::B512));
    let mtu = |qp: Qp| bed.call(0, qp.id, |it| it.query_qp(qp.id)).unwrap().attributes.mtu;
    assert_eq!(qps.map(mtu), [Mtu::B512, Mtu::B1024]);
    let new = bed.qp(0, QpType::Rc);
    let [init, rtr, _] = bed.steps(QpType::Rc, [0, 1], new.number);
    bed.modify(new, init).unwrap();
    assert_refused!(bed.modify(new, rtr), Error::PathMtu(1024, 512));
}

#[test]
fn a_qp_sends_only_while_its_source_address_is_at_some_position_of_the_port() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends = bed.pair(QpType::Uc);
    set_address(&bed, 0, 0, 2).unwrap();
    assert!(!arrives(&mut bed, ends) && bed.dropped(0, Discard::Undeliverable) == 1);
    assert!(set_address(&bed, 0, 2, 0).is_err());
    set_address(&bed, 0, 1, 0).unwrap();
    assert!(arrives(&mut bed, ends));
    assert_eq!(bed.with_first(0, |it| it.descriptors().len()), 2);
}

#[test]
fn the_thread_watches_the_network_again_once_there_is_a_socket_that_the_event_loop_does_not_know() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let [a, b] = bed.pair(QpType::Uc);
    bed.with_first(0, |it| it.take_over());
    set_address(&bed, 0, 1, 2).unwrap();
    bed.run(LONG);
    bed.stream([b, a], 0..1, 8);
    bed.run(SOON);
    assert_eq!(bed.waiting(a.cq), 1);
}

#[test]
fn a_local_qp_is_reached_only_at_an_address_of_its_own_device() {
    for (own, is_reached) in [(1, true), (2, false)] {
        let mut bed = Testbed::new(Link::Shm, 2);
        bed.stats_page().publish_addresses(slot_of(1).0, Wildcard::None, &[address(own)]);
        let pairs @ [_, [a, _]] = [QpType::Ud, QpType::Rc].map(|kind| bed.pair(kind));
        assert_eq!(pairs.map(|ends| arrives(&mut bed, ends)), [is_reached; 2]);
        bed.run(LONG);
        assert_eq!(bed.outcomes(a.cq), [(0, (!is_reached).then_some(Failure::NoAnswer))]);
        // The datagram, and the request with its seven retries.
        assert_eq!(bed.dropped(0, Discard::NoRoute), if is_reached { 0 } else { 1 + 8 });
    }
}

#[test]
fn a_qp_of_another_host_is_reached_whatever_addresses_a_local_process_in_its_slot_has() {
    let mut bed = Testbed::new(Link::Udp, 2);
    bed.stats_page().publish_addresses(slot_of(1).0, Wildcard::None, &[]);
    let pairs = [QpType::Ud, QpType::Rc].map(|kind| bed.pair(kind));
    assert_eq!(pairs.map(|ends| arrives(&mut bed, ends)), [true; 2]);
}

#[test]
fn a_process_that_gets_its_first_address_after_several_endpoints_is_woken_by_the_network() {
    let mut bed =
        Testbed::pair_with(Link::Shm, 0, Options { extra_cores: 1, ..Options::default() });
    let ([a, b], _) = (bed.pair(QpType::Ud), bed.qp(0, QpType::Ud));
    (0..2).for_each(|host| set_address(&bed, host, 0, host).unwrap());
    bed.receive(a, 0, &bed.zeros(0, 48));
    bed.run(LONG);
    let route = &Route { local: false, ..bed.route([1, 0]) };
    let to = Destination::Datagram { route, qp: a.number, qkey: QKEY };
    bed.post_to(b, to, 0, SEND, &bed.zeros(1, 8));
    bed.run(SOON);
    assert_eq!(bed.waiting(a.cq), 1);
}
