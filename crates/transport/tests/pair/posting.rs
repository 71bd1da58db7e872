//! Requests that leave as they are posted, and the receive that a message holds.

use anyverbs_transport::*;
use anyverbs_wire::{AtomicOp, Lkey, Rkey, Trailer};

use crate::rig::*;

fn request<'a>(operation: Operation, data: Data<'a>, flags: SendFlags) -> Request<'a> {
    Request { id: 1, operation, data, destination: Destination::Peer, flags }
}

fn post_and_send(end: &mut End, link: &mut Outbox, sges: &[Sge]) -> Posted {
    let request = request(SEND, Data::Registered(sges), SendFlags::SIGNALED);
    end.qp.post_and_send(&request, &mut end.host, link)
}

#[test]
fn a_request_that_leaves_at_once_has_the_frame_that_it_would_have_had_later() {
    let (word, mtu, halves) = ([sge(8, 8)], [sge(0, 1024)], [sge(0, 4), sge(64, 4)]);
    let requests = [
        (SEND, Data::Registered(&mtu), Posted::InFlight),
        (Operation::Send(Trailer::Immediate(5)), Data::Inline(b"inline"), Posted::InFlight),
        (Operation::Write(remote(0), Some(6)), Data::Registered(&word), Posted::InFlight),
        (Operation::Read(remote(0)), Data::Registered(&word), Posted::InFlight),
        (
            Operation::Atomic(remote(0), AtomicOp::FetchAdd(1)),
            Data::Registered(&word),
            Posted::InFlight,
        ),
        (Operation::Invalidate(Rkey(9)), Data::Registered(&[]), Posted::Queued),
        (SEND, Data::Registered(&halves), Posted::Queued),
        (SEND, Data::Registered(&[]), Posted::Queued),
    ];
    let [mut now, mut later] = [(); 2].map(|()| (Pair::new(QpType::Rc).a, RING));
    for flags in [SendFlags::SIGNALED | SendFlags::SOLICITED, SendFlags::empty()] {
        for (operation, data, posted) in requests {
            let request = request(operation, data, flags);
            assert_eq!(now.0.qp.post_and_send(&request, &mut now.0.host, &mut now.1), posted);
            assert!(posted != Posted::InFlight || (now.0.qp.is_timed() && !now.0.qp.has_output()));
            later.0.qp.post_send(&request, &mut later.0.host).unwrap();
            for (end, link) in [&mut now, &mut later] {
                end.qp.transmit(&mut end.host, link).unwrap();
            }
        }
    }
    assert_eq!((now.1.frames.len(), now.0.qp.query()), (14, later.0.qp.query()));
    assert!(now.1.frames == later.1.frames && now.0.host.invalidated == [Rkey(9); 2]);
}

#[test]
fn any_other_request_is_left_to_the_caller_and_changes_nothing() {
    type Preparation = fn(&mut Pair);
    let preparations: [(QpType, usize, Preparation); 7] = [
        (QpType::Rc, 1025, |_| {}),
        (QpType::Uc, 8, |_| {}),
        (QpType::Rc, 8, |pair| pair.a.move_to(State::Sqd).unwrap()),
        (QpType::Rc, 8, |pair| pair.a.move_to(State::Error).unwrap()),
        (QpType::Rc, 8, |pair| pair.a.post(0, SEND, &[])),
        (QpType::Rc, 8, |pair| {
            (0..CAPACITY.sends).for_each(|_| pair.a.post(0, SEND, &[]));
            pair.a.sends(RING);
        }),
        (QpType::Rc, 8, |pair| {
            pair.a.post(0, SEND, &[]);
            pair.run_for(4 * LATENCY);
            assert!(pair.a.qp.waiting().is_some_and(|it| it.rnr));
        }),
    ];
    for (index, (qp_type, length, prepare)) in preparations.into_iter().enumerate() {
        let (mut pair, mut link) = (Pair::new(qp_type), RING);
        prepare(&mut pair);
        let before = format!("{:?}", pair.a.qp);
        assert_eq!(post_and_send(&mut pair.a, &mut link, &[sge(0, length)]), Posted::No, "{index}");
        assert!(link.frames.is_empty() && format!("{:?}", pair.a.qp) == before, "{index}");
    }
}

#[test]
fn a_request_that_cannot_leave_at_once_is_sent_or_failed_by_the_next_transmit() {
    let (mut pair, mut full) = (Pair::new(QpType::Rc), Outbox { room: 0, ..RING });
    pair.b.post_receive(2, &[sge(0, 8)]);
    assert_eq!(post_and_send(&mut pair.a, &mut full, &[sge(64, 8)]), Posted::Queued);
    pair.run();
    let unregistered = Sge { key: Lkey(KEY + 1), ..sge(0, 8) };
    assert_eq!(post_and_send(&mut pair.a, &mut { RING }, &[unregistered]), Posted::Queued);
    pair.run();
    let failures = Vec::from_iter(pair.a.host.completions.iter().map(|it| it.failure));
    assert_eq!(failures, [None, Some(Failure::LocalMemory(Denial::Key))]);
    assert_eq!(pair.b.host.word(0), pair.a.host.word(64));
}

#[test]
fn a_fenced_request_does_not_leave_at_once_behind_a_read() {
    let (mut end, mut link, word) = (Pair::new(QpType::Rc).a, RING, [sge(0, 8)]);
    let posted = [SEND, Operation::Read(remote(0)), SEND].map(|operation| {
        let request = request(operation, Data::Registered(&word), SendFlags::FENCE);
        end.qp.post_and_send(&request, &mut end.host, &mut link)
    });
    assert_eq!(posted, [Posted::InFlight, Posted::InFlight, Posted::Queued]);
    assert!(end.sends(RING).is_empty());
}

#[test]
fn a_receive_keeps_its_entry_until_it_completes_and_is_flushed_first() {
    let mut pair = Pair::new(QpType::Rc);
    (0..CAPACITY.receives).for_each(|id| pair.b.post_receive(id.into(), &[sge(0, 4096)]));
    pair.lose(|sent, nth| sent.from_a && nth > 0);
    pair.a.post(0, SEND, &[sge(0, 4096)]);
    pair.run_for(4 * LATENCY);
    assert_eq!(pair.b.qp.query().rq_psn, psn(1));
    assert_eq!(pair.b.qp.post_receive(0, &[], &mut pair.b.host), Err(PostError::Full));
    pair.b.move_to(State::Error).unwrap();
    let flushed = (0..CAPACITY.receives).map(|id| (id.into(), Some(Status::Flushed)));
    assert_eq!(pair.b.host.outcomes(), Vec::from_iter(flushed));
}

#[test]
fn a_completion_from_before_a_reset_frees_no_entry_of_a_later_request() {
    let mut pair = Pair::new(QpType::Rc);
    (0..CAPACITY.sends).for_each(|_| pair.a.post(0, SEND, &[]));
    pair.a.qp.free_sends_late(3);
    let refused = pair.a.try_post(0, SEND, Data::Registered(&[]), SendFlags::SIGNALED);
    assert_eq!(refused, Err(PostError::Full));
}

#[test]
fn a_lone_ack_leaves_at_once_unless_a_response_is_due_before_it() {
    for reads in [0, 1] {
        let (mut pair, mut link) = (Pair::new(QpType::Rc), RING);
        (0..reads).for_each(|_| pair.a.post(0, Operation::Read(remote(0)), &[sge(0, 8)]));
        pair.a.post(1, SEND, &[]);
        pair.b.post_receive(2, &[sge(0, 8)]);
        let mut headers = pair.a.sends(RING);
        let send =
            Packet { header: headers.pop().unwrap(), payload: &[], unit: u32::MAX, grh: None };
        headers.into_iter().for_each(|read| pair.b.take(read, &[]).unwrap());
        assert!(pair.b.qp.try_receive(&send, &mut pair.b.host));
        assert!(!pair.b.qp.try_receive(&send, &mut pair.b.host), "a duplicate is not predicted");
        assert_eq!(pair.b.qp.send_lone_ack(&mut link), reads == 0);
        assert_eq!((link.frames.len(), pair.b.sends(RING).len()), (1 - reads, 2 * reads));
    }
}
