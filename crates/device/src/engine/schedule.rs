//! Which queue pairs need the engine, so that no pass has to look at all of them.

use std::collections::VecDeque;

use crate::engine::objects::qps::{QpContext, Qps};
use crate::engine::objects::table::QpId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum List {
    /// QPs whose ACK is delayed for a moment, so that it can travel with a reply.
    AckPending,
    /// QPs with something to send at the next pass, mostly because their link had no room.
    Blocked,
    /// QPs whose timer runs.
    Timed,
    /// QPs that have received a packet during this pass, and may have something to send.
    Ready,
}

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    lists: [VecDeque<QpId>; 4],
}

impl Schedule {
    /// Makes room for this many queue pairs, so that the data path never allocates.
    pub fn reserve(&mut self, qps: usize) {
        self.lists.iter_mut().for_each(|list| list.reserve(qps.saturating_sub(list.len())));
    }

    #[inline(always)]
    pub fn len(&self, list: List) -> usize {
        self.lists[list as usize].len()
    }

    /// Adds a queue pair, unless it is on the list already.
    #[inline(always)]
    pub fn add(&mut self, list: List, qpc: &mut QpContext) {
        if !Self::has(list, qpc) {
            qpc.set_listed(list as usize, true);
            self.lists[list as usize].push_back(qpc.bindings().id);
        }
    }

    /// Takes the first queue pair off a list.
    #[inline(always)]
    pub fn take<'a>(&mut self, list: List, qps: &'a mut Qps) -> Option<&'a mut QpContext> {
        let qpc = qps.find_mut(self.lists[list as usize].pop_front()?)?;
        qpc.set_listed(list as usize, false);
        Some(qpc)
    }

    /// Whether a queue pair is on a list.
    #[inline(always)]
    pub fn has(list: List, qpc: &QpContext) -> bool {
        qpc.is_listed(list as usize)
    }

    /// Takes a queue pair off every list.
    pub fn forget(&mut self, qpc: &QpContext) {
        for (_, list) in self.lists.iter_mut().enumerate().filter(|&(at, _)| qpc.is_listed(at)) {
            list.retain(|&id| id != qpc.bindings().id);
        }
    }
}
