//! `--chaos`: each freedom is taken on some seeds, and each promise is kept on all.

mod completions;
mod pauses;
mod stores;

use std::time::Duration;

use super::testbed::*;

const SEEDS: u64 = 24;
/// The longest delay, with time for a thread to wake.
const MAX_DELAY: Duration = micros(4100);

/// Runs `script` for each seed on two processes, of which `host` has `--chaos`.
fn on_each_seed<T>(link: Link, host: usize, mut script: impl FnMut(&mut Testbed) -> T) -> Vec<T> {
    let run = |seed| script(&mut Testbed::pair_with(link, host, Options::chaos(seed)));
    (0..SEEDS).map(run).collect()
}

#[track_caller]
fn assert_sometimes(outcomes: &[bool]) {
    assert!(outcomes.contains(&true) && outcomes.contains(&false), "{outcomes:?}");
}
