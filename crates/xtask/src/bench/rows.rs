//! What is measured, against what, and how good it has to be. A new row needs only an entry.

use std::path::Path;

use anyhow::Result;
use anyverbs_rig::{Hosts, Link};

use super::applications::Threads;
use super::comparison::{Comparison, Pinning};
use super::policies::Workload::{self, Own, Qperf};
use super::policies::{Ablation, Placement};
use super::report::Target::{self, AtLeast, AtMost, Under};
use super::report::{Samples, Unit};
use super::scale::{self, MRS, PROCESSES, QPS};
use super::tools::Quantity::{self, *};
use super::tools::Tool::{self, *};
use super::{
    applications, checks, cluster, fault_events, footprint, guests, loss, peers, rds, soak,
    streams, subnet, threads,
};
use crate::instructions;

pub struct Row {
    pub name: &'static str,
    pub method: Method,
    pub target: Target,
}

#[derive(Clone, Copy)]
pub enum Method {
    /// The target is for the ratio of ours to the peer's.
    Comparison(Comparison),
    /// Likewise, where the peer is anyverbs without one of its policies.
    Ablation(Ablation),
    /// Likewise, where `pair` takes both figures in a way of its own.
    CustomPair { unit: Unit, peer: &'static str, pair: fn(&Hosts) -> Result<(f64, f64)> },
    /// Likewise, where the function sets up its own hosts from the `anyverbs` binary, and takes this
    /// many pairs.
    CustomSetup(fn(&Path, u32) -> Result<Samples>),
    /// There is no peer. The target is for what `sample` returns, shown in `unit`.
    Budget { unit: Unit, sample: fn(&Hosts) -> Result<f64> },
}

pub const COPY_STRATEGY: &str = "policy-copy-strategy";

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

const SHM: Link = Link::SharedMemory;
const JUMBO: Link = Link::udp(9000);
const ETHERNET: Link = Link::udp(1500);

const SEND_LAT: Tool = Perftest("ib_send_lat");
const WRITE_LAT: Tool = Perftest("ib_write_lat");
const SEND_BW: Tool = Perftest("ib_send_bw");
const WRITE_BW: Tool = Perftest("ib_write_bw");
const READ_BW: Tool = Perftest("ib_read_bw");
const CHECKED_SEND_BW: Tool = Perftest("env ANYVERBS_CHECK=1 ib_send_bw");
const CHECKED_WRITE_BW: Tool = Perftest("env ANYVERBS_CHECK=1 ib_write_bw");
const TAG_BW: Tool = UcxShm("tag_bw");

const REPORTED: Target = Target::None;

const fn row(name: &'static str, method: Method, target: Target) -> Row {
    Row { name, method, target }
}

const fn compare(link: Link, quantity: Quantity, size: u64, ours: Tool, peer: Tool) -> Method {
    Method::Comparison(Comparison {
        link,
        pinning: Pinning::SeparateCores,
        quantity,
        size,
        ours,
        peer,
    })
}

/// Latency where ends cannot each spin on a core of their own, beside TCP that blocks.
const fn contended(pinning: Pinning, ours: Tool) -> Method {
    Method::Comparison(Comparison {
        link: SHM,
        pinning,
        quantity: MeanLatency,
        size: 8,
        ours,
        peer: QperfTcp,
    })
}

const fn without(
    policy: &'static str,
    link: Link,
    placement: Placement,
    workload: Workload,
    size: u64,
) -> Method {
    Method::Ablation(Ablation { policy, link, placement, workload, size })
}

const fn budget(unit: Unit, sample: fn(&Hosts) -> Result<f64>) -> Method {
    Method::Budget { unit, sample }
}

const fn growth(unit: Unit, pair: fn(&Hosts) -> Result<(f64, f64)>) -> Method {
    Method::CustomPair { unit, peer: "a tenth", pair }
}

const fn heap(pair: fn(&Hosts) -> Result<(f64, f64)>) -> Method {
    Method::CustomPair { unit: Unit::NANOSECONDS, peer: "no anyverbs", pair }
}

const fn two_threads(pair: fn(&Hosts) -> Result<(f64, f64)>) -> Method {
    Method::CustomPair { unit: Unit::MILLIONS_PER_SECOND, peer: "one thread", pair }
}

const fn later_memory(pair: fn(&Hosts) -> Result<(f64, f64)>) -> Method {
    Method::CustomPair { unit: Unit::MEBIBYTES, peer: "after 2 s", pair }
}

const fn time_to_error(pair: fn(&Hosts) -> Result<(f64, f64)>) -> Method {
    Method::CustomPair { unit: Unit::MILLISECONDS, peer: "the timeout", pair }
}

/// The five worst of 15 pairs, five each of SEND, WRITE and READ. Their median is the third worst.
fn third_worst(anyverbs: &Path, size: u64) -> Result<Samples> {
    let (hosts, mut pairs) = (Hosts::new(anyverbs, SHM)?, Vec::new());
    for ours in [SEND_BW, WRITE_BW, READ_BW] {
        let (pinning, quantity) = (Pinning::SeparateCores, Bandwidth);
        let comparison = Comparison { link: SHM, pinning, quantity, size, ours, peer: TAG_BW };
        pairs.extend(comparison.pairs(&hosts, 5)?);
    }
    pairs.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    pairs.truncate(5);
    Ok(Samples::Paired { unit: Bandwidth.unit(), peer: TAG_BW.to_string(), pairs })
}

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row("shm-send-lat-8B", compare(SHM, Latency, 8, SEND_LAT, UcxShm("tag_lat")), AtMost(1.2)),
    row("mapped-write-lat-8B", compare(SHM, Latency, 8, PerftestOnFiles("ib_write_lat"), UcxShm("ucp_put_lat")), AtMost(3.0)),
    row("mapped-write-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, PerftestOnFiles("ib_write_bw"), UcxShm("ucp_put_bw")), AtLeast(0.9)),
    row("mapped-read-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, PerftestOnFiles("ib_read_bw"), UcxShm("ucp_get")), AtLeast(0.9)),
    row("shm-write-lat-8B", compare(SHM, Latency, 8, WRITE_LAT, Sockperf), AtMost(0.5)),
    row("shm-write-lat-8B-p99", compare(SHM, TailLatency, 8, WRITE_LAT, Sockperf), AtMost(1.0)),
    row("shm-read-lat-8B", compare(SHM, RoundTrip, 8, Perftest("ib_read_lat"), Sockperf), AtMost(0.25)),
    row("shm-atomic-lat", compare(SHM, RoundTrip, 8, Perftest("ib_atomic_lat"), Sockperf), AtMost(0.25)),
    row("shm-send-bw-4KiB", compare(SHM, Bandwidth, 4 * KIB, SEND_BW, TAG_BW), AtLeast(1.5)),
    row("shm-send-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, SEND_BW, TAG_BW), AtLeast(2.5)),
    row("shm-write-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, WRITE_BW, TAG_BW), AtLeast(2.5)),
    row("shm-read-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, READ_BW, TAG_BW), AtLeast(2.5)),
    row("shm-send-bw-1MiB", compare(SHM, Bandwidth, MIB, SEND_BW, TAG_BW), AtLeast(2.2)),
    row("shm-write-bw-1MiB", compare(SHM, Bandwidth, MIB, WRITE_BW, TAG_BW), AtLeast(2.2)),
    row("shm-read-bw-1MiB", compare(SHM, Bandwidth, MIB, READ_BW, TAG_BW), AtLeast(2.2)),
    row("shm-third-worst-64KiB", Method::CustomSetup(|binary, _| third_worst(binary, 64 * KIB)), AtLeast(1.6)),
    row("shm-third-worst-1MiB", Method::CustomSetup(|binary, _| third_worst(binary, MIB)), AtLeast(1.8)),
    row("shm-send-rate-8B", compare(SHM, MessageRate, 8, SEND_BW, TAG_BW), AtLeast(1.5)),
    row("shm-write-rate-8B", compare(SHM, MessageRate, 8, WRITE_BW, TAG_BW), AtLeast(1.5)),
    row("shm-1000-qps-4KiB", compare(SHM, Bandwidth, 4 * KIB, PerftestOnQps("ib_write_bw", 1000), WRITE_BW), AtLeast(0.7)),

    row("app-valkey-get", Method::CustomSetup(applications::valkey), AtLeast(2.0)),
    row("app-mooncake-1MiB", Method::CustomSetup(|binary, pairs| applications::mooncake(binary, pairs, Threads::OnOneCore)), AtLeast(2.0)),
    row("app-mooncake-one-worker", Method::CustomSetup(|binary, pairs| applications::mooncake(binary, pairs, Threads::OneWorker)), REPORTED),

    row("veth-write-bw-9000", compare(JUMBO, Bandwidth, MIB, WRITE_BW, Iperf3), AtLeast(0.9)),
    row("veth-read-bw-9000", compare(JUMBO, Bandwidth, MIB, READ_BW, Iperf3), AtLeast(0.85)),
    row("veth-write-bw-1500", compare(ETHERNET, Bandwidth, MIB, WRITE_BW, Iperf3), AtLeast(0.75)),
    row("veth-read-bw-1500", compare(ETHERNET, Bandwidth, MIB, READ_BW, Iperf3), AtLeast(0.75)),
    row("veth-send-lat-8B", compare(JUMBO, Latency, 8, SEND_LAT, Sockperf), AtMost(1.1)),
    row("veth-write-lat-8B", compare(JUMBO, Latency, 8, WRITE_LAT, Sockperf), REPORTED),
    row("veth-write-rate-8B", compare(JUMBO, MessageRate, 8, Perftest("ib_write_bw -l 32"), UcxTcp("tag_bw")), AtLeast(20.0)),
    row("veth-loss-1%", Method::CustomSetup(|binary, pairs| loss::bandwidth(binary, 1, pairs)), AtLeast(0.3)),
    row("veth-loss-5%", Method::CustomSetup(|binary, pairs| loss::bandwidth(binary, 5, pairs)), AtLeast(0.08)),

    row("guest-write-bw-within", Method::CustomSetup(guests::write_within), AtLeast(5.0)),
    row("guest-write-bw-between", Method::CustomSetup(guests::write_between), AtLeast(1.2)),
    row("guest-rds-bw-between", Method::CustomSetup(guests::rds_between), AtLeast(1.0)),
    row("guest-bare-udp", Method::CustomSetup(guests::bare_udp_between), REPORTED),

    row("also-ucx-tuned-64KiB", compare(SHM, Bandwidth, 64 * KIB, WRITE_BW, UcxTuned("tag_bw")), REPORTED),
    row("also-bare-ring-64KiB", compare(SHM, Bandwidth, 64 * KIB, WRITE_BW, BareRing), REPORTED),
    row("also-past-cache-128MiB", compare(SHM, Bandwidth, 128 * MIB, WRITE_BW, TAG_BW), REPORTED),
    row("also-confined-write-lat", compare(SHM, Latency, 8, PerftestConfined("ib_write_lat"), Sockperf), AtMost(1.0)),
    row("also-cpu-shm-64KiB", compare(SHM, Cost, 64 * KIB, WRITE_BW, TAG_BW), REPORTED),
    row("also-cpu-veth-1MiB", compare(JUMBO, Cost, MIB, WRITE_BW, Iperf3), REPORTED),
    row("also-one-core-lat", contended(Pinning::OneCore, SEND_LAT), REPORTED),
    row("also-four-processes-lat", contended(Pinning::Oversubscribed, SEND_LAT), REPORTED),
    row("also-events-lat", contended(Pinning::SeparateCores, Perftest("ib_send_lat -e")), AtMost(1.0)),

    row("cm-1000-connections", budget(Unit::MILLISECONDS, footprint::connecting), Under(2000.0)),
    // The least that a leak could be is the allocator's smallest block.
    row("cm-memory-left", budget(Unit::BYTES, footprint::left_by_a_connection), Under(32.0)),

    row("rds-lat-1B", compare(SHM, Latency, 1, QperfRds, QperfTcp), AtMost(1.0)),
    row("rds-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, QperfRds, QperfTcp), AtLeast(1.0)),
    row("rds-veth-lat-1B", compare(JUMBO, Latency, 1, QperfRds, QperfTcp), AtMost(1.3)),
    row("rds-veth-bw-64KiB", compare(JUMBO, Bandwidth, 64 * KIB, QperfRds, QperfTcp), AtLeast(0.7)),
    row("rds-wakeups-1MiB", Method::CustomSetup(rds::wakeups), Under(1.0)),

    row("messenger-bw-1MiB", compare(SHM, Bandwidth, MIB, Messenger, Iperf3), AtLeast(2.0)),
    row("messenger-lat-14B", compare(SHM, Latency, 14, Messenger, Sockperf), AtMost(0.5)),
    row("messenger-1000-memory", budget(Unit::MEBIBYTES, streams::full_streams_bytes), Under(64.0)),

    row("ib-write-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, PerftestOnNodes("ib_write_bw"), WRITE_BW), AtLeast(0.9)),
    row("ib-opensm-1000", Method::CustomPair { unit: Unit::MILLISECONDS, peer: "ibsim", pair: subnet::bring_up }, AtMost(1.0)),
    row("ib-1000-memory", budget(Unit::MEBIBYTES, subnet::daemon_bytes), Under(256.0)),

    row("cluster-up-8x4", budget(Unit::MILLISECONDS, cluster::start_up), Under(1000.0)),
    row("cluster-32-idle-host", budget(Unit::MEBIBYTES, cluster::idle_host_bytes), Under(10.0)),
    row("cluster-write-bw", Method::CustomSetup(cluster::bandwidth), AtLeast(0.9)),

    row("idle-100-qps-cpu", budget(Unit::PERCENT, footprint::idle_core_share), Under(1.0)),
    row("idle-100-qps-memory", budget(Unit::MEBIBYTES, footprint::idle_bytes), Under(16.0)),
    row("added-start-up", budget(Unit::MILLISECONDS, footprint::added_start_up), Under(10.0)),
    row("malloc-free-no-mrs", heap(|hosts| footprint::malloc_and_free(hosts, 0)), AtMost(1.0)),
    row("malloc-free-1000-mrs", heap(|hosts| footprint::malloc_and_free(hosts, 1000)), Under(1.05)),

    row("check-send-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, CHECKED_SEND_BW, SEND_BW), AtLeast(0.5)),
    row("check-write-bw-64KiB", compare(SHM, Bandwidth, 64 * KIB, CHECKED_WRITE_BW, WRITE_BW), AtLeast(0.5)),
    row("check-send-rate-8B", compare(SHM, MessageRate, 8, CHECKED_SEND_BW, SEND_BW), AtLeast(0.2)),
    row("check-write-rate-8B", compare(SHM, MessageRate, 8, CHECKED_WRITE_BW, WRITE_BW), AtLeast(0.2)),
    row("check-memory", later_memory(|hosts| checks::memory(hosts, "ANYVERBS_CHECK=1 ANYVERBS_EXPLAIN=1")), Under(1.05)),
    row("chaos-memory", later_memory(|hosts| checks::memory(hosts, "ANYVERBS_CHECK=1 ANYVERBS_CHAOS=1")), Under(1.05)),
    row("chaos-send-lat-8B", compare(SHM, MeanLatency, 8, Perftest("env ANYVERBS_CHAOS=1 ib_send_lat"), SEND_LAT), REPORTED),

    row("peer-death-shm", time_to_error(|hosts| fault_events::longest_wait(hosts, false)), AtMost(1.0)),
    // The requester must not give up on a silent peer early, and each of its eight timeouts fires a
    // little late.
    row("peer-death-udp", time_to_error(|hosts| fault_events::longest_wait(hosts, true)), AtMost(1.1)),

    row("threads-own-queues", two_threads(threads::own_queues), AtLeast(1.7)),
    row("threads-shared-queues", two_threads(threads::shared_queues), AtLeast(0.6)),
    row("instructions-send-1", budget(Unit::INSTRUCTIONS, |hosts| instructions::per_send(hosts, 1, None)), AtMost(1600.0)),
    row("instructions-send-32", budget(Unit::INSTRUCTIONS, |hosts| instructions::per_send(hosts, 32, None)), AtMost(1000.0)),
    row("poll-200-peers", Method::CustomPair { unit: Unit::NANOSECONDS, peer: "one peer", pair: peers::empty_poll }, AtMost(1.5)),
    row("mesh-64-shared-memory", budget(Unit::MEBIBYTES, peers::mesh_bytes), Under(256.0)),

    row("policy-spin", without("spin", SHM, Placement::SeparateCores, Qperf("rc_rdma_read_lat"), 8), Under(1.0)),
    row("policy-spin-rds", without("spin", SHM, Placement::SeparateCores, Qperf("rds_lat"), 8), Under(1.0)),
    row("policy-event-spin", without("event-spin", SHM, Placement::SeparateCores, Own("events"), 8), Under(1.0)),
    row("policy-event-backlog", without("event-backlog", SHM, Placement::SeparateCores, Own("event_loop"), 8), Under(1.0)),
    row("policy-reply-spin", without("reply-spin", JUMBO, Placement::SeparateCores, Own("write_replies"), 8), Under(1.0)),
    row("policy-yield", without("yield", SHM, Placement::OneCore, Qperf("rc_lat"), 8), Under(1.0)),
    row("policy-help", without("help", SHM, Placement::Unpinned, Own("own_read"), 8), Under(1.0)),
    row("policy-backlog-wakeup", without("backlog-wakeup", SHM, Placement::SeparateCores, Own("polling_stops"), 8), Under(1.0)),
    row("policy-coalescing", without("coalescing", SHM, Placement::OneCore, Own("stream"), 4 * KIB), Under(1.0)),
    row("policy-backoff", without("backoff", SHM, Placement::SeparateCores, Own("stream"), 8), Under(1.0)),
    row(COPY_STRATEGY, without("copy-strategy", SHM, Placement::SeparateCores, Qperf("rc_bw"), MIB), Under(1.0)),
    row("policy-mapping", without("mapping", SHM, Placement::SeparateCores, Own("atomics_in_a_file"), 8), Under(1.0)),
    row("policy-direct-write", without("direct-write", SHM, Placement::SeparateCores, Qperf("rc_rdma_write_poll_lat"), 8), Under(1.0)),
    row("policy-idle-socket", without("idle-socket", JUMBO, Placement::OneHost, Qperf("rc_lat"), 8), Under(1.0)),
    row("policy-ack-delay", without("ack-delay", JUMBO, Placement::SeparateCores, Qperf("rc_lat"), 8), Under(1.0)),

    row("scale-qps-idle", budget(Unit::KIBIBYTES, scale::idle_qp_bytes), Under(16.0)),
    row("scale-qps-time", growth(Unit::MICROSECONDS, |hosts| QPS.seconds(hosts)), Under(1.5)),
    row("scale-qps-memory", growth(Unit::KIBIBYTES, |hosts| QPS.bytes(hosts)), Under(1.5)),
    row("scale-mrs-time", growth(Unit::MICROSECONDS, |hosts| MRS.seconds(hosts)), Under(1.5)),
    row("scale-mrs-memory", growth(Unit::BYTES, |hosts| MRS.bytes(hosts)), Under(1.5)),
    row("scale-processes-time", growth(Unit::MICROSECONDS, |hosts| PROCESSES.seconds(hosts)), Under(1.5)),
    row("scale-processes-memory", growth(Unit::KIBIBYTES, |hosts| PROCESSES.bytes(hosts)), Under(1.5)),
    row("scale-incast-time", Method::CustomSetup(scale::incast), Under(1.5)),
    row(soak::NAME, Method::CustomSetup(soak::memory), Under(1.05)),
];
