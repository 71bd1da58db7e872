//! What peers on the same host cost a process while they are idle.

use anyhow::Result;
use anyverbs_rig::Hosts;

use super::footprint::figure;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bench/peers.c");

/// The seconds of an empty poll with 200 peers, and with one.
pub fn empty_poll(hosts: &Hosts) -> Result<(f64, f64)> {
    let seconds = |peers| figure(hosts, SOURCE, &["poll", peers], "seconds");
    Ok((seconds("200")?, seconds("1")?))
}

/// The shared memory of 64 processes, all to all, after 1 MiB each way and a rest.
pub fn mesh_bytes(hosts: &Hosts) -> Result<f64> {
    figure(hosts, SOURCE, &["mesh", "64"], "bytes")
}
