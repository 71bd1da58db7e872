//! The ring of posted receives, of a QP or shared.

use anyverbs_wire::cold_path;

use crate::scatter::{Buffer, SgList, WqeStorage};
use crate::{Fifo, PdId, PostError, Sge};

#[derive(Clone, Copy, Debug, Default)]
struct RecvWqe {
    id: u64,
    list: SgList,
}

/// Posted receives, oldest first.
#[derive(Debug)]
pub struct ReceiveQueue {
    pd: PdId,
    depth: u32,
    entries: Fifo<RecvWqe>,
    sges: WqeStorage<Sge>,
}

impl ReceiveQueue {
    /// A queue for `depth` receives of up to `sges` entries each.
    pub fn new(pd: PdId, depth: u32, sges: u32) -> Self {
        Self { pd, depth, entries: Fifo::new(depth), sges: WqeStorage::for_lists(depth, sges) }
    }

    /// The memory that such a queue reserves.
    pub fn bytes(depth: u32, sges: u32) -> usize {
        Fifo::<RecvWqe>::slots_for(depth)
            * (size_of::<RecvWqe>() + sges as usize * size_of::<Sge>())
    }

    /// The protection domain of the posted buffers.
    pub fn pd(&self) -> PdId {
        self.pd
    }

    /// How many receives the queue can hold.
    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// How many scatter-gather entries a receive may have.
    pub fn sges(&self) -> u32 {
        self.sges.stride()
    }

    /// How many receives are posted.
    #[inline]
    pub fn posted(&self) -> u32 {
        self.entries.len() as u32
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds a receive.
    #[inline(always)]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result<(), PostError> {
        if sges.len() > self.sges() as usize {
            cold_path();
            return Err(PostError::TooManySges(self.sges()));
        }
        if self.posted() == self.depth {
            cold_path();
            return Err(PostError::Full);
        }
        let slot = self.entries.next_slot() as u32;
        let entry = self.entries.push_slot();
        *entry = RecvWqe { id, list: self.sges.put_list(slot, sges) };
        Ok(())
    }

    /// The `wr_id` and the buffer of the oldest receive.
    #[inline(always)]
    pub(crate) fn oldest(&self) -> Option<(u64, Buffer<'_>)> {
        let RecvWqe { id, list } = self.entries.front()?;
        Some((*id, Buffer { pd: self.pd, list, storage: &self.sges }))
    }

    /// Removes the oldest receive, which must be there.
    #[inline(always)]
    pub(crate) fn remove_oldest(&mut self) {
        self.entries.discard(1);
    }

    /// Moves the oldest receive of this shared queue into a QP's empty one, and says whether there was any.
    #[inline]
    pub fn take(&mut self, into: &mut Self) -> bool {
        let Some(entry) = self.entries.front() else { return false };
        into.pd = self.pd;
        let is_taken = into.post(entry.id, self.sges.sges(&entry.list)).is_ok();
        self.entries.discard(is_taken.into());
        is_taken
    }

    /// Changes the depth and keeps every receive in order. Fails, and changes nothing, if they
    /// would not fit.
    pub fn resize(&mut self, depth: u32) -> Result<(), PostError> {
        let mut resized = Self::new(self.pd, depth, self.sges());
        for entry in self.entries.iter() {
            resized.post(entry.id, self.sges.sges(&entry.list))?;
        }
        *self = resized;
        Ok(())
    }

    /// Empties the queue and yields the ids that it held.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = u64> {
        std::iter::from_fn(|| Some(self.entries.pop_front()?.id))
    }
}
