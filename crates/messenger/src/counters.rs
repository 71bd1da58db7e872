//! The performance counters, under Ceph's names.

use std::collections::BTreeMap;

use strum::{EnumCount, IntoEnumIterator};

/// The monotonic counters. The dispatcher computes the gauges from its state.
#[derive(Clone, Copy, Debug, strum::EnumCount, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Counter {
    TxTotalWc,
    TxTotalWcErrors,
    TxRetryErrors,
    TxWrFlushErrors,
    RxTotalWc,
    RxTotalWcErrors,
    RxFin,
    TotalAsyncEvents,
    AsyncLastWqeEvents,
    HandshakeErrors,
    CreatedQueuePair,
    TxNoMem,
    /// Ceph spells it so, and tools that read both should find one name.
    #[strum(serialize = "tx_parital_mem")]
    TxPartialMem,
    TxFailedPost,
    TxChunks,
    TxBytes,
    RxChunks,
    RxBytes,
    /// Completions of a queue pair that has been destroyed. Ceph has no such counter.
    StrayWc,
}

#[derive(Debug, Default)]
pub(crate) struct Counters([u64; Counter::COUNT]);

impl Counters {
    #[inline]
    pub fn add(&mut self, counter: Counter, amount: usize) {
        self.0[counter as usize] += amount as u64;
    }

    pub fn by_name(&self) -> BTreeMap<&'static str, u64> {
        Counter::iter().map(|counter| (counter.into(), self.0[counter as usize])).collect()
    }
}
