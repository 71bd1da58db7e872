//! Paths that lose packets under load, and that QPs share.

use std::time::Duration;

use anyverbs_transport::*;
use anyverbs_wire::{Body, Header, Reth};

use crate::rig::*;

fn congested(attributes_of_a: Attributes) -> Pair {
    let mut pair = Pair::with(QpType::Rc, attributes_of_a, attributes());
    pair.drops_under_load = true;
    pair
}

#[test]
fn silence_fails_at_the_prescribed_time_after_more_than_the_prescribed_tries() {
    for retry_cnt in [0, 3, 7] {
        let mut pair = congested(Attributes { retry_cnt, ..attributes() });
        pair.lose(|_, _| true);
        pair.a.post(1, SEND, &[sge(0, 8)]);
        pair.run();
        assert_eq!(pair.a.host.outcomes(), [(1, Some(Status::RetryExceeded))]);
        assert_eq!(pair.now, Duration::from_nanos(4096 << 14) * (u32::from(retry_cnt) + 1));
        assert_eq!(pair.log.len(), 4 * (usize::from(retry_cnt) + 1) + 2);
    }
}

#[test]
fn gaps_and_timeouts_cost_no_retry() {
    let mut pair = congested(Attributes { retry_cnt: 0, ..attributes() });
    pair.lose(|_, nth| nth % 7 == 3 || nth < 2);
    (0..8).for_each(|id| pair.a.post(id, Operation::Write(remote(0), None), &[sge(0, 20_000)]));
    pair.run();
    assert_eq!(pair.a.host.outcomes(), Vec::from_iter((0..8).map(|id| (id, None))));
    assert_eq!(pair.a.host.memory[..20_000], pair.b.host.memory[..20_000]);
}

fn with_credit(credit: u32) -> Outbox {
    Outbox { credit: Some(credit), ..WIRE }
}

#[test]
fn a_qp_without_credit_waits_with_its_timer_stopped() {
    let mut end = Pair::new(QpType::Rc).a;
    end.post(1, Operation::Write(remote(0), None), &[sge(0, 30_000)]);
    assert_eq!(end.qp.transmit(&mut end.host, &mut with_credit(0)), Err(Blocked::Credit));
    assert_eq!((end.qp.is_timed(), end.qp.flight().bytes), (false, 0));

    // A frame that has begun may pass the credit. Each asks for its ACK, since it may be the last.
    let sent = end.sends(with_credit(8193));
    assert_eq!((sent.len(), end.qp.flight().bytes), (16, 16 << 10));
    assert!(sent[7].ack_request && sent[15].ack_request && end.qp.is_timed());
    assert_eq!(end.qp.transmit(&mut end.host, &mut with_credit(16 << 10)), Err(Blocked::Credit));
    assert!(end.qp.is_timed());
}

#[test]
fn a_probe_needs_no_credit_and_a_whole_timeout_gives_the_credit_back() {
    let mut end = Pair::new(QpType::Rc).a;
    let link = |credit| Outbox { drops_under_load: true, ..with_credit(credit) };
    end.post(1, Operation::Read(remote(0)), &[sge(0, 8192)]);
    end.sends(link(1));
    assert_eq!(
        end.qp.flight(),
        Flight { bytes: 8192, is_read: true, unacked: psn(0), has_lost: false }
    );

    let mut now = Duration::ZERO;
    while now < Duration::from_nanos(4096 << 14) {
        assert_eq!(end.qp.flight().bytes, 8192);
        now = end.qp.deadline(now, true).unwrap();
        assert!(end.qp.tick(now, |_| false, &mut end.host));
        assert!(matches!(
            end.sends(link(0))[..],
            [Header { body: Body::Read(Reth { length: 1024, .. }), .. }]
        ));
    }
    assert_eq!(
        end.qp.flight(),
        Flight { bytes: 0, is_read: true, unacked: psn(0), has_lost: true }
    );
}
