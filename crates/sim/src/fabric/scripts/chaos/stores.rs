//! Data that reaches memory late.

use anyverbs_device::MwType;
use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_transport::{Access, Bind, Operation, QpType, Remote, Sge, State};
use anyverbs_wire::{AtomicOp, Lkey, Rkey};

use super::*;

fn word(buffer: &Buffer) -> u64 {
    u64::from_ne_bytes(buffer.bytes().try_into().unwrap())
}

fn has_landed(buffer: &Buffer) -> bool {
    !buffer.bytes().contains(&0)
}

/// Has the second host execute the requests that have been posted, with no time passing.
fn execute_now(bed: &Testbed) {
    bed.with_first(1, |it| it.drive(None));
}

/// Has the second host take a SEND of ones, and says whether its store is deferred.
fn receive_ones(bed: &Testbed, ends: [Qp; 2], into: &Buffer) -> bool {
    bed.receive(ends[1], 0, into);
    bed.send(ends, 0, &bed.buffer(0, &vec![1; into.sge.length as usize]));
    execute_now(bed);
    !has_landed(into)
}

fn poll_one(bed: &Testbed, cq: Cq) {
    assert_eq!(bed.endpoints(cq.host).poll_cq(cq.id, 1, |_, _| {}).unwrap().count, 1);
}

#[test]
fn a_poll_brings_the_data_of_its_completion_to_memory_and_no_later_data() {
    let is_still_deferred = on_each_seed(Link::Shm, 1, |bed| {
        let [ends @ [_, b], other] = [(); 2].map(|()| bed.pair(QpType::Rc));
        let [first, second, others] = [(); 3].map(|()| bed.zeros(1, 8));
        receive_ones(bed, other, &others);
        receive_ones(bed, ends, &first);
        receive_ones(bed, ends, &second);
        bed.run_until(|bed| bed.waiting(b.cq) == 2);
        poll_one(bed, b.cq);
        assert!(has_landed(&first));
        let is_deferred = !has_landed(&second);
        poll_one(bed, b.cq);
        assert!(has_landed(&second));
        is_deferred && !has_landed(&others)
    });
    assert_sometimes(&is_still_deferred);
}

#[test]
fn the_result_of_a_read_is_in_memory_once_its_completion_is_polled() {
    let is_deferred = on_each_seed(Link::Shm, 0, |bed| {
        let ([a, _], local) = (bed.pair(QpType::Rc), bed.zeros(0, 8));
        bed.post(a, 0, bed.buffer(1, &[1; 8]).read(), &local);
        bed.run_until(|bed| bed.waiting(a.cq) == 1);
        let is_deferred = !has_landed(&local);
        assert!(bed.successes(a.cq) == [0] && has_landed(&local));
        is_deferred
    });
    assert_sometimes(&is_deferred);
}

#[test]
fn data_lands_after_the_longest_delay_or_before_its_key_qp_or_process_ends() {
    let endings: [fn(&mut Testbed, Qp, &Buffer); 5] = [
        |bed, _, _| bed.run(MAX_DELAY),
        |bed, _, buffer| bed.deregister(1, buffer.sge.key.0).unwrap(),
        |bed, qp, _| bed.move_to(qp, State::Reset),
        |bed, qp, _| bed.destroy(qp),
        |bed, _, _| bed.with_first(1, |it| it.leave()),
    ];
    for (index, end) in endings.into_iter().enumerate() {
        let is_deferred = on_each_seed(Link::Shm, 1, |bed| {
            let (ends, into) = (bed.pair(QpType::Uc), bed.zeros(1, 8));
            let is_deferred = receive_ones(bed, ends, &into);
            end(bed, ends[1], &into);
            assert!(has_landed(&into), "ending {index}");
            is_deferred
        });
        assert_sometimes(&is_deferred);
    }
}

#[test]
fn a_later_request_of_any_qp_meets_the_bytes_that_were_received() {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    type Request = fn(Remote) -> Operation;
    // Each with the word in memory afterwards, and the one in the requester's buffer, which had 7.
    let requests: [(Request, [u64; 2]); 3] = [
        (Operation::Read, [ONES, ONES]),
        (|it| Operation::Write(it, None), [7, 7]),
        (|it| Operation::Atomic(it, AtomicOp::FetchAdd(2)), [ONES + 2, ONES]),
    ];
    for (request, words) in requests {
        on_each_seed(Link::Shm, 1, |bed| {
            let [ends, [other, _]] = [(); 2].map(|()| bed.pair(QpType::Rc));
            let (memory, local) = (bed.zeros(1, 8), bed.buffer(0, &7u64.to_ne_bytes()));
            receive_ones(bed, ends, &memory);
            assert_eq!(bed.execute(other, request(memory.remote()), &local), None);
            assert_eq!([word(&memory), word(&local)], words);
        });
    }
}

#[test]
fn a_write_a_read_or_an_atomic_pushes_the_earlier_data_of_its_own_qp_ahead() {
    let requests: [fn(Remote) -> Operation; 3] = [
        Operation::Read,
        |it| Operation::Write(it, None),
        |it| Operation::Atomic(it, AtomicOp::FetchAdd(1)),
    ];
    for request in requests {
        let is_left = on_each_seed(Link::Shm, 1, |bed| {
            let [ends @ [a, _], other] = [(); 2].map(|()| bed.pair(QpType::Rc));
            let [own, others, flag] = [(); 3].map(|()| bed.zeros(1, 8));
            receive_ones(bed, other, &others);
            receive_ones(bed, ends, &own);
            bed.post(a, 1, request(flag.remote()), &bed.zeros(0, 8));
            bed.run_until(|bed| bed.waiting(a.cq) == 2);
            assert!(has_landed(&own));
            !has_landed(&others)
        });
        assert_sometimes(&is_left);
    }
}

#[test]
fn a_buffer_that_is_posted_holds_what_was_received_into_it() {
    on_each_seed(Link::Shm, 1, |bed| {
        let (ends, pd, Buffer { region, .. }) =
            (bed.pair(QpType::Rc), bed.hosts[1].pd, bed.zeros(1, 8));
        let (address, access) = (region.address(), Access::LOCAL_WRITE);
        let key = bed.call(1, FIRST, |it| it.register(pd, region.clone(), address, access));
        let buffer = Buffer { region, sge: Sge { address, length: 8, key: Lkey(key.unwrap()) } };
        receive_ones(bed, ends, &buffer);
        bed.post(ends[1], 1, SEND, &buffer);
        assert!(has_landed(&buffer));
    });
}

#[test]
fn only_with_relaxed_ordering_does_the_end_of_a_write_land_first_and_no_word_is_torn() {
    for ordering in [Access::empty(), Access::RELAXED_ORDERING] {
        let is_reordered = on_each_seed(Link::Shm, 1, |bed| {
            let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | ordering;
            let ([a, _], target) = (bed.pair(QpType::Rc), bed.register(1, &[0; 64], access));
            let source = bed.buffer(0, &Vec::from_iter(1..=64));
            bed.post(a, 0, target.write(), &source);
            execute_now(bed);
            let landed = target.bytes();
            assert!(landed.chunks(8).all(|word| word == [0; 8] || !word.contains(&0)));
            bed.run_until(|bed| bed.waiting(a.cq) == 1);
            assert_eq!(target.bytes(), source.bytes());
            let byte = bed.buffer(0, &[99]);
            bed.successes(a.cq);
            assert_eq!((bed.execute(a, target.write(), &byte), target.bytes()[0]), (None, 99));
            landed[0] == 0 && landed[63] != 0
        });
        assert_eq!(is_reordered.contains(&true), !ordering.is_empty());
    }
}

#[test]
fn nothing_is_stored_through_a_window_after_its_invalidation() {
    let is_deferred = on_each_seed(Link::Shm, 1, |bed| {
        let ([a, b], pd, none) = (bed.pair(QpType::Rc), bed.hosts[1].pd, bed.zeros(1, 0));
        let (memory, access) = (bed.zeros(1, 8), Access::REMOTE_ATOMIC);
        let key = Rkey(bed.call(1, FIRST, |it| it.create_window(pd, MwType::Type2)).unwrap());
        let bind = Bind { key, region: memory.sge.key, address: START, length: 8, access };
        assert_eq!(bed.execute(b, Operation::Bind(bind), &none), None);
        bed.os(1).has_private_memory = true;
        let add = Operation::Atomic(Remote { address: START, key }, AtomicOp::FetchAdd(1));
        bed.post(a, 0, add, &bed.zeros(0, 8));
        execute_now(bed);
        let is_deferred = word(&memory) == 0;
        bed.post(b, 0, Operation::Invalidate(key), &none);
        bed.run_until(|bed| bed.waiting(b.cq) == 1);
        assert_eq!(word(&memory), 1);
        is_deferred
    });
    assert_sometimes(&is_deferred);
}

#[test]
fn atomics_of_all_qps_take_effect_in_one_order_and_before_they_complete() {
    let swap = |compare, swap| AtomicOp::CompareSwap { compare, swap };
    for is_private in [false, true] {
        let is_deferred = on_each_seed(Link::Shm, 1, |bed| {
            bed.os(1).has_private_memory = is_private;
            let (qps, target) = ([(); 4].map(|()| bed.pair(QpType::Rc)[0]), bed.zeros(1, 8));
            let ops = [AtomicOp::FetchAdd(5), swap(4, 9), swap(5, 7), AtomicOp::FetchAdd(1)];
            let originals = [0, 1, 2, 3].map(|index| {
                let original = bed.buffer(0, &[1; 8]);
                bed.post(qps[index], 0, Operation::Atomic(target.remote(), ops[index]), &original);
                execute_now(bed);
                original
            });
            let is_deferred = word(&target) != 8;
            bed.run_until(|bed| bed.waiting(qps[3].cq) == 1);
            assert_eq!(word(&target), 8);
            bed.run(SOON);
            assert_eq!(originals.each_ref().map(word), [0, 5, 5, 7]);
            is_deferred
        });
        assert_eq!(is_deferred.contains(&true), is_private);
    }
}

#[test]
fn deferred_stores_are_bounded_in_number_and_in_bytes() {
    for (length, max) in [(8, 256), (32 << 10, 32)] {
        let mut bed = Testbed::pair_with(Link::Shm, 1, Options::chaos(0));
        // A store that is not deferred would push the earlier ones of its QP ahead, so each has a QP.
        let connect = |_| (bed.pair(QpType::Uc), bed.zeros(1, length));
        let receivers = Vec::from_iter((0..4 * max).map(connect));
        let deferred = |count| receivers[..count].iter().filter(|it| !has_landed(&it.1));
        for (round, half) in (1..).zip(receivers.chunks(2 * max)) {
            half.iter().for_each(|(ends, into)| _ = receive_ones(&bed, *ends, into));
            assert_eq!(deferred(round * half.len()).count(), max);
            // This carries out one store, and so makes room for one.
            let ([_, qp], _) = deferred(half.len() * round).next().unwrap();
            bed.move_to(*qp, State::Reset);
        }
    }
}
