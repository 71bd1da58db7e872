//! The wake-ups that RDS saves by arming for solicited completions only.

use std::path::Path;

use anyhow::Result;
use anyverbs_rig::{Cmd, Host, Hosts, Link};

use super::report::{Samples, Unit};

/// The receive CQ's events for each 1 MiB message: armed as usual, and armed for every completion.
pub fn wakeups(anyverbs: &Path, pairs: u32) -> Result<Samples> {
    const MESSAGES: u32 = 200;
    let count = |arming: &str| -> Result<f64> {
        let hosts = Hosts::new(anyverbs, Link::udp(9000))?;
        let rds = |host: &Host, line: &str| {
            host.on_device(Cmd::new(host.anyverbs()).arg("rds").args(line.split_whitespace()))
        };
        let mut server = rds(&hosts.server, &format!("stress {arming}")).spawn()?;
        server.wait_for_text("serving on")?;
        let address = hosts.server.address();
        rds(&hosts.client, &format!("stress -n {MESSAGES} -s 1048576 {address}")).run()?;
        let info = rds(&hosts.server, "info").run()?;
        let events: f64 = info.word_after("ib_rx_cq_wakeup")?.parse()?;
        Ok(events / f64::from(MESSAGES))
    };
    let pairs = (0..pairs).map(|_| Ok((count("")?, count("--wake-always")?)));
    let pairs = pairs.collect::<Result<_>>()?;
    Ok(Samples::Paired { unit: Unit::EVENTS, peer: "always armed".into(), pairs })
}
