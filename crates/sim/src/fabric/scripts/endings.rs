//! What was delivered or acknowledged counts, however soon a QP stops or its process ends.

use std::sync::atomic::Ordering::SeqCst;

use anyverbs_control::stats_page::ACK_RECORDS;
use anyverbs_control::{EndpointId, PendingAck, ToDaemon};
use anyverbs_device::Impairment;
use anyverbs_device::engine::links::tap::TapOptions;
use anyverbs_transport::{Failure, Operation, QpType, State};
use anyverbs_wire::AtomicOp;

use super::testbed::*;
use crate::fabric::platform::slot_of;

/// Has the second host's program poll a message over UDP, so that its ACK waits for a reply.
fn delay_an_ack(bed: &mut Testbed) -> [Qp; 2] {
    let ends = bed.pair(QpType::Rc);
    bed.hosts[1].is_stopped = true;
    bed.stream(ends, 0..1, 8);
    assert_eq!(bed.busy_poll(ends[1].cq), [0]);
    bed.run(micros(100));
    assert_eq!(bed.waiting(ends[0].cq), 0);
    ends
}

fn recorded_acks(bed: &Testbed, host: usize) -> usize {
    PendingAck::take(bed.stats_page(), slot_of(host), |_| true).count()
}

#[test]
fn a_message_that_was_polled_is_acknowledged_whatever_its_receiver_does_next() {
    let endings: [fn(&mut Testbed, Qp); 7] = [
        |bed, _| bed.kill(1),
        |bed, qp| bed.destroy(qp),
        |bed, qp| bed.move_to(qp, State::Error),
        |bed, qp| bed.move_to(qp, State::Reset),
        |bed, _| bed.with_first(1, |it| it.leave()),
        |bed, _| bed.with_first(1, |it| it.send_delayed_acks()),
        |bed, _| bed.fail(1),
    ];
    for (index, end) in endings.into_iter().enumerate() {
        let mut bed = Testbed::new(Link::Udp, 2);
        let [a, b] = delay_an_ack(&mut bed);
        end(&mut bed, b);
        bed.run(micros(100));
        assert_eq!(bed.waiting(a.cq), 1, "ending {index}");
        assert_eq!(bed.successes(a.cq), [0]);
    }
}

#[test]
fn the_daemon_is_asked_once_to_watch_for_acks_and_again_if_it_had_no_room() {
    let mut bed = Testbed::new(Link::Udp, 2);
    for (is_daemon_full, told) in [(true, 0), (false, 1), (false, 1)] {
        bed.os(1).is_daemon_full = is_daemon_full;
        delay_an_ack(&mut bed);
        assert_eq!(bed.os(1).told, vec![ToDaemon::WatchAcks; told]);
        bed.hosts[1].is_stopped = false;
    }
}

#[test]
fn more_qps_than_there_are_records_are_acknowledged_and_leave_no_record() {
    for link in LINKS {
        let options = Options { has_large_socket: true, ..Options::default() };
        let mut bed = Testbed::with(link, vec![options; 2]);
        let pairs = [(); ACK_RECORDS + 8].map(|()| bed.pair(QpType::Rc));
        let (target, source) = (bed.zeros(1, 8), bed.zeros(0, 8));
        pairs.iter().for_each(|&[a, _]| bed.post(a, 0, target.write(), &source));
        bed.run(SOON);
        assert!(pairs.iter().all(|[a, _]| bed.successes(a.cq) == [0]));
        assert_eq!(recorded_acks(&bed, 1), 0);
        assert_eq!(bed.os(1).told.contains(&ToDaemon::WatchAcks), link == Link::Udp);
        if link == Link::Shm {
            continue;
        }
        bed.hosts[1].is_stopped = true;
        bed.os(1).sends.clear();
        pairs.iter().for_each(|&ends| bed.stream(ends, 1..2, 8));
        bed.run(micros(100));
        bed.with_first(1, |it| it.drive(Some(0)));
        assert!(pairs.iter().all(|[_, b]| bed.waiting(b.cq) == 1));
        let acknowledged: usize = bed.os(1).sends.iter().map(|&(_, packets)| packets).sum();
        assert_eq!(acknowledged, pairs.len() - ACK_RECORDS);
        bed.kill(1);
        bed.run(micros(500));
        assert!(pairs.iter().all(|[a, _]| bed.successes(a.cq) == [1]));
    }
}

#[test]
fn an_ack_that_leaves_with_a_reply_erases_only_its_own_record() {
    for (sends_the_rest, left) in [(false, 2), (true, 0)] {
        let mut bed = Testbed::new(Link::Udp, 2);
        let pairs @ [_, [a, b], _] = [(); 3].map(|()| bed.pair(QpType::Rc));
        bed.hosts[1].is_stopped = true;
        pairs.iter().for_each(|&ends| bed.stream(ends, 0..1, 8));
        bed.run(micros(100));
        bed.with_first(1, |it| it.drive(Some(0)));
        bed.stream([b, a], 0..1, 8);
        if sends_the_rest {
            bed.with_first(1, |it| it.send_delayed_acks());
        }
        assert_eq!(recorded_acks(&bed, 1), left);
    }
}

#[test]
fn atomics_and_a_write_whose_responses_find_no_room_are_all_answered_for_a_dead_process() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ([a, _], target, local) = (bed.pair(QpType::Rc), bed.zeros(1, 16), bed.zeros(0, 24));
    bed.os(1).send_error = Some(rustix::io::Errno::AGAIN);
    let write = target.part(8, 8).write();
    bed.post(a, 0, write, &local.part(0, 8));
    bed.run(micros(200));
    for id in [1, 2] {
        bed.post(
            a,
            id,
            Operation::Atomic(target.remote(), AtomicOp::FetchAdd(3)),
            &local.part(8 * id, 8),
        );
    }
    bed.post(a, 3, write, &local.part(0, 8));
    bed.run(micros(200));
    assert_eq!(bed.waiting(a.cq), 0);
    bed.kill(1);
    bed.run(micros(500));
    assert_eq!((bed.successes(a.cq), local.bytes()[16]), (vec![0, 1, 2, 3], 3));
}

/// Has the second host execute a SEND on each of two QPs, and record their ACKs but not send them.
fn record_local_acks() -> (Testbed, [[Qp; 2]; 2]) {
    let tap = TapOptions {
        impairment: Impairment { drop: 1.0, ..Impairment::default() },
        ..TapOptions::default()
    };
    let receiver = Options { tap: Some(tap), ..Options::default() };
    let sender = Options { extra_cores: 1, ..Options::default() };
    let mut bed = Testbed::with(Link::Shm, vec![sender, receiver]);
    let pairs = [(); 2].map(|()| bed.pair(QpType::Rc));
    pairs.iter().for_each(|&ends| bed.stream(ends, 0..1, 8));
    bed.run(micros(100));
    // A call of the engine is not cut short here, so the script leaves what a death within a pass would.
    let records = bed.stats_page().ack_records(EndpointId::new(slot_of(1), 0).position());
    for (record, [_, b]) in records.iter().zip(pairs) {
        bed.with_first(1, |it| {
            let qp = it.snapshot().qps.find(b.id).unwrap().qp();
            PendingAck::prepare(record, qp, qp.next_acknowledgement()).commit();
        });
    }
    (bed, pairs)
}

#[test]
fn a_local_peer_reads_the_ack_that_a_dead_process_has_recorded() {
    let (mut bed, pairs) = record_local_acks();
    bed.kill(1);
    bed.run(SOON);
    assert_eq!(pairs.map(|[a, _]| bed.successes(a.cq)), [[0]; 2]);
}

#[test]
fn a_local_peer_reads_the_ack_that_a_stopped_process_has_recorded_when_its_timer_expires() {
    let (mut bed, pairs) = record_local_acks();
    bed.hosts[1].is_stopped = true;
    bed.run(micros(1_000_000));
    assert_eq!(pairs.map(|[a, _]| bed.successes(a.cq)), [[0]; 2]);
}

#[test]
fn a_qp_that_stops_first_takes_in_the_acks_that_have_arrived() {
    for link in LINKS {
        let mut bed = Testbed::new(link, 2);
        let ends @ [a, _] = bed.pair(QpType::Rc);
        bed.hosts[0].is_stopped = true;
        bed.stream(ends, 0..3, 8);
        bed.run(SOON);
        assert_eq!(bed.waiting(a.cq), 0);
        bed.move_to(a, State::Error);
        assert_eq!(bed.successes(a.cq), [0, 1, 2]);
    }
}

#[test]
fn all_that_a_dead_peer_has_left_in_its_ring_arrives_even_if_it_was_not_announced() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let quiet = bed.connect([bed.qp(2, QpType::Rc), bed.qp(1, QpType::Rc)]);
    let ends @ [_, b] = bed.pair(QpType::Uc);
    // Each wake-up takes the quiet rings a step out of the active set.
    for id in 0..5 {
        bed.stream(quiet, id..id + 1, 8);
        bed.run(SOON);
    }
    bed.hosts[1].is_stopped = true;
    bed.stream(ends, 0..500, 8);
    let announced = bed.stats_page().ready_set(slot_of(1).index()).swap(0, SeqCst);
    assert_ne!(announced, 0);
    bed.kill(0);
    bed.run(SOON);
    bed.hosts[1].is_stopped = false;
    bed.run(SOON);
    assert_eq!(bed.successes(b.cq), Vec::from_iter(0..500));
}

#[test]
fn output_counts_as_unsent_while_it_waits_for_a_channel_a_socket_or_a_receiver() {
    type Hold = fn(&mut Testbed, bool);
    let causes: [(Link, Hold); 3] = [
        (Link::Shm, |bed, holds| bed.is_daemon_stopped = holds),
        (Link::Udp, |bed, holds| bed.os(0).send_error = holds.then_some(rustix::io::Errno::AGAIN)),
        (Link::Udp, |bed, holds| bed.hosts[1].is_stopped = holds),
    ];
    for (link, hold) in causes {
        let mut bed = Testbed::new(link, 2);
        hold(&mut bed, true);
        let [ends, idle] = [(); 2].map(|()| bed.pair(QpType::Uc));
        let unsent = |bed: &Testbed| {
            bed.with_first(0, |it| {
                let of = [ends, idle].map(|[a, _]| it.has_unsent_output_of(a.id));
                [it.has_unsent_output(), of[0], of[1]]
            })
        };
        assert_eq!(unsent(&bed), [false; 3]);
        bed.stream(ends, 0..100, 1024);
        bed.run(SOON);
        assert_eq!(unsent(&bed), [true, true, false]);
        hold(&mut bed, false);
        bed.run(SOON);
        assert_eq!(unsent(&bed), [false; 3]);
        assert_eq!(bed.successes(ends[1].cq), Vec::from_iter(0..100));
    }
}

#[test]
fn a_request_that_waits_for_company_leaves_before_its_process_does() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let [a, b] = bed.pair(QpType::Uc);
    bed.receive(b, 0, &bed.zeros(1, 8));
    bed.post_expecting_more(a);
    assert_eq!(bed.os(0).sends, []);
    bed.with_first(0, |it| it.leave());
    assert_eq!(bed.hosts[0].seen.take(), [Seen::Exiting]);
    bed.kill(0);
    bed.run(SOON);
    assert_eq!(bed.successes(b.cq), [0]);
}

#[test]
fn a_peer_hears_of_a_channel_that_cannot_be_mapped_once_the_daemon_has_room() {
    let mut bed = Testbed::new(Link::Shm, 2);
    (bed.is_daemon_stopped, bed.os(1).cannot_map) = (true, true);
    let ends @ [a, _] = bed.pair(QpType::Rc);
    bed.stream(ends, 0..1, 8);
    (bed.is_daemon_stopped, bed.os(1).is_daemon_full) = (false, true);
    bed.run(SOON);
    assert_eq!((bed.hosts[1].seen.take(), bed.waiting(a.cq)), (vec![Seen::LinkFailed], 0));
    bed.os(1).is_daemon_full = false;
    bed.run(SOON);
    assert_eq!(bed.outcomes(a.cq), [(0, Some(Failure::PeerGone))]);
    assert_eq!(bed.os(1).told[1..], [ToDaemon::Unlink(slot_of(0))]);

    bed.os(1).cannot_map = false;
    let ends = bed.pair(QpType::Rc);
    bed.stream(ends, 0..1, 8);
    bed.run(SOON);
    assert_eq!(bed.successes(ends[0].cq), [0]);
}

#[test]
fn a_qp_reads_no_ack_that_a_stopped_process_has_recorded_for_another() {
    let (mut bed, pairs) = record_local_acks();
    PendingAck::erase(&bed.stats_page().ack_records(EndpointId::new(slot_of(1), 0).position())[0]);
    bed.hosts[1].is_stopped = true;
    bed.run(millis(1000));
    assert_eq!(pairs.map(|[a, _]| bed.waiting(a.cq)), [0, 1]);
}

#[test]
fn an_ack_stays_recorded_while_it_waits_for_room_in_the_socket() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let [a, _] = delay_an_ack(&mut bed);
    bed.os(1).send_error = Some(rustix::io::Errno::AGAIN);
    bed.with_first(1, |it| it.send_delayed_acks());
    bed.kill(1);
    bed.run(micros(100));
    assert_eq!(bed.successes(a.cq), [0]);
}

#[test]
fn a_request_leaves_within_its_call_while_another_qps_ack_is_delayed() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let [c, d] = bed.pair(QpType::Uc);
    let buffers = [0, 1].map(|host| bed.zeros(host, 8));
    (0..2).for_each(|id| bed.receive(c, id, &buffers[0]));
    assert_eq!(bed.execute(d, SEND, &buffers[1]), None);
    delay_an_ack(&mut bed);
    bed.post(d, 0, SEND, &buffers[1]);
    bed.run(micros(100));
    assert_eq!(bed.waiting(c.cq), 2);
}
