//! Completions and events that come late.

use anyverbs_device::EventKind;
use anyverbs_transport::{Denial, Failure, QpType, State};

use super::*;

/// Flushes so many receives, and arms their CQ before that.
fn flush_receives(bed: &Testbed, qp: Qp, count: u64) {
    let buffer = bed.zeros(qp.host, 8);
    (0..count).for_each(|id| bed.receive(qp, id, &buffer));
    bed.endpoints(qp.host).arm_cq(qp.cq.id, false).unwrap();
    assert!(bed.with_first(qp.host, |it| it.fail_qp(qp.number)));
}

#[test]
fn completions_come_late_and_in_order_to_a_program_that_sleeps() {
    let is_late = on_each_seed(Link::Shm, 0, |bed| {
        let [a, _] = bed.pair(QpType::Rc);
        flush_receives(bed, a, 3);
        let is_late = bed.waiting(a.cq) < 3;
        assert!(bed.run_until(|bed| bed.waiting(a.cq) == 3) <= MAX_DELAY);
        assert_eq!(bed.outcomes(a.cq), [0, 1, 2].map(|id| (id, Some(Failure::Flushed))));
        is_late
    });
    assert_sometimes(&is_late);
}

#[test]
fn the_error_that_stops_a_qp_comes_before_the_flushes_of_both_its_queues() {
    on_each_seed(Link::Shm, 0, |bed| {
        let ([a, _], buffer) = (bed.pair(QpType::Rc), bed.zeros(0, 8));
        bed.receive(a, 1, &buffer);
        bed.post(a, 0, SEND, &buffer.unregistered());
        bed.run(SOON);
        let failures = [Failure::LocalMemory(Denial::Key), Failure::Flushed].map(Some);
        assert_eq!(bed.outcomes(a.cq), Vec::from_iter((0..).zip(failures)));
    });
}

#[test]
fn a_send_can_complete_before_an_earlier_receive_of_its_qp() {
    let overtakes = on_each_seed(Link::Shm, 1, |bed| {
        let ends @ [_, b] = bed.pair(QpType::Uc);
        bed.stream(ends, 0..1, 8);
        bed.with_first(1, |it| it.drive(None));
        bed.post(b, 1, SEND, &bed.zeros(1, 8));
        bed.run(SOON);
        bed.successes(b.cq) == [1, 0]
    });
    assert_sometimes(&overtakes);
}

#[test]
fn a_completion_event_follows_its_completion_within_a_bounded_time() {
    let is_late = on_each_seed(Link::Shm, 0, |bed| {
        let [a, _] = bed.pair(QpType::Rc);
        flush_receives(bed, a, 1);
        bed.run_until(|bed| bed.waiting(a.cq) == 1 || !bed.hosts[0].channel.take().is_empty());
        assert_eq!(bed.waiting(a.cq), 1);
        let delay = bed.run_until(|bed| bed.hosts[0].channel.take() == [a.cq.token]);
        assert!(delay <= MAX_DELAY);
        !delay.is_zero()
    });
    assert_sometimes(&is_late);
}

#[test]
fn last_wqe_reached_follows_the_last_completion_of_its_qp() {
    on_each_seed(Link::Shm, 1, |bed| {
        let srq = bed.create_srq(1, &bed.srq_spec(1)).unwrap();
        let receiver = bed.create_qp(bed.cq(1), |it| it.srq = Some(srq)).unwrap();
        let ends @ [_, b] = bed.connect([bed.qp(0, QpType::Rc), receiver]);
        let buffers = [0, 1].map(|host| bed.zeros(host, 8));
        (0..500).for_each(|id| bed.receive_shared(1, srq, id, &buffers[1]));
        (0..500).for_each(|id| bed.send(ends, id, &buffers[0]));
        bed.move_to(b, State::Error);
        bed.run_until(|bed| bed.events(1) == [(EventKind::LastReceive, b.token)]);
        assert_eq!(bed.waiting(b.cq), 500);
    });
}

#[test]
fn an_object_that_is_destroyed_takes_only_its_own_late_completions_and_events_along() {
    on_each_seed(Link::Shm, 0, |bed| {
        let [gone, stays] = [(); 2].map(|()| bed.pair(QpType::Rc)[0]);
        [gone, stays].into_iter().for_each(|qp| flush_receives(bed, qp, 1));
        bed.destroy(gone);
        bed.call(0, gone.cq.id, |it| it.destroy_cq(gone.cq.id)).unwrap();
        let heir = bed.cq(0);
        assert_eq!(heir.id, gone.cq.id);
        bed.run(SOON);
        assert_eq!([heir, stays.cq].map(|cq| bed.waiting(cq)), [0, 1]);
        assert_eq!(bed.events(0), [(EventKind::QpFatal, stays.token)]);
        assert_eq!(bed.hosts[0].channel.take(), [stays.cq.token]);
    });
}

#[test]
fn a_device_that_fails_delays_nothing_since_its_thread_may_have_ended() {
    on_each_seed(Link::Shm, 0, |bed| {
        let srq = bed.create_srq(0, &bed.srq_spec(0)).ok();
        let shares = bed.create_qp(bed.cq(0), |it| it.srq = srq).unwrap();
        bed.connect([shares, bed.qp(1, QpType::Rc)]);
        let [before, after] = [(); 2].map(|()| bed.pair(QpType::Rc)[0]);
        flush_receives(bed, before, 3);
        bed.receive(after, 0, &bed.zeros(0, 8));
        bed.fail(0);
        assert_eq!([before, after].map(|qp| bed.waiting(qp.cq)), [3, 1]);
        assert_eq!(bed.hosts[0].channel.take(), [before.cq.token]);
        let of_qps = [(EventKind::QpFatal, before.token), (EventKind::LastReceive, shares.token)];
        assert_eq!(bed.events(0), [&of_qps[..], &[(EventKind::DeviceFatal, 0)]].concat());
    });
}

#[test]
fn a_thread_that_arms_is_sometimes_held_up_unless_a_completion_has_come() {
    let is_held_up = on_each_seed(Link::Shm, 0, |bed| {
        let [a, _] = bed.pair(QpType::Rc);
        let arm = |bed: &Testbed| {
            bed.endpoints(0).arm_cq(a.cq.id, false).unwrap();
            std::mem::take(&mut bed.os(0).slept)
        };
        let slept = arm(bed);
        assert!(slept.is_zero() || (millis(1)..MAX_DELAY).contains(&slept), "{slept:?}");
        bed.post(a, 0, SEND, &bed.zeros(0, 8).unregistered());
        bed.run(2 * SOON);
        assert_eq!(bed.hosts[0].channel.take(), [a.cq.token]);
        assert!((0..20).all(|_| arm(bed).is_zero()));
        !slept.is_zero()
    });
    assert_sometimes(&is_held_up);
}
