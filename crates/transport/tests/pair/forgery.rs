//! Packets that pass the ICRC and that no correct peer would send.

use std::time::Duration;

use anyverbs_transport::*;
use anyverbs_wire::{AtomicOp, Header};
use fastrand::Rng;

use crate::rig::*;

const REQUESTS: u64 = 12;

/// Changes a packet that was sent, and hands it to the end that it was for.
fn forge(rng: &mut Rng, pair: &mut Pair) -> Option<Result<(), Discard>> {
    // The latest are still on their way, so their PSNs are the ones expected.
    let mut recent = pair.log.iter().filter(|sent| pair.now - sent.time < Duration::from_micros(5));
    let Sent { from_a, header, mut payload, .. } = recent.nth(rng.usize(..2))?.clone();
    let mut bytes = [0; Header::MAX_LEN];
    let length =
        Header { psn: header.psn + rng.u32(..2) * rng.u32(..6), ..header }.encode(0, &mut bytes);
    match rng.u8(..4) {
        0 => bytes[0] = rng.u8(..32),
        1 => bytes[rng.usize(..length)] = [0, 0xFF, rng.u8(..)][rng.usize(..3)],
        2 => payload.resize([0, 8, 1024, 2048, rng.usize(..3000)][rng.usize(..5)], 0),
        _ => {}
    }
    let bytes = [&bytes[..length], &payload].concat();
    let (header, payload) = Header::decode(&bytes).ok()?;
    let unit = [256, 1024, u32::MAX][rng.usize(..3)];
    let end = if from_a { &mut pair.b } else { &mut pair.a };
    Some(end.qp.receive(&Packet { header, payload, unit, grh: None }, &mut end.host))
}

#[test]
fn whatever_arrives_each_request_completes_once_and_in_order() {
    let mut taken = 0;
    for seed in 0..40 {
        let (mut rng, both) = (Rng::with_seed(seed), Attributes { rnr_retry: 2, ..attributes() });
        let mut pair = Pair::with(QpType::Rc, both, both);
        for id in 0..REQUESTS {
            let add = Operation::Atomic(remote(0), AtomicOp::FetchAdd(1));
            let (write, read) = (Operation::Write(remote(8), Some(1)), Operation::Read(remote(8)));
            let operation = [SEND, write, read, add][rng.usize(..4)];
            pair.a.post(
                id,
                operation,
                &[sge(0, if operation == add { 8 } else { rng.usize(..5000) })],
            );
            pair.b.post_receive(id, &[sge(8, 5000)]);
        }
        for _ in 0..30 {
            pair.run_for(Duration::from_micros(rng.u64(..4)));
            taken += usize::from(forge(&mut rng, &mut pair) == Some(Ok(())));
        }
        pair.run();
        assert!(pair.a.host.outcomes().iter().map(|it| it.0).eq(0..REQUESTS), "seed {seed}");
    }
    assert!(taken > 20, "only {taken} forgeries got past the checks");
}
