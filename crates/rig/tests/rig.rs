//! The rig's own guarantees. A test of the product proves little if these do not hold.

use std::net::UdpSocket;
use std::path::Path;
use std::time::Duration;

use anyverbs_rig::{
    Cmd, Dropped, Family, Host, Hosts, Link, Loss, LossUnit, Pair, Result, WAIT_TIMEOUT, wait_until,
};

/// In place of `anyverbs`: it shows the arguments that the product would get.
const ECHO: &str = "/bin/echo";

fn shell(script: &str) -> Cmd {
    Cmd::line("sh -c").arg(script)
}

fn bind(host: &Host, address: &str) -> Result<UdpSocket> {
    let socket = host.namespace().enter(|| UdpSocket::bind(address))??;
    socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
    Ok(socket)
}

#[test]
fn a_dropped_process_is_gone_even_if_it_ignores_sigterm() -> Result<()> {
    let mut process = shell("trap '' TERM; echo ready; exec sleep 600").spawn()?;
    process.wait_for_text("ready")?;
    let entry = format!("/proc/{}", process.id());
    drop(process);
    assert!(!Path::new(&entry).exists());
    Ok(())
}

#[test]
fn a_process_that_times_out_is_an_error_that_shows_its_output() -> Result<()> {
    let mut process = shell("echo stuck; exec sleep 600").spawn()?;
    process.wait_for_text("stuck")?;
    let error = process.wait_within(Duration::ZERO).unwrap_err().to_string();
    assert!(error.contains("timed out") && error.contains("out| stuck"), "{error}");
    Ok(())
}

#[test]
fn a_server_that_ends_without_listening_is_an_error_that_shows_its_output() -> Result<()> {
    let hosts = Hosts::new(ECHO, Link::SharedMemory)?;
    let server = hosts.server.plain(shell("echo no device >&2"));
    let error = server.serve(1234).unwrap_err().to_string();
    assert!(error.contains("ended before") && error.contains("err| no device"), "{error}");
    Ok(())
}

#[test]
fn one_failed_end_fails_the_pair_and_shows_both() -> Result<()> {
    let mut server = shell("echo waiting; exec sleep 600").spawn()?;
    server.wait_for_text("waiting")?;
    let client = shell("echo refused >&2; exit 3").spawn()?;
    let error = Pair { server, client }.finish().unwrap_err().to_string();
    for expected in ["a pair failed", "out| waiting", "err| refused", "exit status: 3"] {
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}

#[test]
fn programs_on_the_device_run_as_nobody_with_the_options_of_their_link() -> Result<()> {
    let hosts = Hosts::new(ECHO, Link::udp(1500))?;
    let output = hosts.client.on_device(Cmd::line("prog -x")).fabric("own").run()?;
    assert_eq!(output.stdout, "run --net roce0 --fabric own -- prog -x\n");

    let identity = hosts.client.on_device(Cmd::line("id -un")).under(stand_in(&hosts)?).run()?;
    assert_eq!(identity.stdout, "nobody\n");
    Ok(())
}

/// A launcher that only runs what follows `--`.
fn stand_in(hosts: &Hosts) -> Result<std::path::PathBuf> {
    let script = tempfile::NamedTempFile::new()?;
    std::fs::write(
        &script,
        "#!/bin/sh\nuntil [ \"$1\" = -- ]; do shift; done; shift; exec \"$@\"",
    )?;
    hosts.stage.copy(&script)
}

#[test]
fn dropped_hosts_leave_no_namespace_and_no_folder() -> Result<()> {
    let hosts = Hosts::new(ECHO, Link::udp(1500))?;
    let handle = |host: &Host| Path::new("/run/netns").join(host.namespace().name());
    let made = [handle(&hosts.server), handle(&hosts.client), hosts.stage.path().to_owned()];
    assert!(made.iter().all(|path| path.exists()));
    drop(hosts);
    assert!(!made.iter().any(|path| path.exists()));
    Ok(())
}

#[test]
fn an_ipv6_only_link_carries_ipv6_and_has_no_ipv4_address() -> Result<()> {
    let hosts = Hosts::new(ECHO, Link::Udp { mtu: 9000, family: Family::Ipv6Only })?;
    assert_eq!(hosts.server.namespace().ip("-4 address show dev roce0")?.stdout, "");
    let server = bind(&hosts.server, "[fd00:4791::1]:4791")?;
    bind(&hosts.client, "[::]:0")?.send_to(b"six", server.local_addr()?)?;
    assert_eq!(server.recv(&mut [0; 8])?, 3);
    Ok(())
}

#[test]
fn loss_is_counted_by_direction_and_ends_with_its_quota() -> Result<()> {
    let hosts = Hosts::new(ECHO, Link::udp(1500))?;
    let counter = Loss::new(100, LossUnit::Packet).during_first(3500).apply(&hosts)?;
    let server = bind(&hosts.server, "0.0.0.0:4791")?;
    let client = bind(&hosts.client, "0.0.0.0:0")?;
    for _ in 0..4 {
        client.send_to(&[0; 1000], (hosts.server.address(), 4791))?;
    }
    assert_eq!(server.recv(&mut [0; 2000])?, 1000);
    wait_until("three are dropped", || Ok(counter.read()?.to_server >= 3))?;
    assert_eq!(counter.read()?, Dropped { to_server: 3, to_client: 0 });
    Ok(())
}
