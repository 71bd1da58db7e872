//! An endpoint's copies of the memory regions that it has used, so that an access takes no lock.
//!
//! A verb that changes or removes a region first evicts it from every cache. Windows change on the data
//! path, so they are never cached.

use std::cell::RefCell;

use anyverbs_control::EndpointId;
use anyverbs_sys::memory::Region;
use anyverbs_transport::MemoryRange;

use crate::engine::objects::common::Common;
use crate::engine::objects::keys::{KeyPositions, Keys, Mr};

pub(crate) struct KeyCache {
    /// By their positions in the device's table. A vacant one has a key of another position.
    regions: Vec<Mr>,
    positions: KeyPositions,
    /// The keys that were not found during the current call.
    misses: RefCell<Vec<u32>>,
    /// A pin serves one thread at a time, so each endpoint but the first takes pins of its own.
    needs_own_pins: bool,
}

impl KeyCache {
    pub fn new(keys: &Keys, endpoint: EndpointId) -> Self {
        let (regions, misses) = Default::default();
        Self { regions, positions: keys.positions(), misses, needs_own_pins: endpoint.index() > 0 }
    }

    #[inline(always)]
    pub fn find(&self, key: u32) -> Option<&Mr> {
        self.regions.get(self.positions.of(key)).filter(|mr| mr.key() == key)
    }

    /// The memory of a range that passes its checks under a cached key, and the range's offset in it.
    #[inline(always)]
    pub fn resolve(&self, range: MemoryRange) -> Option<(&Region, u64)> {
        self.find(range.key)?.resolve(range).ok()
    }

    /// Notes a key for the next [`fill_misses`](Self::fill_misses).
    pub fn on_miss(&self, key: u32) {
        let mut misses = self.misses.borrow_mut();
        if misses.last() != Some(&key) && misses.try_reserve(1).is_ok() {
            misses.push(key);
        }
    }

    pub fn fill_misses(&mut self, common: &Common) {
        while let Some(key) = self.misses.get_mut().pop() {
            self.fill(common, key);
        }
    }

    /// Caches the region with this key, if there is one and memory allows.
    pub fn fill(&mut self, common: &Common, key: u32) {
        if self.find(key).is_some() {
            return;
        }
        let Some(mr) = common.lock().keys().copy_region(key, self.needs_own_pins) else { return };
        let position = self.positions.of(key);
        let missing = (position + 1).saturating_sub(self.regions.len());
        if self.regions.try_reserve(missing).is_ok() {
            self.regions
                .extend((self.regions.len()..=position).map(|it| self.positions.vacant(it)));
            self.regions[position] = mr;
        }
    }

    pub fn evict(&mut self, key: u32) {
        let position = self.positions.of(key);
        if let Some(cached) = self.regions.get_mut(position) {
            *cached = self.positions.vacant(position);
        }
    }
}
