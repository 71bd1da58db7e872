//! Which attributes each change of state needs and takes, for each type of queue pair.

use anyverbs_transport::State::*;
use anyverbs_transport::*;

use crate::rig::*;

const IDENTITY: &str = "PKEY_INDEX|PORT|ACCESS_FLAGS";
const PATH: &str = "AV|PATH_MTU|DEST_QPN|RQ_PSN";
const RESPONDER: &str = "MAX_DEST_RD_ATOMIC|MIN_RNR_TIMER";
const REQUESTER: &str = "TIMEOUT|RETRY_CNT|RNR_RETRY|MAX_QP_RD_ATOMIC";

fn fields(lists: &[&str]) -> Field {
    lists.iter().flat_map(|list| list.split('|')).map(|it| Field::from_name(it).unwrap()).collect()
}

/// What the specification needs, and what it allows besides.
fn rule(kind: Kind, from: State, to: State) -> Option<(Field, Field)> {
    let (needed, optional): (&[&str], &[&str]) = match (kind, from, to) {
        (_, Reset, Error) => return None,
        (_, _, Reset | Error) => (&[], &[]),
        (Kind::Ud, Reset, Init) => (&["PKEY_INDEX|PORT|QKEY"], &[]),
        (Kind::Ud, Init, Init) | (Kind::Ud, Sqd, Sqd) => (&[], &["PKEY_INDEX|PORT|QKEY"]),
        (Kind::Ud, Init, Rtr) => (&[], &["PKEY_INDEX|QKEY"]),
        (Kind::Ud, Rtr, Rts) => (&["SQ_PSN"], &["CUR_STATE|QKEY"]),
        (Kind::Ud, Rts | Sqd, Rts) => (&[], &["CUR_STATE|QKEY"]),
        (_, Reset, Init) => (&[IDENTITY], &[]),
        (_, Init, Init) => (&[], &[IDENTITY]),
        (_, Rts, Sqd) => (&[], &["EN_SQD_ASYNC_NOTIFY"]),
        (Kind::Uc, Init, Rtr) => (&[PATH], &["ACCESS_FLAGS|PKEY_INDEX"]),
        (Kind::Uc, Rtr, Rts) => (&["SQ_PSN"], &["CUR_STATE|ACCESS_FLAGS"]),
        (Kind::Uc, Rts | Sqd, Rts) => (&[], &["CUR_STATE|ACCESS_FLAGS"]),
        (Kind::Uc, Sqd, Sqd) => (&[], &[IDENTITY, "AV"]),
        (Kind::XrcSend, Init, Rtr) => (&[PATH], &["ACCESS_FLAGS|PKEY_INDEX", RESPONDER]),
        (Kind::XrcReceive, Rtr, Rts) => {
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

fn changes(from: State, to: State, given: Field) -> Changes {
    let (it, has) = (attributes(), |field| given.contains(field));
    Changes {
        state: Some(to),
        assumed_state: has(Field::CUR_STATE).then_some(from),
        notify_drained: has(Field::EN_SQD_ASYNC_NOTIFY).then_some(true),
        access: has(Field::ACCESS_FLAGS).then_some(it.access),
        pkey_index: has(Field::PKEY_INDEX).then_some(0),
        port: has(Field::PORT).then_some(1),
        qkey: has(Field::QKEY).then_some(QKEY),
        route: has(Field::AV).then_some(it.route),
        mtu: has(Field::PATH_MTU).then_some(it.mtu),
        timeout: has(Field::TIMEOUT).then_some(31),
        retries: has(Field::RETRY_CNT).then_some(7),
        rnr_retries: has(Field::RNR_RETRY).then_some(7),
        receive_psn: has(Field::RQ_PSN).then_some(it.receive_psn),
        reads_out: has(Field::MAX_QP_RD_ATOMIC).then_some(limits::READS),
        rnr_timer: has(Field::MIN_RNR_TIMER).then_some(31),
        send_psn: has(Field::SQ_PSN).then_some(it.send_psn),
        reads_in: has(Field::MAX_DEST_RD_ATOMIC).then_some(limits::READS),
        dest: has(Field::DEST_QPN).then_some(it.dest),
    }
}

fn bring(end: &mut End, state: State) {
    end.move_to(Reset).unwrap();
    let steps = End::steps(end.qp.kind(), 2, &attributes());
    steps.into_iter().take(state as usize).for_each(|step| end.modify(step).unwrap());
    if matches!(state, Sqd | Error) {
        end.move_to(state).unwrap();
    }
}

#[test]
fn each_change_of_state_needs_and_takes_what_the_specification_says() {
    const STATES: [State; 6] = [Reset, Init, Rtr, Rts, Sqd, Error];
    for kind in [Kind::Rc, Kind::Uc, Kind::Ud, Kind::XrcSend, Kind::XrcReceive] {
        let mut end = End::new(kind, 1);
        for (from, to) in STATES.into_iter().flat_map(|from| STATES.map(|to| (from, to))) {
            let mut attempt = |given| {
                bring(&mut end, from);
                end.modify(changes(from, to, given)).map(|()| end.qp.state())
            };
            let Some((needed, optional)) = rule(kind, from, to) else {
                assert_eq!(attempt(Field::empty()), Err(ModifyError::Transition(from, to)));
                continue;
            };
            assert_eq!(attempt(needed | optional), Ok(to), "{kind} from {from} to {to}");
            for field in Field::all() {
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
    let (mut end, none) = (End::new(Kind::Rc, 1), Changes::default());
    bring(&mut end, Sqd);
    for (wrong, field) in [
        (Changes { port: Some(2), ..none }, Field::PORT),
        (Changes { pkey_index: Some(1), ..none }, Field::PKEY_INDEX),
        (Changes { timeout: Some(32), ..none }, Field::TIMEOUT),
        (Changes { reads_out: Some(limits::READS + 1), ..none }, Field::MAX_QP_RD_ATOMIC),
    ] {
        assert_eq!(end.modify(wrong), Err(ModifyError::Value(field)));
    }
    let mistaken = Changes { state: Some(Rts), assumed_state: Some(Rtr), ..none };
    assert_eq!(end.modify(mistaken), Err(ModifyError::Assumed(Sqd)));
    assert_eq!((Field::PORT | Field::QKEY).to_string(), "IBV_QP_PORT | IBV_QP_QKEY");
}

#[test]
fn only_a_qp_that_is_ready_takes_packets_and_the_first_in_rtr_is_an_event() {
    let mut sender = Pair::new(Kind::Rc).a;
    (0..2).for_each(|id| sender.post(id, Operation::Write(remote(0), None), &[]));
    let (writes, mut end) = (sender.sends(RING), End::new(Kind::Rc, 2));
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
    let mut pair = Pair::new(Kind::Rc);
    pair.a.modify(changes(Rts, Sqd, Field::EN_SQD_ASYNC_NOTIFY)).unwrap();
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
fn the_error_state_flushes_all_work_once_and_a_reset_flushes_none() {
    for (state, outcomes) in [(Error, &[1, 2][..]), (Reset, &[])] {
        let mut end = Pair::new(Kind::Rc).a;
        end.post(1, SEND, &[]);
        end.post_receive(2, &[]);
        (0..2).for_each(|_| end.move_to(state).unwrap());
        let flushed: Vec<_> = outcomes.iter().map(|&id| (id, Some(Status::Flushed))).collect();
        assert_eq!((end.host.outcomes(), end.host.events.len()), (flushed, outcomes.len() / 2));
        assert_eq!((end.qp.outstanding().len(), end.qp.receive_queue().unwrap().held()), (0, 0));
    }
}

#[test]
fn a_reset_leaves_the_number_and_the_ports_mtu_and_no_other_attribute() {
    let (number, mtu) = (anyverbs_wire::Qpn::new(5), anyverbs_wire::Mtu::B4096);
    let mut end = End::of(Qp::new(number, Kind::Rc, DOMAIN, &CAPACITY, false, false, mtu));
    let fresh = Attributes { mtu, ..Attributes::default() };
    assert_eq!(*end.qp.attributes(), fresh);
    bring(&mut end, Rts);
    end.move_to(Reset).unwrap();
    assert_eq!((end.qp.number(), *end.qp.attributes()), (number, fresh));
}
