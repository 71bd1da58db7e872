//! Handles, their events, and calls to a QP's owner and to the daemon.

use anyverbs_control::xrcd::{Refusal, XrcdId};
use anyverbs_device::engine::endpoint::Endpoint;
use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_device::engine::xrc::message::Reply;
use anyverbs_device::{Error, EventKind, XrcQp};
use anyverbs_transport::{Failure, QpType, State};
use anyverbs_wire::{Psn, Qpn};
use rustix::io::Errno;

use super::*;

#[test]
fn a_refusal_in_any_process_stops_the_qp_and_raises_its_event_on_each_of_its_handles() {
    for (host, domain) in [(1, DOMAIN), (2, DOMAIN), (1, 2), (2, 2)] {
        let mut bed = Testbed::new(Link::Shm, 4);
        let (srq, own, other) = (create_srq(&bed, host, domain), create(&bed), create(&bed));
        let opened = [1, 3].map(|host| open(&mut bed, host, DOMAIN, own.qp.number).unwrap());
        let (requester, target) = (connect(&mut bed, own), bed.zeros(host, 8));
        let (target, failure, kind) = match domain {
            DOMAIN => (target.unregistered(), Failure::RefusedAccess, EventKind::QpAccess),
            _ => (target, Failure::RefusedAsInvalid, EventKind::QpInvalidRequest),
        };
        bed.post_to(requester, srq.to, 0, target.write(), &bed.buffer(0, &[1; 8]));
        bed.run(SOON);
        assert_eq!(
            (bed.outcomes(requester.cq), target.bytes()),
            (vec![(0, Some(failure))], vec![0; 8])
        );
        let errors = |host| {
            Vec::from_iter(bed.events(host).into_iter().filter(|it| it.0 != EventKind::Established))
        };
        assert_eq!(errors(1), [own, opened[0]].map(|it| (kind, it.token)));
        assert_eq!(errors(3), [(kind, opened[1].token)]);
        let states = [opened[1], other].map(|it| query(&mut bed, it));
        assert_eq!((states, bed.qp_count(2)), ([Some(State::Error), Some(State::Reset)], 0));
    }
}

#[test]
fn a_qp_is_opened_only_in_its_domain_and_lasts_as_long_as_any_handle() {
    let mut bed = Testbed::new(Link::Shm, 4);
    let (own, context) = (create(&bed), bed.hosts[1].context);
    let number = own.qp.number;
    assert_refused!(open(&mut bed, 2, 2, number), Error::Xrc(..));
    assert_refused!(open(&mut bed, 2, DOMAIN, Qpn::new(number.get() ^ 1)), Error::Xrc(..));
    let [first, second, _] = [2, 2, 3].map(|host| open(&mut bed, host, DOMAIN, number).unwrap());
    assert_eq!(bed.with_first(1, |it| it.context_with_handle(number)), Some(context));
    let (left, _) = bed.endpoints(1).call_all(|all| Ok(all.begin_close(context))).unwrap();
    assert!(matches!(left[..], [XrcQp { number: it, .. }] if it == number));

    close(&mut bed, own);
    assert_eq!(close_domain(&bed, own).unwrap(), Some(XrcdId(DOMAIN)));
    assert_eq!(bed.with_first(1, |it| it.context_with_handle(number)), None);
    close(&mut bed, first);
    bed.kill(3);
    connect(&mut bed, second);
    assert_eq!((query(&mut bed, second), bed.qp_count(1)), (Some(State::Rtr), 1));
    close(&mut bed, second);
    assert_eq!(bed.qp_count(1), 0);
}

#[test]
fn an_opening_that_a_stopped_owner_answers_too_late_keeps_no_qp() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let own = create(&bed);
    bed.hosts[1].is_stopped = true;
    let errno = open(&mut bed, 2, DOMAIN, own.qp.number).err().map(|it| it.errno());
    assert_eq!(errno, Some(Errno::TIMEDOUT.raw_os_error()));
    bed.hosts[1].is_stopped = false;
    bed.run(SOON);
    close(&mut bed, own);
    assert_eq!(bed.qp_count(1), 0);
}

#[test]
fn the_owners_death_ends_its_calls_handles_and_proxies_and_no_other_death_does() {
    let mut bed = Testbed::new(Link::Shm, 4);
    let (own, srq) = (create(&bed), create_srq(&bed, 2, DOMAIN));
    let handle = open(&mut bed, 2, DOMAIN, own.qp.number).unwrap();
    let requester = connect(&mut bed, own);
    send(&bed, requester, srq, 0, 8);
    bed.connect([2, 3].map(|host| bed.qp(host, QpType::Rc)));
    bed.events(2);
    bed.hosts[1].is_stopped = true;
    let call = bed.call(2, FIRST, |it| it.query_xrc_qp(handle.qp)).unwrap().unwrap();
    let poll = |bed: &Testbed| bed.with_first(2, |it| it.poll_reply(call, false));
    bed.kill(3);
    bed.run(SOON);
    assert!(poll(&bed).is_none() && bed.events(2).is_empty() && bed.qp_count(2) == 2);

    bed.kill(1);
    bed.run(SOON);
    assert_refused!(poll(&bed).unwrap(), Error::Xrc(..));
    assert_eq!((bed.events(2), bed.qp_count(2)), (vec![(EventKind::QpFatal, handle.token)], 1));
    assert_eq!(query(&mut bed, handle), None);
    assert_refused!(modify(&mut bed, handle, state(State::Error)), Error::XrcOwnerGone(_));
    assert_eq!(bed.call(2, FIRST, |it| it.close_xrc_qp(handle.qp)).unwrap(), None);
    close_domain(&bed, handle).unwrap();
}

#[test]
fn each_call_to_the_daemon_gets_its_own_reply_or_the_devices_failure() {
    let mut bed = Testbed::new(Link::Shm, 1);
    let calls = [(); 3].map(|()| bed.call(0, FIRST, Endpoint::begin_daemon_call).unwrap());
    bed.with_first(0, |it| it.on_xrcd_reply(calls[1], Ok(XrcdId(5))));
    assert!(bed.with_first(0, |it| it.poll_reply(calls[0], false)).is_none());
    bed.with_first(0, |it| it.on_xrcd_reply(calls[0], Err(Refusal::Missing)));
    assert_eq!(reply(&mut bed, 0, calls[0]).unwrap_err().errno(), Errno::AGAIN.raw_os_error());
    assert!(matches!(reply(&mut bed, 0, calls[1]), Ok(Reply::Xrcd(XrcdId(5)))));
    bed.endpoints(0).fail_after_panic();
    assert_refused!(bed.with_first(0, |it| it.poll_reply(calls[2], false)).unwrap(), Error::Fatal);
}

#[test]
fn a_process_whose_opening_was_refused_cannot_change_the_qp() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let (own, owner, xrcd) = (create(&bed), bed.owner(2), open_domain(&bed, 2, 2));
    let (qp, _) = bed.call(2, FIRST, |it| it.begin_open(owner, xrcd, own.qp.number)).unwrap();
    let [init, ..] = bed.steps(QpType::XrcReceive, [1, 0], own.qp.number);
    assert_refused!(modify(&mut bed, Handle { host: 2, qp, ..own }, init), Error::Xrc(..));
    assert_eq!(query(&mut bed, own), Some(State::Reset));
}

#[test]
fn a_qp_that_has_drained_says_so_on_a_handle_in_another_process() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let own = create(&bed);
    let handle = open(&mut bed, 2, DOMAIN, own.qp.number).unwrap();
    connect(&mut bed, own);
    let rts = QpAttr { timeout: Some(14), sq_psn: Some(Psn::new(0)), ..state(State::Rts) };
    for attr in [rts, QpAttr { en_sqd_async_notify: Some(true), ..state(State::Sqd) }] {
        modify(&mut bed, handle, attr).unwrap();
    }
    assert_eq!(bed.events(2), [(EventKind::SendQueueDrained, handle.token)]);
}

#[test]
fn a_call_reaches_an_owner_whose_port_is_down() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let own = create(&bed);
    bed.with_first(1, |it| it.set_port_down(Some("the cable is out")));
    let handle = open(&mut bed, 2, DOMAIN, own.qp.number).unwrap();
    assert_eq!(query(&mut bed, handle), Some(State::Reset));
}

#[test]
fn a_program_that_gets_the_event_of_a_refusal_finds_the_qp_in_the_error_state() {
    let mut bed = Testbed::new(Link::Shm, 3);
    let (own, srq) = (create(&bed), create_srq(&bed, 2, DOMAIN));
    let (requester, [local, remote]) =
        (connect(&mut bed, own), [0, 2].map(|host| bed.zeros(host, 600 << 10)));
    // The NAK waits behind a response for which the requester makes no room.
    let [a, b] = bed.pair(QpType::Uc);
    bed.hosts[0].is_stopped = true;
    bed.stream([b, a], 0..1, 1 << 20);
    bed.run(SOON);
    bed.post_to(requester, srq.to, 0, remote.read(), &local);
    bed.post_to(requester, srq.to, 1, remote.unregistered().read(), &local.part(0, 8));
    let mut has_event = false;
    for _ in 0..2 {
        bed.run(SOON);
        has_event |= bed.events(1).contains(&(EventKind::QpAccess, own.token));
        assert!(!has_event || query(&mut bed, own) == Some(State::Error));
        bed.hosts[0].is_stopped = false;
    }
    assert!(has_event);
}
