//! Making a connection over a link that works.

use anyverbs_wire::{Mtu, Qpn};

use super::world::*;
use crate::*;

#[test]
fn each_end_sees_the_others_offer_and_gets_matching_qp_attributes() {
    let mut world = World::new();
    world.listen();
    let asked = Params {
        private_data: b"hello".to_vec(),
        responder_resources: 2,
        initiator_depth: 3,
        flow_control: true,
        retry_count: 200,
        rnr_retry_count: 4,
        srq: true,
        ..offer(100)
    };
    let client = world.dial_as(QpType::Rc, CLIENT_IP, SERVICE, &asked);
    let (server, seen) = world.request();
    let private_data = padded(b"hello", 56);
    let swapped = Params { responder_resources: 3, initiator_depth: 2, retry_count: 7, ..asked };
    assert_eq!(seen, Params { private_data, ..swapped });

    let private_data = vec![9; 196];
    let granted = Params { private_data, responder_resources: 1, rnr_retry_count: 5, ..offer(200) };
    world.hosts[SERVER].accept(world.now, server, Some(&granted)).unwrap();
    let seen = world.response(CLIENT, client);
    assert_eq!(seen, Params { responder_resources: 0, initiator_depth: 1, ..granted });
    world.expect_no_event(SERVER);
    world.confirm(client);
    world.expect(SERVER, server, EventKind::Established);
    world.expect_no_event(CLIENT);

    let ends = [(CLIENT, client), (SERVER, server)];
    let ask = |state| ends.map(|(host, id)| world.hosts[host].qp_attributes(id, state).unwrap());
    let (init, rtr, rts) = (ask(QpState::Init), ask(QpState::Rtr), ask(QpState::Rts));
    assert_eq!(init.map(|a| a.access.unwrap()), [RemoteAccess::Write, RemoteAccess::All]);
    assert_eq!(rtr.map(|a| a.dest_qpn.unwrap().get()), [200, 100]);
    assert_eq!(rtr.map(|a| a.rq_psn), [rts[SERVER].sq_psn, rts[CLIENT].sq_psn]);
    assert_eq!(rtr.map(|a| a.responder_resources.unwrap()), [0, 1]);
    assert_eq!(rts.map(|a| a.initiator_depth.unwrap()), [1, 0]);
    assert_eq!(rts.map(|a| (a.retry_count.unwrap(), a.rnr_retry_count.unwrap())), [(7, 5), (7, 4)]);

    let [here, there] = ends.map(|(host, id)| world.hosts[host].query(id).unwrap());
    assert_eq!((here.source, here.dest), (there.dest, there.source));
    let path = here.path.unwrap();
    assert_eq!(there.path, Some(Path { source: path.dest, dest: path.source, ..path }));
    assert_eq!((world.now, world.sent.len()), (ms(0), 3));
    world.finish();
}

#[test]
fn one_host_connects_to_itself_through_loopback_in_both_families() {
    for (source, dest) in [("127.0.0.1", "127.0.0.1:1"), ("::1", "[::1]:1"), ("::1", "[::]:1")] {
        let mut world = World::new();
        world.listen_as(QpType::Rc, "[::]:1", 0);
        let client = world.dial_as(QpType::Rc, source, dest, &offer(1));
        let (server, _) = world.request();
        assert_eq!(world.hosts[SERVER].query(server).unwrap().source, Some((ip(source), 1).into()));
        world.accept(server, 2);
        world.response(SERVER, client);
        world.hosts[SERVER].accept(world.now, client, None).unwrap();
        world.expect(SERVER, server, EventKind::Established);
        world.hosts[SERVER].destroy_owner(world.now, CLIENT_OWNER);
        world.expect(SERVER, server, EventKind::Disconnected(None));
        world.finish();
    }
}

#[test]
fn tos_and_ack_timeout_reach_both_qps() {
    let mut world = World::new();
    world.listen();
    let cm = &mut world.hosts[CLIENT];
    let client = cm.create(CLIENT_OWNER, PortSpace::Tcp, QpType::Rc).unwrap();
    cm.set_option(client, IdOption::Tos(0x68)).unwrap();
    cm.set_option(client, IdOption::AckTimeout(Timeout::saturating(17))).unwrap();
    cm.resolve_address(client, socket("10.77.0.2:0"), socket(SERVICE), Mtu::B4096).unwrap();
    cm.resolve_route(client).unwrap();
    cm.connect(ms(0), client, &offer(1)).unwrap();
    let (server, _) = world.request();
    world.accept(server, 2);
    world.settle();
    for (host, id) in [(CLIENT, client), (SERVER, server)] {
        let path = world.hosts[host].qp_attributes(id, QpState::Rtr).unwrap().path.unwrap();
        let timeout = world.hosts[host].qp_attributes(id, QpState::Rts).unwrap().ack_timeout;
        assert_eq!((path.traffic_class, path.mtu, timeout.unwrap().code()), (0x68, Mtu::B4096, 17));
    }
}

#[test]
fn uc_and_xrc_get_only_the_attributes_that_their_qps_take() {
    // Whether there are: responder resources, a retry count, an ACK timeout.
    let cases = [
        (QpType::Uc, QpType::Uc, [[false, false, false]; 2]),
        (QpType::XrcSend, QpType::XrcReceive, [[false, true, true], [true, false, true]]),
    ];
    for (connector, acceptor, expected) in cases {
        let mut world = World::new();
        world.listen_as(acceptor, SERVICE, 0);
        let client = world.dial_as(connector, CLIENT_IP, SERVICE, &offer(1));
        let (server, _) = world.request();
        world.accept(server, 2);
        assert_eq!(world.response(CLIENT, client).qpn, Qpn::new(2));
        let present = [(CLIENT, client), (SERVER, server)].map(|(host, id)| {
            let rtr = world.hosts[host].qp_attributes(id, QpState::Rtr).unwrap();
            let rts = world.hosts[host].qp_attributes(id, QpState::Rts).unwrap();
            [
                rtr.responder_resources.is_some(),
                rts.retry_count.is_some(),
                rts.ack_timeout.is_some(),
            ]
        });
        assert_eq!(present, expected, "{connector:?}");
    }
}

#[test]
fn oversize_private_data_is_refused_and_the_call_can_be_made_again() {
    let mut world = World::new();
    world.listen();
    let sized = |length| Params { private_data: vec![1; length], ..offer(1) };
    let too_much = |room| Err(Refused::PrivateData { length: room + 1, room });
    let client = world.resolve(QpType::Rc, CLIENT_IP, SERVICE);
    assert_eq!(world.hosts[CLIENT].connect(ms(0), client, &sized(57)), too_much(56));
    world.hosts[CLIENT].connect(ms(0), client, &sized(56)).unwrap();
    let (server, _) = world.request();

    let (cm, reason) = (&mut world.hosts[SERVER], RejectReason::APPLICATION);
    assert_eq!(cm.accept(ms(0), server, Some(&sized(197))), too_much(196));
    assert_eq!(cm.reject(ms(0), server, reason, &[1; 149]), too_much(148));
    cm.reject(ms(0), server, reason, b"busy").unwrap();
    let event = EventKind::Rejected { reason, private_data: padded(b"busy", 148) };
    assert_eq!((event.code(), event.status()), (8, 28));
    world.expect(CLIENT, client, event);
    assert_eq!(too_much(0).unwrap_err().errno(), libc::EINVAL);
    world.finish();
}

#[test]
fn calls_out_of_order_are_refused() {
    let mut world = World::new();
    let listener = world.listen();
    let (now, wrong) = (ms(0), Err(Refused::WrongState));
    let cm = &mut world.hosts[SERVER];
    let idle = cm.create(SERVER_OWNER, PortSpace::Tcp, QpType::Rc).unwrap();
    for id in [idle, listener] {
        assert_eq!(cm.resolve_route(id), wrong);
        assert_eq!(cm.connect(now, id, &offer(1)), wrong);
        assert_eq!(cm.accept(now, id, None), wrong);
        assert_eq!(cm.disconnect(now, id), wrong);
    }
    assert_eq!(cm.qp_attributes(idle, QpState::Init).err(), wrong.err());
    assert_eq!(cm.listen(listener, 1, Vec::new()), wrong);
    assert_eq!(cm.destroy(now, Id(999)), Err(Refused::UnknownId));
    assert_eq!(cm.create(0, PortSpace::Udp, QpType::Rc), Err(Refused::QpType));

    let client = world.dial(1);
    let (server, _) = world.request();
    let [here, there] = &mut world.hosts;
    assert_eq!(here.qp_attributes(client, QpState::Rtr).err(), wrong.err());
    assert_eq!(here.connect(now, client, &offer(1)), wrong);
    assert_eq!(here.accept(now, client, None), wrong);
    assert_eq!(there.accept(now, server, None), wrong);
    assert_eq!(there.notify_established(server), wrong);
    let stale = RejectReason::STALE;
    assert_eq!(there.reject(now, server, stale, &[]), Err(Refused::Reason(stale)));
    world.finish();
}

#[test]
fn a_destination_with_no_route_fails_at_once() {
    let mut world = World::new();
    let client = world.dial_as(QpType::Rc, CLIENT_IP, "192.0.2.1:1", &offer(1));
    world.expect(CLIENT, client, EventKind::Unreachable(Failure::NoRoute));
    assert_eq!(world.now, ms(0));
    world.finish();
}

#[test]
fn many_connections_cost_no_more_each_than_a_few() {
    let time_for = |count: u32| {
        let mut world = World::new();
        world.listen();
        let start = std::time::Instant::now();
        let all: Vec<_> = (0..count).map(|qpn| world.establish(qpn, qpn)).collect();
        assert_eq!(world.hosts[CLIENT].resource_counts().connections, all.len());
        world.finish();
        start.elapsed() / count
    };
    // The best of several runs, since other work on the machine only ever adds time.
    let few = (0..3).map(|_| time_for(250)).min().unwrap();
    assert!((0..3).any(|_| time_for(8000) < 4 * few), "{few:?} each for a few");
}
