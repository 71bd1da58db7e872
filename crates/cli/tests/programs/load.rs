//! Load alone never fails a QP. Programs run with default socket buffers, on cores that busy processes
//! want too.

use anyverbs_rig::{BusyCores, Cmd, Dropped, Hosts, Link, Loss, LossUnit, Pair, Result, perftest};

use crate::support::{
    ANYVERBS, ETHERNET, assert_passed, assert_perftest, case, port_mtu, source, start_ends,
};

on_both_links! {
    reads_on_4096_qps_complete => passes("many_qps_read");
    writes_on_4096_qps_complete => passes("many_qps_write");
    reads_and_writes_both_ways_on_4096_qps_complete => passes("many_qps_both_ways");
    sixteen_senders_to_one_receiver_complete => passes("incast");
    sixteen_senders_to_one_receiver_complete_without_retries => passes("incast_without_retry");
    every_qp_to_a_killed_peer_fails => survives_its_peer();
    qps_to_wrong_numbers_hold_up_no_others => passes("wrong_qp_numbers");
    uc_does_not_wait_for_a_stopped_peer => passes("uc_to_stopped_peer");
    send_bw_loses_nothing_over_uc => send_bw("UC", 1000);
    send_bw_loses_nothing_over_ud => send_bw("UD", 4000);
}

/// Two hosts whose programs share two cores with busy processes.
struct LoadedHosts {
    cores: BusyCores,
    hosts: Hosts,
}

impl LoadedHosts {
    fn new(link: Link) -> Result<Self> {
        Ok(Self { hosts: Hosts::new(ANYVERBS, link)?, cores: BusyCores::start(2)? })
    }

    /// Puts `cmd`, and a daemon that it starts, on the busy cores and on default socket buffers.
    fn load(&self, cmd: Cmd) -> Result<Cmd> {
        let default_buffers = self.hosts.stage.compile(source("default_buffers"))?;
        Ok(cmd.within(self.cores.taskset().arg(default_buffers)))
    }

    fn start(&self, name: &str) -> Result<Pair> {
        start_ends(&self.hosts, self.load(case(&self.hosts.stage, "load", name)?)?)
    }

    fn passes(&self, name: &str) -> Result<()> {
        assert_passed(&self.start(name)?.finish()?);
        Ok(())
    }
}

fn passes(link: Link, name: &str) -> Result<()> {
    LoadedHosts::new(link)?.passes(name)
}

fn survives_its_peer(link: Link) -> Result<()> {
    let loaded = LoadedHosts::new(link)?;
    let outputs = loaded.start("killed_peer")?.finish_client()?;
    assert!(outputs.client.contains("passed"), "{outputs}");
    Ok(())
}

/// perftest's server waits for ever for a lost message. It gets a receive for every message, so that only
/// the link can lose one.
fn send_bw(link: Link, qp_type: &str, count: u64) -> Result<()> {
    let size = if qp_type == "UD" { port_mtu(link) } else { 65536 };
    let loaded = LoadedHosts::new(link)?;
    let line = format!("ib_send_bw -F -N -c {qp_type} -s {size} -n {count} -r {count}");
    let (program, hosts) = (loaded.load(Cmd::line(&line))?, &loaded.hosts);
    let client = hosts.client.on_device(program.clone().arg(hosts.server.address()));
    let outputs = Pair::run(&hosts.server.on_device(program), perftest::PORT, &client)?;
    assert_perftest(&outputs, &[size], count);
    Ok(())
}

fn passes_at_100_mbit(name: &str) -> Result<()> {
    let loaded = LoadedHosts::new(ETHERNET)?;
    loaded.hosts.shape("100mbit")?;
    loaded.passes(name)
}

#[test]
fn reads_complete_at_100_mbit() -> Result<()> {
    passes_at_100_mbit("slow_link_read")
}

#[test]
fn writes_complete_at_100_mbit() -> Result<()> {
    passes_at_100_mbit("slow_link_write")
}

#[test]
fn a_write_that_outlasts_its_retries_completes_at_100_mbit() -> Result<()> {
    passes_at_100_mbit("slow_link_one_qp")
}

/// Runs a case in which `retry_cnt` is 0, and returns what was dropped.
fn passes_with_loss(name: &str, loss: Loss) -> Result<Dropped> {
    let loaded = LoadedHosts::new(ETHERNET)?;
    let counter = loss.apply(&loaded.hosts)?;
    loaded.passes(name)?;
    counter.read()
}

/// The request is lost, and then the answer to its repeat. No later packet reveals either loss.
fn survives_losing_the_first_packet_each_way(name: &str) -> Result<()> {
    // With their IP headers, the packets of these cases have 48 to 68 bytes.
    let dropped = passes_with_loss(name, Loss::new(100, LossUnit::Packet).during_first(90))?;
    assert_eq!(dropped, Dropped { to_server: 1, to_client: 1 });
    Ok(())
}

#[test]
fn a_lost_write_and_a_lost_ack_cost_no_retry() -> Result<()> {
    survives_losing_the_first_packet_each_way("one_write_without_retry")
}

#[test]
fn a_lost_read_and_a_lost_response_cost_no_retry() -> Result<()> {
    survives_losing_the_first_packet_each_way("one_read_without_retry")
}

#[test]
fn packets_lost_from_streams_cost_no_retry() -> Result<()> {
    // Over 2,000 packets go each way, so the chance that none is dropped is below one in a million.
    let dropped = passes_with_loss("streams_without_retry", Loss::new(1, LossUnit::Packet))?;
    assert!(dropped.to_server > 0 && dropped.to_client > 0, "a direction lost none: {dropped:?}");
    Ok(())
}

#[test]
fn an_empty_poll_is_not_stale() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let core = BusyCores::start(1)?;
    let program = case(&hosts.stage, "polling", "empty_poll_is_not_stale")?.within(core.taskset());
    let output = hosts.server.on_device(program).run()?;
    assert_eq!(output.stdout, "passed\n", "{output}");
    Ok(())
}

#[test]
fn a_full_stderr_pipe_stalls_no_other_thread() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let program = case(&hosts.stage, "polling", "full_stderr_stalls_no_other_thread")?;
    let output = hosts.server.on_device(program).options("--explain").run()?;
    assert!(output.contains("IBV_WC_LOC_PROT_ERR") && output.contains("passed"), "{output}");
    Ok(())
}
