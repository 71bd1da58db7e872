//! The RDS rows that are no race between two tools on this host.

use std::path::Path;

use anyhow::{Context, Result};
use anyverbs_rig::{Cmd, Host, Hosts, Lab, Link, qperf};

use super::report::{Samples, Unit};

/// A second is only a few hundred messages there.
const GUEST_SECONDS: u32 = 3;

/// `qperf rds_bw` between two guests, on anyverbs and on Linux's RDS over Soft-RoCE. Each has its
/// own two of four alike, since Soft-RoCE takes the UDP port.
pub fn between_guests(anyverbs: &Path, pairs: u32) -> Result<Samples> {
    crate::test::prepare_guest()?;
    let lab = Lab::boot_several(anyverbs, 4)?;
    for guest in [3, 4] {
        let unload = "rmmod rds_rdma rds_tcp rds && rdma link delete rxe0 && rmmod rdma_rxe";
        lab.in_guest_number(guest, Cmd::line("sh -c").arg(unload)).run()?;
    }
    let linux = |guest, cmd| lab.in_guest_number(guest, cmd);
    let ours = |guest, cmd| linux(guest, cmd).under(lab.host.anyverbs()).net("eth0");
    // Linux keeps its connection between two runs, and so do we while any socket is open.
    let open = [3, 4].map(|guest| {
        let mut idle =
            ours(guest, Cmd::new(lab.host.anyverbs()).args(["rds", "stress"])).spawn()?;
        idle.wait_for_text("serving on").map(|()| idle)
    });
    let _open = open.into_iter().collect::<Result<Vec<_>>>()?;
    let qperf = || Cmd::new("qperf");
    let _servers = [linux(1, qperf()).serve(qperf::PORT)?, ours(3, qperf()).serve(qperf::PORT)?];
    let measure =
        |client: Cmd, server| qperf::measure(&client.arg(server), "rds_bw", GUEST_SECONDS);
    let pair = |_| {
        Ok((
            measure(ours(4, qperf()), "10.77.0.4")?,
            measure(linux(2, qperf()), Lab::GUEST_ADDRESS)?,
        ))
    };
    // Unmeasured, while the guests load the programs and the emulator translates them.
    pair(0)?;
    let pairs = (0..pairs).map(pair).collect::<Result<_>>()?;
    Ok(Samples::Paired { unit: Unit::MEGABYTES_PER_SECOND, peer: "Linux's RDS".into(), pairs })
}

/// The events of the receive CQ for each 1 MiB message, as it is armed and armed for every completion.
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
        let mut words = info.stdout.split_whitespace().skip_while(|&it| it != "ib_rx_cq_wakeup");
        let events: f64 = words.nth(1).with_context(|| format!("no counter\n{info}"))?.parse()?;
        Ok(events / f64::from(MESSAGES))
    };
    let pairs = (0..pairs).map(|_| Ok((count("")?, count("--wake-always")?)));
    let pairs = pairs.collect::<Result<_>>()?;
    Ok(Samples::Paired { unit: Unit::EVENTS, peer: "always armed".into(), pairs })
}
