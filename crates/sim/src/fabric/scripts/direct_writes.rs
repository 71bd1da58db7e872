//! WRITEs that their sender stores itself, and the end of the grants that allow that.

use anyverbs_control::Traffic;
use anyverbs_control::admin::NetworkPartition;
use anyverbs_device::engine::event::Tracing;
use anyverbs_transport::{Access, Denial, Failure, QpAttr, QpType, State};

use super::testbed::*;
use crate::fabric::platform::slot_of;
use crate::world::address;

/// Runs `script` on a connection that has had as many WRITEs to a buffer as a grant takes.
fn after_writes(options: Options, script: impl FnOnce(&mut Testbed, [Qp; 2], Buffer)) {
    let mut bed = Testbed::with(Link::Shm, vec![options; 2]);
    bed.stats_page().clone().run_with_liveness(slot_of(1).0, || {
        let (ends, target, zero) = (bed.pair(QpType::Rc), bed.zeros(1, 8), bed.zeros(0, 1));
        for _ in 0..3 {
            assert_eq!(bed.execute(ends[0], target.part(3, 1).write(), &zero), None);
        }
        script(&mut bed, ends, target);
    });
}

fn with_grant(script: impl FnOnce(&mut Testbed, [Qp; 2], Buffer)) {
    after_writes(Options::default(), |bed, ends, target| {
        assert_eq!(bed.traffic(0, Traffic::DirectWrites), 1);
        script(bed, ends, target);
    });
}

#[test]
fn a_write_lands_in_its_place_in_a_peer_that_does_not_run() {
    with_grant(|bed, [a, _], target| {
        bed.hosts[1].is_stopped = true;
        for offset in [0, 6] {
            let source = bed.buffer(0, &[1, 2]);
            assert_eq!(bed.execute(a, target.part(offset, 2).write(), &source), None);
        }
        assert_eq!(target.bytes(), [1, 2, 0, 0, 0, 0, 1, 2]);
    });
}

#[test]
fn a_grant_is_for_one_qp_one_key_and_that_keys_range() {
    let refused = Some(Failure::RefusedAccess);
    with_grant(|bed, [a, _], target| {
        let ([c, d], source) = (bed.pair(QpType::Rc), bed.buffer(0, &[1; 9]));
        // The first acknowledgement lets a QP try direct WRITEs.
        assert_eq!(bed.execute(c, target.read(), &bed.zeros(0, 1)), None);
        bed.modify(d, QpAttr { access: Some(Access::empty()), ..QpAttr::default() }).unwrap();
        for _ in 0..3 {
            assert_eq!(bed.execute(a, target.write(), &bed.zeros(0, 1)), None);
        }
        assert!(bed.execute(c, target.write(), &source.part(0, 8)).is_some());
        assert_eq!(target.bytes(), [0; 8]);
    });
    with_grant(|bed, [a, _], target| {
        let closed = bed.register(1, &[0; 8], Access::LOCAL_WRITE);
        assert_eq!(bed.execute(a, closed.write(), &bed.buffer(0, &[1; 8])), refused);
        assert_eq!([target.bytes(), closed.bytes()], [[0; 8]; 2]);
    });
    with_grant(|bed, [a, _], target| {
        assert_eq!(bed.execute(a, target.write(), &bed.buffer(0, &[1; 9])), refused);
        assert_eq!(target.bytes(), [0; 8]);
    });
    with_grant(|bed, [a, _], target| {
        let failure = bed.execute(a, target.write(), &bed.buffer(0, &[1; 8]).unregistered());
        assert_eq!(failure, Some(Failure::LocalMemory(Denial::Key)));
    });
}

#[test]
fn a_qp_whose_responder_has_been_connected_to_another_cannot_use_that_ones_grant() {
    with_grant(|bed, [stale, b], target| {
        let new = bed.create_qp(stale.cq, |_| {}).unwrap();
        bed.move_to(b, State::Reset);
        bed.connect([new, b]);
        for _ in 0..3 {
            assert_eq!(bed.execute(new, target.write(), &bed.zeros(0, 1)), None);
        }
        assert!(bed.traffic(0, Traffic::DirectWrites) > 1);
        bed.post(stale, 0, target.write(), &bed.buffer(0, &[1; 8]));
        bed.run(LONG);
        assert_eq!(bed.outcomes(stale.cq), [(0, Some(Failure::NoAnswer))]);
    });
}

#[test]
fn nothing_is_stored_once_the_key_the_qp_or_the_path_is_gone() {
    let endings: [fn(&mut Testbed, Qp, &Buffer); 8] = [
        |bed, _, target| bed.deregister(1, target.sge.key.0).unwrap(),
        |bed, qp, _| bed.move_to(qp, State::Error),
        |bed, qp, _| bed.move_to(qp, State::Reset),
        |bed, qp, _| bed.destroy(qp),
        |bed, qp, _| {
            bed.modify(qp, QpAttr { access: Some(Access::empty()), ..QpAttr::default() }).unwrap();
        },
        |bed, qp, target| bed.post(qp, 0, SEND, &target.unregistered()),
        |bed, qp, _| assert!(bed.with_first(1, |it| it.fail_qp(qp.number))),
        |bed, _, _| {
            let partition = NetworkPartition::between(address(0), address(1));
            bed.with_first(1, |it| it.set_partitions(vec![partition]));
        },
    ];
    for (index, end) in endings.into_iter().enumerate() {
        with_grant(|bed, [a, b], target| {
            end(bed, b, &target);
            bed.post(a, 0, target.write(), &bed.buffer(0, &[1; 8]));
            bed.run(LONG);
            assert_eq!(target.bytes(), [0; 8], "ending {index}");
            assert!(bed.outcomes(a.cq)[0].1.is_some(), "ending {index}");
        });
    }
}

#[test]
fn a_write_takes_the_ring_if_a_tap_at_either_end_or_an_observer_must_see_it() {
    let packets = Tracing { packets: true, ..Tracing::default() };
    let partition = NetworkPartition::between(address(2), address(3));
    let cases = [(false, None, 2), (true, None, 0), (false, Some(0), 0), (false, Some(1), 0)];
    for (all_writes, tapped, direct) in cases {
        let options = Options { tracing: Tracing { all_writes, ..packets }, ..Options::default() };
        after_writes(options, |bed, [a, _], target| {
            if let Some(host) = tapped {
                bed.with_first(host, |it| it.set_partitions(vec![partition]));
            }
            let before = bed.traffic(0, Traffic::DirectWrites);
            for byte in 1..3 {
                assert_eq!(bed.execute(a, target.write(), &bed.buffer(0, &[byte; 8])), None);
                assert_eq!(target.bytes(), [byte; 8]);
            }
            assert_eq!(bed.traffic(0, Traffic::DirectWrites) - before, direct);
        });
    }
}

#[test]
fn a_write_that_cannot_be_stored_wakes_a_thread_that_stands_by_at_once() {
    let mut bed = Testbed::new(Link::Shm, 2);
    bed.hides_pids = true;
    let ([a, b], target) = (bed.pair(QpType::Rc), bed.zeros(1, 1));
    assert_eq!(bed.execute(a, target.write(), &bed.zeros(0, 1)), None);
    // Nothing then looks at the backlog, but for the script's few polls.
    bed.hosts[0].is_stopped = true;
    for value in 1..5 {
        assert_eq!(bed.successes(b.cq), [0; 0]);
        bed.post(a, 0, target.write(), &bed.buffer(0, &[value]));
        bed.run(micros(100));
        assert_eq!((target.bytes(), bed.successes(a.cq)), (vec![value], vec![0]));
    }
}

#[test]
fn a_grant_for_reads_allows_no_write_and_turns_no_read_into_one() {
    with_grant(|bed, [a, _], _| {
        let (remote, local) = (bed.register(1, &[1; 8], Access::REMOTE_READ), bed.zeros(0, 8));
        // One request in 31 asks for a grant, in case its memory can be mapped.
        for _ in 0..100 {
            local.region.write(0, &[0; 8]).unwrap();
            assert_eq!(bed.execute(a, remote.read(), &local), None);
            assert_eq!([local.bytes(), remote.bytes()], [[1; 8]; 2]);
        }
        assert_eq!(bed.execute(a, remote.write(), &bed.zeros(0, 8)), Some(Failure::RefusedAccess));
        assert_eq!(remote.bytes(), [1; 8]);
    });
}

#[test]
fn a_requester_that_is_connected_anew_cannot_use_the_grant_of_its_old_responder() {
    with_grant(|bed, [a, b], target| {
        let new = bed.create_qp(b.cq, |_| {}).unwrap();
        bed.bring_up(new, a, |[init, ..]| init.access = Some(Access::REMOTE_READ));
        // That change has revoked the grant, so the old connection gets it again.
        for _ in 0..3 {
            assert_eq!(bed.execute(a, target.write(), &bed.zeros(0, 1)), None);
        }
        bed.move_to(a, State::Reset);
        bed.bring_up(a, new, |_| {});
        assert_eq!(bed.execute(a, target.read(), &bed.zeros(0, 1)), None);
        assert!(bed.execute(a, target.write(), &bed.buffer(0, &[1; 8])).is_some());
        assert_eq!(target.bytes(), [0; 8]);
    });
}
