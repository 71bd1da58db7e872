//! The three queues of a socket: rings of entries, each a typed head and a body of bytes.
//!
//! Writers share one lock and readers another, so a sender's copy in can overlap a receiver's copy out.
//! Both sides share only one word, whose every value is in range.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;

use anyverbs_sys::memory::{Fault, Region};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::records::{Datagram, Notice, Outgoing};
use super::{ControlBlock, Locker, Word};

const MIB: usize = 1 << 20;
/// Entries start on a cache line.
const CACHE_LINE: usize = 64;
const MAX_HEAD: usize = 320;
/// The lengths of the head, of the body, and of the part of the body that counts as payload.
type Lengths = [u32; 3];

/// Twice the largest limit leaves room for senders that have not yet learned of congestion.
pub const INBOX: Queue<Datagram> =
    Queue::new(0, 16 * MIB, [Word::Inbox, Word::InboxWriter, Word::InboxReader]);
/// The service is the outbox's only reader, and needs no lock.
pub const OUTBOX: Queue<Outgoing> =
    Queue::new(16 * MIB, 8 * MIB, [Word::Outbox, Word::OutboxWriter, Word::OutboxWriter]);
pub const NOTICES: Queue<Notice> =
    Queue::new(24 * MIB, MIB, [Word::Notices, Word::NoticesWriter, Word::NoticesReader]);
pub const BYTES: usize = 25 * MIB;

pub struct Queue<H> {
    base: usize,
    size: usize,
    level: Word,
    writer: Word,
    reader: Word,
    head: PhantomData<H>,
}

/// The entry does not fit now, or another process holds the lock.
#[derive(Clone, Copy, Debug)]
pub struct Full;

#[derive(Clone, Copy, Debug)]
pub struct Level {
    start: usize,
    used: usize,
    /// The payload bytes in the queue.
    pub bytes: u64,
    pub congested: bool,
}

impl Level {
    fn pack(self) -> u64 {
        let lines = (self.start / CACHE_LINE) as u64 | ((self.used / CACHE_LINE) as u64) << 18;
        lines | (self.bytes & 0x3FF_FFFF) << 37 | u64::from(self.congested) << 63
    }
}

/// The body of an entry, which may wrap around the end of its ring.
pub struct RingSlice<'a> {
    block: &'a ControlBlock,
    base: usize,
    size: usize,
    start: usize,
    length: usize,
}

impl RingSlice<'_> {
    /// The number of bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Splits `length` bytes from `offset` at the ring's end. Each piece is its offset in the area, its
    /// offset among those bytes, and its length.
    fn pieces(&self, offset: usize, length: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        assert!(offset + length <= self.length);
        let start = (self.start + offset) % self.size;
        let first = length.min(self.size - start);
        [(self.base + start, 0, first), (self.base, first, length - first)]
            .into_iter()
            .filter(|&(.., length)| length > 0)
    }

    /// Copies bytes out.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        for (at, done, length) in self.pieces(offset, into.len()) {
            self.block.area.read(at, &mut into[done..][..length]);
        }
    }

    /// Copies bytes in.
    pub fn write(&self, offset: usize, from: &[u8]) {
        for (at, done, length) in self.pieces(offset, from.len()) {
            self.block.area.write(at, &from[done..][..length]);
        }
    }

    /// Fills memory that may not be mapped.
    pub fn read_region(&self, offset: usize, into: &Region) -> Result<(), Fault> {
        self.pieces(offset, into.length() as usize).try_for_each(|(at, done, length)| {
            self.block.area.read_region(at, &into.part(done as u64, length as u64)?)
        })
    }

    /// Copies in memory that may not be mapped.
    pub fn write_region(&self, offset: usize, from: &Region) -> Result<(), Fault> {
        self.pieces(offset, from.length() as usize).try_for_each(|(at, done, length)| {
            self.block.area.write_region(at, &from.part(done as u64, length as u64)?)
        })
    }
}

pub struct Entry<'a, H> {
    pub head: H,
    pub body: RingSlice<'a>,
    /// How much of the body is payload.
    pub payload: usize,
    size: usize,
}

/// Where an entry's body starts, and how much of the ring the entry takes.
fn entry_layout(head: usize, body: usize) -> (usize, usize) {
    let offset = (size_of::<Lengths>() + head).next_multiple_of(if body > CACHE_LINE {
        CACHE_LINE
    } else {
        1
    });
    (offset, (offset + body).next_multiple_of(CACHE_LINE))
}

impl<H: Serialize + DeserializeOwned> Queue<H> {
    const fn new(base: usize, size: usize, [level, writer, reader]: [Word; 3]) -> Self {
        Self { base, size, level, writer, reader, head: PhantomData }
    }

    fn unpack(&self, word: u64) -> Level {
        Level {
            start: (word & 0x3_FFFF) as usize * CACHE_LINE % self.size,
            used: ((word >> 18 & 0x7_FFFF) as usize * CACHE_LINE).min(self.size),
            bytes: word >> 37 & 0x3FF_FFFF,
            congested: word >> 63 != 0,
        }
    }

    pub fn level(&self, block: &ControlBlock) -> Level {
        self.unpack(block.get(self.level))
    }

    /// Returns the level before and after.
    fn change(&self, block: &ControlBlock, change: impl Fn(Level) -> Level) -> [Level; 2] {
        let update = |word| Some(change(self.unpack(word)).pack());
        let (Ok(old) | Err(old)) = block.word(self.level).fetch_update(SeqCst, SeqCst, update);
        [self.unpack(old), change(self.unpack(old))]
    }

    pub fn is_empty(&self, block: &ControlBlock) -> bool {
        self.level(block).used == 0
    }

    pub fn free(&self, block: &ControlBlock) -> usize {
        self.size - self.level(block).used
    }

    fn slice<'a>(&self, block: &'a ControlBlock, start: usize, length: usize) -> RingSlice<'a> {
        RingSlice { block, base: self.base, size: self.size, start, length }
    }

    /// Adds an entry with a body of `length` bytes, which `fill` writes. If that fails, nothing is added.
    pub fn push<E>(
        &self,
        block: &ControlBlock,
        locker: Locker,
        head: &H,
        length: usize,
        payload: usize,
        fill: impl FnOnce(&RingSlice<'_>) -> Result<(), E>,
    ) -> Result<Result<(), Full>, E> {
        let mut buffer = [0; MAX_HEAD];
        let head = postcard::to_slice(head, &mut buffer).expect("every head fits");
        let (offset, size) = entry_layout(head.len(), length);
        let Some(_guard) = block.lock(self.writer, locker) else { return Ok(Err(Full)) };
        let mut level = self.level(block);
        // Going back to the start keeps most of the ring untouched. Going back too soon would
        // write to lines that are still in the reader's cache, which is slower.
        if level.used == 0 && level.start > (64 * size).clamp(MIB / 16, 4 * MIB) {
            [_, level] = self.change(block, |level| Level { start: 0, ..level });
        }
        if size > self.size - level.used {
            return Ok(Err(Full));
        }
        let entry = self.slice(block, level.start + level.used, offset);
        let lengths: Lengths = [head.len(), length, payload].map(|length| length as u32);
        entry.write(0, zerocopy::IntoBytes::as_bytes(&lengths));
        entry.write(size_of::<Lengths>(), head);
        fill(&self.slice(block, entry.start + offset, length))?;
        let limit = block.congestion_limit();
        self.change(block, |level| {
            let (used, bytes) = (level.used + size, level.bytes + payload as u64);
            // Check the ring's use too: empty datagrams have no payload, yet take room.
            let congested = level.congested || bytes > limit || used > self.size / 2;
            Level { used, bytes, congested, ..level }
        });
        Ok(Ok(()))
    }

    /// The entry that begins `skip` bytes into the queue, if a valid one is there.
    fn entry<'a>(
        &self,
        block: &'a ControlBlock,
        level: Level,
        skip: usize,
    ) -> Option<Entry<'a, H>> {
        let rest = self.slice(
            block,
            level.start + skip,
            level.used.checked_sub(skip).filter(|&it| it > 0)?,
        );
        let (mut lengths, mut buffer) = (Lengths::default(), [0; MAX_HEAD]);
        rest.read(0, zerocopy::IntoBytes::as_mut_bytes(&mut lengths));
        let [head, length, payload] = lengths.map(|length| length as usize);
        let (offset, size) = entry_layout(head, length);
        let bytes = buffer.get_mut(..head).filter(|_| size <= rest.length && payload <= length)?;
        rest.read(size_of::<Lengths>(), bytes);
        let body = self.slice(block, rest.start + offset, length);
        Some(Entry { head: postcard::from_bytes(bytes).ok()?, body, payload, size })
    }

    /// All entries, for a listing. The listing is exact only if no reader removes any meanwhile.
    pub fn entries<'a>(&'a self, block: &'a ControlBlock) -> impl Iterator<Item = Entry<'a, H>> {
        let (level, mut skip) = (self.level(block), 0);
        std::iter::from_fn(move || self.entry(block, level, skip).inspect(|it| skip += it.size))
    }

    /// The oldest entry. The caller is the only reader.
    pub fn front<'a>(&self, block: &'a ControlBlock) -> Option<Entry<'a, H>> {
        let level = self.level(block);
        let entry = self.entry(block, level, 0);
        if entry.is_none() && level.used > 0 {
            // A stray write has hit the ring, and there is no telling where the next entry begins.
            self.remove(block, level.used, level.bytes);
        }
        entry
    }

    /// Removes what [`front`](Self::front) gave, and says whether that has ended congestion.
    pub fn pop(&self, block: &ControlBlock, entry: &Entry<'_, H>) -> bool {
        self.remove(block, entry.size, entry.payload as u64)
    }

    fn remove(&self, block: &ControlBlock, size: usize, payload: u64) -> bool {
        let limit = block.congestion_limit();
        let [before, after] = self.change(block, |level| {
            let (used, bytes) =
                (level.used.saturating_sub(size), level.bytes.saturating_sub(payload));
            let congested =
                level.congested && used > 0 && (bytes >= limit / 2 || used >= self.size / 4);
            Level { start: (level.start + size) % self.size, used, bytes, congested }
        });
        before.congested && !after.congested
    }

    /// Runs `read` as the only reader, unless the queue is empty or another reader keeps the lock.
    pub fn as_reader<T>(
        &self,
        block: &ControlBlock,
        locker: Locker,
        read: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        let _guard = (!self.is_empty(block)).then(|| block.lock(self.reader, locker))??;
        read()
    }
}
