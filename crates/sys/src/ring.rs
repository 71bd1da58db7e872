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

use std::marker::PhantomData;
use std::ptr::NonNull;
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

/// An end's position. The entry there and its lap are kept too, since each poll needs them.
struct Cursor {
    lane: LaneRef,
    position: Position,
    entry: NonNull<Entry>,
    /// What makes that entry valid. It differs from one lap to the next, and from the zeros of a new ring.
    lap: u16,
}

// SAFETY: `entry` is a shared reference into the lane, which the cursor keeps mapped.
unsafe impl Send for Cursor {}

impl Cursor {
    fn new(lane: LaneRef) -> Self {
        let mut cursor =
            Self { lane, position: Position::default(), entry: NonNull::dangling(), lap: 0 };
        cursor.begin_lap();
        cursor
    }

    #[cold]
    fn begin_lap(&mut self) {
        self.entry = NonNull::from(&self.lane.ring.entries).cast();
        self.lap = (self.position.entries | (ENTRIES - 1)) as u16;
    }

    /// # Safety
    /// The entry must not be used for longer than the cursor lives.
    #[inline(always)]
    unsafe fn entry<'a>(&self) -> &'a Entry {
        // SAFETY: the entry is one of the lane's, which stays mapped.
        unsafe { self.entry.as_ref() }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.position.entries = self.position.entries.wrapping_add(1);
        // SAFETY: this is the next entry, or the end of them all.
        self.entry = unsafe { self.entry.add(1) };
        if self.position.entries.is_multiple_of(ENTRIES) {
            self.begin_lap();
        }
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
    cursor: Cursor,
    /// The consumer's position when it was last read.
    consumed: Position,
    /// How many of the ring's bytes it uses.
    depth: u32,
}

impl Producer {
    pub(crate) fn new(lane: LaneRef) -> Self {
        Self { cursor: Cursor::new(lane), consumed: Position::default(), depth: BYTES }
    }

    /// Keeps long payloads to the first `bytes` of the ring, or to as many as one needs.
    pub fn set_depth(&mut self, bytes: usize) {
        self.depth = bytes.min(CAPACITY) as u32;
    }

    /// Whether a long payload has to go back to the start of the ring.
    #[inline(always)]
    fn rewinds(&self, length: usize) -> bool {
        let offset = self.cursor.position.bytes % BYTES;
        offset + length as u32 > self.depth && offset >= length as u32
    }

    #[cold]
    fn refresh(&mut self) {
        let word = self.cursor.lane.ring.consumed.0.load(Acquire);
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
            (if urgent { ENTRIES } else { ENTRIES - URGENT_RESERVE }, self.cursor.position.entries);
        self.has_consumed(|consumed| entries.wrapping_sub(consumed.entries) < limit)
    }

    fn has_bytes_until(&mut self, end: u32) -> bool {
        self.has_consumed(|consumed| end.wrapping_sub(consumed.bytes) <= BYTES)
    }

    /// Whether a frame with any head and this payload would be taken now.
    pub fn has_room(&mut self, length: usize) -> bool {
        self.has_entry(false)
            && self.has_bytes_until(self.cursor.position.place(length, self.rewinds(length)).1)
    }

    /// Adds a frame, or returns `Ok(false)` if there is no room. `head` writes the head and returns its
    /// length, at most `HEAD`; `fill` writes the payload from an offset on, in one call if it is at most
    /// [`STAGING_CHUNK`] bytes. If that fails, nothing is added. If `bypass` says so, a long payload is written with
    /// non-temporal stores.
    #[inline(always)]
    pub fn push<const HEAD: usize, E>(
        &mut self,
        tag: u8,
        urgent: bool,
        bypass: impl FnOnce() -> bool,
        head: impl FnOnce(&mut [u8; HEAD]) -> usize,
        length: usize,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        const { assert!(HEAD <= MAX_HEAD) };
        if !self.has_entry(urgent) {
            return Ok(false);
        }
        // SAFETY: the entry is used only here.
        let entry = unsafe { self.cursor.entry() };
        // SAFETY: the consumer has passed this entry, and does not read it until it is published.
        let body = unsafe { &mut *entry.body.to_write(0, ENTRY_CAPACITY) };
        let head = head(body.first_chunk_mut().expect("HEAD fits the entry"));
        let size = if head + length <= ENTRY_CAPACITY {
            fill(0, &mut body[head..head + length])?;
            length as u32
        } else {
            let bytes = self.cursor.position.bytes;
            let Some((start, size)) = self.reserve_bytes(length) else { return Ok(false) };
            // SAFETY: the range is within the ring, and the consumer has passed it.
            let room = unsafe { &mut *self.cursor.lane.ring.bytes.to_write(start, length) };
            let bypasses = length >= STAGING_CHUNK / 4 && bypass();
            let filled = if bypasses { fill_non_temporal(room, fill) } else { fill(0, room) };
            filled.inspect_err(|_| self.cursor.position.bytes = bytes)?;
            size
        };
        let low = (head as u32) << 24 | u32::from(tag) << 16 | u32::from(self.cursor.lap);
        entry.word.store(u64::from(size) << 32 | u64::from(low), Release);
        crate::arch::prefetch_for_writing(std::ptr::from_ref(entry).wrapping_add(4));
        self.cursor.advance();
        Ok(true)
    }

    /// Takes room for a long payload. Returns its start, and its length as its entry is to state that.
    #[inline(never)]
    fn reserve_bytes(&mut self, length: usize) -> Option<(usize, u32)> {
        assert!(length <= MAX_PAYLOAD);
        let rewound = self.rewinds(length);
        let (start, end) = self.cursor.position.place(length, rewound);
        self.has_bytes_until(end).then(|| {
            self.cursor.position.bytes = end;
            (start, length as u32 | if rewound { REWOUND } else { 0 })
        })
    }

    /// The number of frames added so far, which wraps.
    pub fn added(&self) -> u32 {
        self.cursor.position.entries
    }

    /// The bytes of long payloads added so far, which wraps.
    pub fn added_bytes(&self) -> u32 {
        self.cursor.position.bytes
    }

    /// If frames are waiting for the consumer, the number of frames that it has consumed so far.
    pub fn backlog(&mut self) -> Option<u32> {
        if self.consumed != self.cursor.position {
            self.refresh();
        }
        (self.consumed != self.cursor.position).then_some(self.consumed.entries)
    }
}

/// The peer has written an entry that no producer would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The first word of an entry that is valid.
#[derive(Clone, Copy)]
pub struct Published(u64);

impl Published {
    /// What the producer has said of the frame.
    #[inline(always)]
    pub fn tag(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline(always)]
    fn head_length(self) -> usize {
        (self.0 as u32 >> 24) as usize
    }

    /// The frame again, if it has this tag and a head of this length. Both are then constants where this is inlined.
    #[inline(always)]
    pub fn if_of_form(self, tag: u8, head: u8) -> Option<Self> {
        let form = u16::from_le_bytes([tag, head]);
        ((self.0 as u32 >> 16) == form.into())
            .then_some(Self(self.0 >> 32 << 32 | u64::from(form) << 16))
    }

    /// The same, for a frame that must have no payload either.
    #[inline(always)]
    pub fn if_only_head(self, tag: u8, head: u8) -> Option<Self> {
        let form = u64::from(u16::from_le_bytes([tag, head]));
        (self.0 >> 16 == form).then_some(Self(form << 16))
    }

    /// The length of the payload.
    #[inline(always)]
    pub fn length(self) -> usize {
        ((self.0 >> 32) as u32 & !REWOUND) as usize
    }

    /// The payload's [place](Position::place), unless it is in the entry.
    #[inline(always)]
    fn place(self, consumed: Position) -> Option<(usize, u32)> {
        let (length, rewound) = (self.length(), (self.0 >> 32) as u32 & REWOUND != 0);
        (self.head_length() + length > ENTRY_CAPACITY).then(|| consumed.place(length, rewound))
    }
}

/// The head of a frame, which the producer may still be changing.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    words: *const u32,
    length: usize,
    entry: PhantomData<&'a Entry>,
}

impl Head<'_> {
    /// The number of bytes, at most [`MAX_HEAD`].
    #[inline(always)]
    pub fn length(self) -> usize {
        self.length
    }

    /// The first `N` bytes, of which only [`length`](Self::length) have a meaning. Each is read once, whatever
    /// becomes of the copy.
    #[inline(always)]
    pub fn copy<const N: usize>(self) -> [u8; N] {
        const { assert!(N <= MAX_HEAD && N.is_multiple_of(4)) };
        let mut copy = [0; N];
        for (index, word) in copy.as_chunks_mut().0.iter_mut().enumerate() {
            // SAFETY: an entry's body is aligned, and longer than a head.
            *word = unsafe { self.words.add(index).read_volatile() }.to_ne_bytes();
        }
        copy
    }
}

/// The end that reads frames.
pub struct Consumer(Cursor);

impl Consumer {
    pub(crate) fn new(lane: LaneRef) -> Self {
        Self(Cursor::new(lane))
    }

    /// The next frame, if one is waiting.
    #[inline(always)]
    pub fn peek(&self) -> Option<Published> {
        // Frames often come in pairs, an ACK and a reply, and the two misses can overlap.
        crate::arch::prefetch(self.0.entry.as_ptr().wrapping_add(1));
        // SAFETY: the entry is used only here.
        let word = unsafe { self.0.entry() }.word.load(Acquire);
        (word as u16 == self.0.lap).then_some(Published(word))
    }

    /// Passes the tag, head and payload of the next frame to `take`, if one is waiting, and returns the payload's
    /// length.
    pub fn pop(&mut self, take: impl FnOnce(u8, &[u8], &[u8])) -> Result<Option<usize>, Corrupt> {
        let Some(frame) = self.peek() else { return Ok(None) };
        let (head, payload) = self.take(frame)?;
        take(frame.tag(), &head.copy::<MAX_HEAD>()[..head.length], payload);
        Ok(Some(frame.length()))
    }

    /// [`read`](Self::read) and [`advance`](Self::advance).
    #[inline(always)]
    pub fn take(&mut self, frame: Published) -> Result<(Head<'_>, &[u8]), Corrupt> {
        let (Head { words, length, .. }, payload) = self.read(frame)?;
        let payload = std::ptr::from_ref(payload);
        self.advance(frame);
        // SAFETY: the frame's room is not released while the result borrows the consumer.
        Ok((Head { words, length, entry: PhantomData }, unsafe { &*payload }))
    }

    /// The head and the payload of the frame that [`peek`](Self::peek) has found.
    #[inline(always)]
    pub fn read(&self, frame: Published) -> Result<(Head<'_>, &[u8]), Corrupt> {
        // SAFETY: the result borrows the cursor.
        let (body, head) = (&unsafe { self.0.entry() }.body, frame.head_length());
        let payload = match frame.place(self.0.position) {
            _ if head > MAX_HEAD => return Err(Corrupt),
            None => body.to_read(head, frame.length()),
            Some(_) if frame.length() > MAX_PAYLOAD => return Err(Corrupt),
            Some((start, _)) => self.0.lane.ring.bytes.to_read(start, frame.length()),
        };
        let head =
            Head { words: body.to_read(0, MAX_HEAD).cast(), length: head, entry: PhantomData };
        // SAFETY: the range is within the entry or the ring, and the producer has published it.
        Ok((head, unsafe { &*payload }))
    }

    /// Moves past a frame that has been [read](Self::read). Its room stays in use until [`release`](Self::release).
    #[inline(always)]
    pub fn advance(&mut self, frame: Published) {
        if let Some((_, end)) = frame.place(self.0.position) {
            self.0.position.bytes = end;
        }
        self.0.advance();
    }

    /// Gives the room of all frames taken so far back to the producer.
    #[inline(always)]
    pub fn release(&self) {
        let Position { entries, bytes } = self.0.position;
        self.0.lane.ring.consumed.0.store(u64::from(bytes) << 32 | u64::from(entries), Release);
    }
}
