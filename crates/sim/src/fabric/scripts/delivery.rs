//! Frames from a ring: when their ACKs leave, and what becomes of those that header prediction leaves alone.

use anyverbs_control::Traffic;
use anyverbs_transport::{Discard, Failure, QpType, State};

use super::testbed::*;

/// Connected QPs that have had a message each way, and whose threads do not run.
fn polled_pair(bed: &mut Testbed) -> [Qp; 2] {
    let ends @ [a, b] = bed.pair(QpType::Rc);
    [ends, [b, a]].into_iter().for_each(|way| bed.stream(way, 0..1, 8));
    bed.run(SOON);
    assert_eq!(ends.map(|qp| bed.successes(qp.cq)), [[0, 0]; 2]);
    ends
}

#[test]
fn one_ack_answers_all_that_a_pass_brings_a_qp() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [a, b] = polled_pair(&mut bed);
    for count in [1, 2, 5, 1] {
        let counts = |bed: &Testbed| {
            [Traffic::ShmPacketsSent, Traffic::ShmPacketsReceived, Traffic::ShmBytesReceived]
                .map(|it| bed.traffic(1, it))
        };
        let [sent, received, bytes] = counts(&bed);
        bed.stream(ends, 0..count, 8);
        assert_eq!(bed.successes(b.cq), Vec::from_iter(0..count));
        assert_eq!(counts(&bed), [sent + 1, received + count, bytes + 8 * count]);
        assert_eq!(bed.successes(a.cq), Vec::from_iter(0..count));
        // After a stream, the ring is left alone for a moment.
        bed.run(SOON);
    }
}

#[test]
fn an_ack_does_not_overtake_the_response_to_an_earlier_read() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [a, b] = polled_pair(&mut bed);
    // The response takes several passes, so the SEND arrives alone while some of it is still to be sent.
    let (from, into) = (bed.buffer(1, &vec![7; 1 << 20]), bed.zeros(0, 1 << 20));
    bed.post(a, 0, from.read(), &into);
    assert_eq!(bed.successes(b.cq), [0; 0]);
    bed.stream(ends, 1..2, 8);
    assert_eq!(bed.successes(b.cq), [1]);
    bed.run(SOON);
    assert_eq!((bed.successes(a.cq), into.bytes()), (vec![0, 1], from.bytes()));
    assert_eq!(bed.dropped(0, Discard::OutOfSequence), 0);
}

#[test]
fn a_request_that_fails_its_first_try_is_refused_once() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let [a, b] = polled_pair(&mut bed);
    bed.receive(b, 1, &bed.zeros(1, 4));
    bed.receive(b, 2, &bed.zeros(1, 8));
    assert_eq!(bed.execute(a, SEND, &bed.zeros(0, 8)), Some(Failure::RefusedAsInvalid));
    let failures = [(1, Some(Failure::ReceiveTooShort)), (2, Some(Failure::Flushed))];
    assert_eq!((bed.outcomes(b.cq), bed.dropped(1, Discard::Refused)), (failures.into(), 1));
}

#[test]
fn a_qp_that_has_stopped_takes_neither_a_request_nor_an_ack() {
    let mut bed = Testbed::new(Link::Shm, 2);
    // A WRITE that asks for a grant would not be predicted.
    bed.hides_pids = true;
    let ends @ [a, b] = polled_pair(&mut bed);
    bed.stream(ends, 1..2, 8);
    bed.move_to(a, State::Error);
    assert_eq!(bed.successes(b.cq), [1]);
    let target = bed.zeros(0, 1);
    bed.post(b, 2, target.write(), &bed.buffer(1, &[9]));
    assert_eq!(bed.outcomes(a.cq), [(1, Some(Failure::Flushed))]);
    bed.run(SOON);
    assert_eq!((bed.dropped(0, Discard::WrongState), target.bytes()), (2, vec![0]));
}

#[test]
fn a_request_in_sequence_from_another_process_than_the_peers_is_dropped() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let ([_, b], stranger) = (bed.pair(QpType::Rc), bed.qp(2, QpType::Rc));
    bed.bring_up(stranger, b, |_| {});
    bed.stream([stranger, b], 0..1, 8);
    bed.run(SOON);
    assert_eq!((bed.successes(b.cq), bed.dropped(1, Discard::WrongSource)), (vec![], 1));
}
