//! Completion queues, their events, and the asynchronous events of QPs and SRQs.

use anyverbs_device::{CqSpec, Error, EventKind, Limits, SrqSpec};
use anyverbs_transport::{Data, Destination, Operation, QpType, Request, SendFlags, State};
use anyverbs_wire::Trailer;

use super::testbed::*;

/// An RC connection whose receiving end has a CQ made of `spec`.
fn pair_on(bed: &mut Testbed, spec: CqSpec) -> [Qp; 2] {
    let receiver = bed.create_qp(bed.create_cq(1, spec).unwrap(), |_| {}).unwrap();
    bed.connect([bed.qp(0, QpType::Rc), receiver])
}

fn arm(bed: &Testbed, cq: Cq, solicited_only: bool) {
    bed.endpoints(cq.host).arm_cq(cq.id, solicited_only).unwrap();
}

#[test]
fn a_cq_is_resized_to_no_less_than_it_holds_and_keeps_its_entries() {
    let limits = Limits { max_cqe: 100, ..Limits::default() };
    let mut bed = Testbed::pair_with(Link::Shm, 1, Options { limits, ..Options::default() });
    let spec = bed.cq_spec(1, 5);
    let ends @ [_, b] = pair_on(&mut bed, spec);
    let resize = |bed: &Testbed, size| bed.call(1, b.cq.id, |it| it.resize_cq(b.cq.id, size));
    assert_eq!([1, 3, 4, 63, 64].map(|size| resize(&bed, size).unwrap()), [1, 3, 7, 63, 100]);
    assert_refused!(resize(&bed, 0), Error::Size(..));
    assert_refused!(resize(&bed, 101), Error::Size(..));

    bed.stream(ends, 0..3, 8);
    bed.run(SOON);
    assert_refused!(resize(&bed, 2), Error::Shrink(3));
    assert_eq!(resize(&bed, 3).unwrap(), 3);
    assert_eq!(bed.successes(b.cq), [0, 1, 2]);
}

#[test]
fn an_overrun_stops_the_qps_of_its_cq_on_every_endpoint_and_no_others() {
    for extra_cores in [0, 3] {
        let options = Options { extra_cores, ..Options::default() };
        let mut bed = Testbed::pair_with(Link::Shm, 1, options);
        let spec = bed.cq_spec(1, 3);
        let [_, quiet] = pair_on(&mut bed, spec);
        let [_, bystander] = bed.pair(QpType::Rc);
        let (small, unused) = (quiet.cq, bed.create_qp(quiet.cq, |_| {}).unwrap());
        let busy = bed.create_qp(bystander.cq, |it| it.receive_cq = Some(small.id)).unwrap();
        let ends = bed.connect([bed.qp(0, QpType::Rc), busy]);
        bed.stream(ends, 0..6, 8);
        bed.run(SOON);

        let fatal = |qp: Qp| (EventKind::QpFatal, qp.token);
        assert_eq!(bed.events(1), [(EventKind::CqOverrun, small.token), fatal(quiet), fatal(busy)]);
        assert!(bed.hosts[1].seen.take().contains(&Seen::CqOverrun(3)));
        let states = [quiet, busy, bystander, unused].map(|qp| bed.state_of(qp));
        assert_eq!(states, [State::Error, State::Error, State::Rts, State::Reset]);
        assert_eq!(bed.successes(small), [0, 1, 2]);
        bed.receive(quiet, 9, &bed.zeros(1, 8));
        assert_refused!(bed.try_poll(small), Error::Overrun);
    }
}

#[test]
fn a_cq_that_ignores_overruns_keeps_the_newest_and_frees_the_send_queue() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let cq = bed.create_cq(0, CqSpec { ignore_overrun: true, ..bed.cq_spec(0, 3) }).unwrap();
    let sender = bed.create_qp(cq, |it| it.capacity.sends = 4).unwrap();
    let ends = bed.connect([sender, bed.qp(1, QpType::Rc)]);
    for id in 0..10 {
        bed.stream(ends, id..id + 1, 8);
        bed.run(SOON);
    }
    assert_eq!((bed.successes(cq), bed.events(0)), (vec![7, 8, 9], vec![]));
}

#[test]
fn a_completion_has_the_time_of_its_arrival_only_if_its_cq_asks() {
    for timestamps in [false, true] {
        let mut bed = Testbed::new(Link::Shm, 2);
        let spec = CqSpec { timestamps, ..bed.cq_spec(1, 3) };
        let (ends, sent) = (pair_on(&mut bed, spec), bed.now().as_nanos() as u64);
        bed.stream(ends, 0..1, 8);
        bed.run(SOON);
        let time = bed.try_poll(ends[1].cq).unwrap()[0].timestamp();
        assert!(if timestamps { (sent..sent + 100_000).contains(&time) } else { time == 0 });
    }
}

#[test]
fn an_arming_gives_one_event_and_a_solicited_one_waits_for_the_flag_or_an_error() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let [a, b] = bed.pair(QpType::Rc);
    let events_after = |bed: &mut Testbed, flags| {
        bed.receive(b, 0, &bed.zeros(1, 8));
        let (data, destination) = (Data::Inline(&[1]), Destination::Peer);
        bed.try_post(a, &Request { id: 0, operation: SEND, data, destination, flags }).unwrap();
        bed.run(SOON);
        bed.hosts[1].channel.take()
    };
    let (plain, solicited) = (SendFlags::empty(), SendFlags::SOLICITED);
    arm(&bed, b.cq, true);
    assert_eq!(events_after(&mut bed, plain), [0; 0]);
    assert_eq!(events_after(&mut bed, solicited), [b.cq.token]);
    assert_eq!(events_after(&mut bed, solicited), [0; 0]);

    arm(&bed, b.cq, false);
    arm(&bed, b.cq, true);
    assert_eq!(events_after(&mut bed, plain), [b.cq.token]);

    arm(&bed, b.cq, true);
    bed.receive(b, 0, &bed.zeros(1, 8));
    bed.move_to(b, State::Error);
    assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);
}

#[test]
fn a_program_that_polls_and_then_sleeps_on_its_channel_does_not_wait_for_a_tick() {
    for link in LINKS {
        let mut bed = Testbed::new(link, 2);
        let ends @ [_, b] = bed.pair(QpType::Uc);
        for id in [0, 2, 4] {
            bed.stream(ends, id..id + 1, 8);
            assert_eq!(bed.busy_poll(b.cq), [id]);
            bed.run(micros(50));
            arm(&bed, b.cq, false);
            bed.run(micros(50));
            bed.stream(ends, id + 1..id + 2, 8);
            bed.run(micros(100));
            assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);
            assert_eq!(bed.successes(b.cq), [id + 1]);
        }
    }
}

#[test]
fn an_event_loop_with_a_backlog_makes_its_own_progress_and_loses_no_event_by_that() {
    for (link, serves_backlog) in LINKS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let mut bed = Testbed::new(link, 2);
        let [first @ [_, a], second @ [_, b], polled] = [(); 3].map(|()| bed.pair(QpType::Uc));
        arm(&bed, b.cq, false);
        bed.stream(second, 0..1, 8);
        bed.run(SOON);
        assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);
        for _ in 0..1000 {
            arm(&bed, a.cq, false);
        }
        // This message wakes the thread, which finds the program polling and stands by.
        bed.stream(polled, 0..1, 8);
        assert_eq!(bed.busy_poll(polled[1].cq), [0]);
        bed.run(micros(50));
        bed.stream(first, 0..1, 8);
        bed.run(micros(100));
        assert_eq!(bed.hosts[1].channel.take(), [0; 0], "on {link:?}");
        if serves_backlog {
            arm(&bed, b.cq, false);
        }
        bed.run(if serves_backlog { micros(100) } else { micros(2500) });
        assert_eq!(bed.hosts[1].channel.take(), [a.cq.token], "on {link:?}");
    }
}

/// Has the second host's program wait for an event as `ibv_get_cq_event` does, up to its sleep. Returns whether
/// it has got one, or `None` if it has not spun.
fn spin_for_event(bed: &mut Testbed) -> Option<bool> {
    let spin = bed.endpoints(1).begin_event_spin()?;
    let has_paid = (0..40).any(|_| {
        bed.run(micros(1));
        bed.endpoints(1).run_event_spin(&spin);
        !bed.hosts[1].channel.take().is_empty()
    });
    bed.endpoints(1).end_event_spin(spin, has_paid);
    Some(has_paid)
}

#[test]
fn a_spin_takes_an_event_without_the_thread_which_takes_over_when_one_fails_or_none_follows() {
    for (link, fails) in LINKS.into_iter().flat_map(|link| [(link, true), (link, false)]) {
        let mut bed = Testbed::new(link, 2);
        let ends @ [a, b] = bed.pair(QpType::Uc);
        bed.stream(ends, 0..1, 8);
        assert_eq!(bed.busy_poll(b.cq), [0]);
        for id in 1..200 {
            bed.hosts[1].is_stopped = id < 10;
            arm(&bed, b.cq, false);
            bed.stream(ends, id..id + 1, 8);
            assert_eq!(spin_for_event(&mut bed), Some(true), "message {id} on {link:?}");
            assert_eq!(bed.successes(b.cq), [id]);
            // The sender polls too, and so takes in the echoes that pace it.
            while !bed.successes(a.cq).is_empty() {}
        }
        arm(&bed, b.cq, false);
        if fails {
            assert_eq!(spin_for_event(&mut bed), Some(false));
        }
        bed.stream(ends, 0..1, 8);
        bed.run(if fails { micros(100) } else { micros(2500) });
        assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);
    }
}

#[test]
fn spins_for_events_that_do_not_come_become_rare() {
    let mut bed = Testbed::new(Link::Shm, 2);
    assert_eq!((0..320).filter_map(|_| spin_for_event(&mut bed)).count(), 15);
}

#[test]
fn a_deferred_arming_takes_effect_once_the_program_stops_polling() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [_, b] = bed.pair(QpType::Rc);
    let defer = |bed: &Testbed| bed.call(1, b.cq.id, |it| it.arm_cq_when_unpolled(b.cq.id));
    bed.successes(b.cq);
    defer(&bed).unwrap();
    for id in 0..30 {
        bed.stream(ends, id..id + 1, 8);
        assert_eq!(bed.busy_poll(b.cq), [id]);
        bed.run(micros(100));
    }
    bed.run(SOON);
    assert_eq!(bed.hosts[1].channel.take(), [0; 0]);
    bed.stream(ends, 0..1, 8);
    bed.run(SOON);
    assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);

    // The completion is still there, so the event must not wait for another.
    defer(&bed).unwrap();
    bed.run(SOON);
    assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);

    // A device that has failed may have no thread any more.
    bed.fail(1);
    defer(&bed).unwrap();
    assert_eq!(bed.hosts[1].channel.take(), [b.cq.token]);
}

#[test]
fn a_qp_that_is_reset_or_destroyed_takes_only_its_own_completions_along() {
    for extra_cores in [0, 3] {
        let options = Options { extra_cores, ..Options::default() };
        let mut bed = Testbed::pair_with(Link::Shm, 1, options);
        let (stays, other) = (bed.pair(QpType::Rc), bed.qp(1, QpType::Rc));
        let cq = stays[1].cq;
        let [reset, destroyed] = [(); 2].map(|()| {
            let receiver = bed.create_qp(other.cq, |it| it.receive_cq = Some(cq.id)).unwrap();
            bed.connect([bed.qp(0, QpType::Rc), receiver])
        });
        for (id, ends) in (0..).zip([reset, stays, destroyed]) {
            bed.stream(ends, id..id + 1, 8);
            bed.run(SOON);
        }
        let unpolled = bed.endpoints(1).call_all(|all| Ok(all.unpolled_receives(destroyed[1].id)));
        assert_eq!(unpolled.unwrap(), [2]);
        bed.move_to(reset[1], State::Reset);
        assert_eq!(bed.hosts[1].seen.take(), [Seen::QpReset]);
        bed.destroy(destroyed[1]);
        assert_eq!(bed.successes(cq), [1]);
    }
}

#[test]
fn an_object_that_is_destroyed_takes_only_its_own_events_along() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let [gone, stays] = [(); 2].map(|()| bed.pair(QpType::Rc)[1]);
    for qp in [gone, stays] {
        bed.receive(qp, 0, &bed.zeros(1, 8));
        arm(&bed, qp.cq, false);
        assert!(bed.with_first(1, |it| it.fail_qp(qp.number)));
    }
    bed.destroy(gone);
    assert!(!bed.with_first(1, |it| it.fail_qp(gone.number)));
    bed.call(1, gone.cq.id, |it| it.destroy_cq(gone.cq.id)).unwrap();
    assert_eq!(bed.events(1), [(EventKind::QpFatal, stays.token)]);
    assert_eq!(bed.hosts[1].channel.take(), [stays.cq.token]);
}

#[test]
fn an_srq_tells_once_that_it_is_below_its_limit_and_a_stopped_qp_that_it_takes_no_more() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let spec = SrqSpec { depth: 4, ..bed.srq_spec(1) };
    let srq = bed.create_srq(1, &spec).unwrap();
    let receiver = bed.create_qp(bed.cq(1), |it| it.srq = Some(srq)).unwrap();
    let [a, b] = bed.connect([bed.qp(0, QpType::Rc), receiver]);
    let modify = |depth, limit| bed.call(1, srq, |it| it.modify_srq(srq, depth, limit));
    (0..4).for_each(|id| bed.receive_shared(1, srq, id, &bed.zeros(1, 8)));
    assert_refused!(modify(None, Some(5)), Error::Size(..));
    assert_refused!(modify(Some(3), None), Error::Shrink(4));
    modify(None, Some(3)).unwrap();
    modify(Some(8), None).unwrap();

    let query = |bed: &Testbed| bed.call(1, srq, |it| it.query_srq(srq)).unwrap();
    let (message, event) = (bed.zeros(0, 8), (EventKind::SrqLimit, spec.owner.token));
    for (events, limit) in [(vec![], 3), (vec![event], 0), (vec![], 0)] {
        assert_eq!(bed.execute(a, SEND, &message), None);
        assert_eq!((bed.events(1), query(&bed).limit, query(&bed).depth), (events, limit, 8));
    }
    bed.move_to(b, State::Error);
    assert_eq!(bed.events(1), [(EventKind::LastReceive, b.token)]);
    bed.move_to(a, State::Error);
    assert_eq!(bed.events(0), []);
}

#[test]
fn messages_are_received_directly_only_if_they_fit_and_no_completion_comes_before_them() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ends @ [a, b] = bed.pair(QpType::Rc);
    bed.hosts[1].is_stopped = true;
    let receive = |bed: &mut Testbed| {
        let mut into = [0; 8];
        bed.run(micros(10));
        let (_, filled) = bed.call(1, b.id, |it| it.receive_directly(b.id, &mut into, 4)).unwrap();
        into[..filled].to_vec()
    };
    (1..4).for_each(|byte| bed.post(a, 0, SEND, &bed.buffer(0, &[byte; 4])));
    assert_eq!([receive(&mut bed), receive(&mut bed)], [&[1, 1, 1, 1, 2, 2, 2, 2][..], &[3; 4]]);

    for (id, length) in [(0, 5), (1, 4)] {
        bed.stream(ends, id..id + 1, length);
        assert_eq!(receive(&mut bed), [0; 0]);
    }
    bed.hosts[1].is_stopped = false;
    bed.run(SOON);
    assert_eq!((bed.successes(b.cq), bed.successes(a.cq).len()), (vec![0, 1], 5));
}

#[test]
fn one_poll_frees_the_send_queue_entries_of_each_qp_that_it_has_completions_of() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let cq = bed.cq(0);
    let pairs = [(); 2].map(|()| {
        let sender = bed.create_qp(cq, |it| it.capacity.sends = 3).unwrap();
        bed.connect([sender, bed.qp(1, QpType::Rc)])
    });
    for _ in 0..2 {
        for (pair, ids) in [(0, 0..3), (1, 3..6)] {
            bed.stream(pairs[pair], ids, 8);
            bed.run(SOON);
        }
        assert_eq!(bed.successes(cq), [0, 1, 2, 3, 4, 5]);
    }
}

#[test]
fn only_a_success_without_a_trailer_or_a_sender_is_plain() {
    let mut bed = Testbed::new(Link::Shm, 2);
    let ([a, b], datagrams, buffer) = (bed.pair(QpType::Rc), bed.pair(QpType::Ud), bed.zeros(0, 8));
    (0..3).for_each(|id| bed.receive(b, id, &bed.zeros(1, 8)));
    bed.post(a, 0, SEND, &buffer);
    bed.post(a, 1, Operation::Send(Trailer::Immediate(0)), &buffer);
    bed.receive(datagrams[1], 0, &bed.zeros(1, 48));
    bed.send(datagrams, 0, &buffer);
    bed.run(SOON);
    bed.move_to(b, State::Error);
    let entries = [b.cq, datagrams[1].cq].map(|cq| bed.try_poll(cq).unwrap()).concat();
    assert_eq!(Vec::from_iter(entries.iter().map(|it| it.is_plain())), [true, false, false, false]);
}
