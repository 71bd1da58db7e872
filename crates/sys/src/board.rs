//! The one page set that a whole fabric shares: a row for each process.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use crate::mapping::{Apart, Mapping, Shareable};

/// The number of counters in a row.
pub const COUNTERS: usize = 63;
/// The number of notes that a row's process can have up at once, and the bytes of each.
const NOTES: usize = 32;
const NOTE_WORDS: usize = 8;

/// The number of ACKs that a row's process can have on record.
pub const ACK_RECORDS: usize = 32;

/// An ACK that a process owes, for others to send should it end.
pub type AckRecord = [AtomicU64; 7];

/// A few bytes that one process puts up for any other to read.
pub type Note = [u8; 8 * NOTE_WORDS];

#[derive(Debug)]
#[repr(C, align(128))]
struct Row {
    /// The id of a thread that lives as long as the process's address space. The kernel changes it
    /// when that thread ends.
    life: AtomicU32,
    counters: [AtomicU64; COUNTERS],
}

#[derive(Debug)]
#[repr(C)]
struct Layout {
    /// For each mark, a bit for each row.
    marks: [[AtomicU64; 4]; 4],
    rows: [Row; 256],
    /// For each row, what names the file that its process records its traffic in.
    captures: [AtomicU64; 256],
    /// For each row, the range of QP numbers that its process has given out.
    qp_numbers: [AtomicU64; 256],
    notes: [[[AtomicU64; NOTE_WORDS]; NOTES]; 256],
    ack_records: [Apart<[AckRecord; ACK_RECORDS]>; 256],
}

// SAFETY: it is all atomics.
unsafe impl Shareable for Layout {}

/// A fact about a row's process that other processes look up.
#[derive(Clone, Copy, Debug)]
pub enum Mark {
    /// It takes packets from other hosts.
    OnNetwork,
    /// It has joined a multicast group.
    Multicast,
    /// It loses packets on purpose.
    Lossy,
    /// The daemon is watching its records of ACKs, or has been asked to.
    AcksWatched,
}

/// A process's view of the board.
#[derive(Debug)]
pub struct Board(Mapping<Layout>);

impl Board {
    /// A new, empty board.
    pub fn create() -> io::Result<OwnedFd> {
        Mapping::<Layout>::create("anyverbs-board")
    }

    /// Maps a board.
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::open(file).map(Self)
    }

    fn row(&self, row: u8) -> &Row {
        &self.0.rows[usize::from(row)]
    }

    /// Adds to a counter. Each row has one writer at a time, so this takes no locked instruction.
    #[inline(always)]
    pub fn count(&self, row: u8, counter: usize, amount: u64) {
        let counter = &self.row(row).counters[counter];
        counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
    }

    /// A counter of one row.
    pub fn get(&self, row: u8, counter: usize) -> u64 {
        self.row(row).counters[counter].load(Relaxed)
    }

    /// A counter's sum over all rows, those of processes that have ended included.
    pub fn total(&self, counter: usize) -> u64 {
        self.0.rows.iter().fold(0, |sum, row| sum.wrapping_add(row.counters[counter].load(Relaxed)))
    }

    /// Sets or clears a mark on a row.
    pub fn set(&self, mark: Mark, row: u8, marked: bool) {
        let (word, bit) = (&self.0.marks[mark as usize][usize::from(row / 64)], 1 << (row % 64));
        match marked {
            true => word.fetch_or(bit, SeqCst),
            false => word.fetch_and(!bit, SeqCst),
        };
    }

    /// Whether a row has a mark.
    pub fn has(&self, mark: Mark, row: u8) -> bool {
        self.0.marks[mark as usize][usize::from(row / 64)].load(SeqCst) >> (row % 64) & 1 != 0
    }

    /// The range of QP numbers that a row's process has given out.
    #[inline]
    pub fn qp_numbers(&self, row: u8) -> &AtomicU64 {
        &self.0.qp_numbers[usize::from(row)]
    }

    /// The name of a row's capture file, or 0.
    pub fn capture(&self, row: u8) -> &AtomicU64 {
        &self.0.captures[usize::from(row)]
    }

    /// A row's records of ACKs.
    #[inline]
    pub fn ack_records(&self, row: u8) -> &[AckRecord; ACK_RECORDS] {
        &self.0.ack_records[usize::from(row)].0
    }

    /// Whether the row's process was killed, called `exec` or exited while its [`Board::live`] ran.
    /// The kernel notes that before it closes the process's descriptors.
    pub fn has_died(&self, row: u8) -> bool {
        const FUTEX_OWNER_DIED: u32 = 1 << 30;
        self.life(row) & FUTEX_OWNER_DIED != 0
    }

    fn note(&self, row: u8, topic: usize) -> &[AtomicU64; NOTE_WORDS] {
        &self.0.notes[usize::from(row)][topic % NOTES]
    }

    /// Puts up a note. It replaces the last one on its topic, and maybe one on another.
    pub fn put_up(&self, row: u8, topic: usize, note: &Note) {
        for (word, bytes) in self.note(row, topic).iter().zip(note.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Release);
        }
    }

    /// The note in a topic's place. One that is being replaced may be a mix of old and new.
    pub fn read(&self, row: u8, topic: usize) -> Note {
        let words = self.note(row, topic).each_ref().map(|word| word.load(Acquire).to_ne_bytes());
        std::array::from_fn(|at| words[at / 8][at % 8])
    }

    /// A value that stays the same, and not 0, for as long as the row's [`Board::live`] call runs.
    #[inline]
    pub fn life(&self, row: u8) -> u32 {
        self.row(row).life.load(SeqCst)
    }

    /// Runs `body` with the row's life set. Should the process be killed or call `exec`, the
    /// kernel ends that life before anyone can reach another address space under the same pid.
    /// The calling thread must use no robust mutex, whose mechanism this borrows.
    pub fn live(&self, row: u8, body: impl FnOnce()) {
        #[repr(C)]
        struct Head {
            first: *const usize,
            word_offset: isize,
            pending: usize,
        }
        struct Registered<'a>(&'a AtomicU32);
        impl Drop for Registered<'_> {
            fn drop(&mut self) {
                self.0.store(0, SeqCst);
                // SAFETY: a null list is the state in which a thread starts.
                unsafe { libc::syscall(libc::SYS_set_robust_list, 0usize, size_of::<Head>()) };
            }
        }

        let life = &self.row(row).life;
        let mut entry = Box::new(0usize);
        let first = &raw const *entry;
        let word_offset = (life.as_ptr() as isize).wrapping_sub(first as isize);
        let head = Head { first, word_offset, pending: 0 };
        *entry = &raw const head as usize;
        let _registered = Registered(life);
        // SAFETY: the list is a ring of `head` and `entry`, which both outlive `_registered`.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const head, size_of::<Head>()) }
            == 0
        {
            life.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, SeqCst);
        }
        body();
    }
}
