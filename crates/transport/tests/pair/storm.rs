//! Random work in both directions over a link that loses, reorders and duplicates.

use std::time::Duration;

use anyverbs_transport::*;
use anyverbs_wire::{AtomicOp, Mtu, Psn, Trailer};
use fastrand::Rng;

use crate::rig::*;

const REQUESTS: usize = 40;
const SLOT: usize = 12_000;
/// Memory below this is only ever a source, and memory from here on only a target.
const TARGETS: usize = 32_000;
const COUNTER: usize = SIZE - 8;

/// Posts work from `us`, and applies it to the memory that each end should be left with.
fn load(
    rng: &mut Rng,
    us: &mut End,
    peer: &mut End,
    ours: &mut [u8],
    theirs: &mut [u8],
    half: usize,
) -> usize {
    let mut receives = 0;
    for id in 0..REQUESTS {
        let length = [0, 1, 1024, rng.usize(..SLOT)][rng.usize(..4)];
        let (from, to) = (rng.usize(..TARGETS - SLOT), TARGETS + (half * REQUESTS + id) * SLOT);
        let cut = rng.usize(..=length);
        let list = |at| [sge(at, cut), sge(at + cut, length - cut)];
        let (kind, id) = (rng.u8(..5), id as u64);
        match kind {
            0 => us.post(id, Operation::Send(Trailer::Immediate(1)), &list(from)),
            1 => us.post(id, Operation::Write(remote(to), Some(2)), &list(from)),
            2 => us.post(id, Operation::Write(remote(to), None), &list(from)),
            3 => us.post(id, Operation::Read(remote(from)), &list(to)),
            _ => us.post(
                id,
                Operation::Atomic(remote(COUNTER), AtomicOp::FetchAdd(id)),
                &[sge(to, 8)],
            ),
        }
        match kind {
            0..=2 => theirs[to..to + length].copy_from_slice(&ours[from..from + length]),
            3 => ours[to..to + length].copy_from_slice(&theirs[from..from + length]),
            _ => {
                let old: [u8; 8] = theirs[COUNTER..].try_into().unwrap();
                ours[to..to + 8].copy_from_slice(&old);
                theirs[COUNTER..]
                    .copy_from_slice(&u64::from_ne_bytes(old).wrapping_add(id).to_ne_bytes());
            }
        }
        if kind <= 1 {
            peer.post_receive(1000 + receives as u64, &list(to));
            receives += 1;
        }
    }
    receives
}

fn storm(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (psn, reads) = (Psn::new(0u32.wrapping_sub(rng.u32(..200))), rng.u8(1..5));
    let mtu = Mtu::from_code(rng.u8(1..=5)).unwrap();
    let both = Attributes {
        mtu,
        sq_psn: psn,
        rq_psn: psn,
        max_dest_rd_atomic: reads,
        max_rd_atomic: reads,
        ..attributes()
    };
    let mut pair = Pair::with(QpType::Rc, both, both);
    pair.whole_frames = rng.u8(..4) == 0;

    let (mut for_a, mut for_b) = (pair.a.host.memory.clone(), pair.b.host.memory.clone());
    let at_b = load(&mut rng, &mut pair.a, &mut pair.b, &mut for_a, &mut for_b, 0);
    let at_a = load(&mut rng, &mut pair.b, &mut pair.a, &mut for_b, &mut for_a, 1);
    let [loss, reorder, duplicate] = [0.05, 0.1, 0.1].map(|most| most * rng.f64());
    pair.fault_model = Box::new(move |_| {
        let copies = if rng.f64() < loss { 0 } else { 1 + usize::from(rng.f64() < duplicate) };
        let mut delay = || if rng.f64() < reorder { rng.u64(5..3000) } else { 5 };
        (0..copies).map(|_| Duration::from_micros(delay())).collect()
    });
    pair.run();

    for (end, expected, receives) in [(&pair.a, for_a, at_a), (&pair.b, for_b, at_b)] {
        let (sent, received): (Vec<_>, Vec<_>) =
            end.host.outcomes().into_iter().partition(|c| c.0 < 1000);
        let in_order =
            |from: u64, count| (from..).take(count).map(|id| (id, None)).collect::<Vec<_>>();
        assert_eq!(sent, in_order(0, REQUESTS), "seed {seed}");
        assert_eq!(received, in_order(1000, receives), "seed {seed}");
        assert!(end.host.memory == expected, "seed {seed}: memory differs");
    }
}

#[test]
fn every_request_completes_once_in_order_and_leaves_exactly_its_bytes() {
    (0..if cfg!(debug_assertions) { 300 } else { 5000 }).for_each(storm);
}
