//! The buffers of all programs.
//!
//! Every buffer is an MR of its own, of exactly its length, and is deregistered when its work request has
//! completed. So the engine's keys deny a stray or late access, which fails the run. No byte is used twice,
//! and the bytes around the buffers and those that were released must stay zero.

use anyverbs_sys::memory::Region;
use anyverbs_transport::{Remote, Sge};
use anyverbs_wire::{Lkey, Rkey};

/// A key that no region has, and that a request may name on purpose.
pub const NO_KEY: u32 = 0;
/// More than any run needs. Only the pages that are used cost anything.
const ARENA: usize = 128 << 20;
const GUARD: u64 = 8;

struct Buffer {
    host: usize,
    /// The bytes, followed by the guard.
    region: Region,
    is_released: bool,
    sentinel: Option<Sentinel>,
}

/// A byte that is set back to zero whenever it has been stored, so that a second store shows.
#[derive(Clone, Copy)]
struct Sentinel {
    offset: usize,
    value: u8,
    stores: u32,
}

pub struct Memory {
    arena: Region,
    used: u64,
    buffers: Vec<Buffer>,
    /// The positions of each host's buffers that have a sentinel.
    watched: Vec<Vec<usize>>,
}

/// Requests name a buffer by its position, since its true address differs from run to run.
fn position(buffer: Sge) -> usize {
    (buffer.address >> 32) as usize
}

/// The remote address and rkey of a buffer.
pub fn remote(buffer: Sge) -> Remote {
    Remote { address: buffer.address, key: Rkey(buffer.key.0) }
}

fn read(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.length() as usize];
    region.read(0, &mut bytes).unwrap();
    bytes
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|it| it == &[0; 4096][..it.len()])
}

impl Memory {
    pub fn new(hosts: usize) -> Self {
        let arena = Region::allocate(ARENA).unwrap();
        Self { arena, used: 0, buffers: Vec::new(), watched: vec![Vec::new(); hosts] }
    }

    /// A buffer with these contents, which has no key yet, and its memory.
    pub(super) fn allocate(&mut self, host: usize, bytes: &[u8]) -> (Sge, Region) {
        let (address, length) = ((self.buffers.len() as u64) << 32, bytes.len() as u64);
        let region = self.arena.part(self.used, length.next_multiple_of(8) + GUARD).unwrap();
        self.used += region.length();
        region.write(0, bytes).unwrap();
        let memory = region.part(0, length).unwrap();
        self.buffers.push(Buffer { host, region, is_released: false, sentinel: None });
        (Sge { address, length: length as u32, key: Lkey(NO_KEY) }, memory)
    }

    /// Returns a buffer's host and its last contents.
    pub(super) fn release(&mut self, sge: Sge) -> (usize, Vec<u8>) {
        let (bytes, buffer) = (self.bytes(sge), &mut self.buffers[position(sge)]);
        assert!(!std::mem::replace(&mut buffer.is_released, true), "released twice");
        buffer.region.write(0, &vec![0; bytes.len()]).unwrap();
        (buffer.host, bytes)
    }

    /// Counts the stores to one byte of a zeroed buffer, which must not store a zero there.
    pub fn watch(&mut self, sge: Sge, offset: usize) {
        let buffer = &mut self.buffers[position(sge)];
        buffer.sentinel = Some(Sentinel { offset, value: 0, stores: 0 });
        self.watched[buffer.host].push(position(sge));
    }

    /// Notes the stores of the call that a host has just made.
    pub(super) fn check_sentinels(&mut self, host: usize) {
        for &position in &self.watched[host] {
            let Buffer { region, sentinel: Some(sentinel), .. } = &mut self.buffers[position]
            else {
                continue;
            };
            let (offset, mut byte) = (sentinel.offset as u64, [0]);
            region.read(offset, &mut byte).unwrap();
            if byte != [0] {
                (sentinel.value, sentinel.stores) = (byte[0], sentinel.stores + 1);
                region.write(offset, &[0]).unwrap();
            }
        }
    }

    pub fn is_watched(&self, sge: Sge) -> bool {
        self.buffers[position(sge)].sentinel.is_some()
    }

    pub fn is_stored_twice(&self, sge: Sge) -> bool {
        self.buffers[position(sge)].sentinel.is_some_and(|it| it.stores > 1)
    }

    pub fn bytes(&self, sge: Sge) -> Vec<u8> {
        let Buffer { region, sentinel, .. } = &self.buffers[position(sge)];
        let mut bytes = read(region);
        bytes.truncate(sge.length as usize);
        if let Some(Sentinel { offset, value, stores: 1.. }) = *sentinel {
            bytes[offset] = value;
        }
        bytes
    }

    pub fn word(&self, sge: Sge) -> u64 {
        u64::from_ne_bytes(self.bytes(sge).try_into().unwrap())
    }

    /// Checks that nothing has been stored past a buffer's end, or after its release.
    pub(super) fn check_unused(&self) {
        for Buffer { region, is_released, .. } in &self.buffers {
            let start = if *is_released { 0 } else { region.length() - GUARD };
            let unused = region.part(start, region.length() - start).unwrap();
            assert!(is_zero(&read(&unused)), "bytes are stored outside any request's buffers");
        }
    }
}
