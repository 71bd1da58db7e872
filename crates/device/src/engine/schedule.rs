//! Which queue pairs need the engine, so that no pass has to look at all of them.

use std::collections::VecDeque;

use crate::engine::objects::qps::{QpContext, Qps};
use crate::engine::objects::table::QpId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum List {
    /// QPs that have received a packet, and may have something to send.
    Ready,
    /// QPs whose ACK is delayed for a moment, so that it can travel with a reply.
    AckPending,
    /// QPs with something to send at the next pass, mostly because their link had no room.
    Blocked,
    /// QPs whose timer runs.
    Timed,
}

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

    /// Adds a queue pair, unless it is on the list already.
    #[inline(always)]
    pub fn add(&mut self, list: List, qpc: &mut QpContext) {
        if !qpc.listed[list as usize] {
            qpc.listed[list as usize] = true;
            self.0[list as usize].push_back(qpc.bindings.id);
        }
    }

    /// Takes the first queue pair off a list.
    #[inline(always)]
    pub fn take<'a>(&mut self, list: List, qps: &'a mut Qps) -> Option<&'a mut QpContext> {
        let qpc = qps.find_mut(self.0[list as usize].pop_front()?)?;
        qpc.listed[list as usize] = false;
        Some(qpc)
    }

    /// Takes a queue pair off every list.
    pub fn forget(&mut self, qpc: &QpContext) {
        for (list, _) in self.0.iter_mut().zip(qpc.listed).filter(|&(_, listed)| listed) {
            list.retain(|&id| id != qpc.bindings.id);
        }
    }
}
