//! anyverbs against Linux's own RDMA, in guests that are emulated alike.

use std::path::Path;

use anyhow::{Context, Result};
use anyverbs_rig::{Cmd, Lab, Pair, perftest, qperf};

use super::footprint::read_figure;
use super::report::{Samples, Unit};
use super::tools::{Quantity, read_perftest};

const DATAGRAMS_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bench/datagrams.c");

/// An emulated guest moves only a few hundred messages a second.
const SECONDS: u32 = 3;
const MESSAGES: u32 = 1000;

/// The address of the first guest that runs anyverbs.
const OUR_SERVER: &str = "10.77.0.4";

/// Guests 1 and 2 have Soft-RoCE. Soft-RoCE takes the UDP port, so anyverbs runs on 3 and 4, without it.
fn four_guests(anyverbs: &Path) -> Result<Lab> {
    crate::test::prepare_guest()?;
    let lab = Lab::boot_several(anyverbs, 4)?;
    for guest in [3, 4] {
        let unload = "rmmod rds_rdma rds_tcp rds && rdma link delete rxe0 && rmmod rdma_rxe";
        lab.in_guest_number(guest, Cmd::line("sh -c").arg(unload)).run()?;
    }
    Ok(lab)
}

fn on_the_wire(lab: &Lab, guest: u8, cmd: Cmd) -> Cmd {
    lab.in_guest_number(guest, cmd).under(lab.host.anyverbs()).net("eth0")
}

fn compare(peer: &str, pairs: u32, pair: impl Fn() -> Result<(f64, f64)>) -> Result<Samples> {
    // Unmeasured, while the guests load the programs and the emulator translates them.
    pair()?;
    let pairs = (0..pairs).map(|_| pair()).collect::<Result<_>>()?;
    Ok(Samples::Paired { unit: Unit::MEGABYTES_PER_SECOND, peer: peer.into(), pairs })
}

fn write_bw(gid_index: u8, address: &str, place: impl Fn(u8, Cmd) -> Cmd) -> Result<f64> {
    let program = Cmd::line(&format!("ib_write_bw -F -n {MESSAGES} -x {gid_index}"));
    let outputs =
        Pair::run(&place(0, program.clone()), perftest::PORT, &place(1, program.arg(address)))?;
    let figure = read_perftest(&outputs.client.stdout, Quantity::Bandwidth);
    figure.filter(|it| it.is_normal()).with_context(|| format!("no bandwidth\n{outputs}"))
}

/// `ib_write_bw` between two processes of one guest.
pub fn write_within(anyverbs: &Path, pairs: u32) -> Result<Samples> {
    crate::test::prepare_guest()?;
    let lab = Lab::boot(anyverbs)?;
    compare("Soft-RoCE", pairs, || {
        Ok((
            write_bw(0, "127.0.0.1", |_, cmd| lab.in_guest(cmd).under(lab.host.anyverbs()))?,
            write_bw(Lab::GUEST_GID_INDEX, Lab::GUEST_ADDRESS, |_, cmd| lab.in_guest(cmd))?,
        ))
    })
}

/// `ib_write_bw` between two guests.
pub fn write_between(anyverbs: &Path, pairs: u32) -> Result<Samples> {
    let lab = four_guests(anyverbs)?;
    let linux = |end, cmd| lab.in_guest_number(1 + end, cmd);
    compare("Soft-RoCE", pairs, || {
        Ok((
            write_bw(0, OUR_SERVER, |end, cmd| on_the_wire(&lab, 3 + end, cmd))?,
            write_bw(Lab::GUEST_GID_INDEX, Lab::GUEST_ADDRESS, linux)?,
        ))
    })
}

/// The most that any program gets through the guests' UDP sockets, beside Soft-RoCE's `ib_write_bw`.
pub fn bare_udp_between(anyverbs: &Path, pairs: u32) -> Result<Samples> {
    let lab = four_guests(anyverbs)?;
    let program = Cmd::new(lab.stage.compile(DATAGRAMS_SOURCE)?);
    let [server, client] = [(3, "serve"), (4, OUR_SERVER)]
        .map(|(guest, role)| lab.in_guest_number(guest, program.clone().arg(role)));
    let linux = |end, cmd| lab.in_guest_number(1 + end, cmd);
    compare("Soft-RoCE", pairs, || {
        Ok((
            read_figure(&Pair::run(&server, perftest::PORT, &client)?.client, "bandwidth")?,
            write_bw(Lab::GUEST_GID_INDEX, Lab::GUEST_ADDRESS, linux)?,
        ))
    })
}

/// `qperf rds_bw` between two guests.
pub fn rds_between(anyverbs: &Path, pairs: u32) -> Result<Samples> {
    let lab = four_guests(anyverbs)?;
    let linux = |guest, cmd| lab.in_guest_number(guest, cmd);
    let ours = |guest, cmd| on_the_wire(&lab, guest, cmd);
    // Linux keeps its connection between two runs, and so do we while any socket is open.
    let open = [3, 4].map(|guest| {
        let mut idle =
            ours(guest, Cmd::new(lab.host.anyverbs()).args(["rds", "stress"])).spawn()?;
        idle.wait_for_text("serving on").map(|()| idle)
    });
    let _open = open.into_iter().collect::<Result<Vec<_>>>()?;
    let qperf = || Cmd::new("qperf");
    let _servers = [linux(1, qperf()).serve(qperf::PORT)?, ours(3, qperf()).serve(qperf::PORT)?];
    let measure = |client: Cmd, server| qperf::measure(&client.arg(server), "rds_bw", SECONDS);
    compare("Linux's RDS", pairs, || {
        Ok((
            measure(ours(4, qperf()), OUR_SERVER)?,
            measure(linux(2, qperf()), Lab::GUEST_ADDRESS)?,
        ))
    })
}
