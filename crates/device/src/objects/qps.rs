//! The queue pairs, by id and by number.

use anyverbs_control::Slot;
use anyverbs_transport::Qp;
use anyverbs_wire::Qpn;

use super::groups::Groups;
use super::{Entry, QpHost, QpId, Resources, Table, Ties};
use crate::Error;
use crate::probe::Stall;
use crate::schedule::Lists;

/// A queue pair with its place in the device.
pub(crate) struct Queued {
    pub qp: Qp,
    pub ties: Ties,
    /// The schedule's lists that it is on.
    pub lists: Lists,
    pub stall: Stall,
    /// Which of the board's records has the ACK that it owes.
    pub ack_record: Option<u8>,
}

impl Queued {
    pub fn new(qp: Qp, ties: Ties) -> Self {
        Self { qp, ties, lists: Lists::default(), stall: Stall::default(), ack_record: None }
    }

    #[inline(always)]
    pub fn with<'a>(&'a mut self, resources: &'a mut Resources) -> (&'a mut Qp, QpHost<'a>) {
        (&mut self.qp, QpHost { resources, ties: &mut self.ties })
    }
}

pub(crate) struct Qps {
    pub table: Table<QpId, Box<Queued>>,
    pub groups: Groups,
    slot: Slot,
    /// For the low 16 bits of each number, one more than its QP's id, or 0.
    by_number: Vec<u16>,
    /// Numbers are taken in turn from a random start, so that they are not soon used again.
    cursor: u16,
}

impl Qps {
    pub fn new(slot: Slot) -> Self {
        Self {
            table: Table::default(),
            groups: Groups::default(),
            slot,
            by_number: vec![0; 1 << 16],
            cursor: anyverbs_sys::random() as u16,
        }
    }

    #[inline(always)]
    pub fn numbered(&mut self, number: Qpn) -> Option<&mut Queued> {
        let id = self.by_number[usize::from(number.get() as u16)].checked_sub(1)?;
        self.table
            .find_mut(QpId(id.into()))
            .map(Box::as_mut)
            .filter(|queued| queued.ties.number == number)
    }

    /// Frees the send queue entries that a completion covers, as it leaves its queue.
    #[inline(always)]
    pub fn free_sends(&mut self, entry: &Entry) {
        if entry.completion.frees > 0
            && let Some(queued) = self.table.find_mut(entry.qp)
        {
            queued.qp.free_sends(entry.completion.frees);
        }
    }

    pub fn insert(&mut self, make: impl FnOnce(QpId, Qpn) -> Queued) -> Result<&mut Queued, Error> {
        let id = self.table.next_id();
        // The limit on QPs is below 2^16, so there is a free number.
        while self.by_number[usize::from(self.cursor)] != 0 {
            self.cursor = self.cursor.wrapping_add(1);
        }
        self.table.insert(Box::new(make(id, self.slot.qp(self.cursor))));
        self.by_number[usize::from(self.cursor)] = id.0 as u16 + 1;
        self.cursor = self.cursor.wrapping_add(1);
        self.table.get(id).map(Box::as_mut)
    }

    pub fn remove(&mut self, id: QpId) -> Result<Box<Queued>, Error> {
        let queued = self.table.remove(id)?;
        self.by_number[usize::from(queued.ties.number.get() as u16)] = 0;
        Ok(queued)
    }
}
