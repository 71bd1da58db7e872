//! The records of responses that wait, when records are freed out of order or none is left.

use anyverbs_control::stats_page::ACK_RECORDS;
use anyverbs_transport::{Failure, Operation, QpType, State};
use anyverbs_wire::AtomicOp;

use super::testbed::*;

fn add_one(to: &Buffer) -> Operation {
    Operation::Atomic(to.remote(), AtomicOp::FetchAdd(1))
}

/// Stops the first host, and fills the ring that the second host's responses to it would take.
fn fill_ring(bed: &mut Testbed) {
    let [a, b] = bed.pair(QpType::Uc);
    bed.hosts[0].is_stopped = true;
    bed.stream([b, a], 0..1500, 8);
}

#[test]
fn a_dead_process_answers_a_qps_atomics_in_order_though_an_earlier_record_came_free() {
    // The order of the channels decides whose request takes the first record.
    for hosts in [[0, 2], [2, 0]] {
        let mut bed = Testbed::new(Link::Shm, 3);
        let mut qps = hosts.map(|host| bed.connect([host, 1].map(|it| bed.qp(it, QpType::Rc)))[0]);
        qps.sort_by_key(|qp| qp.host);
        let ([a, other], target, local) = (qps, bed.zeros(1, 8), bed.zeros(0, 16));
        fill_ring(&mut bed);
        bed.post(other, 0, add_one(&bed.zeros(1, 8)), &bed.zeros(2, 8));
        for id in 0..2 {
            bed.post(a, id, add_one(&target), &local.part(8 * id, 8));
            bed.run(micros(100));
        }
        bed.kill(1);
        bed.hosts[0].is_stopped = false;
        bed.run(SOON);
        assert_eq!(bed.successes(a.cq), [0, 1]);
        assert_eq!(local.bytes(), [0, 1].map(u64::to_ne_bytes).concat());
    }
}

#[test]
fn a_response_for_which_no_record_is_left_is_not_held_back_by_chaos() {
    let mut bed = Testbed::pair_with(Link::Shm, 1, Options::chaos(0));
    let (cqs, buffers) = ([0, 1].map(|host| bed.cq(host)), [0, 1].map(|host| bed.zeros(host, 8)));
    let connect = |_| bed.connect(cqs.map(|cq| bed.create_qp(cq, |_| {}).unwrap()))[0];
    let qps = Vec::from_iter((0..3 * ACK_RECORDS).map(connect));
    for &qp in &qps {
        bed.post(qp, 0, add_one(&buffers[1]), &buffers[0]);
        bed.with_first(1, |it| it.drive(None));
    }
    bed.kill(1);
    bed.run(SOON);
    assert_eq!(bed.successes(cqs[0]).len(), qps.len());
}

#[test]
fn a_failure_is_reported_within_its_call_while_a_response_waits() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let [[a, _], [_, stopped]] = [(); 2].map(|()| bed.pair(QpType::Rc));
    bed.move_to(stopped, State::Error);
    fill_ring(&mut bed);
    let target = bed.zeros(1, 8);
    bed.post(a, 0, add_one(&target), &bed.zeros(0, 8));
    bed.run(SOON);
    bed.receive(stopped, 0, &target);
    assert_eq!(bed.hosts[1].seen.take(), [Seen::Failed(Failure::Flushed, None, false)]);
}
