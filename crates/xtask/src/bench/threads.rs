//! Whether threads scale: the message rate of two beside that of one.

use anyhow::Result;
use anyverbs_rig::Hosts;

use super::comparison::two_cores;
use super::footprint::figure;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bench/threads.c");

/// Each thread has its own CQ and QPs.
pub fn own_queues(hosts: &Hosts) -> Result<(f64, f64)> {
    rates(hosts, "own")
}

/// The threads post to the same QPs, and poll the same CQ.
pub fn shared_queues(hosts: &Hosts) -> Result<(f64, f64)> {
    rates(hosts, "shared")
}

fn rates(hosts: &Hosts, queues: &str) -> Result<(f64, f64)> {
    let [first, second] = two_cores()?.map(|core| core.to_string());
    let rate = |arguments: &[&str]| figure(hosts, SOURCE, arguments, "rate");
    Ok((rate(&[queues, &first, &second])?, rate(&[queues, &first])?))
}
