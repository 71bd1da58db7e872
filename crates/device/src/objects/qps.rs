//! The queue pairs, by id and by number.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_control::{Counters, Slot};
use anyverbs_sys::stats_page::StatsPage;
use anyverbs_transport::Qp;
use anyverbs_wire::Qpn;

use super::groups::Groups;
use super::{Bindings, Cqe, QpHost, QpId, Resources, Table};
use crate::Error;
use crate::probe::Stall;
use crate::schedule::Lists;

/// A queue pair with its place in the device.
pub(crate) struct QpContext {
    pub qp: Qp,
    pub bindings: Bindings,
    /// The schedule's lists that it is on.
    pub lists: Lists,
    pub stall: Stall,
    /// Which of the board's records has the ACK that it owes.
    pub ack_record: Option<u8>,
}

impl QpContext {
    pub fn new(qp: Qp, bindings: Bindings) -> Self {
        Self { qp, bindings, lists: Lists::default(), stall: Stall::default(), ack_record: None }
    }

    #[inline(always)]
    pub fn split<'a>(&'a mut self, resources: &'a mut Resources) -> (&'a mut Qp, QpHost<'a>) {
        (&mut self.qp, QpHost { resources, bindings: &mut self.bindings })
    }
}

/// The QP numbers that a process has given out so far, by their low 16 bits. The board has them
/// for every process.
#[derive(Clone, Copy)]
pub(crate) struct QpNumbers {
    first: u16,
    count: u32,
}

impl QpNumbers {
    #[inline]
    pub fn of(stats_page: &StatsPage, slot: Slot) -> Self {
        let word = stats_page.qp_numbers(slot.0).load(Relaxed);
        Self { first: word as u16, count: (word >> 16) as u32 }
    }

    fn publish(self, Counters { stats_page, slot }: &Counters) {
        let word = u64::from(self.count) << 16 | u64::from(self.first);
        stats_page.qp_numbers(slot.0).store(word, Relaxed);
    }

    #[inline]
    fn offset(self, index: u16) -> u32 {
        index.wrapping_sub(self.first).into()
    }

    #[inline]
    pub fn contains(self, qp: Qpn) -> bool {
        self.offset(qp.get() as u16) < self.count
    }
}

pub(crate) struct Qps {
    pub table: Table<QpId, Box<QpContext>>,
    pub groups: Groups,
    counters: Counters,
    given_out: QpNumbers,
    /// For the low 16 bits of each number, one more than its QP's id, or 0.
    by_number: Vec<u16>,
    /// Numbers are taken in turn from a random start, so that they are not soon used again.
    cursor: u16,
}

impl Qps {
    pub fn new(counters: Counters) -> Self {
        let given_out = QpNumbers { first: anyverbs_sys::random() as u16, count: 0 };
        given_out.publish(&counters);
        Self {
            table: Table::default(),
            groups: Groups::default(),
            counters,
            given_out,
            by_number: vec![0; 1 << 16],
            cursor: given_out.first,
        }
    }

    #[inline(always)]
    pub fn by_qpn(&mut self, number: Qpn) -> Option<&mut QpContext> {
        let id = self.by_number[usize::from(number.get() as u16)].checked_sub(1)?;
        self.table
            .find_mut(QpId(id.into()))
            .map(Box::as_mut)
            .filter(|qpc| qpc.bindings.number == number)
    }

    /// Frees the send queue entries that a completion covers, as it leaves its queue.
    #[inline(always)]
    pub fn free_sends(&mut self, entry: &Cqe) {
        if entry.completion.frees > 0
            && let Some(qpc) = self.table.find_mut(entry.qp)
        {
            qpc.qp.free_sends(entry.completion.frees);
        }
    }

    pub fn insert(
        &mut self,
        make: impl FnOnce(QpId, Qpn) -> QpContext,
    ) -> Result<&mut QpContext, Error> {
        let id = self.table.next_id();
        // The limit on QPs is below 2^16, so there is a free number.
        while self.by_number[usize::from(self.cursor)] != 0 {
            self.cursor = self.cursor.wrapping_add(1);
        }
        self.table.insert(Box::new(make(id, self.counters.slot.qp(self.cursor))));
        self.given_out.count = self.given_out.count.max(self.given_out.offset(self.cursor) + 1);
        self.given_out.publish(&self.counters);
        self.by_number[usize::from(self.cursor)] = id.0 as u16 + 1;
        self.cursor = self.cursor.wrapping_add(1);
        self.table.get(id).map(Box::as_mut)
    }

    pub fn remove(&mut self, id: QpId) -> Result<Box<QpContext>, Error> {
        let qpc = self.table.remove(id)?;
        self.by_number[usize::from(qpc.bindings.number.get() as u16)] = 0;
        Ok(qpc)
    }
}
