//! The queue pairs, by id and by number.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_control::xrcd::XrcdId;
use anyverbs_control::{Counters, Slot};
use anyverbs_sys::stats_page::StatsPage;
use anyverbs_transport::{Attributes, PdId, Qp, Route, State};
use anyverbs_wire::Qpn;

use crate::engine::objects::async_events::Owner;
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::table::{CqId, QpId, SrqId, Table};
use crate::engine::policy::budget::Charge;
use crate::error::Error;

/// The objects that a queue pair is bound to.
#[derive(Clone, Copy)]
pub struct Bindings {
    pub id: QpId,
    pub number: Qpn,
    pub owner: Owner,
    pub pd: PdId,
    pub send_cq: Option<CqId>,
    pub receive_cq: Option<CqId>,
    pub srq: Option<SrqId>,
    /// The XRC SRQ that the QP last took a receive from, and that SRQ's CQ.
    pub xrc: Option<(SrqId, CqId)>,
    /// The domain of an XRC receive QP, which has handles in place of an owner.
    pub xrcd: Option<XrcdId>,
}

impl Bindings {
    #[inline(always)]
    pub fn receives_complete_to(&self) -> Option<CqId> {
        self.receive_cq.or(self.xrc.map(|(_, cq)| cq))
    }
}

/// A queue pair's context: its state machine, and what the rest of the engine keeps for each QP.
pub struct QpContext {
    pub qp: Qp,
    pub bindings: Bindings,
    /// For each of the schedule's lists, whether the QP is on it.
    pub(crate) listed: [bool; 4],
    /// The record in the statistics page that holds the QP's pending ACK.
    pub(crate) ack_record: Option<u8>,
    /// Whether a local peer has been told that a response waits for room in the ring.
    pub(crate) response_blocked: bool,
    pub(crate) charge: Charge,
}

impl QpContext {
    pub(crate) fn new(qp: Qp, bindings: Bindings) -> Self {
        let (listed, ack_record, response_blocked, charge) = Default::default();
        Self { qp, bindings, listed, ack_record, response_blocked, charge }
    }

    /// The process of the connected peer, if packets reach that through shared memory.
    #[inline(always)]
    pub fn local_peer(&self) -> Option<Slot> {
        let attributes = self.qp.attributes();
        attributes.route.local.then(|| Slot::of(attributes.dest))
    }
}

/// A queue pair at one moment.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct QpReport {
    /// The QP's state.
    pub state: State,
    /// The QP's attributes.
    pub attributes: Attributes,
    /// Whether the QP is in SQD with requests still under way.
    pub draining: bool,
}

impl QpReport {
    pub(crate) fn of(qp: &Qp) -> Self {
        Self { state: qp.state(), attributes: qp.query(), draining: qp.is_draining() }
    }
}

/// The QP numbers that a process has given out so far, by their low 16 bits. The statistics page has
/// them for every process.
#[derive(Clone, Copy)]
pub(crate) struct QpNumbers {
    first: u16,
    count: u32,
}

impl QpNumbers {
    /// Whether `route` stays within this fabric, and no process here has given out the number `qp`.
    /// Numbers start at random, so another fabric's or host's is seldom one of ours.
    #[inline]
    pub fn is_foreign(stats_page: &StatsPage, route: &Route, qp: Qpn) -> bool {
        let slot = Slot::of(qp);
        let word = stats_page.qp_numbers(slot.0).load(Relaxed);
        let given_out = Self { first: word as u16, count: (word >> 16) as u32 };
        (route.local || route.dest == route.source)
            && slot != Slot::DAEMON
            && qp != Qpn::MULTICAST
            && given_out.offset(qp.get() as u16) >= given_out.count
    }

    fn publish(self, Counters { stats_page, slot }: &Counters) {
        let word = u64::from(self.count) << 16 | u64::from(self.first);
        stats_page.qp_numbers(slot.0).store(word, Relaxed);
    }

    #[inline]
    fn offset(self, index: u16) -> u32 {
        index.wrapping_sub(self.first).into()
    }
}

/// The table of QPs. It also holds the proxies of other processes' XRC receive QPs, which have no
/// number here.
pub struct Qps {
    table: Table<QpId, Box<QpContext>>,
    counters: Counters,
    given_out: QpNumbers,
    /// For the low 16 bits of each number, one more than its QP's id, or 0.
    by_number: Box<[u16; 1 << 16]>,
    /// Numbers are taken in turn from a random start, so that they are not soon used again.
    cursor: u16,
}

impl std::ops::Deref for Qps {
    type Target = Table<QpId, Box<QpContext>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl Qps {
    pub(crate) fn new(counters: Counters, first: u16) -> Self {
        let given_out = QpNumbers { first, count: 0 };
        given_out.publish(&counters);
        let by_number = vec![0; 1 << 16].try_into().expect("the length is the array's");
        Self { table: Table::default(), counters, given_out, by_number, cursor: first }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, id: QpId) -> Result<&mut QpContext, Error> {
        self.table.get(id).map(Box::as_mut)
    }

    #[inline(always)]
    pub(crate) fn find_mut(&mut self, id: QpId) -> Option<&mut QpContext> {
        self.table.find_mut(id).map(Box::as_mut)
    }

    #[inline(always)]
    pub(crate) fn by_qpn(&mut self, number: Qpn) -> Option<&mut QpContext> {
        let id = u32::from(self.by_number[usize::from(number.get() as u16)]).wrapping_sub(1);
        self.find_mut(QpId(id)).filter(|qpc| qpc.bindings.number == number)
    }

    /// Frees the send queue entries that a completion covers, as it leaves its CQ.
    #[inline(always)]
    pub(crate) fn free_sends(&mut self, entry: &Cqe) {
        if entry.completion.frees > 0
            && let Some(qpc) = self.find_mut(entry.qp)
        {
            qpc.qp.free_sends(entry.completion.frees);
        }
    }

    /// Adds a QP under the next free number.
    pub(crate) fn insert(&mut self, make: impl FnOnce(QpId, Qpn) -> QpContext) -> QpId {
        // The limit on QPs is below 2^16, so there is a free number.
        while self.by_number[usize::from(self.cursor)] != 0 {
            self.cursor = self.cursor.wrapping_add(1);
        }
        let number = self.counters.slot.qp(self.cursor);
        let id = self.insert_unnumbered(|id| make(id, number));
        self.given_out.count = self.given_out.count.max(self.given_out.offset(self.cursor) + 1);
        self.given_out.publish(&self.counters);
        self.by_number[usize::from(self.cursor)] = id.0 as u16 + 1;
        self.cursor = self.cursor.wrapping_add(1);
        id
    }

    /// Adds a QP that no packet finds by its number.
    pub(crate) fn insert_unnumbered(&mut self, make: impl FnOnce(QpId) -> QpContext) -> QpId {
        let qpc = make(self.table.next_id());
        self.table.insert(Box::new(qpc))
    }

    pub(crate) fn remove(&mut self, id: QpId) -> Result<Box<QpContext>, Error> {
        let qpc = self.table.remove(id)?;
        if Slot::of(qpc.bindings.number) == self.counters.slot {
            self.by_number[usize::from(qpc.bindings.number.get() as u16)] = 0;
        }
        Ok(qpc)
    }
}
