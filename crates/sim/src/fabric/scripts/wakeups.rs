//! Wake-ups and timers that nothing else stands in for: the thread is at rest, or the usual deadline is far off.

use std::net::IpAddr;
use std::time::Duration;

use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_transport::{Failure, QpType, State};
use anyverbs_wire::Psn;

use super::testbed::*;

/// Fills the second host's budget with QPs that get no answer. `timeout` is theirs, and they do not retry.
fn use_up_budget(bed: &Testbed, timeout: u8) -> [Qp; 40] {
    [(); 40].map(|()| {
        let qp = bed.qp(0, QpType::Rc);
        bed.bring_up(qp, bed.qp(1, QpType::Rc), |[.., rts]| {
            (rts.timeout, rts.retry_cnt) = (Some(timeout), Some(0));
        });
        bed.post(qp, 0, SEND, &bed.zeros(0, 200_000));
        qp
    })
}

#[test]
fn a_qp_behind_others_with_a_long_timeout_is_sent_once_their_receiver_counts_as_silent() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends @ [a, _] = bed.pair(QpType::Rc);
    use_up_budget(&bed, 20);
    bed.stream(ends, 0..1, 8);
    bed.run(millis(250));
    // A QP that takes its first PSN has had no answer either.
    let [c, d] = [0, 1].map(|host| bed.qp(host, QpType::Rc));
    bed.bring_up(c, d, |[.., rts]| rts.sq_psn = Some(Psn::new(5)));
    bed.run(millis(240));
    assert_eq!(bed.waiting(a.cq), 0);
    bed.run(millis(30));
    assert_eq!(bed.waiting(a.cq), 1);
}

#[test]
fn qps_that_time_out_pass_their_budget_on_and_do_not_hide_that_the_receiver_is_silent() {
    for run in [Testbed::run, run_event_loop] {
        let mut bed = Testbed::new(Link::Udp, 2);
        // No packet comes, so each turn of 17 ms rests on the deadline that the last has left.
        bed.hosts[1].is_stopped = true;
        let qps = use_up_budget(&bed, 12);
        run(&mut bed, millis(200));
        assert_eq!(qps.iter().map(|qp| bed.waiting(qp.cq)).sum::<usize>(), 12);
        // A failure is no answer, so after 500 ms the receiver is silent and the rest time out together.
        run(&mut bed, millis(330));
        assert_eq!(qps.map(|qp| bed.outcomes(qp.cq)), [[(0, Some(Failure::NoAnswer))]; 40]);
    }
}

/// Has the first host's program run its timers for a time, with no help from the thread.
fn run_event_loop(bed: &mut Testbed, time: Duration) {
    bed.with_first(0, |it| it.take_over());
    bed.hosts[0].is_stopped = true;
    let end = bed.now() + time;
    while bed.now() < end {
        bed.with_first(0, |it| it.drive(None));
        let timeout = bed.with_first(0, |it| it.poll_timeout());
        bed.run(timeout.unwrap_or(time).min(end - bed.now()));
    }
}

#[test]
fn the_call_that_ends_a_qp_sends_for_those_that_waited_behind_it() {
    let endings: [fn(&Testbed, Qp); 2] =
        [Testbed::destroy, |bed, qp| bed.move_to(qp, State::Error)];
    for end in endings {
        let mut bed = Testbed::new(Link::Udp, 2);
        let ends @ [_, b] = bed.pair(QpType::Rc);
        let others = use_up_budget(&bed, 20);
        bed.stream(ends, 0..1, 8);
        bed.run(SOON);
        assert_eq!(bed.waiting(b.cq), 0);
        bed.hosts[0].is_stopped = true;
        others.into_iter().rev().for_each(|qp| end(&bed, qp));
        bed.run(SOON);
        assert_eq!(bed.waiting(b.cq), 1);
    }
}

#[test]
fn a_change_of_sockets_or_a_new_endpoint_wakes_the_thread() {
    let mut bed = Testbed::new(Link::Udp, 1);
    let (qp, group) = (bed.qp(0, QpType::Ud), IpAddr::from([239, 0, 0, 1]).into());
    assert!(wakes(&mut bed, |bed| bed.with_first(0, |it| it.attach(qp.id, group)).unwrap()));
    assert!(wakes(&mut bed, |bed| bed.with_first(0, |it| it.detach(qp.id, group)).unwrap()));

    let mut bed = Testbed::with(Link::Shm, vec![Options { extra_cores: 1, ..Options::default() }]);
    let made = [(); 3].map(|()| wakes(&mut bed, |bed| _ = bed.qp(0, QpType::Rc)));
    assert_eq!(made, [false, true, false]);
}

/// Whether `call` ends a rest.
fn wakes(bed: &mut Testbed, call: impl FnOnce(&Testbed)) -> bool {
    bed.run(LONG);
    assert!(bed.is_at_rest());
    call(bed);
    !bed.is_at_rest()
}

#[test]
fn a_program_that_polls_only_once_a_tick_has_its_timers_run_by_the_thread() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends @ [a, b] = bed.pair(QpType::Rc);
    let poll_slowly = |bed: &mut Testbed, rounds| {
        for _ in 0..rounds {
            bed.try_poll(a.cq).unwrap();
            bed.run(micros(900));
        }
    };
    for id in 0..8 {
        // No receive is posted yet, so the request waits out RNR delays of 0.64 ms.
        bed.send(ends, id, &bed.zeros(0, 8));
        poll_slowly(&mut bed, 5);
        bed.receive(b, id, &bed.zeros(1, 8));
        poll_slowly(&mut bed, 5);
        assert_eq!(bed.waiting(b.cq), id as usize + 1);
    }
}

#[test]
fn a_delayed_ack_leaves_with_the_next_poll_or_at_the_threads_next_look() {
    for polls_again in [true, false] {
        let mut bed = Testbed::new(Link::Udp, 2);
        let ends @ [_, b] = bed.pair(QpType::Rc);
        bed.stream(ends, 0..1, 8);
        assert_eq!(bed.busy_poll(b.cq), [0]);
        bed.run(micros(50));
        bed.hosts[1].is_stopped = true;
        bed.stream(ends, 1..2, 8);
        // The requester's early retry would be answered at once.
        bed.hosts[0].is_stopped = true;
        assert_eq!(bed.busy_poll(b.cq), [1]);
        bed.os(1).sends.clear();
        if polls_again {
            bed.successes(b.cq);
        } else {
            bed.hosts[1].is_stopped = false;
            bed.run(micros(1100));
        }
        assert_eq!(bed.os(1).sends.len(), 1);
    }
}

#[test]
fn a_deferred_arming_takes_effect_while_the_program_polls_only_another_cq() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let (ends @ [_, b], other) = (bed.pair(QpType::Rc), bed.cq(1));
    let poll_other = |bed: &mut Testbed| {
        for _ in 0..40 {
            bed.successes(other);
            bed.run(micros(100));
        }
    };
    bed.successes(other);
    bed.call(1, FIRST, |it| it.arm_cq_when_unpolled(b.cq.id)).unwrap();
    poll_other(&mut bed);
    bed.stream(ends, 0..1, 8);
    poll_other(&mut bed);
    assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);
}

#[test]
fn a_deferred_arming_follows_its_cq_to_another_endpoint() {
    let mut bed =
        Testbed::pair_with(Link::Shm, 1, Options { extra_cores: 1, ..Options::default() });
    let (_, cq) = (bed.qp(1, QpType::Rc), bed.cq(1));
    bed.call(1, FIRST, |it| it.arm_cq_when_unpolled(cq.id)).unwrap();
    let ends = bed.connect([bed.qp(0, QpType::Rc), bed.create_qp(cq, |_| {}).unwrap()]);
    bed.stream(ends, 0..1, 8);
    bed.run(SOON);
    assert_eq!(bed.hosts[1].channel.take(), [cq.token]);
}

#[test]
fn a_device_that_fails_wakes_a_program_whose_arming_was_deferred() {
    let causes: [fn(&Testbed); 2] = [|bed| bed.fail(0), |bed| bed.endpoints(0).fail_after_panic()];
    for fail in causes {
        let mut bed = Testbed::new(Link::Shm, 2);
        let [a, _] = bed.pair(QpType::Rc);
        bed.receive(a, 0, &bed.zeros(0, 8));
        bed.call(0, FIRST, |it| it.arm_cq_when_unpolled(a.cq.id)).unwrap();
        fail(&bed);
        assert_eq!(bed.hosts[0].channel.take(), [a.cq.token]);
    }
}

#[test]
fn arming_a_cq_hands_the_endpoints_that_its_polls_have_helped_back_to_the_thread() {
    let mut bed =
        Testbed::pair_with(Link::Shm, 1, Options { extra_cores: 1, ..Options::default() });
    let [[_, polled], helped @ [_, b]] = [(); 2].map(|()| bed.pair(QpType::Uc));
    for id in [0, 2, 4] {
        bed.stream(helped, id..id + 1, 8);
        for _ in 0..100 {
            assert_eq!(bed.successes(polled.cq), [0; 0]);
            bed.run(micros(2));
        }
        bed.endpoints(1).arm_cq(polled.cq.id, false).unwrap();
        bed.run(micros(50));
        bed.stream(helped, id + 1..id + 2, 8);
        bed.run(micros(100));
        assert_eq!(bed.waiting(b.cq), id as usize + 2);
    }
}

#[test]
fn a_completion_that_could_not_be_handed_to_its_endpoint_is_there_for_the_next_call() {
    let mut bed =
        Testbed::pair_with(Link::Shm, 0, Options { extra_cores: 1, ..Options::default() });
    let [first, second] = [(); 2].map(|()| bed.qp(0, QpType::Rc));
    let qp = bed.create_qp(second.cq, |it| it.receive_cq = Some(first.cq.id)).unwrap();
    bed.connect([qp, bed.qp(1, QpType::Rc)]);
    bed.move_to(qp, State::Error);
    let sges = [bed.zeros(0, 8).sge];
    // As from a signal handler that has interrupted a call on the CQ's endpoint. The receive is flushed at once.
    let flush_within_a_call = |id| {
        let receive = std::iter::once((id, &sges[..]));
        let post =
            || bed.endpoints(0).call_on_data_path(qp.id, |it| it.post_receives(qp.id, receive));
        bed.with_first(0, |_| post()).unwrap();
    };
    let polled = || Vec::from_iter(bed.outcomes(first.cq).into_iter().map(|(id, _)| id));
    flush_within_a_call(0);
    assert_eq!(polled(), [0]);
    (1..3).for_each(flush_within_a_call);
    assert_eq!(polled(), [1, 2]);
    flush_within_a_call(3);
    bed.endpoints(0).call_all(|_| Ok(())).unwrap();
    assert_eq!(bed.waiting(first.cq), 1);
}

#[test]
fn a_message_that_is_received_directly_is_acknowledged_within_the_call() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let [a, b] = bed.pair(QpType::Rc);
    bed.hosts[1].is_stopped = true;
    bed.post(a, 0, SEND, &bed.zeros(0, 4));
    assert_eq!(bed.call(1, b.id, |it| it.receive_directly(b.id, &mut [0; 8], 4)).unwrap(), (1, 4));
    bed.run(SOON);
    assert_eq!(bed.waiting(a.cq), 1);
}

#[test]
fn a_qp_waits_for_its_share_of_a_socket_as_often_as_it_has_to() {
    let mut bed = Testbed::new(Link::Udp, 2);
    let ends @ [a, _] = bed.pair(QpType::Rc);
    for id in 0..2 {
        let others = use_up_budget(&bed, 20);
        bed.stream(ends, id..id + 1, 8);
        bed.run(SOON);
        assert_eq!(bed.waiting(a.cq), 0);
        others.into_iter().rev().for_each(|qp| bed.destroy(qp));
        bed.run(SOON);
        assert_eq!(bed.successes(a.cq), [id]);
    }
}

#[test]
fn a_qp_that_returns_to_rts_wakes_the_thread_for_what_one_turn_does_not_send() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [a, b] = bed.pair(QpType::Uc);
    bed.move_to(a, State::Sqd);
    bed.stream(ends, 0..1, 300_000);
    assert!(wakes(&mut bed, |bed| bed.move_to(a, State::Rts)));
    bed.run(SOON);
    assert_eq!(bed.waiting(b.cq), 1);
}

#[test]
fn a_doorbell_is_heard_for_one_endpoint_while_a_stream_into_another_keeps_the_thread_awake() {
    let mut bed =
        Testbed::pair_with(Link::Shm, 1, Options { extra_cores: 1, ..Options::default() });
    let [[streams, _], quiet @ [_, b]] = [(); 2].map(|()| bed.pair(QpType::Rc));
    let buffers = [0, 1].map(|host| bed.zeros(host, 8));
    bed.receive(b, 0, &buffers[1]);
    bed.run(LONG);
    for id in 0..400 {
        if id == 390 {
            bed.send(quiet, 0, &buffers[0]);
        }
        bed.post(streams, id, buffers[1].write(), &buffers[0]);
        bed.run(micros(10));
    }
    assert_eq!(bed.waiting(b.cq), 1);
}
