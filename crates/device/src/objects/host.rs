//! The device as the transport sees it from one queue pair.

use anyverbs_control::Slot;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_sys::memory::{Fault, Region};
use anyverbs_transport::{
    Bind, Completion, Denial, Event, Failure, Host, MemoryRange, Operation, PdId, Receive,
};
use anyverbs_wire::{AtomicOp, Qpn, Rkey};

use super::keys::denial;
use super::{CqId, EventKind, Owner, QpId, Resources, SrqId};
use crate::xrc::slot_of_srq;

/// The objects that a queue pair is tied to.
#[derive(Clone, Copy)]
pub(crate) struct Bindings {
    pub id: QpId,
    pub number: Qpn,
    pub owner: Owner,
    pub pd: PdId,
    pub send_cq: Option<CqId>,
    pub receive_cq: Option<CqId>,
    pub srq: Option<SrqId>,
    /// The XRC queue that it last took a receive from, and where that one completes.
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

pub(crate) struct QpHost<'a> {
    pub resources: &'a mut Resources,
    pub bindings: &'a mut Bindings,
}

impl QpHost<'_> {
    /// Checks a place and lets `touch` have its memory, at an offset.
    #[inline(always)]
    fn access<T>(
        &self,
        range: MemoryRange,
        touch: impl FnOnce(&Region, u64) -> Result<T, Fault>,
    ) -> Result<T, Denial> {
        let (resources, qp) = (&*self.resources, self.bindings.number);
        match resources.keys.resolve(range, qp) {
            Ok((memory, offset)) => touch(memory, offset).map_err(denial),
            Err(denial) => Err(denial),
        }
        .map_err(|denial| resources.witness.on_denial(qp, range, denial))
    }
}

impl Host for QpHost<'_> {
    #[inline(always)]
    fn check(&self, range: MemoryRange) -> Result<(), Denial> {
        self.access(range, |_, _| Ok(()))
    }

    #[inline(always)]
    fn read(&self, range: MemoryRange, into: &mut [u8]) -> Result<(), Denial> {
        self.access(
            range,
            #[inline(always)]
            |memory, offset| memory.read(offset, into),
        )
    }

    #[inline(always)]
    fn locate(&self, range: MemoryRange) -> Option<usize> {
        let (memory, offset) = self.resources.keys.resolve(range, self.bindings.number).ok()?;
        memory.locate(offset, range.length as usize)
    }

    #[inline(always)]
    fn write(&mut self, range: MemoryRange, from: &[u8]) -> Result<(), Denial> {
        self.access(
            range,
            #[inline(always)]
            |memory, offset| memory.write(offset, from),
        )
    }

    fn update(&mut self, range: MemoryRange, op: AtomicOp) -> Result<u64, Denial> {
        self.access(range, |memory, offset| match op {
            AtomicOp::FetchAdd(add) => memory.fetch_add(offset, add),
            AtomicOp::CompareSwap { compare, swap } => memory.compare_swap(offset, compare, swap),
        })
    }

    fn bind(&mut self, pd: PdId, bind: &Bind) -> Result<(), Denial> {
        self.resources.grants_stale = true;
        self.resources.keys.bind(pd, self.bindings.number, bind)
    }

    fn invalidate(&mut self, pd: PdId, key: Rkey) -> Result<(), Denial> {
        self.resources.grants_stale = true;
        self.resources.keys.invalidate(pd, self.bindings.number, key)
    }

    fn xrc_srq_pd(&self, srq: u32) -> Option<PdId> {
        let is_ours = slot_of_srq(srq) == self.resources.witness.counters.slot;
        let srq = self.resources.srqs.find(SrqId::from_number(srq)).filter(|_| is_ours)?;
        let xrcd = self.resources.xrc.id_of(srq.xrc?.0)?;
        (self.bindings.xrcd == Some(xrcd)).then(|| srq.queue.pd())
    }

    fn take_from_srq(&mut self, srq: Option<u32>, into: &mut Receive) -> bool {
        let id = srq.map(SrqId::from_number).or(self.bindings.srq);
        let Some(srq) = id.and_then(|id| self.resources.srqs.find_mut(id)) else { return false };
        if !srq.queue.take(into) {
            return false;
        }
        self.bindings.xrc = id.zip(srq.xrc.map(|(_, cq)| cq));
        if srq.queue.posted() < srq.limit {
            srq.limit = 0;
            srq.owner.raise(&self.resources.contexts, EventKind::SrqLimit);
        }
        true
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion) {
        let bindings = &self.bindings;
        if let Some(failure) = completion.failure {
            self.resources.on_failure(bindings, failure, Some(completion));
        }
        let cq = if completion.opcode.is_receive() {
            bindings.receives_complete_to()
        } else {
            bindings.send_cq
        };
        if let Some(cq) = cq {
            self.resources.complete(cq, bindings.id, bindings.number, completion);
        }
    }

    fn failing(&mut self, operation: &Operation) {
        self.resources.witness.failing = Some(*operation);
    }

    fn event(&mut self, event: Event) {
        if let Event::Refused(failure) = event {
            self.resources.on_failure(self.bindings, failure, None);
        }
        self.resources.grants_stale |= event == Event::EnteredError;
        let kind = match event {
            Event::Established => EventKind::Established,
            Event::Drained => EventKind::SendQueueDrained,
            Event::Refused(Failure::RequestAccess(_)) => EventKind::QpAccess,
            Event::Refused(_) => EventKind::QpInvalidRequest,
            Event::EnteredError if self.bindings.srq.is_some() => EventKind::LastReceive,
            Event::EnteredError if self.bindings.xrcd.is_some() => {
                return self.resources.on_xrc_event(self.bindings.number, None);
            }
            Event::EnteredError => return,
        };
        self.resources.raise_on_qp(self.bindings, kind);
    }
}

impl Resources {
    pub fn raise_on_qp(&mut self, bindings: &Bindings, kind: EventKind) {
        match bindings.xrcd {
            Some(_) => self.on_xrc_event(bindings.number, Some(kind)),
            None => bindings.owner.raise(&self.contexts, kind),
        }
    }
}

impl SrqId {
    /// The number by which XRC requests name it. Like a QP's, it has its process in the top byte.
    pub(crate) fn number(self, slot: Slot) -> u32 {
        slot.qp(self.0 as u16 + 1).get()
    }

    fn from_number(number: u32) -> Self {
        Self(u32::from(number as u16).wrapping_sub(1))
    }
}
