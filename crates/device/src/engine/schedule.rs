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
}

/// Where a QP's context notes that it is among the ready ones.
const READY: usize = 3;

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    lists: [VecDeque<QpId>; READY],
    /// QPs that have received a packet during this pass, and may have something to send.
    ready: Vec<QpId>,
}

impl Schedule {
    /// Makes room for this many queue pairs, so that the data path never allocates.
    pub fn reserve(&mut self, qps: usize) {
        self.lists.iter_mut().for_each(|list| list.reserve(qps.saturating_sub(list.len())));
        self.ready.reserve(qps);
    }

    #[inline(always)]
    pub fn len(&self, list: List) -> usize {
        self.lists[list as usize].len()
    }

    /// Adds a queue pair, unless it is on the list already.
    #[inline(always)]
    pub fn add(&mut self, list: List, qpc: &mut QpContext) {
        if !qpc.is_listed(list as usize) {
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

    /// Adds a queue pair to the ready ones, unless it is among them already.
    #[inline(always)]
    pub fn add_ready(&mut self, qpc: &mut QpContext) {
        if !qpc.is_listed(READY) {
            qpc.set_listed(READY, true);
            self.ready.push(qpc.bindings().id);
        }
    }

    /// Takes the ready queue pairs, for a caller that counts `position` up from 0 until there is none.
    #[inline(always)]
    pub fn take_ready<'a>(
        &mut self,
        position: usize,
        qps: &'a mut Qps,
    ) -> Option<&'a mut QpContext> {
        let Some(qpc) = self.ready.get(position).and_then(|&id| qps.find_mut(id)) else {
            self.ready.clear();
            return None;
        };
        qpc.set_listed(READY, false);
        Some(qpc)
    }

    /// Takes a queue pair off every list.
    pub fn forget(&mut self, qpc: &QpContext) {
        self.ready.retain(|&id| id != qpc.bindings().id);
        for (_, list) in self.lists.iter_mut().enumerate().filter(|&(at, _)| qpc.is_listed(at)) {
            list.retain(|&id| id != qpc.bindings().id);
        }
    }
}
