//! rdma-core's pingpong examples, with their own data check.

use std::collections::HashSet;

use anyverbs_rig::{Cmd, Family, Hosts, Link, Output, Pair, Result};

use crate::support::{ANYVERBS, assert_pingpong, run_both_ends};

const DEFAULT_COUNT: u64 = 1000;
const DEFAULT_SIZE: u64 = 4096;
/// The help text of `ibv_ud_pingpong` says 2048.
const DEFAULT_UD_SIZE: u64 = 1024;

on_both_links! {
    rc_completes_when_polling => check("ibv_rc_pingpong", DEFAULT_SIZE);
    rc_completes_on_events => check("ibv_rc_pingpong -e", DEFAULT_SIZE);
    uc_completes_when_polling => check("ibv_uc_pingpong", DEFAULT_SIZE);
    uc_completes_on_events => check("ibv_uc_pingpong -e", DEFAULT_SIZE);
    ud_completes_when_polling => check("ibv_ud_pingpong", DEFAULT_UD_SIZE);
    ud_completes_on_events => check("ibv_ud_pingpong -e", DEFAULT_UD_SIZE);
    a_shared_queue_serves_many_qps => check("ibv_srq_pingpong", DEFAULT_SIZE);
    xrc_completes => check_xrc();
    several_pairs_at_once_do_not_mix => check_several_pairs();
}

fn check(link: Link, program: &str, size: u64) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let outputs = run_both_ends(&hosts, &format!("{program} -g 0 -c"))?;
    assert_pingpong(&outputs, size, DEFAULT_COUNT);
    Ok(())
}

/// `ibv_xsrq_pingpong` has no data check, and prints no figures.
fn check_xrc(link: Link) -> Result<()> {
    let outputs = run_both_ends(&Hosts::new(ANYVERBS, link)?, "ibv_xsrq_pingpong -g 0")?;
    assert!(outputs.server.contains("success") && outputs.client.contains("success"), "{outputs}");
    Ok(())
}

#[test]
fn every_transport_completes_on_ipv4_with_jumbo_frames() -> Result<()> {
    check_full_packets(Link::udp(9000), 4096, "::ffff:")
}

#[test]
fn every_transport_completes_on_ipv6_with_standard_frames() -> Result<()> {
    check_full_packets(Link::Udp { mtu: 1500, family: Family::Ipv6Only }, 1024, "fd00:")
}

#[test]
fn every_transport_completes_on_ipv6_with_jumbo_frames() -> Result<()> {
    check_full_packets(Link::Udp { mtu: 9000, family: Family::Ipv6Only }, 4096, "fd00:")
}

/// Sends packets of `mtu` bytes, between GIDs that start with `gid_prefix`.
fn check_full_packets(link: Link, mtu: u64, gid_prefix: &str) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    // A first, a middle and a last packet, and the last one padded.
    let long = 3 * mtu - 1;
    for (program, size) in [
        (format!("ibv_rc_pingpong -m {mtu}"), long),
        (format!("ibv_uc_pingpong -m {mtu}"), long),
        ("ibv_ud_pingpong".to_owned(), mtu),
    ] {
        let outputs = run_both_ends(&hosts, &format!("{program} -g 0 -c -s {size}"))?;
        assert_pingpong(&outputs, size, DEFAULT_COUNT);
        for end in [&outputs.server, &outputs.client] {
            assert!(local(end, "GID").starts_with(gid_prefix), "wrong GID\n{outputs}");
        }
    }
    Ok(())
}

/// Over UDP, all of a host's processes are behind the one port 4791.
fn check_several_pairs(link: Link) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    // With a size for each pair, a misdelivered message overflows some receive. The programs sleep on
    // events, because there are more of them than cores.
    let cases = [(18601, 1000), (18602, 3000), (18603, 9000), (18604, 27000)];
    let program =
        |port, size| Cmd::line(&format!("ibv_rc_pingpong -g 0 -c -e -p {port} -s {size}"));

    let mut servers = Vec::new();
    for (port, size) in cases {
        servers.push(hosts.server.on_device(program(port, size)).serve(port)?);
    }
    let mut pairs = Vec::new();
    for (server, (port, size)) in servers.into_iter().zip(cases) {
        let client = hosts.client.on_device(program(port, size).arg(hosts.server.address()));
        pairs.push((Pair { server, client: client.spawn()? }, size));
    }
    let mut server_qpns = HashSet::new();
    for (pair, size) in pairs {
        let outputs = pair.finish()?;
        assert_pingpong(&outputs, size, DEFAULT_COUNT);
        let is_new = server_qpns.insert(local(&outputs.server, "QPN").to_owned());
        assert!(is_new, "two servers had one QP number\n{outputs}");
    }
    Ok(())
}

/// A field of the first address that a pingpong prints, which is its own.
fn local<'a>(end: &'a Output, field: &str) -> &'a str {
    end.word_after(field).unwrap()
}
