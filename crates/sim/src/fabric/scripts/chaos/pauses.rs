//! Requests and responses that wait before they leave.

use anyverbs_control::Traffic;
use anyverbs_transport::{QpType, State};

use super::*;
use crate::world::pattern;

#[test]
fn no_delay_fails_or_reorders_a_qps_requests_or_outlasts_its_work() {
    for (link, seed) in LINKS.into_iter().flat_map(|it| (0..SEEDS).map(move |seed| (it, seed))) {
        let mut bed = Testbed::with(link, vec![Options::chaos(seed); 2]);
        let [a, b] = bed.pair(QpType::Rc);
        let from = bed.buffer(0, &pattern(seed, 5000));
        let [written, received, read] = [1, 1, 0].map(|host| bed.zeros(host, 5000));
        bed.receive(b, 1, &received);
        bed.post(a, 0, written.write(), &from);
        bed.post(a, 1, SEND, &from);
        bed.post(a, 2, written.read(), &read);
        bed.run(4 * MAX_DELAY);
        assert_eq!(bed.waiting(a.cq), 3);
        assert_eq!((bed.successes(a.cq), bed.successes(b.cq)), (vec![0, 1, 2], vec![1]));
        assert!([written, received, read].iter().all(|it| it.bytes() == from.bytes()));
        assert_eq!(bed.traffic(0, Traffic::Retries), 0);
        bed.run(LONG);
        assert!(bed.is_at_rest());
    }
}

#[test]
fn a_request_waits_for_a_bounded_time_and_its_buffer_is_read_only_then() {
    for link in LINKS {
        let is_read_late = on_each_seed(link, 0, |bed| {
            let ([a, _], source, target) =
                (bed.pair(QpType::Uc), bed.buffer(0, &[1]), bed.zeros(1, 1));
            bed.post(a, 0, target.write(), &source);
            source.region.write(0, &[2]).unwrap();
            assert!(bed.run_until(|_| target.bytes() != [0]) <= MAX_DELAY);
            target.bytes() == [2]
        });
        assert_sometimes(&is_read_late);
    }
}

#[test]
fn a_response_waits_for_a_bounded_time_and_a_read_is_executed_only_then() {
    for link in LINKS {
        let is_executed_late = on_each_seed(link, 1, |bed| {
            let ([a, _], remote, local) =
                (bed.pair(QpType::Rc), bed.buffer(1, &[1]), bed.zeros(0, 1));
            bed.post(a, 0, remote.read(), &local);
            bed.run(micros(30));
            remote.region.write(0, &[2]).unwrap();
            assert!(bed.run_until(|bed| bed.waiting(a.cq) == 1) <= MAX_DELAY);
            local.bytes() == [2]
        });
        assert_sometimes(&is_executed_late);
    }
}

#[test]
fn either_end_of_a_connection_overtakes_the_other_though_they_have_one_seed() {
    let first = |seed| {
        let mut bed = Testbed::with(Link::Shm, vec![Options::chaos(seed); 2]);
        let (ends, targets) = (bed.pair(QpType::Uc), [1, 0].map(|host| bed.zeros(host, 1)));
        for (qp, target) in ends.into_iter().zip(&targets) {
            bed.post(qp, 0, target.write(), &bed.buffer(qp.host, &[1]));
        }
        bed.run_until(|_| targets.iter().any(|it| it.bytes() == [1]));
        bed.run(micros(20));
        targets.map(|it| it.bytes() == [1])
    };
    let firsts = Vec::from_iter((0..SEEDS).map(first));
    assert!(firsts.contains(&[true, false]) && firsts.contains(&[false, true]), "{firsts:?}");
}

#[test]
fn an_ack_that_waits_is_not_lost_with_its_qp_or_its_process() {
    let endings: [fn(&mut Testbed, Qp); 4] = [
        |bed, _| bed.kill(1),
        |bed, qp| bed.destroy(qp),
        |bed, qp| bed.move_to(qp, State::Reset),
        |bed, _| bed.with_first(1, |it| it.leave()),
    ];
    for (link, end) in LINKS.into_iter().flat_map(|link| endings.map(|it| (link, it))) {
        let has_waited = on_each_seed(link, 1, |bed| {
            let ends @ [a, b] = bed.pair(QpType::Rc);
            bed.stream(ends, 0..1, 8);
            bed.run(micros(30));
            let waits = bed.waiting(a.cq) == 0;
            bed.hosts[1].is_stopped = true;
            end(bed, b);
            bed.run(micros(100));
            assert_eq!(bed.successes(a.cq), [0]);
            waits
        });
        assert_sometimes(&has_waited);
    }
}

#[test]
fn a_packet_that_came_before_its_receive_finds_none() {
    for (options, received) in [(Options::default(), 1), (Options::chaos(0), 0)] {
        let mut bed = Testbed::pair_with(Link::Shm, 1, options);
        let ends @ [_, b] = bed.pair(QpType::Uc);
        bed.send(ends, 0, &bed.zeros(0, 8));
        bed.receive(b, 0, &bed.zeros(1, 8));
        bed.run(SOON);
        assert_eq!(bed.waiting(b.cq), received);
    }
}
