//! A ring of frames from one process to another.
//!
//! A frame is an entry of one cache line, which holds its head and, if that fits, its payload. Longer
//! payloads go in order through a ring of bytes. An entry carries its own validity tag, so a small frame
//! costs the transfer of one line.
//!
//! **Safety contract.** The other process may write anything anywhere in the ring at any time.
//! Each end keeps its own positions in private memory and derives every address from those and
//! from lengths that it has bounded, so no content of the ring can lead outside it. A head is
//! copied out before anyone looks at it; a payload is only ever copied, never interpreted.

use std::sync::atomic::Ordering::*;

use crate::channel::LaneRef;
use crate::mapping::CachePadded;
use crate::primitives::{AtomicU64, Bytes, RING_BYTES as BYTES, RING_ENTRIES as ENTRIES};

const CACHE_LINE: u32 = 64;
/// Entries that only urgent frames may take.
const URGENT_RESERVE: u32 = ENTRIES / 8;
/// Set beside a payload's length if it lies at the start of the ring, and the rest is skipped.
const REWOUND: u32 = 1 << 31;

/// The room in an entry for a head and a short payload.
pub const ENTRY_CAPACITY: usize = 56;
/// The longest head.
pub const MAX_HEAD: usize = 48;
/// The frames that the ring holds.
pub const FRAMES: usize = ENTRIES as usize;
/// The bytes of long payloads that the ring holds.
pub const CAPACITY: usize = BYTES as usize;
/// The chunk in which [`Producer::push`] stages a payload for non-temporal stores.
pub const STAGING_CHUNK: usize = 8 << 10;
/// The longest payload.
pub const MAX_PAYLOAD: usize = 64 << 10;

#[repr(C, align(64))]
pub(crate) struct Entry {
    /// From the top: the payload's length (32 bits), the head's (8), the tag (8), and the lap (16),
    /// which makes the entry valid.
    pub word: AtomicU64,
    pub body: Bytes<ENTRY_CAPACITY>,
}

#[repr(C, align(4096))]
pub(crate) struct Ring {
    pub bytes: Bytes<CAPACITY>,
    pub entries: [Entry; ENTRIES as usize],
    pub consumed: CachePadded<AtomicU64>,
}

// SAFETY: the cells are accessed only as the module's contract describes.
unsafe impl Sync for Ring {}

/// How far an end has come. Both counts wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    entries: u32,
    bytes: u32,
}

impl Position {
    /// Differs from one lap to the next, and from the zeros of a new ring.
    #[inline(always)]
    fn lap(self) -> u16 {
        (self.entries | (ENTRIES - 1)) as u16
    }

    /// Where in the ring of bytes the next long payload starts, and the count of bytes after it. The payload
    /// lies within the ring.
    #[inline(always)]
    fn place(self, length: usize, rewound: bool) -> (usize, u32) {
        let (size, to_end) =
            ((length as u32).next_multiple_of(CACHE_LINE), BYTES - self.bytes % BYTES);
        let start = self.bytes.wrapping_add(if size > to_end || rewound { to_end } else { 0 });
        ((start % BYTES) as usize, start.wrapping_add(size))
    }
}

/// `room` must start on a cache line.
#[inline(never)]
fn fill_non_temporal<E>(
    room: &mut [u8],
    mut fill: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let mut staging = [0; STAGING_CHUNK];
    let filled = room.chunks_mut(STAGING_CHUNK).enumerate().try_for_each(|(index, piece)| {
        let staged = &mut staging[..piece.len()];
        fill(index * STAGING_CHUNK, staged).map(|()| crate::arch::stream(piece, staged))
    });
    crate::arch::end_stream();
    filled
}

/// The end that writes frames.
pub struct Producer {
    lane: LaneRef,
    produced: Position,
    /// The consumer's position when it was last read.
    consumed: Position,
    /// How many of the ring's bytes it uses.
    depth: u32,
}

impl Producer {
    pub(crate) fn new(lane: LaneRef) -> Self {
        Self { lane, produced: Position::default(), consumed: Position::default(), depth: BYTES }
    }

    /// Keeps long payloads to the first `bytes` of the ring, or to as many as one needs.
    pub fn set_depth(&mut self, bytes: usize) {
        self.depth = bytes.min(CAPACITY) as u32;
    }

    /// Whether a long payload has to go back to the start of the ring.
    #[inline(always)]
    fn rewinds(&self, length: usize) -> bool {
        let offset = self.produced.bytes % BYTES;
        offset + length as u32 > self.depth && offset >= length as u32
    }

    #[cold]
    fn refresh(&mut self) {
        let word = self.lane.ring.consumed.0.load(Acquire);
        self.consumed = Position { entries: word as u32, bytes: (word >> 32) as u32 };
    }

    /// Whether `fits` holds for the consumer's position, as last read or as it is now.
    #[inline(always)]
    fn has_consumed(&mut self, fits: impl Fn(Position) -> bool) -> bool {
        fits(self.consumed) || {
            self.refresh();
            fits(self.consumed)
        }
    }

    #[inline(always)]
    fn has_entry(&mut self, urgent: bool) -> bool {
        let (limit, entries) =
            (if urgent { ENTRIES } else { ENTRIES - URGENT_RESERVE }, self.produced.entries);
        self.has_consumed(|consumed| entries.wrapping_sub(consumed.entries) < limit)
    }

    fn has_bytes_until(&mut self, end: u32) -> bool {
        self.has_consumed(|consumed| end.wrapping_sub(consumed.bytes) <= BYTES)
    }

    /// Whether a frame with any head and this payload would be taken now.
    pub fn has_room(&mut self, length: usize) -> bool {
        self.has_entry(false)
            && self.has_bytes_until(self.produced.place(length, self.rewinds(length)).1)
    }

    /// Adds a frame, or returns `Ok(false)` if there is no room. `head` writes the head and returns its
    /// length, at most `HEAD`; `fill` writes the payload from an offset on, in one call if it is at most
    /// [`STAGING_CHUNK`] bytes. If that fails, nothing is added. With `bypass`, a long payload is written with
    /// non-temporal stores.
    #[inline(always)]
    pub fn push<const HEAD: usize, E>(
        &mut self,
        tag: u8,
        urgent: bool,
        bypass: bool,
        head: impl FnOnce(&mut [u8; HEAD]) -> usize,
        length: usize,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        const { assert!(HEAD <= MAX_HEAD) };
        let (entries, lap) = (self.produced.entries, self.produced.lap());
        if !self.has_entry(urgent) {
            return Ok(false);
        }
        let entry = std::ptr::from_ref(&self.lane.ring.entries[(entries % ENTRIES) as usize]);
        // SAFETY: the lane stays mapped. The consumer has passed this entry, and does not read it until it is
        // published.
        let (entry, body) = unsafe { (&*entry, &mut *(*entry).body.to_write(0, ENTRY_CAPACITY)) };
        let head = head(body.first_chunk_mut().expect("HEAD fits the entry"));
        let size = if head + length <= ENTRY_CAPACITY {
            fill(0, &mut body[head..head + length])?;
            length as u32
        } else {
            let bytes = self.produced.bytes;
            let Some((start, size)) = self.reserve_bytes(length) else { return Ok(false) };
            // SAFETY: the range is within the ring, and the consumer has passed it.
            let room = unsafe { &mut *self.lane.ring.bytes.to_write(start, length) };
            let bypasses = length >= STAGING_CHUNK / 4 && bypass;
            let filled = if bypasses { fill_non_temporal(room, fill) } else { fill(0, room) };
            filled.inspect_err(|_| self.produced.bytes = bytes)?;
            size
        };
        self.produced.entries = entries.wrapping_add(1);
        let low = (head as u32) << 24 | u32::from(tag) << 16 | u32::from(lap);
        entry.word.store(u64::from(size) << 32 | u64::from(low), Release);
        crate::arch::prefetch_for_writing(std::ptr::from_ref(entry).wrapping_add(4));
        Ok(true)
    }

    /// Takes room for a long payload. Returns its start, and its length as its entry is to state that.
    #[inline(never)]
    fn reserve_bytes(&mut self, length: usize) -> Option<(usize, u32)> {
        assert!(length <= MAX_PAYLOAD);
        let rewound = self.rewinds(length);
        let (start, end) = self.produced.place(length, rewound);
        self.has_bytes_until(end).then(|| {
            self.produced.bytes = end;
            (start, length as u32 | if rewound { REWOUND } else { 0 })
        })
    }

    /// The number of frames added so far, which wraps.
    pub fn added(&self) -> u32 {
        self.produced.entries
    }

    /// The bytes of long payloads added so far, which wraps.
    pub fn added_bytes(&self) -> u32 {
        self.produced.bytes
    }

    /// If frames are waiting for the consumer, the number of frames that it has consumed so far.
    pub fn backlog(&mut self) -> Option<u32> {
        if self.consumed != self.produced {
            self.refresh();
        }
        (self.consumed != self.produced).then_some(self.consumed.entries)
    }
}

/// The peer has written an entry that no producer would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The first word of an entry that is valid.
#[derive(Clone, Copy)]
pub struct Published(u64);

/// The end that reads frames.
pub struct Consumer {
    lane: LaneRef,
    consumed: Position,
}

impl Consumer {
    pub(crate) fn new(lane: LaneRef) -> Self {
        Self { lane, consumed: Position::default() }
    }

    #[inline(always)]
    fn entry(&self) -> &Entry {
        &self.lane.ring.entries[(self.consumed.entries % ENTRIES) as usize]
    }

    /// The next frame, if one is waiting.
    #[inline(always)]
    pub fn peek(&self) -> Option<Published> {
        let entry = self.entry();
        // Frames often come in pairs, an ACK and a reply, and the two misses can overlap.
        crate::arch::prefetch(std::ptr::from_ref(entry).wrapping_add(1));
        let word = entry.word.load(Acquire);
        (word as u16 == self.consumed.lap()).then_some(Published(word))
    }

    /// [`take`](Self::take), if a frame is waiting.
    pub fn pop(&mut self, take: impl FnOnce(u8, &[u8], &[u8])) -> Result<Option<usize>, Corrupt> {
        self.peek().map(|frame| self.take(frame, take)).transpose()
    }

    /// Passes the tag, head and payload of the frame that [`peek`](Self::peek) has found to `take`, and returns the
    /// payload's length. The frame's room stays in use until [`release`](Self::release).
    #[inline(always)]
    pub fn take(
        &mut self,
        Published(word): Published,
        take: impl FnOnce(u8, &[u8], &[u8]),
    ) -> Result<usize, Corrupt> {
        let (tag, head, mut length) =
            ((word >> 16) as u8, (word as u32 >> 24) as usize, (word >> 32) as usize);
        if head > MAX_HEAD {
            return Err(Corrupt);
        }
        let (entry, mut copy) = (self.entry(), std::mem::MaybeUninit::uninit());
        // SAFETY: the entry is published, and its body is longer than a head.
        let heads =
            unsafe { crate::arch::read_once(entry.body.to_read(0, MAX_HEAD).cast(), &mut copy) };
        let payload = if head + length <= ENTRY_CAPACITY {
            entry.body.to_read(head, length)
        } else {
            let rewound = length & REWOUND as usize != 0;
            length &= !REWOUND as usize;
            if length > MAX_PAYLOAD {
                return Err(Corrupt);
            }
            let (start, end) = self.consumed.place(length, rewound);
            self.consumed.bytes = end;
            self.lane.ring.bytes.to_read(start, length)
        };
        self.consumed.entries = self.consumed.entries.wrapping_add(1);
        // SAFETY: the range is within the entry or the ring, and the producer has published it.
        take(tag, &heads[..head], unsafe { &*payload });
        Ok(length)
    }

    /// Gives the room of all frames taken so far back to the producer.
    #[inline(always)]
    pub fn release(&self) {
        let Position { entries, bytes } = self.consumed;
        self.lane.ring.consumed.0.store(u64::from(bytes) << 32 | u64::from(entries), Release);
    }
}
