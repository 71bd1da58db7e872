//! The statistics page: memory that a whole fabric shares. A process has a *row*, with its flags, liveness
//! word and drop records. Each of its endpoints has counters, a ready set and records of pending ACKs, and
//! is named here by its index times 256 plus its process's row.

use std::io;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::*};

use anyverbs_sys::liveness::{self, FUTEX_OWNER_DIED};
use anyverbs_sys::mapping::{CachePadded, Mapping, Part};
use anyverbs_wire::Gid;
use anyverbs_wire::limits::{ENDPOINTS, GIDS};

use crate::devices::Wildcard;

/// The number of an endpoint's counters.
pub const COUNTERS: usize = 64;
/// The number of drop records that a row's process can publish at once, and the words of each.
const DROP_RECORDS: usize = 32;
const DROP_RECORD_WORDS: usize = 8;

/// The number of pending ACKs that an endpoint can record.
pub const ACK_RECORDS: usize = 128;

/// A pending ACK, for another process to send if its own process ends.
pub type AckRecord = [AtomicU64; 7];

/// Why a packet was dropped, as bytes that one process publishes for any other to read.
pub type DropRecordBytes = [u8; 8 * DROP_RECORD_WORDS];

anyverbs_sys::shareable! {
    struct Layout {
        /// For each flag, a bit for each row.
        flags: [[AtomicU64; 4]; 3],
        /// For each row, the id of a thread that lives as long as the process's address space. The kernel
        /// changes it when that thread ends.
        liveness: [AtomicU32; 256],
        /// For each row, the highest index that an endpoint has ever had there.
        last_endpoints: [AtomicU8; 256],
        /// For each row, a bit for each endpoint that has joined a multicast group.
        multicast: [AtomicU8; 256],
        /// For each row, the id of its process's capture file.
        captures: [AtomicU64; 256],
        /// For each row, the range of QP numbers that its process has given out.
        qp_numbers: [AtomicU64; 256],
        /// For each row, its device's [`Wildcard`], and how many of `addresses` are in use.
        wildcards: [[AtomicU8; 2]; 256],
        /// For each row, the GIDs at which its QPs are reached besides the wildcard.
        addresses: [[[AtomicU64; 2]; GIDS]; 256],
        /// For each row, the index of its device's interface, or 0.
        interfaces: [AtomicU32; 256],
        drop_records: [[[AtomicU64; DROP_RECORD_WORDS]; DROP_RECORDS]; 256],
        counters: [CachePadded<[AtomicU64; COUNTERS]>; 256 * ENDPOINTS],
        /// For each endpoint, a bit for each sender that has written to a ring which is not polled. Senders
        /// share bits.
        ready_sets: [CachePadded<AtomicU64>; 256 * ENDPOINTS],
        ack_records: [CachePadded<[AckRecord; ACK_RECORDS]>; 256 * ENDPOINTS],
        /// For each QP number, the index of the QP's endpoint. Only the pages of numbers in use take memory.
        qp_endpoints: [AtomicU8; 1 << 24],
    }
}

/// A fact about a row's process that other processes look up.
#[derive(Clone, Copy, Debug)]
pub enum ProcessFlag {
    /// The process receives packets from other hosts.
    OnNetwork,
    /// The process injects packet loss.
    Lossy,
    /// The daemon is watching the process's pending ACKs, or has been asked to.
    AcksWatched,
}

#[inline]
fn halves(gid: Gid) -> [u64; 2] {
    let bits = u128::from_ne_bytes(gid.0);
    [(bits >> 64) as u64, bits as u64]
}

/// One endpoint's counters and the table of all QPs' endpoints, kept mapped.
#[derive(Clone, Debug)]
pub struct EndpointCounters(Part<[AtomicU64; COUNTERS]>, Part<[AtomicU8; 1 << 24]>);

impl EndpointCounters {
    /// The counters of an endpoint, which from now on count for its row.
    pub fn new(page: Arc<StatsPage>, endpoint: usize) -> Self {
        page.0.last_endpoints[endpoint % 256].fetch_max((endpoint / 256) as u8, Relaxed);
        Self(
            Part::new(page.clone(), |page| &page.0.counters[endpoint].0),
            Part::new(page, |page| &page.0.qp_endpoints),
        )
    }

    /// The value of [`StatsPage::qp_endpoint`].
    #[inline(always)]
    pub fn qp_endpoint(&self, qp: u32) -> u8 {
        self.1[qp as usize % (1 << 24)].load(Relaxed)
    }

    /// Adds to a counter. An endpoint has one user at a time, so this takes no locked instruction.
    #[inline(always)]
    pub fn add(&self, counter: usize, amount: u64) {
        let counter = &self.0[counter];
        counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
    }

    /// Adds to a counter and to the next.
    #[inline(always)]
    pub fn add_pair(&self, counter: usize, first: u64, second: u64) {
        let pair = &self.0[counter..];
        pair[0].store(pair[0].load(Relaxed).wrapping_add(first), Relaxed);
        pair[1].store(pair[1].load(Relaxed).wrapping_add(second), Relaxed);
    }
}

/// A process's mapping of the statistics page.
#[derive(Debug)]
pub struct StatsPage(Mapping<Layout>);

impl StatsPage {
    /// Creates the file of an empty statistics page.
    pub fn create() -> io::Result<OwnedFd> {
        Mapping::<Layout>::create("anyverbs-stats")
    }

    /// Maps a statistics page.
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::open(file).map(Self)
    }

    /// A counter's sum over the endpoints of one row.
    pub fn get(&self, row: u8, counter: usize) -> u64 {
        let counts = self.endpoints(row).map(|it| self.0.counters[it].0[counter].load(Relaxed));
        counts.fold(0, u64::wrapping_add)
    }

    /// Adds to a counter of another row, which any process may do at the same time.
    pub fn add_shared(&self, row: u8, counter: usize, amount: u64) {
        self.0.counters[usize::from(row)].0[counter].fetch_add(amount, Relaxed);
    }

    /// A counter's sum over all rows, those of processes that have ended included.
    pub fn total(&self, counter: usize) -> u64 {
        (0..=u8::MAX).map(|row| self.get(row, counter)).fold(0, u64::wrapping_add)
    }

    /// The endpoints that a row has ever had.
    pub fn endpoints(&self, row: u8) -> impl Iterator<Item = usize> + use<> {
        let last = usize::from(self.0.last_endpoints[usize::from(row)].load(Relaxed)) % ENDPOINTS;
        (0..=last).map(move |index| index * 256 + usize::from(row))
    }

    /// The index of the endpoint that has, or last had, the QP with this number.
    #[inline(always)]
    pub fn qp_endpoint(&self, qp: u32) -> &AtomicU8 {
        &self.0.qp_endpoints[qp as usize % (1 << 24)]
    }

    /// A bit for each of a row's endpoints that has joined a multicast group.
    pub fn multicast_endpoints(&self, row: u8) -> &AtomicU8 {
        &self.0.multicast[usize::from(row)]
    }

    /// Withdraws what a row's process has published about itself, now that it has ended.
    pub fn release_row(&self, row: u8) {
        for flag in [ProcessFlag::OnNetwork, ProcessFlag::Lossy, ProcessFlag::AcksWatched] {
            self.set_flag(flag, row, false);
        }
        self.multicast_endpoints(row).store(0, SeqCst);
        self.capture_id(row).store(0, Relaxed);
        self.publish_addresses(row, Wildcard::AllBut(0), &[]);
        if self.endpoints(row).count() > 1 {
            let numbers = &self.0.qp_endpoints[usize::from(row) << 16..][..1 << 16];
            numbers.iter().for_each(|endpoint| endpoint.store(0, Relaxed));
        }
    }

    /// Says at which of this host's addresses a row's QPs are reached.
    pub fn publish_addresses(&self, row: u8, wildcard: Wildcard, listed: &[IpAddr]) {
        let [code, count] = &self.0.wildcards[usize::from(row)];
        let entries = self.0.addresses[usize::from(row)].iter();
        // The first device's own address is within its wildcard, and so takes no page.
        let listed = Vec::from_iter(listed.iter().filter(|&&ip| !wildcard.covers(ip)).take(GIDS));
        for (entry, &&ip) in entries.zip(&listed) {
            entry.iter().zip(halves(ip.into())).for_each(|(word, half)| word.store(half, Relaxed));
        }
        count.store(listed.len() as u8, Release);
        code.store(wildcard.encode(), Release);
    }

    /// Says which interface a row's device is on.
    pub fn publish_interface(&self, row: u8, index: Option<u32>) {
        self.0.interfaces[usize::from(row)].store(index.unwrap_or(0), Relaxed);
    }

    /// The index of the interface that a row's device is on, if it is on one.
    pub fn interface(&self, row: u8) -> Option<u32> {
        Some(self.0.interfaces[usize::from(row)].load(Relaxed)).filter(|&index| index != 0)
    }

    /// Whether a row's QPs are reached at an address of this host. A row that has no device has them all.
    #[inline]
    pub fn has_address(&self, row: u8, gid: Gid) -> bool {
        let [code, count] = &self.0.wildcards[usize::from(row)];
        let is_it =
            |entry: &[AtomicU64; 2]| entry.each_ref().map(|it| it.load(Relaxed)) == halves(gid);
        Wildcard::decode(code.load(Acquire)).covers(gid.ip())
            || self.0.addresses[usize::from(row)].iter().take(count.load(Acquire).into()).any(is_it)
    }

    /// Sets or clears a flag of a row.
    pub fn set_flag(&self, flag: ProcessFlag, row: u8, value: bool) {
        let (word, bit) = (&self.0.flags[flag as usize][usize::from(row / 64)], 1 << (row % 64));
        if value {
            word.fetch_or(bit, SeqCst)
        } else {
            word.fetch_and(!bit, SeqCst)
        };
    }

    /// Whether a flag of a row is set.
    pub fn has_flag(&self, flag: ProcessFlag, row: u8) -> bool {
        self.0.flags[flag as usize][usize::from(row / 64)].load(SeqCst) >> (row % 64) & 1 != 0
    }

    /// An endpoint's ready set, kept mapped.
    pub fn own_ready_set(self: Arc<Self>, endpoint: usize) -> Part<AtomicU64> {
        Part::new(self, |page| page.ready_set(endpoint))
    }

    /// An endpoint's ready set.
    #[inline(always)]
    pub fn ready_set(&self, endpoint: usize) -> &AtomicU64 {
        &self.0.ready_sets[endpoint].0
    }

    /// The range of QP numbers that a row's process has given out.
    #[inline]
    pub fn qp_numbers(&self, row: u8) -> &AtomicU64 {
        &self.0.qp_numbers[usize::from(row)]
    }

    /// The id of a row's capture file, or 0.
    pub fn capture_id(&self, row: u8) -> &AtomicU64 {
        &self.0.captures[usize::from(row)]
    }

    /// An endpoint's records of pending ACKs.
    #[inline]
    pub fn ack_records(&self, endpoint: usize) -> &[AckRecord; ACK_RECORDS] {
        &self.0.ack_records[endpoint].0
    }

    /// Whether the row's process was killed, called `exec` or exited while its [`StatsPage::run_with_liveness`] ran.
    /// The kernel notes that before it closes the process's descriptors.
    pub fn has_died(&self, row: u8) -> bool {
        self.liveness(row) & FUTEX_OWNER_DIED != 0
    }

    /// Does to a row's liveness word what the kernel does when a process dies. This is for a simulated
    /// process, which has no thread of its own.
    pub fn mark_dead(&self, row: u8) {
        self.0.liveness[usize::from(row)].store(FUTEX_OWNER_DIED, SeqCst);
    }

    fn drop_record_words(&self, row: u8, key: usize) -> &[AtomicU64; DROP_RECORD_WORDS] {
        &self.0.drop_records[usize::from(row)][key % DROP_RECORDS]
    }

    /// Publishes a drop record. It replaces the last one with its key, and maybe one with another key.
    pub fn publish_drop_record(&self, row: u8, key: usize, record: &DropRecordBytes) {
        for (word, bytes) in self.drop_record_words(row, key).iter().zip(record.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Release);
        }
    }

    /// The drop record that a key maps to. One that is being replaced may be a mix of old and new.
    pub fn drop_record(&self, row: u8, key: usize) -> DropRecordBytes {
        let words = self
            .drop_record_words(row, key)
            .each_ref()
            .map(|word| word.load(Acquire).to_ne_bytes());
        std::array::from_fn(|at| words[at / 8][at % 8])
    }

    /// The row's liveness word. It stays the same, and not 0, for as long as the row's [`StatsPage::run_with_liveness`]
    /// call runs.
    #[inline]
    pub fn liveness(&self, row: u8) -> u32 {
        self.0.liveness[usize::from(row)].load(SeqCst)
    }

    /// [Runs](liveness::run_with) `body` with the row's liveness word set.
    pub fn run_with_liveness(&self, row: u8, body: impl FnOnce()) {
        liveness::run_with(&self.0.liveness[usize::from(row)], body);
    }
}
