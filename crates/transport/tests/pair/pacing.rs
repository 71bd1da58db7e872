//! How much is sent before an answer, and in what pieces.

use anyverbs_transport::*;
use anyverbs_wire::{Aeth, Body, Header, Mtu, Nak, Qpn, Service, Syndrome};

use crate::rig::*;

fn answer(end: &mut End, nth: u32, syndrome: Syndrome) {
    let body = Body::Ack(Aeth { syndrome, msn: 0 });
    end.take(Header::new(Service::Rc, body, Qpn::new(1), psn(nth)), &[]).unwrap();
}

fn writing(kind: QpType, mtu: Mtu) -> End {
    let mut end = Pair::with(kind, Attributes { mtu, ..attributes() }, attributes()).a;
    end.post(1, Operation::Write(remote(0), None), &[sge(0, SIZE)]);
    end
}

fn asking(packets: &[Header]) -> Vec<u32> {
    packets.iter().filter(|it| it.ack_request).map(|it| it.psn.since(psn(0))).collect()
}

#[test]
fn a_links_window_bounds_reliable_packets_and_small_ones_count_as_larger() {
    for (kind, mtu, packets) in [
        (QpType::Rc, Mtu::B4096, 32),
        (QpType::Rc, Mtu::B1024, 128),
        (QpType::Rc, Mtu::B256, 128),
        (QpType::Uc, Mtu::B1024, 1024),
    ] {
        let sent = writing(kind, mtu).sends(WIRE);
        assert_eq!(
            (sent.len(), asking(&sent).len()),
            (packets, 4 * usize::from(kind == QpType::Rc))
        );
    }
    let frames = writing(QpType::Rc, Mtu::B1024).sends(RING);
    assert_eq!((frames.len(), asking(&frames).len()), (128, 128));
}

#[test]
fn the_cnps_of_one_flight_shrink_the_window_once_and_nothing_is_resent() {
    let flights = |cnps| {
        let mut end = writing(QpType::Rc, Mtu::B1024);
        let mut sent = 0;
        [(); 3].map(|()| {
            let flight = end.sends(WIRE);
            assert_eq!(flight[0].psn, psn(sent));
            sent += flight.len() as u32;
            let cnp = Header::new(Service::Rc, Body::Cnp, Qpn::new(1), psn(0));
            (0..cnps).for_each(|_| end.take(cnp, &[]).unwrap());
            answer(&mut end, sent - 1, Syndrome::ACK);
            (1..cnps).for_each(|_| end.take(cnp, &[]).unwrap());
            flight.len()
        })
    };
    let [first, second, third] = flights(1);
    assert!(second < first * 3 / 4 && third < second * 3 / 4, "{first} {second} {third}");
    assert_eq!((flights(0), flights(5)), ([first; 3], [first, second, third]));
}

/// Posts one-packet WRITEs, with these flags.
fn post_writes(end: &mut End, flags: &[SendFlags]) {
    for &flags in flags {
        let write = Operation::Write(remote(0), None);
        end.try_post(0, write, Data::Registered(&[sge(0, 8)]), flags).unwrap();
    }
}

const SILENT: SendFlags = SendFlags::empty();

#[test]
fn of_a_batch_only_the_signalled_and_the_last_ask_for_an_ack_and_only_those_get_one() {
    let Pair { mut a, mut b, .. } = Pair::new(QpType::Rc);
    post_writes(&mut a, &[SILENT, SendFlags::SIGNALED, SILENT, SILENT, SILENT]);
    let sent = a.sends(WIRE);
    assert_eq!(asking(&sent), [1, 4]);
    for header in sent {
        b.take(header, &[0; 8]).unwrap();
        assert_eq!(b.sends(WIRE).len(), header.ack_request.into());
    }
}

#[test]
fn a_request_that_fails_or_is_held_leaves_none_before_it_unanswerable() {
    let mut end = Pair::new(QpType::Rc).a;
    post_writes(&mut end, &[SILENT]);
    end.post(1, Operation::Write(remote(0), None), &[sge(SIZE, 8)]);
    assert_eq!(asking(&end.sends(WIRE)), [0]);
    assert_eq!(end.sends(WIRE), []);

    // The link is full when the second has started, so that one still leaves during the drain.
    let mut end = Pair::new(QpType::Rc).a;
    post_writes(&mut end, &[SILENT; 3]);
    assert_eq!(asking(&end.sends(Outbox { room: 1, ..WIRE })), []);
    end.move_to(State::Sqd).unwrap();
    assert_eq!(asking(&end.sends(WIRE)), [1]);
}

#[test]
fn acks_are_asked_for_at_each_quarter_and_room_is_used_by_whole_frames() {
    let mut end = writing(QpType::Rc, Mtu::B1024);
    assert_eq!(asking(&end.sends(WIRE)), [31, 63, 95, 127]);
    answer(&mut end, 6, Syndrome::ACK);
    assert_eq!(end.sends(WIRE), []);
    answer(&mut end, 19, Syndrome::ACK);
    assert_eq!(end.sends(WIRE).len(), 16);
}

#[test]
fn after_a_loss_two_thirds_are_sent_again_and_every_frame_asks_for_an_ack() {
    let mut end = writing(QpType::Rc, Mtu::B1024);
    end.sends(WIRE);
    answer(&mut end, 0, Syndrome::Nak(Nak::Sequence));
    let again = end.sends(WIRE);
    assert_eq!((again.len(), asking(&again).len()), (80, 10));
}

#[test]
fn after_a_timeout_one_packet_asks_and_the_window_is_back_if_nothing_was_lost() {
    for (answered, then) in [(127, 128), (50, 48), (0, 2)] {
        let mut end = writing(QpType::Rc, Mtu::B1024);
        end.sends(WIRE);
        let due = end.qp.deadline(Default::default(), true).unwrap();
        assert!(!end.qp.tick(due / 2, |_| false, &mut end.host));
        assert!(end.qp.tick(due, |_| false, &mut end.host));
        assert_eq!(asking(&end.sends(WIRE)), [0]);
        answer(&mut end, answered, Syndrome::ACK);
        assert_eq!(end.sends(WIRE).len(), then);
    }
}

#[test]
fn the_next_resend_comes_sooner_after_a_loss_and_later_for_a_slow_peer() {
    // Of three packets, the first was sent again, and these are the answers.
    for (answers, micros) in [(&[0][..], 500), (&[2], 500), (&[1], 2000), (&[0, 0], 4000)] {
        let mut end = Pair::new(QpType::Rc).a;
        (0..3).for_each(|id| end.post(id, SEND, &[]));
        end.sends(WIRE);
        let due = end.qp.deadline(Default::default(), true).unwrap();
        assert_eq!(due.as_micros(), 1000);
        end.qp.tick(due, |_| false, &mut end.host);
        end.sends(WIRE);
        for &nth in answers {
            let ack = Body::Ack(Aeth { syndrome: Syndrome::ACK, msn: 0 });
            let _ = end.take(Header::new(Service::Rc, ack, Qpn::new(1), psn(nth)), &[]);
        }
        end.post(3, SEND, &[]);
        end.sends(WIRE);
        let next = end.qp.deadline(Default::default(), true).unwrap();
        assert_eq!(next.as_micros(), micros, "{answers:?}");
    }
}

#[test]
fn the_first_half_of_the_resends_come_early_and_the_rest_on_time() {
    let mut pair = Pair::new(QpType::Rc);
    pair.lose(|_, _| true);
    pair.a.post(1, SEND, &[]);
    pair.run();
    let times: Vec<_> = pair.log.iter().map(|sent| sent.time.as_millis()).collect();
    assert_eq!(times, [0, 1, 4, 16, 268, 335, 402, 469]);
}

#[test]
fn a_long_read_is_asked_for_in_pieces_only_where_the_link_drops() {
    for (link, lengths) in [(WIRE, &[1 << 16; 2][..]), (RING, &[300_000])] {
        let mut end = Pair::new(QpType::Rc).a;
        end.post(1, Operation::Read(remote(0)), &[sge(0, 300_000)]);
        let asked = end.sends(link).into_iter().map(|header| match header.body {
            Body::Read(reth) => reth.length,
            other => panic!("{other:?}"),
        });
        assert_eq!(asked.collect::<Vec<_>>(), lengths);
    }
}

#[test]
fn a_window_of_under_two_frames_is_filled_by_shorter_ones() {
    for (window, refill) in [(5, 3), (12, 3), (15, 3), (16, 0)] {
        let mut end = writing(QpType::Rc, Mtu::B1024);
        assert_eq!(end.sends(narrow(window << 10)).len(), window as usize);
        answer(&mut end, 2, Syndrome::ACK);
        assert_eq!(end.sends(narrow(window << 10)).len(), refill);
    }
}

#[test]
fn a_read_is_asked_for_again_only_to_the_end_of_its_piece() {
    let mut end = Pair::new(QpType::Rc).a;
    end.post(1, Operation::Read(remote(0)), &[sge(0, 300_000)]);
    end.sends(WIRE);
    for nth in (0..10).chain([11]) {
        let body = Body::ReadResponse(anyverbs_wire::Position::MIDDLE, Aeth::default());
        let _ = end.take(Header::new(Service::Rc, body, Qpn::new(1), psn(nth)), &[0; 1024]);
    }
    let again = end.sends(WIRE)[0];
    assert!(matches!(again.body, Body::Read(it) if it.length == 54 << 10), "{again:?}");
    assert_eq!(again.psn, psn(10));
}

#[test]
fn without_a_window_at_most_a_quarter_of_all_psns_are_in_flight() {
    const PACKETS: u32 = 32 * SIZE as u32 / 256;
    let (capacity, whole) = (QpCap { send_sges: 32, ..CAPACITY }, [sge(0, SIZE); 32]);
    let qp = Qp::new(Qpn::new(1), QpType::Rc, DOMAIN, &capacity, false, false, Mtu::B256);
    let mut end = End::of(qp);
    end.connect(2, &Attributes { mtu: Mtu::B256, max_rd_atomic: 16, ..attributes() });
    (0..16).for_each(|id| end.post(id, Operation::Write(remote(0), None), &whole));
    (16..32).for_each(|id| end.post(id, Operation::Read(remote(0)), &whole));
    end.post(32, SEND, &[]);
    assert_eq!(end.sends(RING).last().map(|it| it.psn), Some(psn((1 << 22) - PACKETS)));
    answer(&mut end, 0, Syndrome::ACK);
    assert_eq!(Vec::from_iter(end.sends(RING).iter().map(|it| it.psn)), [psn(1 << 22)]);
}

#[test]
fn a_narrow_window_shortens_any_frame_and_holds_up_only_a_reliable_sender() {
    let packets = |kind, room, window| {
        writing(kind, Mtu::B1024).sends(Outbox { room, ..narrow(window) }).len()
    };
    assert_eq!([QpType::Rc, QpType::Uc].map(|kind| packets(kind, 1, 2048)), [2, 2]);
    assert_eq!([QpType::Rc, QpType::Uc].map(|kind| packets(kind, 4, 2048)), [2, 8]);
    assert_eq!([512, 1 << 17].map(|window| packets(QpType::Uc, 1, window)), [1, 8]);
}
