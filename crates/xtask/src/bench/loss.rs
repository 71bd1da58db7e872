//! What is left of the bandwidth on a link that loses single packets.

use std::path::Path;

use anyhow::Result;
use anyverbs_rig::{Hosts, Link, Loss, LossUnit};

use super::comparison::{sized_job, two_cores};
use super::report::Samples;
use super::tools::{Quantity, Tool};

pub fn bandwidth(anyverbs: &Path, percent: u8, pairs: u32) -> Result<Samples> {
    const TOOL: Tool = Tool::Perftest("ib_write_bw");
    // Both links carry each packet by itself, and pass it through the same rule.
    let link = |percent| -> Result<Hosts> {
        let hosts = Hosts::new(anyverbs, Link::udp(9000))?;
        Loss::new(percent, LossUnit::Packet).apply(&hosts)?;
        Ok(hosts)
    };
    let (lossy, clean) = (link(percent)?, link(0)?);
    let job = |hosts| sized_job(TOOL, hosts, two_cores()?, Quantity::Bandwidth, 1 << 20);
    let (lossy, clean) = (job(&lossy)?, job(&clean)?);
    let pairs = (0..pairs).map(|_| Ok((TOOL.measure(&lossy)?, TOOL.measure(&clean)?)));
    let (unit, peer) = (Quantity::Bandwidth.unit(), "without loss".into());
    Ok(Samples::Paired { unit, peer, pairs: pairs.collect::<Result<_>>()? })
}
