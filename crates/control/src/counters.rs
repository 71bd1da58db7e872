//! The fabric's counters, which are kept in the statistics page.

use std::sync::Arc;

use crate::stats_page::{self, EndpointCounters, StatsPage};
use anyverbs_transport::{Access, Discard};
use anyverbs_wire::{Body, Qpn};
use strum::VariantArray;

use crate::{EndpointId, Slot};

/// What is counted apart from drops. Bytes are payload; a shared-memory frame counts as its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Traffic {
    ShmPacketsSent,
    ShmBytesSent,
    ShmPacketsReceived,
    ShmBytesReceived,
    UdpPacketsSent,
    UdpBytesSent,
    UdpPacketsReceived,
    UdpBytesReceived,
    /// WRITEs that their sender stored itself. They are not among the packets.
    DirectWrites,
    DirectBytes,
    /// The same at their target. Their senders count these, and the target never does.
    DirectWritesReceived,
    DirectBytesReceived,
    /// READs and atomics that their requester carried out itself. They are not among the packets either.
    DirectReads,
    DirectReadBytes,
    /// The same bytes at their target. Their readers count these.
    DirectReadBytesSent,
    DirectAtomics,
    /// Times that a requester began to retransmit, after a loss, a timeout or an RNR NAK.
    Retries,
    /// The retries that followed an RNR NAK.
    RnrNaks,
    /// Congestion notification packets. They are among the packets too.
    CnpsReceived,
}

/// One counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// A traffic counter.
    Traffic(Traffic),
    /// The packets that were dropped for one reason.
    Dropped(Discard),
}

const _: () = assert!(Traffic::VARIANTS.len() + Discard::VARIANTS.len() <= stats_page::COUNTERS);

impl Counter {
    /// Every counter, in the order of their indexes.
    pub fn all() -> impl Iterator<Item = Self> {
        let traffic = Traffic::VARIANTS.iter().copied().map(Self::Traffic);
        traffic.chain(Discard::VARIANTS.iter().copied().map(Self::Dropped))
    }

    /// The name that users see.
    pub fn name(self) -> String {
        match self {
            Self::Traffic(traffic) => <&str>::from(traffic).into(),
            Self::Dropped(reason) => format!("dropped_{}", <&str>::from(reason)),
        }
    }

    /// Whether this counts drops or retries, and so stays at 0 in a healthy fabric.
    pub fn is_error(self) -> bool {
        matches!(self, Self::Dropped(_) | Self::Traffic(Traffic::Retries | Traffic::RnrNaks))
    }

    /// The packets sent and received, by the counts that `of` gives. A direct request stands for one.
    pub fn packets(of: impl Fn(Self) -> u64) -> [u64; 2] {
        use Traffic::*;
        [
            Self::sum(
                &[ShmPacketsSent, UdpPacketsSent, DirectWrites, DirectReads, DirectAtomics],
                &of,
            ),
            Self::sum(&[ShmPacketsReceived, UdpPacketsReceived, DirectWritesReceived], &of),
        ]
    }

    /// The payload bytes sent and received, likewise.
    pub fn bytes(of: impl Fn(Self) -> u64) -> [u64; 2] {
        use Traffic::*;
        [
            Self::sum(&[ShmBytesSent, UdpBytesSent, DirectBytes, DirectReadBytesSent], &of),
            Self::sum(
                &[ShmBytesReceived, UdpBytesReceived, DirectBytesReceived, DirectReadBytes],
                &of,
            ),
        ]
    }

    fn sum(kinds: &[Traffic], of: impl Fn(Self) -> u64) -> u64 {
        kinds.iter().map(|&it| of(Self::Traffic(it))).fold(0, u64::wrapping_add)
    }

    /// The count of all processes since the daemon started.
    pub fn total(self, stats_page: &StatsPage) -> u64 {
        stats_page.total(self.index())
    }

    /// The count of the processes that have had one slot.
    pub fn of(self, stats_page: &StatsPage, row: u8) -> u64 {
        stats_page.get(row, self.index())
    }

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        match self {
            Self::Traffic(traffic) => traffic as usize,
            Self::Dropped(reason) => Traffic::VARIANTS.len() + reason as usize,
        }
    }
}

/// One endpoint's counters.
#[derive(Clone, Debug)]
pub struct Counters {
    /// The statistics page that holds them.
    pub stats_page: Arc<StatsPage>,
    /// The slot of the process.
    pub slot: Slot,
    /// The endpoint.
    pub endpoint: EndpointId,
    own: EndpointCounters,
}

impl Counters {
    /// The counters of the endpoint with this index in a process.
    pub fn new(stats_page: Arc<StatsPage>, slot: Slot, index: u8) -> Self {
        let endpoint = EndpointId::new(slot, index);
        let own = EndpointCounters::new(stats_page.clone(), endpoint.position());
        Self { stats_page, slot, endpoint, own }
    }

    /// The endpoint that takes the packets for a QP of this fabric.
    #[inline(always)]
    pub fn endpoint_of(&self, qp: Qpn) -> EndpointId {
        EndpointId::new(Slot::of(qp), self.own.qp_endpoint(qp.get()))
    }

    /// The whole process's values, in the order of [`Counter::all`].
    pub fn values(&self) -> Vec<u64> {
        Counter::all().map(|counter| counter.of(&self.stats_page, self.slot.0)).collect()
    }

    /// Counts traffic.
    #[inline(always)]
    pub fn add(&self, traffic: Traffic, amount: u64) {
        self.own.add(Counter::Traffic(traffic).index(), amount);
    }

    /// Counts the `packets` of a frame, and its `bytes` in the counter that follows theirs. An ACK has none.
    #[inline(always)]
    pub fn add_packets(&self, kind: Traffic, packets: u32, body: &Body, bytes: usize) {
        let index = Counter::Traffic(kind).index();
        match body {
            Body::Ack(_) => self.own.add(index, packets.into()),
            _ => self.own.add_pair(index, packets.into(), bytes as u64),
        }
    }

    /// Counts a request that this process has carried out in the memory of `target`, for both of them.
    #[inline]
    pub fn add_direct(&self, target: Slot, access: Access, bytes: u64) {
        use Traffic::*;
        let add_there = |traffic, amount| {
            self.stats_page.add_shared(target.0, Counter::Traffic(traffic).index(), amount)
        };
        match access {
            Access::REMOTE_WRITE => {
                self.add(DirectWrites, 1);
                self.add(DirectBytes, bytes);
                add_there(DirectWritesReceived, 1);
                add_there(DirectBytesReceived, bytes);
            }
            Access::REMOTE_READ => {
                self.add(DirectReads, 1);
                self.add(DirectReadBytes, bytes);
                add_there(DirectReadBytesSent, bytes);
            }
            _ => self.add(DirectAtomics, 1),
        }
    }

    /// Counts a dropped packet.
    #[cold]
    pub fn dropped(&self, reason: Discard) {
        self.own.add(Counter::Dropped(reason).index(), 1);
    }
}
