//! The chart: where each process of an InfiniBand subnet can send to, and what it has sent.
//!
//! The daemon works out the ways from the switches' tables, and a sender looks one up for each
//! frame. So data obeys the tables without passing through the daemon. Each word has one writer.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyverbs_mad::subnet::GROUPS;
use anyverbs_sys::area::Area;
use anyverbs_wire::LidPath;

use crate::Slot;

const SLOTS: usize = 256;
const WAYS: usize = SLOTS + GROUPS as usize;

// A process's row: what it is, a bit for each way that it has used, and the ways.
const FIRST_LID: usize = 0;
const PREFIX: usize = 1;
const FLOODS: usize = 2;
const USED: usize = 8;
const FIRST_WAY: usize = 32;
const ROW: usize = FIRST_WAY + WAYS * WAY;
const _: () = assert!(USED + WAYS / 64 <= FIRST_WAY);

// A way: the bits that say where it is open, and what has been sent along it.
const PACKETS: usize = 4;
const BYTES: usize = 5;
const LAST_LID: usize = 6;
const WAY: usize = 8;

/// A way from one process: to another, or to a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Way(usize);

impl Way {
    /// The way to a process. It has a bit for each of the LIDs of that one's port.
    #[inline]
    pub fn to(slot: Slot) -> Self {
        Self(slot.index())
    }

    /// The way to a group, if switches can have that many. It has a bit for each slot.
    pub fn to_group(lid: u16) -> Option<Self> {
        let group = lid.checked_sub(LidPath::FIRST_MULTICAST).filter(|&group| group < GROUPS)?;
        Some(Self(SLOTS + usize::from(group)))
    }
}

/// What has been sent along a way.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sent {
    /// How many packets, whether the way was open or not.
    pub packets: u64,
    /// The bytes of their payloads.
    pub bytes: u64,
    /// The LID that the last of them was for.
    pub lid: u16,
}

type Words = Area<0, { SLOTS * ROW }>;

/// A process's view of the chart.
pub struct Chart(Words);

impl Chart {
    /// A new chart, on which no way is open.
    pub fn create() -> io::Result<OwnedFd> {
        Words::create("anyverbs-chart")
    }

    /// Maps a chart.
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        Words::open(file).map(Self)
    }

    /// A process's row.
    #[inline]
    pub fn row(&self, slot: Slot) -> Row<'_> {
        Row(&self.0.words().as_chunks().0[slot.index()])
    }
}

/// The part of the chart that is about one process.
#[derive(Clone, Copy)]
pub struct Row<'a>(&'a [AtomicU64; ROW]);

impl<'a> Row<'a> {
    #[inline]
    fn way(self, way: Way) -> &'a [AtomicU64] {
        &self.0[FIRST_WAY + way.0 * WAY..][..WAY]
    }

    /// The first LID of its port.
    #[inline]
    pub fn first_lid(self) -> u16 {
        self.0[FIRST_LID].load(Relaxed) as u16
    }

    /// The upper half of its port's GID.
    pub fn prefix(self) -> u64 {
        self.0[PREFIX].load(Relaxed)
    }

    /// Whether the way to the first group stands for that to any.
    pub fn floods(self) -> bool {
        self.0[FLOODS].load(Relaxed) != 0
    }

    /// Sets those three.
    pub fn describe(self, first_lid: u16, prefix: u64, floods: bool) {
        self.0[FIRST_LID].store(first_lid.into(), Relaxed);
        self.0[PREFIX].store(prefix, Relaxed);
        self.0[FLOODS].store(floods.into(), Relaxed);
    }

    /// One bit of a way.
    #[inline]
    pub fn is_open(self, way: Way, bit: u8) -> bool {
        self.way(way)[usize::from(bit / 64)].load(Relaxed) >> (bit % 64) & 1 != 0
    }

    /// Sets these bits of a way, and clears the others.
    pub fn set_open(self, way: Way, bits: impl IntoIterator<Item = u8>) {
        let mut words = [0; 4];
        bits.into_iter().for_each(|bit| words[usize::from(bit / 64)] |= 1 << (bit % 64));
        self.way(way).iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Counts what the row's own process sends.
    #[inline]
    pub fn count(self, way: Way, lid: u16, packets: u64, bytes: u64) {
        let (used, words) = (&self.0[USED + way.0 / 64], self.way(way));
        used.store(used.load(Relaxed) | 1 << (way.0 % 64), Relaxed);
        words[LAST_LID].store(lid.into(), Relaxed);
        words[PACKETS].store(words[PACKETS].load(Relaxed).wrapping_add(packets), Relaxed);
        words[BYTES].store(words[BYTES].load(Relaxed).wrapping_add(bytes), Relaxed);
    }

    /// All that has been counted in the row, by any process that has had it.
    pub fn sent(self) -> impl Iterator<Item = (Way, Sent)> + 'a {
        let used = self.0[USED..][..WAYS / 64].iter().map(|word| word.load(Relaxed)).enumerate();
        let ways = used.filter(|&(_, bits)| bits != 0).flat_map(|(word, bits)| {
            (0..64).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| Way(word * 64 + bit))
        });
        ways.map(move |way| {
            let [packets, bytes, lid] =
                [PACKETS, BYTES, LAST_LID].map(|at| self.way(way)[at].load(Relaxed));
            (way, Sent { packets, bytes, lid: lid as u16 })
        })
    }
}
