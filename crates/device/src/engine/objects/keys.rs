//! Memory regions and windows, by key. [`Mr::resolve`] is the only way from a key to memory.

use std::collections::VecDeque;

use anyverbs_control::admin::RegionDescription;
use anyverbs_sys::memory::{Fault, Region};
use anyverbs_transport::{Access, Bind, Denial, MemoryRange, PdId, limits};
use anyverbs_wire::{Qpn, Rkey};

use crate::error::Error;
use crate::settings::limits::Limits;

/// A freed position is not used again until this many others have been freed after it.
const QUARANTINE: usize = 256;

/// The key of eight zero bytes at address 0, which any QP may read. ConnectX adapters have such a
/// key, and UCX fences its puts with a READ through this one.
const FLUSH_KEY: u32 = 0xFF;

/// How a window is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MwType {
    /// Type 1: for any QP of its domain, and bound anew at will.
    Type1,
    /// Type 2: for the QP that bound it, until it is invalidated.
    Type2,
}

#[derive(Clone, Copy)]
enum Role {
    Region { windows: u32 },
    Window { kind: MwType, region: Option<u32>, qp: Option<Qpn> },
}

/// What a key allows. A bound window has one too.
pub(crate) struct Mr {
    key: u32,
    pd: PdId,
    access: Access,
    /// The address by which requests name the first byte.
    start: u64,
    memory: Region,
}

impl Mr {
    #[inline(always)]
    pub fn key(&self) -> u32 {
        self.key
    }

    /// The memory, and the offset of the range in it.
    #[inline(always)]
    pub fn resolve(&self, range: MemoryRange) -> Result<(&Region, u64), Denial> {
        if self.pd != range.pd {
            return Err(Denial::Domain);
        }
        if !self.access.contains(range.access) {
            return Err(Denial::Rights);
        }
        // An address below the start wraps to an offset beyond any length.
        let offset = range.address.wrapping_sub(self.start);
        let left = self.memory.length().checked_sub(offset);
        let inside = left.is_some_and(|left| u64::from(range.length) <= left);
        if inside || range.length == 0 { Ok((&self.memory, offset)) } else { Err(Denial::Range) }
    }
}

struct Entry {
    mr: Mr,
    role: Role,
}

/// Where in a table each key is. A random mask keeps programs from guessing keys.
#[derive(Clone, Copy)]
pub(crate) struct KeyPositions(u32);

impl KeyPositions {
    #[inline(always)]
    pub fn of(self, key: u32) -> usize {
        ((key >> 8 ^ self.0) % limits::KEYS) as usize
    }

    /// An entry that no key of this position finds, and that allows nothing.
    pub fn vacant(self, position: usize) -> Mr {
        let key = (position as u32 ^ self.0 ^ 1) << 8;
        Mr {
            key,
            pd: PdId::default(),
            access: Access::empty(),
            start: 0,
            memory: Region::default(),
        }
    }
}

/// A key is four random bits, a masked position of 20 bits, and a byte that starts random and
/// that a window's user may change.
pub struct Keys {
    entries: Vec<Option<Entry>>,
    freed: VecDeque<usize>,
    positions: KeyPositions,
    /// The bytes that an adapter would have pinned.
    locked: u64,
    random: fastrand::Rng,
    /// The memory under [`FLUSH_KEY`].
    zeros: Region,
}

pub(crate) fn denial(fault: Fault) -> Denial {
    match fault {
        Fault::Bounds => Denial::Range,
        Fault::Unmapped => Denial::Unmapped,
        Fault::Alignment => Denial::Alignment,
    }
}

/// Remote write and atomic access need local write access, as in `ibv_reg_mr`.
fn needs_local_write(access: Access) -> bool {
    access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

/// The bytes of the whole pages that an adapter would pin for a region.
fn pinned(memory: &Region, access: Access) -> u64 {
    if access.contains(Access::ON_DEMAND) { 0 } else { memory.length_of_pages() }
}

impl Entry {
    fn is_region(&self) -> bool {
        matches!(self.role, Role::Region { .. })
    }

    fn pinned(&self) -> u64 {
        if self.is_region() { pinned(&self.mr.memory, self.mr.access) } else { 0 }
    }
}

impl Keys {
    pub(crate) fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (entries, freed, zeros) =
            (Vec::new(), VecDeque::new(), Region::allocate(8).unwrap_or_default());
        Self { entries, freed, positions: KeyPositions(random.u32(..)), locked: 0, random, zeros }
    }

    pub(crate) fn positions(&self) -> KeyPositions {
        self.positions
    }

    fn entry(&self, key: u32) -> Option<&Entry> {
        self.entries.get(self.positions.of(key))?.as_ref().filter(|entry| entry.mr.key == key)
    }

    /// A region for an endpoint's cache. Only one cache may have it without its `own_pin`.
    pub(crate) fn copy_region(&self, key: u32, own_pin: bool) -> Option<Mr> {
        let Entry { mr, role: Role::Region { .. } } = self.entry(key)? else { return None };
        Some(Mr {
            memory: if own_pin { mr.memory.with_own_pin() } else { mr.memory.clone() },
            ..*mr
        })
    }

    /// The entry that a key names, whatever its low byte.
    fn entry_mut(&mut self, key: u32) -> Option<&mut Entry> {
        let position = self.positions.of(key);
        self.entries.get_mut(position)?.as_mut().filter(|entry| entry.mr.key >> 8 == key >> 8)
    }

    /// The memory under a range's key, and the offset of the range in it. `qp` is the QP that accesses it.
    pub fn resolve(&self, range: MemoryRange, qp: Qpn) -> Result<(Region, u64), Denial> {
        let Some(Entry { mr, role }) = self.entry(range.key) else {
            return self.resolve_flush_key(range);
        };
        if let Role::Window { region, qp: bound_to, .. } = *role {
            if region.is_none() || !range.access.intersects(Access::REMOTE) {
                return Err(Denial::Key);
            }
            if bound_to.is_some_and(|bound_to| bound_to != qp) {
                return Err(Denial::Domain);
            }
        }
        // An endpoint may be using its cached copy at the same time.
        mr.resolve(range).map(|(memory, offset)| (memory.shared(), offset))
    }

    fn resolve_flush_key(&self, range: MemoryRange) -> Result<(Region, u64), Denial> {
        let MemoryRange { key, address, length, access, .. } = range;
        if key != FLUSH_KEY {
            Err(Denial::Key)
        } else if !Access::REMOTE_READ.contains(access) {
            Err(Denial::Rights)
        } else if address.saturating_add(length.into()) > self.zeros.length() {
            Err(Denial::Range)
        } else {
            Ok((self.zeros.clone(), address))
        }
    }

    pub(crate) fn has_relaxed_ordering(&self, key: u32) -> bool {
        self.entry(key).is_some_and(|entry| entry.mr.access.contains(Access::RELAXED_ORDERING))
    }

    /// The first address and the length that a key covers.
    pub fn extent(&self, key: u32) -> Option<(u64, u64)> {
        if key == FLUSH_KEY {
            return Some((0, self.zeros.length()));
        }
        let entry = self.entry(key)?;
        Some((entry.mr.start, entry.mr.memory.length()))
    }

    /// The memory of some bytes under a key, whoever may access them.
    pub(crate) fn bytes(&self, key: u32, address: u64, length: u32) -> Option<Region> {
        let Mr { start, memory, .. } = &self.entry(key)?.mr;
        memory.part(address.wrapping_sub(*start), length.into()).ok()
    }

    /// The bytes that an adapter would have pinned for all regions.
    pub(crate) fn locked(&self) -> u64 {
        self.locked
    }

    pub(crate) fn is_window(&self, key: u32) -> bool {
        self.entry(key).is_some_and(|entry| !entry.is_region())
    }

    /// The keys of the windows that are bound to a region.
    pub(crate) fn windows_of(&self, key: u32) -> Vec<u32> {
        let is_bound =
            |it: &&Entry| matches!(it.role, Role::Window { region, .. } if region == Some(key));
        self.entries.iter().flatten().filter(is_bound).map(|it| it.mr.key).collect()
    }

    pub fn regions(&self) -> impl Iterator<Item = RegionDescription> {
        self.entries.iter().flatten().filter(|it| it.is_region()).map(|it| RegionDescription {
            start: it.mr.start,
            length: it.mr.memory.length(),
            access: it.mr.access.bits(),
        })
    }

    /// Each region's position in the table, its domain and its length.
    pub fn numbered_regions(&self) -> impl Iterator<Item = (u32, PdId, u64)> {
        let entries = (0..).zip(&self.entries).filter_map(|(at, it)| Some((at, it.as_ref()?)));
        entries
            .filter(|(_, it)| it.is_region())
            .map(|(at, it)| (at, it.mr.pd, it.mr.memory.length()))
    }

    /// Refuses a region that is past `limits`, if it is new or in the place of the one at `old`.
    pub fn check_limits(
        &mut self,
        limits: &Limits,
        memory: &Region,
        access: Access,
        old: Option<u32>,
    ) -> Result<(), Error> {
        let others = (self.entries.len() - self.freed.len()).saturating_sub(old.is_some().into());
        Error::check_room("memory region or window", others, limits.max_mr)?;
        Error::check_size("a memory region's length", memory.length(), 0, limits.max_mr_size)?;
        let freed = old.and_then(|key| self.entry_mut(key)).map_or(0, |entry| entry.pinned());
        let locked = self.locked.saturating_sub(freed).saturating_add(pinned(memory, access));
        if locked > limits.memlock { Err(Error::Memlock(locked, limits.memlock)) } else { Ok(()) }
    }

    fn insert(
        &mut self,
        pd: PdId,
        access: Access,
        start: u64,
        memory: Region,
        role: Role,
    ) -> Result<u32, Error> {
        let full = self.entries.len() == limits::KEYS as usize;
        let position = if self.freed.len() > QUARANTINE || full {
            self.freed
                .pop_front()
                .ok_or(Error::Exhausted("memory region or window", limits::KEYS))?
        } else {
            Error::check_growth::<Option<Entry>>(self.entries.len(), self.entries.capacity(), 0)?;
            self.entries.push(None);
            self.entries.len() - 1
        };
        let masked = (position as u32 ^ self.positions.0) % limits::KEYS;
        // Programs use 0 and all ones for "no key". This leaves out `FLUSH_KEY` too.
        let key = self.random.u32(1..15) << 28 | masked << 8 | self.random.u32(..256);
        let entry = self.entries[position]
            .insert(Entry { mr: Mr { key, pd, access, start, memory }, role });
        self.locked = self.locked.saturating_add(entry.pinned());
        Ok(key)
    }

    /// Checks what a region is to be, and returns the address of its first byte.
    pub fn check_region(memory: &Region, start: u64, access: Access) -> Result<u64, Error> {
        if needs_local_write(access) && !access.contains(Access::LOCAL_WRITE) {
            return Err(Error::Invalid(
                "IBV_ACCESS_REMOTE_WRITE and IBV_ACCESS_REMOTE_ATOMIC need IBV_ACCESS_LOCAL_WRITE too",
            ));
        }
        if access.contains(Access::FLUSH_PERSISTENT) {
            return Err(Error::Unsupported("flushing to persistence"));
        }
        let start = if access.contains(Access::ZERO_BASED) { 0 } else { start };
        start
            .checked_add(memory.length())
            .ok_or(Error::Invalid("the region's addresses wrap around"))?;
        Ok(start)
    }

    pub fn register(
        &mut self,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<u32, Error> {
        self.insert(pd, access, start, memory, Role::Region { windows: 0 })
    }

    /// Changes a region under the same key, and returns its old domain.
    pub fn reregister(
        &mut self,
        key: u32,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<PdId, Error> {
        let entry = self.unshared(key)?;
        let (freed, old) = (entry.pinned(), entry.mr.pd);
        entry.mr = Mr { pd, memory, start, access, ..entry.mr };
        let pinned = entry.pinned();
        self.locked = self.locked.saturating_sub(freed).saturating_add(pinned);
        Ok(old)
    }

    pub fn create_window(&mut self, pd: PdId, kind: MwType) -> Result<u32, Error> {
        self.insert(
            pd,
            Access::empty(),
            0,
            Region::default(),
            Role::Window { kind, region: None, qp: None },
        )
    }

    fn unshared(&mut self, key: u32) -> Result<&mut Entry, Error> {
        match self.entry_mut(key).ok_or(Error::Unknown("memory region or window"))? {
            Entry { role: Role::Region { windows: 1.. }, .. } => Err(Error::Busy("memory region")),
            entry => Ok(entry),
        }
    }

    /// Removes a region or window, and returns its domain.
    pub fn remove(&mut self, key: u32) -> Result<PdId, Error> {
        let pd = self.unshared(key)?.mr.pd;
        self.unbind(key);
        let position = self.positions.of(key);
        let freed = self.entries[position].take().map_or(0, |entry| entry.pinned());
        self.locked = self.locked.saturating_sub(freed);
        self.freed.push_back(position);
        Ok(pd)
    }

    /// The keys of some domains, windows before the regions that they may hold.
    pub fn of_domains(&self, pds: &[PdId]) -> Vec<u32> {
        let mut found: Vec<_> =
            self.entries.iter().flatten().filter(|entry| pds.contains(&entry.mr.pd)).collect();
        found.sort_by_key(|entry| entry.is_region());
        found.into_iter().map(|entry| entry.mr.key).collect()
    }

    fn count_window(&mut self, region: u32, more: bool) {
        if let Some(Entry { role: Role::Region { windows }, .. }) = self.entry_mut(region) {
            *windows = if more { *windows + 1 } else { *windows - 1 };
        }
    }

    fn unbind(&mut self, key: u32) {
        if let Some(Entry { role: Role::Window { region, qp, .. }, mr }) = self.entry_mut(key) {
            (mr.memory, *qp) = (Region::default(), None);
            if let Some(region) = region.take() {
                self.count_window(region, false);
            }
        }
    }

    pub fn bind(&mut self, pd: PdId, qp: Qpn, bind: &Bind) -> Result<(), Denial> {
        let window = self.entry_mut(bind.key.0).ok_or(Denial::Key)?;
        let Role::Window { kind, region: bound, .. } = window.role else { return Err(Denial::Key) };
        if window.mr.pd != pd {
            return Err(Denial::Domain);
        }
        let zero_based = bind.access.contains(Access::ZERO_BASED);
        let allowed = match kind {
            MwType::Type1 => !zero_based,
            MwType::Type2 => bound.is_none() && bind.length > 0,
        };
        if !allowed {
            return Err(Denial::Window);
        }
        // Binding a type 1 window to nothing is how it is invalidated.
        let memory = if bind.length == 0 {
            None
        } else {
            let write =
                if needs_local_write(bind.access) { Access::LOCAL_WRITE } else { Access::empty() };
            let range = MemoryRange {
                pd,
                key: bind.region.0,
                address: bind.address,
                length: 0,
                access: Access::BIND | write,
            };
            let (memory, offset) = self.resolve(range, qp)?;
            Some(memory.part(offset, bind.length).map_err(denial)?)
        };
        self.unbind(bind.key.0);
        let region = memory.is_some().then_some(bind.region.0);
        if let Some(region) = region {
            self.count_window(region, true);
        }
        *self.entry_mut(bind.key.0).ok_or(Denial::Key)? = Entry {
            mr: Mr {
                key: bind.key.0,
                pd,
                access: bind.access & Access::REMOTE,
                start: if zero_based { 0 } else { bind.address },
                memory: memory.unwrap_or_default(),
            },
            role: Role::Window { kind, region, qp: (kind == MwType::Type2).then_some(qp) },
        };
        Ok(())
    }

    pub fn invalidate(&mut self, pd: PdId, qp: Qpn, key: Rkey) -> Result<(), Denial> {
        let entry =
            self.entry_mut(key.0).filter(|entry| entry.mr.key == key.0).ok_or(Denial::Key)?;
        match entry.role {
            _ if entry.mr.pd != pd => return Err(Denial::Domain),
            Role::Window { qp: Some(bound_by), .. } if bound_by != qp => {
                return Err(Denial::Domain);
            }
            Role::Window { kind: MwType::Type2, .. } => self.unbind(key.0),
            _ => return Err(Denial::Window),
        }
        Ok(())
    }
}
