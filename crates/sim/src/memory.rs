//! The registered memory of all hosts.
//!
//! Every buffer is an MR of its own, of exactly its length, and is deregistered when its work request
//! has completed. So a stray or late access names unregistered memory, which fails the run.

use std::collections::BTreeMap;
use std::ops::Range;

use anyverbs_transport::{Access, Denial, MemoryRange, PdId, Remote, Sge};
use anyverbs_wire::{AtomicOp, Lkey, Rkey};

/// A key that no region has, and that a request may name on purpose.
pub const NO_KEY: u32 = 0;

struct Region {
    domain: PdId,
    rights: Access,
    bytes: Vec<u8>,
    /// How many bytes have been stored; a byte that is stored twice counts twice.
    stored: usize,
    /// A request misuses this region on purpose, so a denied access is no bug.
    expects_denial: bool,
}

#[derive(Default)]
pub struct Memory {
    regions: BTreeMap<u32, Region>,
    last_key: u32,
    /// Every atomic, in the order of execution, with the original value that it read.
    history: Vec<(AtomicOp, u64)>,
}

fn base(key: u32) -> u64 {
    u64::from(key) << 32
}

/// The remote address and rkey of a buffer.
pub fn remote(buffer: Sge) -> Remote {
    Remote { address: buffer.address, key: Rkey(buffer.key.0) }
}

impl Memory {
    pub fn register(&mut self, host: usize, bytes: &[u8], rights: Access) -> Sge {
        self.last_key += 1;
        let (key, domain) = (self.last_key, PdId(host as u32));
        let region =
            Region { domain, rights, bytes: bytes.into(), stored: 0, expects_denial: false };
        self.regions.insert(key, region);
        Sge { address: base(key), length: bytes.len() as u32, key: Lkey(key) }
    }

    /// Registers a zeroed buffer that a receive, a READ or an atomic may store into.
    pub fn register_zeroed(&mut self, host: usize, length: usize) -> Sge {
        self.register(host, &vec![0; length], Access::LOCAL_WRITE)
    }

    pub fn expect_denial(&mut self, buffer: Sge) {
        self.regions.get_mut(&buffer.key.0).unwrap().expects_denial = true;
    }

    /// Deregisters buffers, and returns their contents.
    pub fn release(&mut self, list: &[Sge]) -> Vec<u8> {
        let release = |sge: &Sge| self.regions.remove(&sge.key.0).expect("released twice").bytes;
        list.iter().map(release).collect::<Vec<_>>().concat()
    }

    pub fn bytes(&self, buffer: Sge) -> &[u8] {
        &self.regions[&buffer.key.0].bytes
    }

    pub fn word(&self, buffer: Sge) -> u64 {
        u64::from_ne_bytes(self.bytes(buffer).try_into().unwrap())
    }

    pub fn stored(&self, buffer: Sge) -> usize {
        self.regions[&buffer.key.0].stored
    }

    /// The original value that an atomic read, if it has executed. No two atomics have the same operands.
    pub fn original_value(&self, op: AtomicOp) -> Option<u64> {
        self.history.iter().rfind(|(done, _)| *done == op).map(|&(_, old)| old)
    }

    pub fn range(&self, place: MemoryRange) -> Result<Range<usize>, Denial> {
        if place.key == NO_KEY {
            return Err(Denial::Key);
        }
        let region = self.regions.get(&place.key).filter(|region| region.domain == place.pd);
        let region = region.unwrap_or_else(|| panic!("{place:?} is not, or no longer, granted"));
        let start = place.address.wrapping_sub(base(place.key)) as usize;
        let end = start.saturating_add(place.length as usize);
        let denial = match region.rights.contains(place.access) {
            true if end <= region.bytes.len() => return Ok(start..end),
            true => Denial::Range,
            false => Denial::Rights,
        };
        assert!(region.expects_denial, "{place:?} is more than was granted: {denial}");
        Err(denial)
    }

    pub fn read(&self, place: MemoryRange) -> Result<&[u8], Denial> {
        self.range(place).map(|range| &self.regions[&place.key].bytes[range])
    }

    pub fn write(&mut self, place: MemoryRange, from: &[u8]) -> Result<(), Denial> {
        let writes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        assert!(place.access.intersects(writes), "a store asks for no right to store");
        let range = self.range(place)?;
        let region = self.regions.get_mut(&place.key).unwrap();
        region.bytes[range].copy_from_slice(from);
        region.stored += from.len();
        Ok(())
    }

    pub fn update(&mut self, place: MemoryRange, op: AtomicOp) -> Result<u64, Denial> {
        let old = u64::from_ne_bytes(self.read(place)?.try_into().unwrap());
        assert_eq!(self.original_value(op), None, "{op:?} takes effect twice");
        self.history.push((op, old));
        let new = match op {
            AtomicOp::FetchAdd(add) => old.wrapping_add(add),
            AtomicOp::CompareSwap { compare, swap } if compare == old => swap,
            AtomicOp::CompareSwap { .. } => old,
        };
        self.write(place, &new.to_ne_bytes()).map(|()| old)
    }
}
