//! The device as the transport sees it from one queue pair.

use std::mem::ManuallyDrop;
use std::ops::DerefMut;

use anyverbs_control::PreparedAck;
use anyverbs_sys::memory::{Fault, Region};
use anyverbs_transport::{
    Access, Bind, Completion, Denial, Event, Failure, Host, LocalMemory, MemoryRange, Operation,
    PdId, Qp, ReceiveQueue,
};
use anyverbs_wire::{AtomicOp, Rkey};

use crate::engine::chaos::state::WriteKind;
use crate::engine::objects::async_events::EventKind;
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::keys;
use crate::engine::objects::qps::{Bindings, QpContext};
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::{CqId, SrqId, slot_of_srq};
use crate::engine::objects::violation::AccessViolation;

pub(crate) struct QpHost<'a> {
    resources: &'a mut Resources,
    bindings: &'a mut Bindings,
    /// The record of the response to the request that is being executed, if that changes memory.
    ack: Option<PreparedAck<'a>>,
}

/// A queue pair's state machine, and the host to call it with.
#[inline(always)]
pub(crate) fn with_host<'a>(
    qpc: &'a mut QpContext,
    resources: &'a mut Resources,
) -> (&'a mut Qp, QpHost<'a>) {
    let (qp, bindings) = qpc.split();
    (qp, QpHost { resources, bindings, ack: None })
}

/// What an access does with its bytes.
enum Touch<'a> {
    Check,
    Read(&'a mut [u8]),
    Write(&'a [u8]),
    Update(AtomicOp),
}

impl Touch<'_> {
    /// Returns the old value for an update, and otherwise 0.
    #[inline(always)]
    fn apply(self, memory: &Region, offset: u64) -> Result<u64, Fault> {
        match self {
            Self::Check => Ok(0),
            Self::Read(into) => memory.read(offset, into).map(|()| 0),
            Self::Write(from) => memory.write(offset, from).map(|()| 0),
            Self::Update(AtomicOp::FetchAdd(add)) => memory.fetch_add(offset, add),
            Self::Update(AtomicOp::CompareSwap { compare, swap }) => {
                memory.compare_swap(offset, compare, swap)
            }
        }
    }
}

impl<'a> QpHost<'a> {
    /// The host for a packet whose store makes `ack` valid.
    #[inline(always)]
    pub fn committing(self, ack: Option<PreparedAck<'a>>) -> Self {
        Self { ack, ..self }
    }

    #[inline(always)]
    fn copy(&mut self) -> QpHost<'_> {
        QpHost { resources: self.resources, bindings: self.bindings, ack: self.ack }
    }

    /// Checks a range, and touches it.
    #[cold]
    #[inline(never)]
    fn access(&self, &range: &MemoryRange, touch: Touch<'_>) -> Result<u64, Denial> {
        let outcome = match self.resources.keys().find(range.key) {
            Some(mr) => match mr.resolve(range) {
                Ok((memory, offset)) => touch.apply(memory, offset).map_err(keys::denial),
                Err(denial) => Err(denial),
            },
            None => self.access_uncached(&range, touch),
        };
        outcome.map_err(|denial| self.on_denial(&range, denial))
    }

    /// The table stays locked during the access, so an invalidation on another endpoint waits for it.
    #[cold]
    fn access_uncached(&self, range: &MemoryRange, touch: Touch<'_>) -> Result<u64, Denial> {
        let common = self.resources.common().lock();
        let (memory, offset) = common.keys().resolve(*range, self.bindings.number)?;
        let Some(chaos) = self.resources.shared_chaos() else {
            self.resources.keys().on_miss(range.key);
            self.resources.deferred().request();
            return touch.apply(&memory, offset).map_err(keys::denial);
        };
        let kind = match range.access {
            Access::LOCAL_WRITE => WriteKind::Local,
            _ if common.keys().has_relaxed_ordering(range.key) => WriteKind::Relaxed,
            _ => WriteKind::Remote,
        };
        let (chaos, id) = (&mut *chaos.borrow_mut(), self.bindings.id);
        let bytes = || memory.part(offset, range.length.into());
        let outcome = match touch {
            Touch::Check => Ok(0),
            // Other processes send an XRC receive QP's responses, and its completions go to several CQs.
            touch if self.bindings.xrcd.is_some() => {
                chaos.complete_stores();
                touch.apply(&memory, offset)
            }
            Touch::Read(into) => bytes().and_then(|it| chaos.read(id, &it, into)).map(|()| 0),
            Touch::Write(from) => {
                bytes().and_then(|it| chaos.write(id, kind, &it, from)).map(|()| 0)
            }
            Touch::Update(op) => bytes()
                .and_then(|it| chaos.update(id, &it, op))
                .and_then(|old| old.map_or_else(|| Touch::Update(op).apply(&memory, offset), Ok)),
        };
        outcome.map_err(keys::denial)
    }

    #[inline(always)]
    fn commit_ack(&self) {
        if let Some(ack) = self.ack {
            ack.commit();
        }
    }

    /// A window's key is about to change, and nothing may be stored through the old one afterwards.
    fn complete_stores(&mut self) {
        if let Some(chaos) = self.resources.chaos() {
            chaos.complete_stores();
        }
    }

    #[cold]
    fn on_denial(&self, range: &MemoryRange, denial: Denial) -> Denial {
        let violation = AccessViolation::new(*range, denial, self.resources.common().lock().keys());
        self.resources.errors().on_denial(self.bindings.number, violation);
        denial
    }

    /// Adds a completion to its CQ, which is `usual_cq` if there is one.
    #[inline(always)]
    fn complete_to(&mut self, usual_cq: Option<CqId>, completion: Completion) {
        let usual_cq = usual_cq.filter(|_| completion.failure.is_none());
        match usual_cq.and_then(|cq| self.resources.cqs_mut().next_plain_slot(cq)) {
            Some(slot) => slot.set(completion, self.bindings.id, self.bindings.number),
            None => self.copy().complete_slowly(&{ completion }),
        }
    }

    #[cold]
    #[inline(never)]
    fn complete_slowly(&mut self, &completion: &Completion) {
        let entry = &Cqe::new(completion, self.bindings.id, self.bindings.number);
        if let Some(failure) = completion.failure {
            self.record_failure(failure, Some(completion));
        }
        let bindings = &self.bindings;
        let is_receive = completion.opcode.is_receive();
        match if is_receive { bindings.receives_complete_to() } else { bindings.send_cq } {
            Some(cq) if self.resources.has_chaos() => {
                self.resources.complete_late(cq, entry, bindings.xrcd.is_some())
            }
            Some(cq) => self.resources.complete(cq, *entry),
            None => {}
        }
    }

    #[cold]
    fn record_failure(&mut self, failure: Failure, completion: Option<Completion>) {
        self.resources.errors_mut().on_failure(self.bindings, failure, completion);
        self.resources.deferred().request();
    }
}

/// An access under a cached key is first tried as a plain copy. If anything at all is in its way,
/// [`access`](QpHost::access) begins anew, and finds out what.
impl Host for QpHost<'_> {
    #[inline(always)]
    fn reborrow(&mut self) -> impl DerefMut<Target: Host> {
        ManuallyDrop::new(self.copy())
    }

    #[inline(always)]
    fn check(&self, range: MemoryRange) -> Result<(), Denial> {
        if self.resources.keys().resolve(range).is_none() {
            self.access(&{ range }, Touch::Check)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn try_read(&self, range: MemoryRange, into: &mut [u8]) -> bool {
        let Some((memory, offset)) = self.resources.keys().resolve(range) else { return false };
        memory.try_read(offset, into)
    }

    #[inline(always)]
    fn read(&self, range: MemoryRange, into: &mut [u8]) -> Result<(), Denial> {
        if !self.try_read(range, into) {
            self.access(&{ range }, Touch::Read(into))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn lend(&self, range: MemoryRange) -> Option<LocalMemory<'_>> {
        let (memory, offset) = self.resources.keys().resolve(range)?;
        Some((memory, offset))
    }

    #[inline(always)]
    fn try_write(&mut self, range: MemoryRange, from: &[u8]) -> bool {
        let Some((memory, offset)) = self.resources.keys().resolve(range) else { return false };
        let is_stored = memory.try_write(offset, from);
        if is_stored {
            self.commit_ack();
        }
        is_stored
    }

    #[inline(always)]
    fn write(&mut self, range: MemoryRange, from: &[u8]) -> Result<(), Denial> {
        if !self.try_write(range, from) {
            self.copy().access(&{ range }, Touch::Write(from))?;
            self.commit_ack();
        }
        Ok(())
    }

    fn update(&mut self, range: MemoryRange, op: AtomicOp) -> Result<u64, Denial> {
        let original = self.access(&range, Touch::Update(op))?;
        if let Some(ack) = self.ack {
            ack.commit_atomic(original);
        }
        Ok(original)
    }

    fn bind(&mut self, pd: PdId, bind: &Bind) -> Result<(), Denial> {
        self.complete_stores();
        self.resources.common().lock().keys_mut().bind(pd, self.bindings.number, bind)
    }

    fn invalidate(&mut self, pd: PdId, key: Rkey) -> Result<(), Denial> {
        self.complete_stores();
        self.resources.common().lock().keys_mut().invalidate(pd, self.bindings.number, key)
    }

    fn xrc_srq_pd(&self, srq: u32) -> Option<PdId> {
        let is_ours = slot_of_srq(srq) == self.resources.counters().slot;
        let srq = self.resources.srqs().find(SrqId::from_number(srq)).filter(|_| is_ours)?;
        (self.bindings.xrcd == Some(srq.xrc()?.xrcd?)).then(|| srq.queue().pd())
    }

    fn take_from_srq(&mut self, srq: Option<u32>, into: &mut ReceiveQueue) -> bool {
        let id = srq.map(SrqId::from_number).or(self.bindings.srq);
        let Some(srq) = id.and_then(|id| self.resources.srqs_mut().find_mut(id)) else {
            return false;
        };
        if !srq.queue_mut().take(into) {
            return false;
        }
        self.bindings.xrc = id.zip(srq.xrc().map(|xrc| xrc.cq));
        if srq.has_reached_limit() {
            let owner = srq.owner();
            self.resources.raise(owner, EventKind::SrqLimit);
        }
        true
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion) {
        self.complete_to(
            self.bindings.receive_cq.filter(|_| completion.opcode.is_receive()),
            completion,
        );
    }

    #[inline(always)]
    fn complete_send(&mut self, completion: Completion) {
        self.complete_to(self.bindings.send_cq, completion);
    }

    fn failing(&mut self, operation: &Operation) {
        self.resources.errors_mut().on_failing(*operation);
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Refused(failure) => self.record_failure(failure, None),
            Event::EnteredError => self.resources.deferred_mut().revoke_grants(),
            _ => {}
        }
        let kind = match event {
            Event::Established => EventKind::Established,
            Event::Drained => EventKind::SendQueueDrained,
            Event::Refused(Failure::RequestAccess(_)) => EventKind::QpAccess,
            Event::Refused(_) => EventKind::QpInvalidRequest,
            Event::EnteredError if self.bindings.srq.is_some() => EventKind::LastReceive,
            Event::EnteredError if self.bindings.xrcd.is_some() => {
                return self.resources.deferred_mut().on_xrc_event(self.bindings.number, None);
            }
            Event::EnteredError => return,
        };
        self.resources.raise_on_qp(self.bindings, kind);
    }
}
