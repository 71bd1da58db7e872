//! UC and UD.

use anyverbs_transport::*;
use anyverbs_wire::{Body, Header, Position, Psn, Qpn, Service, Trailer};

use crate::rig::*;

#[test]
fn uc_loses_the_message_with_the_gap_and_gives_its_receive_to_the_next() {
    let mut pair = Pair::new(QpType::Uc);
    pair.lose(|_, nth| nth == 1);
    pair.b.post_receive(7, &[sge(0, 4000)]);
    pair.a.post(1, SEND, &[sge(0, 4000)]);
    pair.a.post(2, SEND, &[sge(8000, 3000)]);
    pair.run();
    assert_eq!(pair.a.host.outcomes(), [(1, None), (2, None)]);
    assert_eq!(
        (pair.b.host.outcomes(), pair.b.host.completions[0].length),
        (vec![(7, None)], 3000)
    );
    assert_eq!(pair.a.host.memory[8000..11000], pair.b.host.memory[..3000]);
    assert!(pair.sent_by(false).is_empty());
}

#[test]
fn uc_drops_a_forbidden_write_and_carries_on() {
    let mut pair = Pair::new(QpType::Uc);
    let before = pair.b.host.memory.clone();
    pair.a.post(1, Operation::Write(remote(SIZE - 2000), None), &[sge(0, 3000)]);
    pair.a.post(2, Operation::Write(remote(0), None), &[sge(0, 3000)]);
    pair.run();
    assert_eq!(pair.b.host.memory[..3000], pair.a.host.memory[..3000]);
    assert!(pair.b.host.memory[3000..] == before[3000..]);
}

#[test]
fn a_datagram_arrives_behind_its_routing_header_with_its_sender() {
    let mut pair = Pair::new(QpType::Ud);
    pair.b.post_receive(7, &[sge(0, 40), sge(100, 1024)]);
    pair.a.post(1, SEND, &[sge(0, 1024)]);
    pair.run();
    let received = pair.b.host.completions[0];
    assert_eq!((received.length, received.sender.unwrap().qp), (1064, Qpn::new(1)));
    assert_eq!(pair.a.host.memory[..1024], pair.b.host.memory[100..1124]);
}

#[test]
fn a_datagram_needs_the_qkey_and_a_receive_with_room() {
    let mut pair = Pair::new(QpType::Ud);
    let header = |qkey| {
        let send = Body::Send(Position::ONLY, Trailer::None);
        Header::new(Service::Ud { qkey, source: Qpn::new(1) }, send, Qpn::new(2), Psn::new(0))
    };
    assert_eq!(pair.b.take(header(QKEY), &[0; 8]), Err(Discard::NoReceive));
    pair.b.post_receive(7, &[sge(0, 47)]);
    assert_eq!(pair.b.take(header(QKEY + 1), &[0; 8]), Err(Discard::WrongQkey));
    assert_eq!(pair.b.take(header(QKEY), &[0; 8]), Err(Discard::Refused));
    assert_eq!((pair.b.host.outcomes(), pair.b.qp.state()), (vec![], State::Rts));
    assert_eq!(pair.b.take(header(QKEY), &[0; 7]), Ok(()));
    assert_eq!(pair.b.host.outcomes(), [(7, None)]);
}

#[test]
fn uc_drops_a_message_that_is_too_long_and_gives_its_receive_to_the_next() {
    let mut pair = Pair::new(QpType::Uc);
    pair.b.post_receive(7, &[sge(0, 3000)]);
    pair.a.post(1, SEND, &[sge(0, 5000)]);
    pair.a.post(2, SEND, &[sge(8000, 3000)]);
    pair.run();
    assert_eq!((pair.b.host.outcomes(), pair.b.qp.state()), (vec![(7, None)], State::Rts));
    assert_eq!(pair.a.host.memory[8000..11000], pair.b.host.memory[..3000]);
}

#[test]
fn a_failed_datagram_stops_only_the_send_queue_until_it_is_restarted() {
    let mut pair = Pair::new(QpType::Ud);
    pair.a.post(1, SEND, &[sge(0, 1025)]);
    pair.a.post(2, SEND, &[sge(0, 8)]);
    pair.run();
    assert_eq!(pair.a.qp.state(), State::Sqe);
    pair.a.move_to(State::Rts).unwrap();
    pair.a.post(3, SEND, &[sge(0, 8)]);
    pair.run();
    assert_eq!(
        pair.a.host.outcomes(),
        [(1, Some(Status::LocalLength)), (2, Some(Status::Flushed)), (3, None)]
    );
}

#[test]
fn a_bad_receive_stops_an_unreliable_qp() {
    let bad = Sge { key: anyverbs_wire::Lkey(1), ..sge(0, 100) };
    for kind in [QpType::Uc, QpType::Ud] {
        let mut pair = Pair::new(kind);
        pair.b.post_receive(7, &[bad]);
        pair.a.post(1, SEND, &[sge(0, 8)]);
        pair.run();
        assert_eq!(
            (pair.b.host.outcomes(), pair.b.qp.state()),
            (vec![(7, Some(Status::LocalProtection))], State::Error)
        );
    }
}

#[test]
fn a_datagram_carries_the_qkey_that_it_is_given_unless_that_has_its_top_bit_set() {
    let (mut end, route) = (Pair::new(QpType::Ud).a, Route::default());
    for (qkey, sent) in [(5, 5), (1 << 31 | 5, QKEY)] {
        let destination = Destination::Datagram { route: &route, qp: Qpn::new(9), qkey };
        let (data, flags) = (Data::Inline(&[]), SendFlags::empty());
        let request = Request { id: 1, operation: SEND, data, destination, flags };
        end.qp.post_send(&request, &mut end.host).unwrap();
        let header = end.sends(WIRE)[0];
        assert_eq!(header.service, Service::Ud { qkey: sent, source: Qpn::new(1) });
        assert_eq!(header.dest, Qpn::new(9));
    }
}
