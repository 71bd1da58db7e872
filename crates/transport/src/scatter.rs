//! A list of scatter-gather entries as one run of bytes.

use std::ops::Range;

use crate::{Access, Denial, Fifo, Host, MemoryRange, PdId, Sge};

/// A scatter-gather list as its WQE holds it. A list of one entry is the usual case and is kept here, which leaves
/// the pages of the queue's [`WqeStorage`] untouched.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SgList {
    /// The one entry, or else only the sum of the lengths, up to `u32::MAX`.
    only: Sge,
    /// The WQE's slot in its ring.
    slot: u32,
    count: u32,
}

impl SgList {
    #[inline(always)]
    pub fn slot(&self) -> u32 {
        self.slot
    }

    #[inline(always)]
    pub fn length(&self) -> u32 {
        self.only.length
    }
}

/// The local memory of one request or receive.
#[derive(Clone, Copy)]
pub(crate) struct Buffer<'a> {
    pub pd: PdId,
    pub list: &'a SgList,
    pub storage: &'a WqeStorage<Sge>,
}

/// The length of a list. The sum of 32-bit lengths cannot overflow it.
#[inline(always)]
pub(crate) fn total(sges: &[Sge]) -> u64 {
    match sges {
        [only] => only.length.into(),
        _ => sges.iter().map(|sge| u64::from(sge.length)).sum(),
    }
}

impl Buffer<'_> {
    /// Visits the memory ranges that hold `length` bytes from `offset` on, each with its share of them.
    fn each(
        self,
        mut offset: usize,
        length: usize,
        access: Access,
        mut visit: impl FnMut(MemoryRange, Range<usize>) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        let mut done = 0;
        for sge in self.storage.sges(self.list) {
            let share = (sge.length as usize).saturating_sub(offset).min(length - done);
            if share > 0 {
                let range = self.range(sge, offset, share, access).ok_or(Denial::Range)?;
                visit(range, done..done + share)?;
            }
            (offset, done) = (offset.saturating_sub(sge.length as usize), done + share);
        }
        Ok(())
    }

    #[inline(always)]
    fn range(self, sge: &Sge, offset: usize, length: usize, access: Access) -> Option<MemoryRange> {
        let address = sge.address.checked_add(offset as u64)?;
        Some(MemoryRange { pd: self.pd, key: sge.key.0, address, length: length as u32, access })
    }

    /// Some of the buffer's bytes as one range, if it has exactly one SGE.
    #[inline(always)]
    pub fn only_range(self, offset: usize, length: usize, access: Access) -> Option<MemoryRange> {
        debug_assert!(self.list.count != 1 || offset + length <= self.list.length() as usize);
        if self.list.count == 1 {
            self.range(&self.list.only, offset, length, access)
        } else {
            None
        }
    }

    pub fn check(
        self,
        host: &impl Host,
        bytes: Range<usize>,
        access: Access,
    ) -> Result<(), Denial> {
        self.each(bytes.start, bytes.len(), access, |range, _| host.check(range))
    }

    #[inline(never)]
    pub fn gather(self, host: &impl Host, offset: usize, into: &mut [u8]) -> Result<(), Denial> {
        self.each(offset, into.len(), Access::empty(), |range, share| {
            host.read(range, &mut into[share])
        })
    }

    /// [`scatter`](Self::scatter), if that is one plain copy. Says whether it has succeeded.
    #[inline(always)]
    pub fn try_scatter(self, host: &mut impl Host, offset: usize, from: &[u8]) -> bool {
        let Some(range) = self.only_range(offset, from.len(), Access::LOCAL_WRITE) else {
            return false;
        };
        host.try_write(range, from)
    }

    /// Stores `from`, or nothing if any entry that it reaches has a bad key, range or right.
    pub fn scatter(self, host: &mut impl Host, offset: usize, from: &[u8]) -> Result<(), Denial> {
        if self.list.count > 1 {
            self.check(host, offset..offset + from.len(), Access::LOCAL_WRITE)?;
        }
        self.each(offset, from.len(), Access::LOCAL_WRITE, |range, share| {
            host.write(range, &from[share])
        })
    }
}

/// Storage for the variable part of a ring's entries: `stride` items for each of its slots.
/// Memory is reserved at once and touched only as WQEs come into use.
#[derive(Debug)]
pub(crate) struct WqeStorage<T> {
    items: Vec<T>,
    stride: usize,
}

impl<T: Copy + Default> WqeStorage<T> {
    pub fn new(depth: u32, stride: u32) -> Self {
        let stride = stride as usize;
        Self { items: Vec::with_capacity(Fifo::<T>::slots_for(depth) * stride), stride }
    }

    pub fn stride(&self) -> u32 {
        self.stride as u32
    }

    #[inline(always)]
    pub fn put(&mut self, index: u32, items: &[T]) {
        let start = index as usize * self.stride;
        if self.items.len() < start + self.stride {
            self.items.resize(start + self.stride, T::default());
        }
        self.items[start..start + items.len()].copy_from_slice(items);
    }

    #[inline(always)]
    pub fn get(&self, index: u32, count: usize) -> &[T] {
        &self.items[index as usize * self.stride..][..count]
    }
}

impl WqeStorage<Sge> {
    pub fn for_lists(depth: u32, max_sges: u32) -> Self {
        Self::new(if max_sges > 1 { depth } else { 0 }, max_sges)
    }

    /// Stores a list, and returns what its WQE is to keep.
    #[inline(always)]
    pub fn put_list(&mut self, slot: u32, sges: &[Sge]) -> SgList {
        let only = match *sges {
            [only] => only,
            [] => Sge::default(),
            _ => Sge { length: self.put_many(slot, sges), ..Sge::default() },
        };
        SgList { only, slot, count: sges.len() as u32 }
    }

    #[inline(never)]
    fn put_many(&mut self, slot: u32, sges: &[Sge]) -> u32 {
        self.put(slot, sges);
        total(sges).try_into().unwrap_or(u32::MAX)
    }

    pub fn sges<'a>(&'a self, list: &'a SgList) -> &'a [Sge] {
        match list.count {
            0 => &[],
            1 => std::slice::from_ref(&list.only),
            count => self.get(list.slot, count as usize),
        }
    }
}
