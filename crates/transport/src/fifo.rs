//! The ring under a work queue or a completion queue.

use std::collections::TryReserveError;
use std::ops::{Index, IndexMut};

/// Entries in the order of their coming. Memory is reserved at once, and touched only as the ring fills.
///
/// The owner bounds the length, so unlike a `VecDeque` this never checks for room and never moves.
#[derive(Debug)]
pub struct Fifo<T> {
    slots: Vec<T>,
    /// The number of slots is a power of two, and this is one less.
    mask: usize,
    /// Counts of the entries that have been removed and added.
    head: usize,
    tail: usize,
}

impl<T: Copy + Default> Fifo<T> {
    /// The slots of a ring for `depth` entries.
    pub fn slots_for(depth: u32) -> usize {
        (depth as usize).next_power_of_two()
    }

    /// A ring for `depth` entries.
    pub fn new(depth: u32) -> Self {
        let slots = Self::slots_for(depth);
        Self { slots: Vec::with_capacity(slots), mask: slots - 1, head: 0, tail: 0 }
    }

    /// A ring for `depth` entries, with those of this one, which must fit.
    pub fn resized(&self, depth: u32) -> Result<Self, TryReserveError> {
        let mut slots = Vec::new();
        slots.try_reserve_exact(Self::slots_for(depth))?;
        slots.extend(self.iter());
        Ok(Self { slots, mask: Self::slots_for(depth) - 1, head: 0, tail: self.len() })
    }

    /// How many entries there are.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    /// Whether there is no entry.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == self.head
    }

    /// The slot that the next entry will take.
    #[inline(always)]
    pub fn next_slot(&self) -> usize {
        self.tail & self.mask
    }

    /// Adds an entry, for which there must be room.
    #[inline(always)]
    pub fn push_back(&mut self, entry: T) {
        *self.push_slot() = entry;
    }

    /// The same, for a caller that fills the entry in afterwards, and so need not keep its parts across a call.
    #[inline(always)]
    pub fn push_slot(&mut self) -> &mut T {
        debug_assert!(self.len() <= self.mask);
        let slot = self.next_slot();
        self.tail += 1;
        if slot < self.slots.len() { &mut self.slots[slot] } else { self.touch(slot) }
    }

    /// [`push_slot`](Self::push_slot), unless the slot has never been used.
    #[inline(always)]
    pub fn push_touched(&mut self) -> Option<&mut T> {
        let slot = self.next_slot();
        self.slots.get_mut(slot).inspect(|_| self.tail += 1)
    }

    #[cold]
    fn touch(&mut self, slot: usize) -> &mut T {
        self.slots.push(T::default());
        &mut self.slots[slot]
    }

    /// The entry that has `position` older ones before it.
    #[inline(always)]
    pub fn get(&self, position: usize) -> Option<&T> {
        (position < self.len()).then(|| &self[position])
    }

    /// The oldest entry.
    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        (!self.is_empty()).then(|| &self[0])
    }

    /// The newest entry.
    pub fn back_mut(&mut self) -> Option<&mut T> {
        self.len().checked_sub(1).map(|last| &mut self[last])
    }

    /// Removes the oldest entry. It stays in its slot until the next is added.
    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<&T> {
        if self.is_empty() {
            return None;
        }
        self.head += 1;
        Some(&self.slots[(self.head - 1) & self.mask])
    }

    /// Removes the oldest `count` entries, which must be there.
    #[inline(always)]
    pub fn discard(&mut self, count: usize) {
        debug_assert!(count <= self.len());
        self.head += count;
    }

    /// Removes all entries. The next takes the first slot, so a ring that is often empty touches few.
    #[inline(always)]
    pub fn clear(&mut self) {
        (self.head, self.tail) = (0, 0);
    }

    /// Removes the entries that are not `wanted`.
    pub fn retain(&mut self, wanted: impl Fn(&T) -> bool) {
        let mut kept = 0;
        for position in 0..self.len() {
            if wanted(&self[position]) {
                self[kept] = self[position];
                kept += 1;
            }
        }
        self.tail = self.head + kept;
    }

    /// The entries, oldest first.
    #[inline(always)]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T> {
        let (slots, mask) = (&self.slots[..], self.mask);
        (self.head..self.tail).map(move |count| &slots[count & mask])
    }
}

/// The position must be below the length.
impl<T> Index<usize> for Fifo<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, position: usize) -> &T {
        debug_assert!(position < self.tail - self.head);
        &self.slots[(self.head + position) & self.mask]
    }
}

impl<T> IndexMut<usize> for Fifo<T> {
    #[inline(always)]
    fn index_mut(&mut self, position: usize) -> &mut T {
        debug_assert!(position < self.tail - self.head);
        &mut self.slots[(self.head + position) & self.mask]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_keeps_what_a_deque_keeps_through_wraps_removals_and_resizes() {
        let (mut fifo, mut model, mut depth) = (Fifo::new(5), VecDeque::new(), 5);
        for step in 0..10_000u32 {
            match step * step % 97 {
                0..50 if model.len() < depth => (fifo.push_back(step), model.push_back(step)).0,
                0..85 => assert_eq!(fifo.pop_front().copied(), model.pop_front()),
                85..90 => (fifo.retain(|it| it % 3 > 0), model.retain(|it| it % 3 > 0)).0,
                90..95 => {
                    depth = model.len() + step as usize % 7;
                    fifo = fifo.resized(depth as u32).unwrap();
                }
                _ => (fifo.clear(), model.clear()).0,
            }
            assert!(fifo.iter().eq(&model), "at step {step}");
            assert_eq!((fifo.front(), fifo.get(2)), (model.front(), model.get(2)));
            assert_eq!(fifo.back_mut(), model.back_mut());
        }
    }
}
