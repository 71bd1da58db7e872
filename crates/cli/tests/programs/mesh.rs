//! Many processes on one host under `ulimit -n 1024`. The limit is hard, so it holds for the daemon too,
//! and it also bounds the descriptors that the user has in flight on Unix sockets.

use anyverbs_rig::{Cmd, Hosts, Link, Result};

use crate::support::{ANYVERBS, case};

fn passes_under_the_limit(name: &str) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let program = case(&hosts.stage, "mesh", name)?.within(Cmd::line("prlimit --nofile=1024:1024"));
    let output = hosts.server.on_device(program).run()?;
    assert!(output.stdout == "passed\n" && output.stderr.is_empty(), "{output}");
    Ok(())
}

#[test]
fn a_hundred_processes_connect_all_to_all() -> Result<()> {
    passes_under_the_limit("all_to_all")
}

#[test]
fn stopped_processes_keep_no_others_from_connecting() -> Result<()> {
    passes_under_the_limit("some_are_stopped")
}

#[test]
fn the_daemon_waits_while_too_many_descriptors_are_in_flight() -> Result<()> {
    passes_under_the_limit("daemon_is_refused")
}

#[test]
fn a_client_waits_while_too_many_descriptors_are_in_flight() -> Result<()> {
    passes_under_the_limit("client_is_refused")
}
