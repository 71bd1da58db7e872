//! RC transfers while nftables drops 2% of the packets each way.
//!
//! Each run sends at least 700 batches in a direction whose drops are asserted, so the chance
//! that none of them is dropped is below one in a million.

use anyverbs_rig::{Dropped, Hosts, Loss, LossUnit, Result};

use crate::support::{ANYVERBS, ETHERNET, assert_perftest, assert_pingpong, run_both_ends};

const PERCENT: u8 = 2;

#[test]
fn pingpong_survives_lost_batches() -> Result<()> {
    check_pingpong(LossUnit::Batch)
}

#[test]
fn pingpong_survives_lost_packets() -> Result<()> {
    check_pingpong(LossUnit::Packet)
}

#[test]
fn write_bw_survives_lost_batches() -> Result<()> {
    assert_ne!(stream("ib_write_bw", LossUnit::Batch)?.to_server, 0, "no request was dropped");
    Ok(())
}

#[test]
fn write_bw_survives_lost_packets() -> Result<()> {
    assert_ne!(stream("ib_write_bw", LossUnit::Packet)?.to_server, 0, "no request was dropped");
    Ok(())
}

#[test]
fn read_bw_survives_lost_batches() -> Result<()> {
    assert_ne!(stream("ib_read_bw", LossUnit::Batch)?.to_client, 0, "no response was dropped");
    Ok(())
}

#[test]
fn read_bw_survives_lost_packets() -> Result<()> {
    assert_ne!(stream("ib_read_bw", LossUnit::Packet)?.to_client, 0, "no response was dropped");
    Ok(())
}

fn check_pingpong(unit: LossUnit) -> Result<()> {
    let (size, count) = (4096, 1000);
    let hosts = Hosts::new(ANYVERBS, ETHERNET)?;
    // A pingpong leaves without waiting for its peer, so its last exchange must be spared.
    let counter = Loss::new(PERCENT, unit).during_first(size * (count - 10)).apply(&hosts)?;
    let outputs = run_both_ends(&hosts, &format!("ibv_rc_pingpong -g 0 -c -s {size} -n {count}"))?;
    assert_pingpong(&outputs, size, count);
    let dropped = counter.read()?;
    assert!(dropped.to_server > 0 && dropped.to_client > 0, "a direction lost none: {dropped:?}");
    Ok(())
}

/// Runs a bandwidth program to its end, and returns what was dropped meanwhile.
fn stream(program: &str, unit: LossUnit) -> Result<Dropped> {
    // A message takes 64 packets, and so at least one batch.
    let count = match unit {
        LossUnit::Batch => 1000,
        LossUnit::Packet => 200,
    };
    let hosts = Hosts::new(ANYVERBS, ETHERNET)?;
    let counter = Loss::new(PERCENT, unit).apply(&hosts)?;
    let outputs = run_both_ends(&hosts, &format!("{program} -F -s 65536 -n {count}"))?;
    assert_perftest(&outputs, &[65536], count);
    counter.read()
}
