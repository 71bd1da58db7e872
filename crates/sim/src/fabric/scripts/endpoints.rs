//! Several endpoints in one process, and the failure of the device as a whole.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_device::engine::platform::EventSink;
use anyverbs_device::{CqSpec, Error, EventKind, QpId};
use anyverbs_transport::{Failure, QpType, State};

use super::testbed::*;

fn with_cores(link: Link, cores: usize) -> Testbed {
    Testbed::pair_with(link, 0, Options { extra_cores: cores - 1, ..Options::default() })
}

fn endpoint(qp: Qp) -> u32 {
    qp.id.0 >> 16
}

#[test]
fn a_qp_goes_where_its_queues_are_in_use_or_else_to_the_least_used_endpoint() {
    let bed = with_cores(Link::Shm, 3);
    let qps = [(); 4].map(|()| bed.qp(0, QpType::Rc));
    assert_eq!(qps.map(endpoint), [0, 1, 2, 0]);
    let srq = bed.create_srq(0, &bed.srq_spec(0)).ok();
    let first_user = bed.create_qp(qps[2].cq, |it| it.srq = srq).unwrap();
    let second_user = bed.create_qp(qps[0].cq, |it| it.srq = srq).unwrap();
    assert_eq!([first_user, second_user].map(endpoint), [2, 2]);
    let in_domain = |id| endpoint(bed.create_qp(bed.cq(0), |it| it.thread_domain = id).unwrap());
    assert_eq!([Some(qps[2].id), Some(QpId(3 << 16))].map(in_domain), [2, 1]);

    // A queue that is no longer in use follows its next QP.
    [first_user, second_user, qps[2]].into_iter().for_each(|qp| bed.destroy(qp));
    let moved = bed.create_qp(qps[2].cq, |it| (it.srq, it.thread_domain) = (srq, Some(qps[0].id)));
    assert_eq!(endpoint(moved.unwrap()), 0);
}

#[test]
fn a_cq_keeps_its_arming_when_it_moves_and_leaves_no_trace_when_it_is_destroyed() {
    let mut bed = with_cores(Link::Shm, 2);
    bed.qp(0, QpType::Rc);
    for _ in 0..2 {
        let cq = bed.cq(0);
        bed.endpoints(0).arm_cq(cq.id, false).unwrap();
        let ends @ [_, b] =
            bed.connect([bed.qp(1, QpType::Rc), bed.create_qp(cq, |_| {}).unwrap()]);
        bed.stream(ends, 0..1, 8);
        bed.run(SOON);
        assert_eq!((endpoint(b), bed.hosts[0].channel.take()), (1, vec![cq.token]));
        bed.destroy(b);
        bed.call(0, cq.id, |it| it.destroy_cq(cq.id)).unwrap();
    }
}

#[test]
fn a_completion_for_another_endpoints_cq_raises_its_event_within_the_call() {
    let mut bed = with_cores(Link::Shm, 3);
    let qps = [(); 3].map(|()| bed.qp(0, QpType::Rc));
    for (own, other) in [(0, 1), (0, 2), (2, 0), (1, 2)] {
        let cq = qps[other].cq;
        let qp = bed.create_qp(qps[own].cq, |it| it.receive_cq = Some(cq.id)).unwrap();
        bed.connect([qp, bed.qp(1, QpType::Rc)]);
        bed.receive(qp, 0, &bed.zeros(0, 8));
        bed.endpoints(0).arm_cq(cq.id, false).unwrap();
        bed.move_to(qp, State::Error);
        assert_eq!(bed.hosts[0].channel.take(), [cq.token]);
    }
}

#[test]
fn one_thread_that_polls_one_cq_makes_progress_on_all_endpoints() {
    let mut bed = with_cores(Link::Shm, 3);
    let qps = [(); 3].map(|()| bed.qp(0, QpType::Rc));
    let buffer = bed.zeros(0, 8);
    bed.hosts[0].is_stopped = true;
    for (own, other) in (0..3).flat_map(|own| [(own, (own + 1) % 3), (own, (own + 2) % 3)]) {
        let ends = [own, other].map(|index| bed.create_qp(qps[index].cq, |_| {}).unwrap());
        let [a, _] = bed.connect(ends);
        bed.post(a, 0, buffer.write(), &buffer);
        assert_eq!([(); 2].map(|()| bed.successes(a.cq)).concat(), [0]);
    }
}

#[test]
fn a_call_from_within_a_call_is_refused_and_does_not_wait() {
    let bed = with_cores(Link::Shm, 2);
    let [own, other] = [(); 2].map(|()| bed.qp(0, QpType::Rc));
    bed.with_first(0, |it| {
        assert_refused!(bed.try_poll(own.cq), Error::Reentered);
        assert_refused!(bed.call(0, other.id, |_| Ok(())), Error::Reentered);
        assert_refused!(bed.endpoints(0).call_all(|_| Ok(())), Error::Reentered);
        assert_eq!(bed.successes(other.cq), [0; 0]);
        let _common = it.snapshot().resources.common().lock();
        assert_refused!(bed.try_poll(other.cq), Error::Reentered);
    });
}

#[test]
fn a_device_that_fails_flushes_every_qp_says_so_once_and_only_lets_objects_be_destroyed() {
    let causes: [fn(&Testbed); 3] = [
        |bed| bed.fail(0),
        |bed| bed.endpoints(0).fail_after_panic(),
        |bed| {
            let panic = || bed.endpoints(0).call_all::<()>(|_| resume_unwind(Box::new(())));
            assert!(catch_unwind(AssertUnwindSafe(panic)).is_err());
        },
    ];
    for (link, fail) in LINKS.into_iter().flat_map(|link| causes.map(|it| (link, it))) {
        let mut bed = with_cores(link, 3);
        let (qps, spare) = ([(); 2].map(|()| bed.pair(QpType::Rc)[0]), bed.cq(0));
        qps.iter().for_each(|&qp| bed.receive(qp, 7, &bed.zeros(0, 8)));
        assert!(!bed.with_first(0, |it| it.has_failed()));
        fail(&bed);
        assert_eq!(bed.os(0).is_closed, link == Link::Udp);
        assert_eq!(qps.map(|qp| bed.outcomes(qp.cq)), [[(7, Some(Failure::Flushed))]; 2]);
        fail(&bed);
        assert_eq!(bed.events(0), [(EventKind::DeviceFatal, 0)]);

        assert!(bed.with_first(0, |it| it.has_failed()));
        assert_refused!(bed.create_qp(spare, |_| {}), Error::Fatal);
        assert_refused!(bed.call(0, FIRST, |it| it.alloc_pd(bed.hosts[0].context)), Error::Fatal);
        for qp in qps {
            assert_eq!(bed.outcomes(qp.cq), []);
            bed.move_to(qp, State::Reset);
            assert_refused!(bed.modify(qp, bed.steps(qp.kind, [0, 1], qp.number)[0]), Error::Fatal);
            bed.destroy(qp);
        }
    }
}

#[test]
fn a_panic_in_a_flush_fails_every_poll_and_wakes_every_waiter() {
    #[derive(Debug, Default)]
    struct PanicsOnce(AtomicBool);

    impl EventSink<u64> for PanicsOnce {
        fn push(&self, _: u64) {
            if !self.0.swap(true, Relaxed) {
                resume_unwind(Box::new(()));
            }
        }

        fn withdraw(&self, _: &dyn Fn(&u64) -> bool) {}
    }

    let mut bed = with_cores(Link::Shm, 1);
    let spec = CqSpec { channel: Some(Arc::new(PanicsOnce::default())), ..bed.cq_spec(0, 8) };
    let (qp, other) = (bed.create_qp(bed.create_cq(0, spec).unwrap(), |_| {}).unwrap(), bed.cq(0));
    bed.connect([qp, bed.qp(1, QpType::Rc)]);
    bed.receive(qp, 0, &bed.zeros(0, 8));
    bed.endpoints(0).arm_cq(qp.cq.id, false).unwrap();
    bed.endpoints(0).fail_after_panic();
    assert_eq!(bed.hosts[0].channel.take(), [other.token]);
    assert_refused!(bed.try_poll(other), Error::Overrun);
}

#[test]
fn a_stream_into_one_endpoint_does_not_hold_up_the_timers_of_another() {
    let mut bed = with_cores(Link::Shm, 2);
    let [[_, streams], [waits, late]] = [(); 2].map(|()| bed.pair(QpType::Rc));
    let buffers = [0, 1].map(|host| bed.zeros(host, 8));
    bed.post(waits, 0, SEND, &buffers[0]);
    bed.run(micros(100));
    bed.receive(late, 0, &buffers[1]);
    for id in 0..200 {
        bed.post(streams, id, buffers[0].write(), &buffers[1]);
        bed.run(micros(10));
    }
    assert_eq!(bed.waiting(late.cq), 1);
}

#[test]
fn a_cq_with_a_high_id_keeps_its_qps_on_the_first_endpoint() {
    let mut bed = with_cores(Link::Shm, 2);
    bed.qp(0, QpType::Rc);
    (0..4096).for_each(|_| assert!(bed.create_cq(0, bed.cq_spec(0, 1)).is_ok()));
    let ends @ [a, _] = bed.pair(QpType::Rc);
    bed.stream(ends, 0..1, 8);
    bed.run(SOON);
    assert_eq!((endpoint(a), bed.successes(a.cq)), (0, vec![0]));

    let unknown = QpId(1 << 16);
    assert_refused!(bed.call(0, unknown, |it| it.query_qp(unknown)), Error::Unknown(_));
    let queried = bed.endpoints(0).call_all(|all| all.get(unknown).query_qp(unknown));
    assert_refused!(queried, Error::Unknown(_));
}
