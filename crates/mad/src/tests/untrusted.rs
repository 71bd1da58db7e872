//! Messages that are malformed, or that do not belong to the connection they name.

use proptest::prelude::*;

use super::world::*;
use crate::format::Message;
use crate::*;

/// The first thing that the client sends, kept off the link.
fn intercept(world: &mut World) -> Transmit {
    let transmit = world.hosts[CLIENT].poll_transmit().unwrap();
    world.hosts[CLIENT].handle_completion(world.now, transmit.wr_id, SendStatus::Sent).unwrap();
    transmit
}

#[test]
fn a_damaged_req_is_dropped_with_its_reason_and_leaves_nothing() {
    let mut world = World::new();
    world.listen();
    world.dial(1);
    let req = intercept(&mut world);
    let bad_gid = Dropped::Rejected(RejectReason::BAD_GID);
    let cases = [
        (0, 2, Malformed::BaseVersion(2).into()),
        (2, 1, Dropped::Unclaimed),
        (17, 0x19, Malformed::Attribute(0x19).into()),
        (24 + 50, 0x60, Malformed::Mtu(6).into()),
        (24 + 140, 1, Malformed::IpHeaderVersion(1).into()),
        (24 + 141, 0x50, Malformed::IpVersion(5).into()),
        (24 + 43, 0xA4, Dropped::Rejected(RejectReason::BAD_TRANSPORT)),
        (24 + 71, 99, bad_gid),
        (24 + 159, 99, bad_gid),
    ];
    for (at, value, reason) in cases {
        let mut damaged = req.clone();
        damaged.payload[at] = value;
        assert_eq!(world.deliver(&damaged), Err(reason));
    }
    let server = &mut world.hosts[SERVER];
    let short = server.handle_datagram(ms(0), req.address, Origin::Network, &req.payload[..255]);
    assert_eq!(short, Err(Malformed::Length(255).into()));
    assert_eq!((server.resource_counts().ids, server.resource_counts().connections), (1, 0));
}

#[test]
fn a_peer_cannot_announce_a_wait_of_days() {
    let mut world = World::new();
    world.listen();
    world.dial(1);
    let mut req = intercept(&mut world);
    // The longest ACK timeout, which is also taken as the packet lifetime.
    req.payload[24 + 95] = 0xFF;
    world.lose = |_| true;
    world.deliver(&req).unwrap();
    let (server, _) = world.request();
    world.accept(server, 2);
    world.expect(SERVER, server, EventKind::Unreachable(Failure::TimedOut));
    assert_eq!(world.now, anyverbs_wire::limits::CM_WAIT);
}

#[test]
fn a_dreq_needs_the_right_ids_qp_and_sender() {
    let mut world = World::new();
    world.listen();
    let (client, server) = world.establish(1, 2);
    world.disconnect(CLIENT, client);
    let dreq = intercept(&mut world);
    let unknown = Dropped::UnknownConnection;
    for (at, reason) in [(24, unknown), (28, unknown), (32, Dropped::WrongQpn)] {
        let mut wrong = dreq.clone();
        wrong.payload[at] ^= 1;
        assert_eq!(world.deliver(&wrong), Err(reason));
    }
    let address = Address { local: ip("192.0.2.1").into(), ..dreq.address };
    assert_eq!(world.deliver(&Transmit { address, ..dreq.clone() }), Err(unknown));
    world.expect_no_event(SERVER);
    world.deliver(&dreq).unwrap();
    world.expect(SERVER, server, EventKind::Disconnected(None));
}

#[test]
fn another_host_cannot_make_a_connection_stale_by_naming_its_qp() {
    let mut world = World::new();
    world.listen();
    world.establish(1, 2);
    let mut req = world.sent[0].1.clone();
    req.address.local = ip("192.0.2.1").into();
    req.payload[24] ^= 1;
    assert_eq!(world.deliver(&req), Err(Dropped::Rejected(RejectReason::BAD_GID)));
    world.expect_no_event(CLIENT);
}

#[test]
fn communication_ids_follow_the_seed_and_not_each_other() {
    let ids = |seed| {
        let mut world = World::seeded(seed);
        for qpn in 0..32 {
            world.dial(qpn);
        }
        let id = |sent: Transmit| match message(&sent.payload) {
            Message::Req(req) => req.sender.0,
            other => panic!("{other:?}"),
        };
        std::iter::from_fn(|| world.hosts[CLIENT].poll_transmit()).map(id).collect::<Vec<_>>()
    };
    assert_eq!(ids(1), ids(1));
    assert_ne!(ids(1), ids(2));
    let changed: u32 = ids(1).windows(2).map(|pair| (pair[0] ^ pair[1]).count_ones()).sum();
    assert!((14..=18).contains(&(changed / 31)), "{changed} bits changed");
}

#[test]
fn other_agents_share_qp1_and_see_nothing_of_the_connection_manager() {
    let mut world = World::new();
    let layer = world.hosts[SERVER].mad_layer();
    let taken = layer.register(Registration::new(Class::CONNECTION, 2, &[Method::SEND]));
    assert_eq!(taken, Err(Refused::MethodsTaken));
    let agent = layer.register(Registration::new(Class::PERFORMANCE, 1, &[Method::GET])).unwrap();
    world.listen();
    let (_, server) = world.offer_and_accept(1, 2);
    world.destroy(SERVER, server);
    let payload = Mad::new(Class::PERFORMANCE, 1, Method::GET, 0x12).encode();
    assert_eq!(world.hosts[SERVER].mad_layer().poll_event(), None);
    world.deliver(&Transmit { payload, ..world.sent[0].1.clone() }).unwrap();
    assert_eq!(world.hosts[SERVER].mad_layer().poll_event().unwrap().0, agent);
}

proptest! {
    /// Earlier messages come again, as other kinds and damaged, among calls in any order.
    #[test]
    fn no_sequence_of_calls_and_messages_panics_or_leaks(
        steps in prop::collection::vec((0..12u8, any::<usize>(), any::<u8>()), 0..120),
    ) {
        let mut world = World::new();
        world.listen();
        world.listen_as(QpType::Ud, SERVICE, 0);
        world.establish(0, 0);
        for (action, pick, byte) in steps {
            let (now, host, id) = (world.now, pick % 2, Id(u32::from(byte % 8)));
            let mut old = world.sent[pick % world.sent.len()].1.clone();
            let params = offer(u32::from(byte % 3));
            let cm = &mut world.hosts[host];
            match action {
                0 => _ = world.dial_as(QpType::Rc, CLIENT_IP, SERVICE, &params),
                1 => _ = world.dial_as(QpType::Ud, CLIENT_IP, SERVICE, &params),
                2..=4 => _ = cm.accept(now, id, (host == SERVER).then_some(&params)),
                5 => _ = cm.reject(now, id, RejectReason::APPLICATION, &[]),
                6 => _ = cm.disconnect(now, id),
                7 => _ = cm.destroy(now, id),
                8 => world.wait(ms(u64::from(byte).pow(2))),
                _ => {
                    match action {
                        9 => old.payload[17] = 0x10 + byte % 9,
                        10 => old.payload[pick / 256 % 256] = byte,
                        _ => {}
                    }
                    // Damage to the header would draw an answer that is no connection message.
                    old.payload[3] = Method::SEND.0;
                    _ = world.deliver(&old);
                }
            }
            world.settle();
        }
        world.finish();
    }
}
