//! RC on a link that behaves.

use anyverbs_transport::*;
use anyverbs_wire::{AtomicOp, Body, Position, Rkey, Trailer};

use crate::rig::*;

#[test]
fn a_send_is_gathered_cut_at_the_mtu_and_scattered() {
    let mut pair = Pair::new(QpType::Rc);
    pair.b.post_receive(7, &[sge(0, 100), sge(500, 0), sge(1000, 5000)]);
    pair.a.post(1, Operation::Send(Trailer::Immediate(42)), &[sge(0, 1500), sge(9000, 1001)]);
    pair.run();

    let (from, to) = (&pair.a.host.memory, &pair.b.host.memory);
    assert_eq!(
        [&from[..1500], &from[9000..10001]].concat(),
        [&to[..100], &to[1000..3401]].concat()
    );
    let shape: Vec<_> =
        pair.sent_by(true).iter().map(|s| (s.header.body.position(), s.payload.len())).collect();
    assert_eq!(shape, [(Position::FIRST, 1024), (Position::MIDDLE, 1024), (Position::LAST, 453)]);
    let received = pair.b.host.completions[0];
    assert_eq!((received.id, received.length, received.trailer), (7, 2501, Trailer::Immediate(42)));
    assert_eq!(pair.a.host.outcomes(), [(1, None)]);
}

#[test]
fn only_a_write_with_immediate_data_consumes_a_receive() {
    let mut pair = Pair::new(QpType::Rc);
    pair.b.post_receive(7, &[]);
    pair.a.post(1, Operation::Write(remote(0), None), &[sge(0, 3000)]);
    pair.a.post(2, Operation::Write(remote(3000), Some(9)), &[sge(3000, 3000)]);
    pair.run();

    assert_eq!(pair.a.host.memory[..6000], pair.b.host.memory[..6000]);
    let [received] = pair.b.host.completions[..] else { panic!("one receive completes") };
    assert_eq!(
        (received.opcode, received.length, received.trailer),
        (WcOpcode::ReceiveWrite, 3000, Trailer::Immediate(9))
    );
}

#[test]
fn atomics_return_the_old_value_and_swap_only_on_a_match() {
    let mut pair = Pair::new(QpType::Rc);
    let old = pair.b.host.word(64);
    let ops = [
        AtomicOp::FetchAdd(5),
        AtomicOp::CompareSwap { compare: old, swap: 1 },
        AtomicOp::CompareSwap { compare: old + 5, swap: 2 },
    ];
    for (index, op) in ops.into_iter().enumerate() {
        pair.a.post(index as u64, Operation::Atomic(remote(64), op), &[sge(index * 8, 8)]);
    }
    pair.run();
    assert_eq!([0, 8, 16].map(|at| pair.a.host.word(at)), [old, old + 5, old + 5]);
    assert_eq!(pair.b.host.word(64), 2);
}

#[test]
fn zero_bytes_need_no_valid_key_or_address() {
    let mut pair = Pair::new(QpType::Rc);
    let junk = Remote { address: u64::MAX, key: Rkey(0xBAD) };
    pair.a.post(1, Operation::Write(junk, None), &[]);
    pair.a.post(2, Operation::Read(junk), &[]);
    pair.a.post(3, Operation::Write(remote(0), None), &[Sge::default(), sge(0, 8)]);
    pair.run();
    assert_eq!(pair.a.host.outcomes(), [(1, None), (2, None), (3, None)]);
}

#[test]
fn packets_that_arrive_together_share_one_ack() {
    let mut pair = Pair::new(QpType::Rc);
    (0..4).for_each(|id| pair.a.post(id, Operation::Write(remote(0), None), &[sge(0, 8)]));
    pair.run();
    assert_eq!((pair.sent_by(false).len(), pair.a.host.completions.len()), (1, 4));
}

#[test]
fn the_msn_rises_once_at_the_last_packet() {
    let mut pair = Pair::new(QpType::Rc);
    pair.a.post(1, Operation::Write(remote(0), None), &[sge(0, 200_000)]);
    pair.run();
    let msn = |sent: &&Sent| match sent.header.body {
        Body::Ack(aeth) => aeth.msn,
        other => panic!("{other:?}"),
    };
    let msns: Vec<_> = pair.sent_by(false).iter().map(msn).collect();
    let (last, earlier) = msns.split_last().unwrap();
    assert!(!earlier.is_empty() && earlier.iter().all(|&msn| msn == 0) && *last == 1, "{msns:?}");
}

#[test]
fn a_fenced_request_sends_what_the_read_before_it_fetched() {
    let mut pair = Pair::new(QpType::Rc);
    pair.a.post(1, Operation::Read(remote(0)), &[sge(0, 5000)]);
    let copy = Operation::Write(remote(8192), None);
    pair.a.try_post(2, copy, Data::Registered(&[sge(0, 5000)]), SendFlags::FENCE).unwrap();
    pair.run();
    assert_eq!(pair.b.host.memory[..5000], pair.b.host.memory[8192..13192]);
}

#[test]
fn no_more_reads_are_outstanding_than_the_attribute_allows() {
    let mut pair =
        Pair::with(QpType::Rc, Attributes { max_rd_atomic: 2, ..attributes() }, attributes());
    (0..6).for_each(|id| pair.a.post(id, Operation::Read(remote(0)), &[sge(0, 8)]));
    pair.run();
    let mut outstanding = 0;
    for sent in &pair.log {
        outstanding += if sent.from_a { 1 } else { -1 };
        assert!(outstanding <= 2);
    }
    assert_eq!(pair.a.host.completions.len(), 6);
}

#[test]
fn inline_data_is_sent_as_it_was_when_posted() {
    let mut pair = Pair::new(QpType::Rc);
    pair.b.post_receive(1, &[sge(0, 64)]);
    pair.a.try_post(1, SEND, Data::Inline(b"as posted"), SendFlags::SOLICITED).unwrap();
    pair.run();
    assert_eq!(&pair.b.host.memory[..9], b"as posted");
    assert!(pair.b.host.completions[0].solicited);
    assert_eq!(pair.a.host.completions, [], "it was not signalled");
}

#[test]
fn an_atomic_write_and_a_flush_complete_by_their_own_responses() {
    let mut pair = Pair::new(QpType::Rc);
    let write = Operation::AtomicWrite(remote(8));
    pair.a.try_post(1, write, Data::Inline(&7u64.to_ne_bytes()), SendFlags::SIGNALED).unwrap();
    pair.a.post(2, Operation::Flush { remote: remote(0), length: 64, kind: 1 }, &[]);
    pair.lose(|sent, nth| !sent.from_a && nth == 0);
    pair.run();
    assert_eq!((pair.a.host.outcomes(), pair.b.host.word(8)), (vec![(1, None), (2, None)], 7));
}
