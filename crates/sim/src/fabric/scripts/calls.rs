//! What must be done by the end of a call or a turn, also where several things are due at once.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_device::engine::event::Tracing;
use anyverbs_device::engine::platform::EventSink;
use anyverbs_device::{CqSpec, EventKind};
use anyverbs_transport::{
    Data, Destination, Failure, Operation, QpType, Request, SendFlags, State,
};
use anyverbs_wire::Trailer;

use super::testbed::*;

/// Two processes, of which the first has two endpoints and perhaps an observer that follows its work.
fn testbed(work: bool) -> Testbed {
    let tracing = Tracing { work, ..Tracing::default() };
    Testbed::pair_with(Link::Shm, 0, Options { extra_cores: 1, tracing, ..Options::default() })
}

#[test]
fn the_shell_hears_of_the_observers_events_at_the_end_of_their_call_and_of_no_other() {
    let mut bed = testbed(true);
    let ([a, _], buffer) = (bed.pair(QpType::Rc), bed.zeros(0, 8));
    let hook = bed.hosts[0].hooks.after_events.clone();
    hook.take();
    bed.receive(a, 0, &buffer);
    assert!(hook.take());
    bed.endpoints(0).call_all(|_| Ok(())).unwrap();
    assert!(!hook.take());
}

#[test]
fn the_shell_hears_of_an_error_completion_when_that_is_polled_and_of_no_other() {
    let mut bed = testbed(false);
    let ([a, b], buffer) = (bed.pair(QpType::Rc), bed.zeros(0, 8));
    let hook = bed.hosts[0].hooks.after_error_completion.clone();
    (0..2).for_each(|id| bed.receive(a, id, &buffer));
    bed.post(b, 0, Operation::Send(Trailer::Immediate(1)), &bed.zeros(1, 8));
    bed.run(SOON);
    assert_eq!((bed.successes(a.cq), hook.take()), (vec![0], false));
    bed.move_to(a, State::Error);
    assert!(!hook.take());
    assert_eq!((bed.outcomes(a.cq).len(), hook.take()), (1, true));
    assert_eq!((bed.outcomes(a.cq).len(), hook.take()), (0, false));
}

#[test]
fn a_request_completes_to_another_endpoints_cq_within_its_call() {
    for work in [false, true] {
        let mut bed = testbed(work);
        let (srq, buffer) = (bed.create_srq(0, &bed.srq_spec(0)).ok(), bed.zeros(0, 8));
        bed.create_qp(bed.cq(0), |it| it.srq = srq).unwrap();
        let cq = bed.qp(0, QpType::Rc).cq;
        let sender = bed.create_qp(cq, |it| (it.qp_type, it.srq) = (QpType::Ud, srq)).unwrap();
        let ends = bed.connect([sender, bed.qp(1, QpType::Ud)]);
        bed.send(ends, 0, &buffer);
        bed.run(LONG);
        bed.send(ends, 1, &buffer);
        assert_eq!(bed.waiting(cq), 2);
    }
}

#[test]
fn a_post_starts_its_timer_whatever_else_its_call_has_to_do() {
    for (work, completes_elsewhere) in [(true, false), (false, true)] {
        let mut bed = testbed(work);
        let ([a, b], other) = (bed.pair(QpType::Rc), bed.qp(0, QpType::Rc));
        let stopped = bed.create_qp(a.cq, |it| it.receive_cq = Some(other.cq.id)).unwrap();
        bed.bring_up(stopped, b, |_| {});
        bed.move_to(stopped, State::Error);
        bed.destroy(b);
        let sges = [bed.zeros(0, 8).sge];
        bed.run(LONG);
        let posted = bed.call(0, a.id, |it| {
            it.post_receives(
                stopped.id,
                completes_elsewhere.then_some((0, &sges[..])).into_iter(),
            )?;
            let (data, destination, flags) =
                (Data::Inline(&[1]), Destination::Peer, SendFlags::SIGNALED);
            let request = Request { id: 0, operation: SEND, data, destination, flags };
            it.post_sends(a.id, |poster| Ok(poster.post(&request)?))
        });
        posted.unwrap();
        bed.run(LONG);
        assert_eq!(bed.outcomes(a.cq), [(0, Some(Failure::NoAnswer))]);
    }
}

#[test]
fn a_panic_in_a_call_fails_its_endpoint_and_tells_the_shell_which_no_other_call_does() {
    let mut bed = testbed(false);
    let [a, _] = bed.pair(QpType::Rc);
    bed.receive(a, 0, &bed.zeros(0, 8));
    assert!(!bed.hosts[0].hooks.on_panic.take());
    let panic = || bed.call::<()>(0, FIRST, |_| resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(panic)).is_err());
    assert!(bed.hosts[0].hooks.on_panic.take());
    assert_eq!(bed.events(0), [(EventKind::DeviceFatal, 0)]);
    assert_eq!(bed.outcomes(a.cq), [(0, Some(Failure::Flushed))]);
}

#[test]
fn a_completion_channel_is_made_readable_for_an_event_of_a_call_and_for_one_of_a_turn() {
    /// Like the shell's, it wakes nobody for an event that is left unsignalled.
    #[derive(Debug, Default)]
    struct Channel(AtomicBool);

    impl EventSink<u64> for Channel {
        fn push(&self, _: u64) {
            self.signal();
        }

        fn push_unsignalled(&self, _: u64) {}

        fn signal(&self) {
            self.0.store(true, Relaxed);
        }

        fn withdraw(&self, _: &dyn Fn(&u64) -> bool) {}
    }

    let (mut bed, channel) = (testbed(false), Arc::new(Channel::default()));
    let cq =
        bed.create_cq(0, CqSpec { channel: Some(channel.clone()), ..bed.cq_spec(0, 8) }).unwrap();
    let [stopped, b] = [(); 2].map(|()| bed.create_qp(cq, |_| {}).unwrap());
    bed.run(micros(100));
    bed.bring_up(stopped, stopped, |_| {});
    bed.receive(stopped, 0, &bed.zeros(0, 8));
    bed.endpoints(0).arm_cq(b.cq.id, false).unwrap();
    bed.move_to(stopped, State::Error);
    assert!(channel.0.swap(false, Relaxed));

    let ends = bed.connect([bed.qp(1, QpType::Rc), b]);
    bed.endpoints(0).arm_cq(b.cq.id, false).unwrap();
    bed.stream(ends, 0..1, 8);
    bed.run(SOON);
    assert!(channel.0.load(Relaxed));
}
