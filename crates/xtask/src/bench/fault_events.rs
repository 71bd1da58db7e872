//! How long a process waits for its error after its peer or the daemon is killed.

use anyhow::Result;
use anyverbs_rig::{Cmd, Hosts};

use super::footprint::read_figure;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../cli/tests/programs/c/fault_events.c");

/// The longest wait in 40 fault events, and the time that the QP's timeout and retries add up to.
pub fn longest_wait(hosts: &Hosts, over_udp: bool) -> Result<(f64, f64)> {
    let program = Cmd::new(hosts.stage.compile(SOURCE)?).args(["rounds", "40", "0"]);
    let wire = if over_udp { "1" } else { "0" };
    let output = hosts.server.on_device(program.env("ANYVERBS_WIRE", wire)).run()?;
    Ok((read_figure(&output, "waited")?, read_figure(&output, "timeout")?))
}
