//! `--summary` and `--require-traffic`, and the supervising process that they need.

use std::os::unix::process::ExitStatusExt;

use anyverbs_rig::{Cmd, Hosts, Link, Result, wait_until};

use super::{has_line, run_pair};
use crate::support::ANYVERBS;

on_both_links! {
    the_summary_counts_what_was_moved => summary();
}

fn summary(link: Link) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let way = if link == Link::SharedMemory { "shared memory" } else { "UDP" };
    // Twice, since a fabric's counters go on from one process to the next.
    for _ in 0..2 {
        let outputs =
            run_pair(&hosts, "--summary --require-traffic", "ibv_ud_pingpong -g 0 -s 100 -n 70")?;
        for line in [
            "summary: devices opened: 1; QPs: 1; MRs: 1; error completions: 0".into(),
            format!("packets sent by {way}: 70, with 7000 bytes (6.8 KiB)"),
            format!("packets received by {way}: 70, with 7000 bytes (6.8 KiB)"),
        ] {
            assert!(has_line(&outputs.client.stderr, &line), "no {line:?} in {outputs}");
        }
    }
    Ok(())
}

#[test]
fn a_run_without_traffic_fails_and_a_childs_traffic_counts() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let run = |script| {
        let shell = Cmd::line("sh -c").arg(script).arg(hosts.server.anyverbs());
        hosts.server.on_device(shell).env("ANYVERBS_REQUIRE_TRAFFIC", "1").output()
    };
    for (script, wanted, expected) in
        [("true", 1, "never opened the device"), ("ibv_devinfo; exit 3", 3, "made no QP")]
    {
        let output = run(script)?;
        assert!(output.code() == Some(wanted) && output.contains(expected), "{output}");
    }
    let output =
        run("rping -s -C 1 & $0 wait 7174 && $0 run -- rping -c -a 127.0.0.1 -C 1 && wait")?;
    assert!(output.succeeded() && !output.contains("anyverbs:"), "{output}");
    Ok(())
}

#[test]
fn signals_and_the_status_stay_the_commands_own() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let start = |script| {
        hosts.server.on_device(Cmd::line("sh -c").arg(script)).options("--summary").spawn()
    };
    let crashed = start("kill -SEGV $$")?.wait()?;
    assert!(
        crashed.status.and_then(|it| it.signal()) == Some(11) && crashed.contains("no traffic"),
        "{crashed}"
    );

    let mut trapping = start("trap 'exit 42' USR1; echo ready; while :; do sleep 0.01; done")?;
    trapping.wait_for_text("ready")?;
    Cmd::line("sh -c").arg(format!("kill -USR1 {}", trapping.id())).run()?;
    assert_eq!(trapping.wait()?.code(), Some(42));

    let mut sleeping = start("echo $$ ready; exec sleep 1000")?;
    sleeping.wait_for_text("ready")?;
    let pid = sleeping.kill()?.stdout.replace(" ready\n", "");
    let state = || std::fs::read_to_string(format!("/proc/{pid}/status"));
    wait_until("the command ends too", || Ok(state().map_or(true, |it| it.contains("zombie"))))
}
