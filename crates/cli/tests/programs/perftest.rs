//! perftest, with each option on every program that accepts it.

use anyverbs_rig::{Hosts, Link, Result};

use crate::support::{ANYVERBS, assert_perftest, port_mtu, run_both_ends};

/// The default message sizes.
const BULK: u64 = 65536;
const TINY: u64 = 2;
const ATOMIC: u64 = 8;

/// The default message counts.
const COUNT: u64 = 1000;
const WRITE_BW_COUNT: u64 = 5000;

on_both_links! {
    send_bw_completes => check("ib_send_bw", BULK, COUNT);
    write_bw_completes => check("ib_write_bw", BULK, WRITE_BW_COUNT);
    read_bw_completes => check("ib_read_bw", BULK, COUNT);
    atomic_bw_completes => check("ib_atomic_bw", ATOMIC, COUNT);
    send_lat_completes => check("ib_send_lat", TINY, COUNT);
    write_lat_completes => check("ib_write_lat", TINY, COUNT);
    read_lat_completes => check("ib_read_lat", TINY, COUNT);
    atomic_lat_completes => check("ib_atomic_lat", ATOMIC, COUNT);

    send_bw_completes_at_every_size => check_every_size("ib_send_bw");
    write_bw_completes_at_every_size => check_every_size("ib_write_bw");
    read_bw_completes_at_every_size => check_every_size("ib_read_bw");
    send_lat_completes_at_every_size => check_every_size("ib_send_lat");
    write_lat_completes_at_every_size => check_every_size("ib_write_lat");
    read_lat_completes_at_every_size => check_every_size("ib_read_lat");

    send_bw_completes_both_ways => check("ib_send_bw -b", BULK, COUNT);
    write_bw_completes_both_ways => check("ib_write_bw -b", BULK, WRITE_BW_COUNT);
    read_bw_completes_both_ways => check("ib_read_bw -b", BULK, COUNT);
    atomic_bw_completes_both_ways => check("ib_atomic_bw -b", ATOMIC, COUNT);

    send_bw_completes_with_eight_qps => check("ib_send_bw -q 8", BULK, 8 * COUNT);
    write_bw_completes_with_eight_qps => check("ib_write_bw -q 8", BULK, 8 * WRITE_BW_COUNT);
    read_bw_completes_with_eight_qps => check("ib_read_bw -q 8", BULK, 8 * COUNT);
    atomic_bw_completes_with_eight_qps => check("ib_atomic_bw -q 8", ATOMIC, 8 * COUNT);

    send_bw_completes_with_posted_lists => check("ib_send_bw -l 16 -n 4096", BULK, 4096);
    write_bw_completes_with_posted_lists => check("ib_write_bw -l 16 -n 4096", BULK, 4096);
    read_bw_completes_with_posted_lists => check("ib_read_bw -l 16 -n 4096", BULK, 4096);
    atomic_bw_completes_with_posted_lists => check("ib_atomic_bw -l 16 -n 4096", ATOMIC, 4096);

    send_bw_completes_over_uc => check_uc_stream("ib_send_bw", COUNT);
    write_bw_completes_over_uc => check_uc_stream("ib_write_bw", WRITE_BW_COUNT);
    send_lat_completes_over_uc => check("ib_send_lat -c UC", TINY, COUNT);
    write_lat_completes_over_uc => check("ib_write_lat -c UC", TINY, COUNT);
    send_bw_completes_over_ud => check_ud_stream();
    send_lat_completes_over_ud => check("ib_send_lat -c UD", TINY, COUNT);
}

fn check(link: Link, program: &str, size: u64, count: u64) -> Result<()> {
    check_table(link, program, &[size], count)
}

fn check_every_size(link: Link, program: &str) -> Result<()> {
    let sizes: Vec<u64> = (1..=23).map(|power| 1 << power).collect();
    check_table(link, &format!("{program} -a -n 20"), &sizes, 20)
}

/// An unreliable sender has no flow control over UDP, and perftest waits for ever for a lost message.
/// So over UDP the whole run, 48 packets, has to fit a default socket buffer.
fn check_uc_stream(link: Link, program: &str, default_count: u64) -> Result<()> {
    match link {
        Link::SharedMemory => check(link, &format!("{program} -c UC"), BULK, default_count),
        Link::Udp { .. } => check(link, &format!("{program} -c UC -s 4096 -n 12"), 4096, 12),
    }
}

/// As for UC. perftest cuts its message size down to the port's MTU.
fn check_ud_stream(link: Link) -> Result<()> {
    match link {
        Link::SharedMemory => check(link, "ib_send_bw -c UD", port_mtu(link), COUNT),
        Link::Udp { .. } => check(link, "ib_send_bw -c UD -n 48", port_mtu(link), 48),
    }
}

fn check_table(link: Link, program: &str, sizes: &[u64], count: u64) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    // Without -F, perftest gives up when a busy machine spoils its estimate of the clock rate.
    // Without -N, it searches for the peak in a time that grows with the square of the count.
    let quiet = if program.contains("_bw") { "-F -N" } else { "-F" };
    let outputs = run_both_ends(&hosts, &format!("{program} {quiet}"))?;
    assert_perftest(&outputs, sizes, count);
    Ok(())
}
