//! Twenty minutes of mixed work under faults, on both links, and what that does to memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use anyverbs_rig::{Cmd, Host, Hosts, Link, Loss, LossUnit, Process, perftest};

use super::report::{Samples, Unit};

/// It is so long that it runs only when it is named.
pub const NAME: &str = "soak";

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bench/soak.c");
const FAULTS: &str = "--fault drop=1%,reorder=0.5%,duplicate=0.1%,corrupt=0.1%,delay=200us";
const STREAM_PORT: u16 = 9000;

/// By then every ring and pool has been used to its end.
const SETTLING: Duration = Duration::from_secs(5 * 60);
const SOAKING: Duration = Duration::from_secs(15 * 60);

/// Connections that come and go, RDS with RDMA and atomics, and a stream of the messenger.
fn start(hosts: &Hosts) -> Result<Vec<Process>> {
    let Hosts { server, client, stage, .. } = hosts;
    let faulty = |host: &Host, cmd| host.on_device(cmd).options(FAULTS);
    let script = |host: &Host, line: String| faulty(host, Cmd::line("sh -ec").arg(line));
    let (anyverbs, address) = (server.anyverbs().display(), server.address());
    let churn = Cmd::new(stage.compile(SOURCE)?).arg("churn");
    let (stress, cat) =
        (format!("{anyverbs} rds stress"), format!("{anyverbs} cat {address}:{STREAM_PORT}"));
    let trickle = "while sleep 0.05; do head -c 100000 /dev/zero; done";

    let mut datagrams = script(server, stress.clone()).spawn()?;
    datagrams.wait_for_text("serving on")?;
    let rounds = format!(
        "while :; do {stress} -n 2000 --rdma 4096 --atomics --every 20 {address} >/dev/null; sleep 0.5; done"
    );
    Ok(vec![
        datagrams,
        script(client, rounds).spawn()?,
        faulty(server, churn.clone().arg("serve")).serve(perftest::PORT)?,
        faulty(client, churn.arg(address)).spawn()?,
        script(server, format!("{cat} --listen </dev/null >/dev/null")).serve(STREAM_PORT)?,
        script(client, format!("{trickle} | {cat}")).spawn()?,
    ])
}

/// The anonymous and shared memory of each process, daemons and RDS services included.
fn census(places: &[Hosts]) -> Result<BTreeMap<String, f64>> {
    let mut census = BTreeMap::new();
    for host in places.iter().flat_map(|hosts| [&hosts.server, &hosts.client]) {
        for pid in Cmd::line("ip netns pids").arg(host.namespace().name()).run()?.stdout.lines() {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            let bytes =
                |kind| status.split_once(kind)?.1.split_whitespace().next()?.parse::<f64>().ok();
            let kibibytes: f64 = ["RssAnon:", "RssShmem:"].into_iter().filter_map(bytes).sum();
            census.insert(pid.into(), 1024.0 * kibibytes);
        }
    }
    Ok(census)
}

/// The memory of the processes that last: at the end, and after five minutes.
pub fn memory(anyverbs: &Path, _: u32) -> Result<Samples> {
    let places =
        [Hosts::new(anyverbs, Link::udp(1500))?, Hosts::new(anyverbs, Link::SharedMemory)?];
    // `--fault` spares the connection manager and RDS, and this does not.
    Loss::new(1, LossUnit::Packet).apply(&places[0])?;
    let mut programs = start(&places[0])?;
    programs.extend(start(&places[1])?);
    let mut after = |time| {
        thread::sleep(time);
        for program in &mut programs {
            let output = program.output()?;
            ensure!(output.status.is_none(), "a program has ended\n{output}");
        }
        census(&places)
    };
    let (before, after) = (after(SETTLING)?, after(SOAKING)?);
    let lasting = after.iter().filter_map(|(pid, bytes)| Some((bytes, before.get(pid)?)));
    let pair = lasting.fold((0.0, 0.0), |sums, it| (sums.0 + it.0, sums.1 + it.1));
    Ok(Samples::Paired { unit: Unit::MEBIBYTES, peer: "at 5 minutes".into(), pairs: vec![pair] })
}
