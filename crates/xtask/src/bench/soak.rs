//! Twenty minutes of mixed work under faults, on both links, and what that does to memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use anyverbs_rig::{Cmd, Host, Hosts, Link, Loss, LossUnit, Process, memory, perftest};
use rustix::process::{Pid, Signal, kill_process};

use super::report::{Samples, Unit};

/// The soak test takes so long that it runs only when it is named.
pub const NAME: &str = "soak";

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bench/soak.c");
const FAULTS: &str = "--fault drop=1%,reorder=0.5%,duplicate=0.1%,corrupt=0.1%,delay=200us";
const STREAM_PORT: u16 = 9000;

/// RDS connections come and go with their rings, so a period's memory is the mean of many samples.
const PERIOD: Duration = Duration::from_secs(5 * 60);
const SAMPLES: u32 = 60;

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

/// Kills the processes that the shells have started, which outlive the shells.
struct KillOnDrop<'a>(&'a [Hosts]);

impl Drop for KillOnDrop<'_> {
    fn drop(&mut self) {
        for pid in memory_by_pid(self.0).unwrap_or_default().into_keys() {
            // This fails for a process that has exited meanwhile.
            let _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::KILL));
        }
    }
}

/// The anonymous and shared memory of each process, daemons and RDS services included.
fn memory_by_pid(setups: &[Hosts]) -> Result<BTreeMap<u32, f64>> {
    let mut memory_by_pid = BTreeMap::new();
    for host in setups.iter().flat_map(|hosts| [&hosts.server, &hosts.client]) {
        for pid in host.namespace().processes()? {
            memory_by_pid
                .extend(memory::anonymous_and_shared(pid).map(|bytes| (pid, bytes as f64)));
        }
    }
    Ok(memory_by_pid)
}

/// The memory of the long-lived processes, in the fourth period and in the second.
pub fn memory(anyverbs: &Path, _: u32) -> Result<Samples> {
    let setups =
        [Hosts::new(anyverbs, Link::udp(1500))?, Hosts::new(anyverbs, Link::SharedMemory)?];
    // `--fault` spares the connection manager and RDS; loss by nftables does not.
    Loss::new(1, LossUnit::Packet).apply(&setups[0])?;
    let _cleanup = KillOnDrop(&setups);
    let mut programs = start(&setups[0])?;
    programs.extend(start(&setups[1])?);
    let mut period = || {
        let mut means = BTreeMap::new();
        for _ in 0..SAMPLES {
            thread::sleep(PERIOD / SAMPLES);
            for program in &mut programs {
                let output = program.output()?;
                ensure!(output.status.is_none(), "a program has ended\n{output}");
            }
            for (pid, bytes) in memory_by_pid(&setups)? {
                *means.entry(pid).or_insert(0.0) += bytes / f64::from(SAMPLES);
            }
        }
        Ok(means)
    };
    let [_, before, _, after] = [period()?, period()?, period()?, period()?];
    let lasting = after.iter().filter_map(|(pid, bytes)| Some((bytes, before.get(pid)?)));
    let pair = lasting.fold((0.0, 0.0), |sums, it| (sums.0 + it.0, sums.1 + it.1));
    Ok(Samples::Paired { unit: Unit::MEBIBYTES, peer: "minutes 5 to 10".into(), pairs: vec![pair] })
}
