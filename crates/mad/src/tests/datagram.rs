//! Finding a UD QP with SIDR.

use anyverbs_wire::Qpn;

use super::world::*;
use crate::format::Message;
use crate::*;

fn look_up(world: &mut World) -> Id {
    let params = Params { private_data: b"who".to_vec(), ..Params::default() };
    world.dial_as(QpType::Ud, CLIENT_IP, SERVICE, &params)
}

#[test]
fn a_sidr_req_finds_the_qp_and_asks_the_program_once_though_the_answer_is_lost() {
    let mut world = World::new();
    world.listen_as(QpType::Ud, SERVICE, 0);
    let client = look_up(&mut world);
    let (server, params) = world.request();
    assert_eq!(params.private_data, padded(b"who", 180));
    let attributes = world.hosts[SERVER].qp_attributes(server, QpState::Init).unwrap();
    assert_eq!((attributes.qkey, attributes.access), (Some(0x0123_4567), None));

    world.wait(ms(500));
    world.lose = |m| matches!(m, Message::SidrRep(_));
    let answer = Params { private_data: b"me".to_vec(), ..offer(7) };
    world.hosts[SERVER].accept(world.now, server, Some(&answer)).unwrap();
    world.destroy(SERVER, server);
    world.wait(ms(500));
    world.lose = |_| false;

    let path = world.hosts[CLIENT].query(client).unwrap().path.unwrap();
    let (qpn, qkey, private_data) = (Qpn::new(7), DATAGRAM_QKEY, padded(b"me", 136));
    world.expect(CLIENT, client, EventKind::DatagramResolved { qpn, qkey, path, private_data });
    world.expect_no_event(SERVER);
    world.finish();
}

#[test]
fn a_failed_sidr_req_is_unreachable_with_a_status_that_says_why() {
    let mut world = World::new();
    let outcome = |world: &mut World| {
        let kind = world.event(CLIENT).kind;
        (kind.code(), kind.status())
    };
    look_up(&mut world);
    assert_eq!(outcome(&mut world), (7, 1));

    world.listen_as(QpType::Ud, SERVICE, 0);
    look_up(&mut world);
    let (server, _) = world.request();
    world.destroy(SERVER, server);
    assert_eq!(outcome(&mut world), (7, 2));

    world.lose = |_| true;
    look_up(&mut world);
    assert_eq!(outcome(&mut world), (7, -libc::ETIMEDOUT));
    world.finish();
}

#[test]
fn a_sidr_req_holds_180_bytes_of_private_data() {
    let mut world = World::new();
    let id = world.resolve(QpType::Ud, CLIENT_IP, SERVICE);
    let params = Params { private_data: vec![1; 181], ..Params::default() };
    let outcome = world.hosts[CLIENT].connect(world.now, id, &params);
    assert_eq!(outcome, Err(Refused::PrivateData { length: 181, room: 180 }));
    world.finish();
}
