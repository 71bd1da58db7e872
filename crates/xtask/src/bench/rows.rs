//! What is measured, against what, and how good it has to be. A new row needs only an entry.

use std::path::Path;

use anyhow::Result;
use anyverbs_rig::{Hosts, Link};

use super::race::Race;
use super::report::Target::{self, AtLeast, AtMost, Under};
use super::report::{Samples, Unit};
use super::tools::Quantity::{Bandwidth, Latency, MessageRate};
use super::tools::Tool::{
    Iperf3, Messenger, Perftest, PerftestOnNodes, QperfRds, QperfTcp, Sockperf, UcxShm,
};
use super::{footprint, rds, streams, subnet};

pub struct Row {
    pub name: &'static str,
    pub method: Method,
    pub target: Target,
}

#[derive(Clone, Copy)]
pub enum Method {
    /// The target is for the ratio of ours to the peer's.
    Race(Race),
    /// Likewise, where `pair` takes both figures in a way of its own.
    Versus { unit: Unit, peer: &'static str, pair: fn(&Hosts) -> Result<(f64, f64)> },
    /// Likewise, in a setting that it makes from the `anyverbs` binary, for this many pairs.
    Elsewhere(fn(&Path, u32) -> Result<Samples>),
    /// There is no peer. The target is for what `sample` returns, shown in `unit`.
    Budget { unit: Unit, sample: fn(&Hosts) -> Result<f64> },
}

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Shared-memory bandwidth, whatever the operation, has one peer.
const fn bulk_on_one_host(program: &'static str) -> Method {
    Method::Race(Race {
        link: Link::SharedMemory,
        quantity: Bandwidth,
        size: 64 * KIB,
        ours: Perftest(program),
        peer: UcxShm("tag_bw"),
    })
}

pub const ROWS: &[Row] = &[
    Row {
        name: "shm-send-lat-8B",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: Latency,
            size: 8,
            ours: Perftest("ib_send_lat"),
            peer: UcxShm("tag_lat"),
        }),
        target: AtMost(3.0),
    },
    Row {
        name: "shm-write-lat-8B",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: Latency,
            size: 8,
            ours: Perftest("ib_write_lat"),
            peer: Sockperf,
        }),
        target: AtMost(0.6),
    },
    Row { name: "shm-send-bw-64KiB", method: bulk_on_one_host("ib_send_bw"), target: AtLeast(1.5) },
    Row {
        name: "shm-write-bw-64KiB",
        method: bulk_on_one_host("ib_write_bw"),
        target: AtLeast(1.5),
    },
    Row { name: "shm-read-bw-64KiB", method: bulk_on_one_host("ib_read_bw"), target: AtLeast(1.5) },
    Row {
        name: "shm-send-rate-8B",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: MessageRate,
            size: 8,
            ours: Perftest("ib_send_bw"),
            peer: UcxShm("tag_bw"),
        }),
        target: AtLeast(0.4),
    },
    Row {
        name: "veth-write-bw-1MiB",
        method: Method::Race(Race {
            link: Link::udp(9000),
            quantity: Bandwidth,
            size: MIB,
            ours: Perftest("ib_write_bw"),
            peer: Iperf3,
        }),
        target: AtLeast(0.6),
    },
    Row {
        name: "veth-send-lat-8B",
        method: Method::Race(Race {
            link: Link::udp(9000),
            quantity: Latency,
            size: 8,
            ours: Perftest("ib_send_lat"),
            peer: Sockperf,
        }),
        target: AtMost(1.5),
    },
    Row {
        name: "cm-1000-connections",
        method: Method::Budget { unit: Unit::MILLISECONDS, sample: footprint::connecting },
        target: Under(2000.0),
    },
    // The least that a leak could be is the allocator's smallest block.
    Row {
        name: "cm-memory-left",
        method: Method::Budget { unit: Unit::BYTES, sample: footprint::left_by_a_connection },
        target: Under(32.0),
    },
    Row {
        name: "rds-lat-1B",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: Latency,
            size: 1,
            ours: QperfRds,
            peer: QperfTcp,
        }),
        target: AtMost(1.0),
    },
    Row {
        name: "rds-bw-64KiB",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: Bandwidth,
            size: 64 * KIB,
            ours: QperfRds,
            peer: QperfTcp,
        }),
        target: AtLeast(1.0),
    },
    Row {
        name: "rds-guests-bw",
        method: Method::Elsewhere(rds::between_guests),
        target: AtLeast(1.0),
    },
    Row { name: "rds-wakeups-1MiB", method: Method::Elsewhere(rds::wakeups), target: Under(1.0) },
    Row {
        name: "messenger-bw-1MiB",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: Bandwidth,
            size: MIB,
            ours: Messenger,
            peer: Iperf3,
        }),
        target: AtLeast(2.0),
    },
    Row {
        name: "messenger-lat-14B",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: Latency,
            size: 14,
            ours: Messenger,
            peer: Sockperf,
        }),
        target: AtMost(0.5),
    },
    Row {
        name: "messenger-1000-memory",
        method: Method::Budget { unit: Unit::MEBIBYTES, sample: streams::full_streams_bytes },
        target: Under(64.0),
    },
    Row {
        name: "ib-write-bw-64KiB",
        method: Method::Race(Race {
            link: Link::SharedMemory,
            quantity: Bandwidth,
            size: 64 * KIB,
            ours: PerftestOnNodes("ib_write_bw"),
            peer: Perftest("ib_write_bw"),
        }),
        target: AtLeast(0.9),
    },
    Row {
        name: "ib-opensm-1000",
        method: Method::Versus { unit: Unit::MILLISECONDS, peer: "ibsim", pair: subnet::bring_up },
        target: AtMost(1.0),
    },
    Row {
        name: "ib-1000-memory",
        method: Method::Budget { unit: Unit::MEBIBYTES, sample: subnet::daemon_bytes },
        target: Under(256.0),
    },
    Row {
        name: "idle-100-qps-cpu",
        method: Method::Budget { unit: Unit::PERCENT, sample: footprint::idle_core_share },
        target: Under(1.0),
    },
    Row {
        name: "idle-100-qps-memory",
        method: Method::Budget { unit: Unit::MEBIBYTES, sample: footprint::idle_bytes },
        target: Under(16.0),
    },
    Row {
        name: "added-start-up",
        method: Method::Budget { unit: Unit::MILLISECONDS, sample: footprint::added_start_up },
        target: Under(10.0),
    },
];
