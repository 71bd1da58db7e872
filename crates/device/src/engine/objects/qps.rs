//! The queue pairs, by id and by number.

use anyverbs_control::xrcd::XrcdId;
use anyverbs_control::{Counters, EndpointId, Slot};
use anyverbs_transport::{Attributes, PdId, Qp, QpType, State};
use anyverbs_wire::Qpn;

use crate::engine::objects::async_events::Owner;
use crate::engine::objects::common::Common;
use crate::engine::objects::siblings::{SiblingMessage, Siblings};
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
        if self.receive_cq.is_some() { self.receive_cq } else { self.xrc.map(|(_, cq)| cq) }
    }
}

/// A queue pair's context: its state machine, and what the rest of the engine keeps for each QP.
#[repr(C)]
pub struct QpContext {
    /// This comes first, so the data path has one register for both addresses.
    bindings: Bindings,
    qp: Qp,
    /// For each of the schedule's lists, whether the QP is on it.
    listed: [bool; 4],
    /// The record in the statistics page that holds the QP's pending ACK.
    ack_record: Option<u8>,
    /// Whether a local peer has been told that a response waits for room in the ring.
    response_blocked: bool,
    charge: Charge,
    /// The endpoint that the peer was on when the QP was last modified, if it is RC and a ring leads
    /// straight there, or else `u16::MAX`. That takes one comparison where an `Option` would take two.
    peer_endpoint: u16,
}

impl QpContext {
    pub(crate) fn new(qp: Qp, bindings: Bindings) -> Self {
        let (listed, ack_record, response_blocked, charge) = Default::default();
        Self { qp, bindings, listed, ack_record, response_blocked, charge, peer_endpoint: u16::MAX }
    }

    #[inline(always)]
    pub fn qp(&self) -> &Qp {
        &self.qp
    }

    #[inline(always)]
    pub(crate) fn qp_mut(&mut self) -> &mut Qp {
        &mut self.qp
    }

    #[inline(always)]
    pub fn bindings(&self) -> &Bindings {
        &self.bindings
    }

    /// For the QP's host, which notes the XRC SRQ that a receive has come from.
    #[inline(always)]
    pub(super) fn split(&mut self) -> (&mut Qp, &mut Bindings) {
        (&mut self.qp, &mut self.bindings)
    }

    #[inline(always)]
    pub(crate) fn is_listed(&self, list: usize) -> bool {
        self.listed[list]
    }

    #[inline(always)]
    pub(crate) fn set_listed(&mut self, list: usize, is_listed: bool) {
        self.listed[list] = is_listed;
    }

    #[inline(always)]
    pub(crate) fn ack_record(&self) -> Option<u8> {
        self.ack_record
    }

    #[inline(always)]
    pub(crate) fn set_ack_record(&mut self, record: Option<u8>) {
        self.ack_record = record;
    }

    #[inline(always)]
    pub(crate) fn is_response_blocked(&self) -> bool {
        self.response_blocked
    }

    /// Returns what the peer had been told.
    pub(crate) fn set_response_blocked(&mut self, blocked: bool) -> bool {
        std::mem::replace(&mut self.response_blocked, blocked)
    }

    /// What the QP has taken of a budget.
    pub(crate) fn charge(&mut self) -> &mut Charge {
        &mut self.charge
    }

    /// Notes where the peer is, after the QP's attributes have changed.
    pub(crate) fn locate_peer(&mut self, counters: &Counters) {
        let Attributes { route, dest, .. } = *self.qp.attributes();
        let is_direct = route.local && route.lid.is_none() && self.qp.qp_type() == QpType::Rc;
        self.peer_endpoint = if is_direct { counters.endpoint_of(dest).into() } else { u16::MAX };
    }

    /// Whether the QP is RC, and its peer is known to be at the end of a ring to this endpoint.
    #[inline(always)]
    pub(crate) fn has_peer_on(&self, endpoint: EndpointId) -> bool {
        self.peer_endpoint == u16::from(endpoint)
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

/// The table of QPs. It also holds the proxies of other processes' XRC receive QPs, which have no
/// number here.
pub struct Qps {
    table: Table<QpId, Box<QpContext>>,
    /// For the low 16 bits of each number, one more than its QP's position in the table, or 0.
    by_number: Box<[u16; 1 << 16]>,
}

impl std::ops::Deref for Qps {
    type Target = Table<QpId, Box<QpContext>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl Qps {
    pub(crate) fn new(endpoint: EndpointId) -> Self {
        let by_number = vec![0; 1 << 16].try_into().expect("the length is the array's");
        Self { table: Table::starting_at(QpId::first_of(endpoint)), by_number }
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
        let position =
            usize::from(self.by_number[usize::from(number.get() as u16)]).wrapping_sub(1);
        self.table.at(position).map(Box::as_mut).filter(|qpc| qpc.bindings.number == number)
    }

    /// An XRC SRQ has been destroyed, so no QP completes to its CQ any more.
    pub(crate) fn forget_srq(&mut self, id: SrqId) {
        for (_, qpc) in self.table.iter_mut() {
            qpc.bindings.xrc.take_if(|&mut (last, _)| last == id);
        }
    }

    /// Frees send queue entries, as the completion that covers them leaves its CQ.
    #[inline(always)]
    pub(crate) fn free_sends(&mut self, id: QpId, count: u32, siblings: &mut Siblings) {
        if count > 0 {
            match self.find_mut(id) {
                Some(qpc) => qpc.qp.free_sends(count),
                None => siblings.send(id.endpoint_index(), SiblingMessage::Polled(id, count)),
            }
        }
    }

    /// The same, for a completion that has left its CQ some time ago.
    pub(crate) fn free_sends_late(&mut self, id: QpId, count: u32, siblings: &mut Siblings) {
        match self.find_mut(id) {
            Some(qpc) => qpc.qp.free_sends_late(count),
            None => self.free_sends(id, count, siblings),
        }
    }

    /// Adds a QP under the device's next free number.
    pub(crate) fn insert(
        &mut self,
        (common, counters): (&Common, &Counters),
        make: impl FnOnce(QpId, Qpn) -> QpContext,
    ) -> (QpId, Qpn) {
        let number = common.lock().qp_numbers().allocate(counters);
        let id = self.insert_unnumbered(|id| make(id, number));
        self.by_number[usize::from(number.get() as u16)] = id.0 as u16 + 1;
        (id, number)
    }

    /// Adds a QP that no packet finds by its number.
    pub(crate) fn insert_unnumbered(&mut self, make: impl FnOnce(QpId) -> QpContext) -> QpId {
        let qpc = make(self.table.next_id());
        self.table.insert(Box::new(qpc))
    }

    pub(crate) fn remove(&mut self, id: QpId, common: &Common) -> Result<Box<QpContext>, Error> {
        let qpc = self.table.remove(id)?;
        let position = &mut self.by_number[usize::from(qpc.bindings.number.get() as u16)];
        if *position == id.0 as u16 + 1 {
            *position = 0;
            common.lock().qp_numbers().release(qpc.bindings.number);
        }
        Ok(qpc)
    }
}
