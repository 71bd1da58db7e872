//! Which queue pairs need the engine, so that no pass has to look at all of them.

use std::collections::VecDeque;

use crate::objects::{QpContext, QpId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum List {
    /// It has taken in a packet, and may have something to send.
    Ready,
    /// It owes an ACK, which waits a moment for a reply to travel with.
    AckPending,
    /// It has something to send at the next pass, mostly because its link had no room.
    Blocked,
    /// Its timer runs.
    Timed,
}

/// The lists that one queue pair is on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lists([bool; 4]);

#[derive(Debug, Default)]
pub(crate) struct Schedule([VecDeque<QpId>; 4]);

impl Schedule {
    /// Makes room for this many queue pairs, so that the data path never allocates.
    pub fn reserve(&mut self, qps: usize) {
        self.0.iter_mut().for_each(|list| list.reserve(qps.saturating_sub(list.len())));
    }

    #[inline(always)]
    pub fn len(&self, list: List) -> usize {
        self.0[list as usize].len()
    }

    /// Adds a queue pair that is not on the list yet, and says whether it did.
    #[inline(always)]
    pub fn add(&mut self, list: List, qpc: &mut QpContext) -> bool {
        let new = !std::mem::replace(&mut qpc.lists.0[list as usize], true);
        if new {
            self.0[list as usize].push_back(qpc.bindings.id);
        }
        new
    }

    /// Takes the first queue pair off a list. `find` turns its id into it.
    #[inline(always)]
    pub fn take<'a>(
        &mut self,
        list: List,
        find: impl FnOnce(QpId) -> Option<&'a mut Box<QpContext>>,
    ) -> Option<&'a mut QpContext> {
        let qpc = find(self.0[list as usize].pop_front()?)?;
        qpc.lists.0[list as usize] = false;
        Some(qpc)
    }

    /// Takes a queue pair off every list.
    pub fn forget(&mut self, qpc: &QpContext) {
        for (list, _) in self.0.iter_mut().zip(qpc.lists.0).filter(|&(_, listed)| listed) {
            list.retain(|&id| id != qpc.bindings.id);
        }
    }
}
