//! The RoCE port's counters, which are the traffic of all processes that are on no adapter.

use std::sync::Arc;

use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{Counter, Traffic};
use anyverbs_mad::{MadLayer, PerformanceAgent, PortCounter, PortCounters, TrafficCount};
use anyverbs_transport::Discard;

/// Packets and bytes sent, the same received, and the drops of three kinds.
type Totals = [u64; 7];

fn totals(total: impl Fn(Counter) -> u64) -> Totals {
    use Traffic::*;
    let sum = |all: [Traffic; 3]| {
        all.map(|it| total(Counter::Traffic(it))).into_iter().fold(0, u64::wrapping_add)
    };
    let dropped = |reason| total(Counter::Dropped(reason));
    [
        sum([ShmPacketsSent, UdpPacketsSent, DirectWrites]),
        sum([ShmBytesSent, UdpBytesSent, DirectBytes]),
        sum([ShmPacketsReceived, UdpPacketsReceived, DirectWrites]),
        sum([ShmBytesReceived, UdpBytesReceived, DirectBytes]),
        dropped(Discard::Malformed).wrapping_add(dropped(Discard::BadIcrc)),
        dropped(Discard::Undeliverable),
        dropped(Discard::WrongPkey),
    ]
}

/// Accumulates differences from the statistics page, so that the port's counters can be reset although
/// the page's cannot.
struct CounterSampler {
    stats_page: Arc<StatsPage>,
    /// For each row, its totals when they were last taken, and whether it is on an adapter.
    rows: Vec<(Totals, bool)>,
}

impl CounterSampler {
    fn update(&mut self, counters: &mut PortCounters) {
        for (row, (seen, on_adapter)) in (0..=u8::MAX).zip(&mut self.rows) {
            let now = totals(|counter| counter.of(&self.stats_page, row));
            let new: Totals = std::array::from_fn(|at| now[at].wrapping_sub(seen[at]));
            *seen = now;
            if !*on_adapter {
                counters.sent(TrafficCount { packets: new[0], bytes: new[1], multicast: false });
                counters.received(TrafficCount {
                    packets: new[2],
                    bytes: new[3],
                    multicast: false,
                });
                counters.add(PortCounter::PortRcvErrors, new[4]);
                counters.add(PortCounter::PortXmitDiscards, new[5]);
                counters.add(PortCounter::PortRcvConstraintErrors, new[6]);
            }
        }
    }
}

pub(super) struct Roce {
    agent: PerformanceAgent,
    counters: PortCounters,
    sampler: CounterSampler,
}

impl Roce {
    pub fn new(layer: &mut MadLayer, stats_page: Arc<StatsPage>) -> Self {
        Self {
            agent: PerformanceAgent::new(layer).expect("a new layer has room for an agent"),
            counters: PortCounters::default(),
            sampler: CounterSampler { stats_page, rows: vec![Default::default(); 256] },
        }
    }

    pub fn serve(&mut self, layer: &mut MadLayer) {
        self.agent.serve(layer, &mut self.counters, |counters| self.sampler.update(counters));
    }

    pub fn counters(&mut self) -> &PortCounters {
        self.sampler.update(&mut self.counters);
        &self.counters
    }

    /// Says whether what a row counts from now on is an adapter's traffic.
    pub fn set_on_adapter(&mut self, row: usize, on_adapter: bool) {
        self.sampler.update(&mut self.counters);
        self.sampler.rows[row].1 = on_adapter;
    }
}
