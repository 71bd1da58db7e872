//! Which attributes each change of state needs and takes, for each type of queue pair.

use anyverbs_transport::State::*;
use anyverbs_transport::*;

use crate::rig::*;

const IDENTITY: &str = "PKEY_INDEX|PORT|ACCESS_FLAGS";
const PATH: &str = "AV|PATH_MTU|DEST_QPN|RQ_PSN";
const RESPONDER: &str = "MAX_DEST_RD_ATOMIC|MIN_RNR_TIMER";
const REQUESTER: &str = "TIMEOUT|RETRY_CNT|RNR_RETRY|MAX_QP_RD_ATOMIC";

fn fields(lists: &[&str]) -> AttrMask {
    lists
        .iter()
        .flat_map(|list| list.split('|'))
        .map(|it| AttrMask::from_name(it).unwrap())
        .collect()
}

/// What the specification needs, and what it allows besides.
fn rule(kind: QpType, from: State, to: State) -> Option<(AttrMask, AttrMask)> {
    let (needed, optional): (&[&str], &[&str]) = match (kind, from, to) {
        (_, Reset, Error) => return None,
        (_, _, Reset | Error) => (&[], &[]),
        (QpType::Ud, Reset, Init) => (&["PKEY_INDEX|PORT|QKEY"], &[]),
        (QpType::Ud, Init, Init) | (QpType::Ud, Sqd, Sqd) => (&[], &["PKEY_INDEX|PORT|QKEY"]),
        (QpType::Ud, Init, Rtr) => (&[], &["PKEY_INDEX|QKEY"]),
        (QpType::Ud, Rtr, Rts) => (&["SQ_PSN"], &["CUR_STATE|QKEY"]),
        (QpType::Ud, Rts | Sqd, Rts) => (&[], &["CUR_STATE|QKEY"]),
        (_, Reset, Init) => (&[IDENTITY], &[]),
        (_, Init, Init) => (&[], &[IDENTITY]),
        (_, Rts, Sqd) => (&[], &["EN_SQD_ASYNC_NOTIFY"]),
        (QpType::Uc, Init, Rtr) => (&[PATH], &["ACCESS_FLAGS|PKEY_INDEX"]),
        (QpType::Uc, Rtr, Rts) => (&["SQ_PSN"], &["CUR_STATE|ACCESS_FLAGS"]),
        (QpType::Uc, Rts | Sqd, Rts) => (&[], &["CUR_STATE|ACCESS_FLAGS"]),
        (QpType::Uc, Sqd, Sqd) => (&[], &[IDENTITY, "AV"]),
        (QpType::XrcSend, Init, Rtr) => (&[PATH], &["ACCESS_FLAGS|PKEY_INDEX", RESPONDER]),
        (QpType::XrcReceive, Rtr, Rts) => {
            (&["SQ_PSN|TIMEOUT"], &["CUR_STATE|ACCESS_FLAGS|MIN_RNR_TIMER", REQUESTER])
        }
        (_, Init, Rtr) => (&[PATH, RESPONDER], &["ACCESS_FLAGS|PKEY_INDEX"]),
        (_, Rtr, Rts) => (&["SQ_PSN", REQUESTER], &["CUR_STATE|ACCESS_FLAGS|MIN_RNR_TIMER"]),
        (_, Rts | Sqd, Rts) => (&[], &["CUR_STATE|ACCESS_FLAGS|MIN_RNR_TIMER"]),
        (_, Sqd, Sqd) => (&[], &[IDENTITY, "AV", REQUESTER, RESPONDER]),
        _ => return None,
    };
    Some((fields(needed), fields(optional)))
}

fn changes(from: State, to: State, given: AttrMask) -> QpAttr {
    let (it, has) = (attributes(), |field| given.contains(field));
    QpAttr {
        state: Some(to),
        cur_state: has(AttrMask::CUR_STATE).then_some(from),
        en_sqd_async_notify: has(AttrMask::EN_SQD_ASYNC_NOTIFY).then_some(true),
        access: has(AttrMask::ACCESS_FLAGS).then_some(it.access),
        pkey_index: has(AttrMask::PKEY_INDEX).then_some(0),
        port: has(AttrMask::PORT).then_some(1),
        qkey: has(AttrMask::QKEY).then_some(QKEY),
        route: has(AttrMask::AV).then_some(it.route),
        mtu: has(AttrMask::PATH_MTU).then_some(it.mtu),
        timeout: has(AttrMask::TIMEOUT).then_some(31),
        retry_cnt: has(AttrMask::RETRY_CNT).then_some(7),
        rnr_retry: has(AttrMask::RNR_RETRY).then_some(7),
        rq_psn: has(AttrMask::RQ_PSN).then_some(it.rq_psn),
        max_rd_atomic: has(AttrMask::MAX_QP_RD_ATOMIC).then_some(limits::READS),
        min_rnr_timer: has(AttrMask::MIN_RNR_TIMER).then_some(31),
        sq_psn: has(AttrMask::SQ_PSN).then_some(it.sq_psn),
        max_dest_rd_atomic: has(AttrMask::MAX_DEST_RD_ATOMIC).then_some(limits::READS),
        dest: has(AttrMask::DEST_QPN).then_some(it.dest),
    }
}

fn bring(end: &mut End, state: State) {
    end.move_to(Reset).unwrap();
    let steps = End::steps(end.qp.qp_type(), 2, &attributes());
    steps.into_iter().take(state as usize).for_each(|step| end.modify(step).unwrap());
    if matches!(state, Sqd | Error) {
        end.move_to(state).unwrap();
    }
}

#[test]
fn each_change_of_state_needs_and_takes_what_the_specification_says() {
    const STATES: [State; 6] = [Reset, Init, Rtr, Rts, Sqd, Error];
    for kind in [QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcSend, QpType::XrcReceive] {
        let mut end = End::new(kind, 1);
        for (from, to) in STATES.into_iter().flat_map(|from| STATES.map(|to| (from, to))) {
            let mut attempt = |given| {
                bring(&mut end, from);
                end.modify(changes(from, to, given)).map(|()| end.qp.state())
            };
            let Some((needed, optional)) = rule(kind, from, to) else {
                assert_eq!(attempt(AttrMask::empty()), Err(ModifyError::Transition(from, to)));
                continue;
            };
            assert_eq!(attempt(needed | optional), Ok(to), "{kind} from {from} to {to}");
            for field in AttrMask::all() {
                let wanted = match (needed.contains(field), optional.contains(field)) {
                    (true, _) => Err(ModifyError::Missing(from, to, field)),
                    (_, true) => Ok(to),
                    _ => Err(ModifyError::Unexpected(from, to, field)),
                };
                assert_eq!(attempt(needed ^ field), wanted, "{kind} from {from} to {to}");
            }
        }
    }
}

#[test]
fn a_value_out_of_range_or_a_wrong_current_state_is_named() {
    let (mut end, none) = (End::new(QpType::Rc, 1), QpAttr::default());
    bring(&mut end, Sqd);
    for (wrong, field) in [
        (QpAttr { port: Some(0), ..none }, AttrMask::PORT),
        (QpAttr { pkey_index: Some(1), ..none }, AttrMask::PKEY_INDEX),
        (QpAttr { timeout: Some(32), ..none }, AttrMask::TIMEOUT),
        (QpAttr { max_rd_atomic: Some(limits::READS + 1), ..none }, AttrMask::MAX_QP_RD_ATOMIC),
    ] {
        assert_eq!(end.modify(wrong), Err(ModifyError::Value(field)));
    }
    let mistaken = QpAttr { state: Some(Rts), cur_state: Some(Rtr), ..none };
    assert_eq!(end.modify(mistaken), Err(ModifyError::Assumed(Sqd)));
    assert_eq!((AttrMask::PORT | AttrMask::QKEY).to_string(), "IBV_QP_PORT | IBV_QP_QKEY");
}

#[test]
fn only_a_qp_that_is_ready_takes_packets_and_the_first_in_rtr_is_an_event() {
    let mut sender = Pair::new(QpType::Rc).a;
    (0..2).for_each(|id| sender.post(id, Operation::Write(remote(0), None), &[]));
    let (writes, mut end) = (sender.sends(RING), End::new(QpType::Rc, 2));
    for state in [Reset, Init, Error] {
        bring(&mut end, state);
        assert_eq!(end.take(writes[0], &[]), Err(Discard::WrongState));
    }
    for (state, events) in
        [(Rtr, &[Event::Established][..]), (Rts, &[]), (Rtr, &[Event::Established])]
    {
        bring(&mut end, state);
        end.host.events.clear();
        for &write in &writes {
            end.take(write, &[]).unwrap();
            assert_eq!(end.host.events, events);
        }
    }
}

#[test]
fn a_drain_is_told_only_if_asked_for_and_is_not_begun_twice() {
    let mut pair = Pair::new(QpType::Rc);
    pair.a.modify(changes(Rts, Sqd, AttrMask::EN_SQD_ASYNC_NOTIFY)).unwrap();
    assert_eq!((pair.a.qp.is_draining(), &pair.a.host.events[..]), (false, &[Event::Drained][..]));
    pair.a.move_to(Rts).unwrap();
    pair.a.post(1, Operation::Write(remote(0), None), &[]);
    pair.run_for(LATENCY / 2);
    pair.a.move_to(Sqd).unwrap();
    assert_eq!(pair.a.move_to(Sqd), Err(ModifyError::Draining));
    pair.run();
    assert_eq!((pair.a.host.completions.len(), pair.a.host.events.len()), (1, 1));
}

#[test]
fn a_change_within_sqd_begins_no_second_drain() {
    let mut end = Pair::new(QpType::Rc).a;
    end.modify(changes(Rts, Sqd, AttrMask::EN_SQD_ASYNC_NOTIFY)).unwrap();
    end.post(1, SEND, &[]);
    end.modify(QpAttr { state: Some(Sqd), timeout: Some(10), ..QpAttr::default() }).unwrap();
    assert_eq!((end.qp.attributes().timeout, end.qp.is_draining()), (10, false));
    assert_eq!((end.sends(RING), &end.host.events[..]), (vec![], &[Event::Drained][..]));
}

#[test]
fn the_error_state_flushes_all_work_once_and_a_reset_flushes_none() {
    for (state, outcomes) in [(Error, &[1, 2][..]), (Reset, &[])] {
        let mut end = Pair::new(QpType::Rc).a;
        end.post(1, SEND, &[]);
        end.post_receive(2, &[]);
        (0..2).for_each(|_| end.move_to(state).unwrap());
        let flushed: Vec<_> = outcomes.iter().map(|&id| (id, Some(Status::Flushed))).collect();
        assert_eq!((end.host.outcomes(), end.host.events.len()), (flushed, outcomes.len() / 2));
        assert_eq!((end.qp.outstanding().len(), end.qp.receive_queue().unwrap().posted()), (0, 0));
    }
}

#[test]
fn a_reset_leaves_the_number_and_the_ports_mtu_and_no_other_attribute() {
    let (number, mtu) = (anyverbs_wire::Qpn::new(5), anyverbs_wire::Mtu::B4096);
    let mut end = End::of(Qp::new(number, QpType::Rc, DOMAIN, &CAPACITY, false, false, mtu));
    let fresh = Attributes { mtu, ..Attributes::default() };
    assert_eq!(*end.qp.attributes(), fresh);
    bring(&mut end, Rts);
    end.move_to(Reset).unwrap();
    assert_eq!((end.qp.number(), *end.qp.attributes()), (number, fresh));
}
