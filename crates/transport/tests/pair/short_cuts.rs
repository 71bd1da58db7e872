//! The ways around the usual path do what it would, or nothing.

use anyverbs_transport::*;
use anyverbs_wire::{Body, Header, Lkey, Position, Qpn, Reth, Rkey, Service, Trailer};

use crate::rig::*;

const WRITE: Operation = Operation::Write(Remote { address: BASE, key: Rkey(KEY) }, None);

fn request<'a>(operation: Operation, data: Data<'a>, flags: SendFlags) -> Request<'a> {
    Request { id: 1, operation, data, destination: Destination::Peer, flags }
}

/// Posts a request, and says whether the short cut sends it.
fn leaves_at_once(end: &mut End, request: &Request<'_>, outbox: &mut Outbox) -> bool {
    let before = outbox.frames.len();
    end.qp.post_send(request, &mut end.host).unwrap();
    end.qp.send_at_once(request, &end.host, outbox);
    outbox.frames.len() > before
}

#[test]
fn what_is_sent_at_once_is_what_would_be_sent_and_completes_alike() {
    let (full, word) = ([sge(0, 1024)], [sge(8, 8)]);
    let operations = [SEND, Operation::Send(Trailer::Immediate(5)), WRITE];
    for operation in operations.into_iter().chain([Operation::Write(remote(0), Some(5))]) {
        let (mut quick, mut usual) = (Pair::new(QpType::Rc), Pair::new(QpType::Rc));
        let (mut sent, mut wanted) = (RING, RING);
        for (data, flags) in [
            (Data::Registered(&full), SendFlags::SIGNALED),
            (Data::Registered(&word), SendFlags::SOLICITED),
            (Data::Registered(&[]), SendFlags::empty()),
            (Data::Inline(b"inline"), SendFlags::SIGNALED),
        ] {
            let request = request(operation, data, flags);
            assert!(leaves_at_once(&mut quick.a, &request, &mut sent));
            usual.a.qp.post_send(&request, &mut usual.a.host).unwrap();
            usual.a.qp.transmit(&mut usual.a.host, &mut wanted).unwrap();
        }
        assert_eq!(sent.frames, wanted.frames);
        assert!(!quick.a.qp.has_output());
        // The frames were never delivered, so it is the timer that sends them again.
        for pair in [&mut quick, &mut usual] {
            (0..4).for_each(|id| pair.b.post_receive(id, &full));
            pair.run();
        }
        assert_eq!(quick.a.host.completions, usual.a.host.completions);
        assert_eq!(quick.a.host.outcomes(), [(1, None); 2]);
    }
}

#[test]
fn nothing_is_sent_at_once_that_has_to_wait_or_needs_more() {
    let plain = request(SEND, Data::Inline(b"x"), SendFlags::empty());
    let fresh = || Pair::new(QpType::Rc).a;
    let (long, two, bad) = ([sge(0, 1025)], [sge(0, 1); 2], [Sge { key: Lkey(1), ..sge(0, 1) }]);
    for request in [
        Request { flags: SendFlags::FENCE, ..plain },
        Request { data: Data::Registered(&long), ..plain },
        Request { data: Data::Registered(&two), ..plain },
        Request { data: Data::Registered(&bad), ..plain },
        Request { operation: Operation::Read(remote(0)), data: Data::Registered(&[]), ..plain },
    ] {
        let (mut end, mut ring) = (fresh(), RING);
        assert!(!leaves_at_once(&mut end, &request, &mut ring), "{request:?}");
        assert!(!leaves_at_once(&mut end, &plain, &mut ring), "it overtakes {request:?}");
    }
    assert!(!leaves_at_once(&mut fresh(), &plain, &mut { WIRE }));
    assert!(!leaves_at_once(&mut Pair::new(QpType::Uc).a, &plain, &mut { RING }));
    let mut drained = fresh();
    drained.move_to(State::Sqd).unwrap();
    assert!(!leaves_at_once(&mut drained, &plain, &mut { RING }));
}

fn placing() -> Outbox {
    Outbox { placed: Some(Vec::new()), ..RING }
}

fn proven(kind: QpType) -> End {
    let mut pair = Pair::new(kind);
    pair.a.post(0, WRITE, &[]);
    pair.run();
    pair.a
}

#[test]
fn a_link_may_store_a_write_itself_which_then_takes_no_psn() {
    let (mut end, mut link) = (proven(QpType::Rc), placing());
    let write = request(WRITE, Data::Inline(b"bytes"), SendFlags::SIGNALED);
    assert!(!leaves_at_once(&mut end, &write, &mut link));
    end.qp.transmit(&mut end.host, &mut link).unwrap();
    let target = Reth { address: BASE, key: Rkey(KEY), length: 5 };
    assert_eq!((link.placed, link.frames), (Some(vec![(target, b"bytes".into())]), vec![]));
    assert_eq!((end.host.outcomes(), end.qp.query().sq_psn), (vec![(0, None), (1, None)], psn(1)));
}

#[test]
fn it_is_not_offered_one_that_is_unproven_unreliable_behind_another_or_with_immediate_data() {
    let mut behind = proven(QpType::Rc);
    behind.post(1, SEND, &[]);
    for (mut end, write) in [
        (Pair::new(QpType::Rc).a, WRITE),
        (proven(QpType::Uc), WRITE),
        (behind, WRITE),
        (proven(QpType::Rc), Operation::Write(remote(0), Some(1))),
    ] {
        end.post(2, write, &[sge(0, 8)]);
        assert!(matches!(end.sends(placing()).last().unwrap().body, Body::Write { .. }));
    }
}

#[test]
fn only_the_next_plain_send_is_received_directly_and_is_acknowledged() {
    let only = Body::Send(Position::ONLY, Trailer::None);
    let next = Header::new(Service::Rc, only, Qpn::new(2), psn(0));
    let directly = |end: &mut End, header, unit| {
        end.qp.receive_directly(&Packet { header, payload: &[0; 3000], unit, grh: None })
    };
    let mut end = Pair::new(QpType::Rc).b;
    for other in [
        Header { psn: psn(1), ..next },
        Header { pkey: 1, ..next },
        Header { service: Service::Uc, ..next },
        Header { body: Body::Send(Position::FIRST, Trailer::None), ..next },
        Header { body: Body::Send(Position::ONLY, Trailer::Immediate(1)), ..next },
    ] {
        assert!(!directly(&mut end, other, 1024), "{other:?}");
    }
    assert!(!directly(&mut end, next, 512) && !end.qp.has_output());
    assert!(directly(&mut end, next, 1024) && end.qp.has_only_an_ack());
    assert_eq!((end.sends(RING)[0].psn, end.qp.query().rq_psn), (psn(2), psn(3)));
    assert_eq!(end.host.completions, []);
}
