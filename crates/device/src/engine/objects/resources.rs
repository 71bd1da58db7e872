//! What the queue pairs of one endpoint share.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use anyverbs_control::Counters;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::{PdId, ReceiveQueue};
use anyverbs_wire::Qpn;

use crate::engine::chaos::state::Chaos;
use crate::engine::objects::arrivals::Arrivals;
use crate::engine::objects::async_events::{EventKind, Owner};
use crate::engine::objects::common::Common;
use crate::engine::objects::cq::{Cq, Cqe, Cqs, Pushed};
use crate::engine::objects::errors::ErrorRecorder;
use crate::engine::objects::key_cache::KeyCache;
use crate::engine::objects::qps::Bindings;
use crate::engine::objects::siblings::{Directory, SiblingMessage, Siblings};
use crate::engine::objects::table::{CqId, QpId, SparseTable, SrqId};
use crate::engine::platform::Platform;
use crate::error::Error;

/// A shared receive queue.
pub struct Srq {
    queue: ReceiveQueue,
    owner: Owner,
    /// An event is due when fewer receives than this are left; 0 when disarmed.
    limit: u32,
    xrc: Option<XrcBinding>,
}

/// What makes an SRQ one for XRC.
#[derive(Clone, Copy)]
pub struct XrcBinding {
    /// The opening of the domain whose QPs may use the SRQ, and that domain's name in the fabric.
    pub pd: PdId,
    pub xrcd: Option<XrcdId>,
    /// Where the receives complete.
    pub cq: CqId,
}

impl Srq {
    pub(crate) fn new(queue: ReceiveQueue, owner: Owner, xrc: Option<XrcBinding>) -> Self {
        Self { queue, owner, limit: 0, xrc }
    }

    pub fn queue(&self) -> &ReceiveQueue {
        &self.queue
    }

    #[inline(always)]
    pub(crate) fn queue_mut(&mut self) -> &mut ReceiveQueue {
        &mut self.queue
    }

    pub fn owner(&self) -> Owner {
        self.owner
    }

    #[inline(always)]
    pub fn xrc(&self) -> Option<XrcBinding> {
        self.xrc
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    pub(crate) fn arm(&mut self, limit: u32) {
        self.limit = limit;
    }

    /// Disarms the limit if the queue has fallen below it, and says whether it has.
    #[inline(always)]
    pub(crate) fn has_reached_limit(&mut self) -> bool {
        self.queue.posted() < self.limit && std::mem::take(&mut self.limit) > 0
    }
}

/// What was found in the middle of a packet or a verb, and is acted on before the lock is released.
#[derive(Default)]
pub(crate) struct Deferred {
    any: Cell<bool>,
    /// Something that a grant rests on has changed, so all grants must be revoked.
    grants_stale: bool,
    /// The program has polled an error completion. It may end at that, and the explanation must be out by then.
    has_polled_error: bool,
    /// The events of XRC receive QPs, for their handles. `None` says that the QP has entered the error
    /// state.
    xrc_events: Vec<(Qpn, Option<EventKind>)>,
}

impl Deferred {
    /// Notes that some part has work for the end of the call.
    pub fn request(&self) {
        self.any.set(true);
    }

    pub fn revoke_grants(&mut self) {
        self.grants_stale = true;
        self.request();
    }

    #[cold]
    #[inline(never)]
    pub fn on_error_polled(&mut self) {
        self.has_polled_error = true;
        self.request();
    }

    pub fn take_polled_error(&mut self) -> bool {
        std::mem::take(&mut self.has_polled_error)
    }

    #[cold]
    pub fn on_xrc_event(&mut self, qp: Qpn, kind: Option<EventKind>) {
        self.xrc_events.push((qp, kind));
        self.request();
    }

    #[inline(always)]
    pub fn any(&self) -> bool {
        self.any.get()
    }

    pub fn take_xrc_events(&mut self) -> Vec<(Qpn, Option<EventKind>)> {
        std::mem::take(&mut self.xrc_events)
    }

    /// Ends a round of deferred work, and returns whether grants must be revoked.
    pub fn finish(&mut self) -> bool {
        self.any.set(!self.xrc_events.is_empty());
        std::mem::take(&mut self.grants_stale)
    }
}

/// Everything that a QP may touch, apart from itself and the links.
pub struct Resources {
    counters: Counters,
    common: Common,
    keys: KeyCache,
    cqs: Cqs,
    srqs: SparseTable<SrqId, Srq>,
    errors: ErrorRecorder,
    siblings: Siblings,
    deferred: Deferred,
    arrivals: Arrivals,
    /// With `--chaos`. No key is cached then, so that every access comes past it.
    chaos: Option<Box<RefCell<Chaos>>>,
}

impl Resources {
    pub(crate) fn new(
        counters: Counters,
        platform: Arc<dyn Platform>,
        common: &Common,
        directory: Arc<Directory>,
        chaos_seed: Option<u64>,
    ) -> Self {
        Self {
            chaos: chaos_seed.map(|seed| Box::new(Chaos::new(platform.clone(), seed).into())),
            errors: ErrorRecorder::new(counters.clone()),
            common: common.clone(),
            keys: KeyCache::new(common.lock().keys(), counters.endpoint),
            cqs: Cqs::new(platform, chaos_seed.is_some()),
            srqs: SparseTable::default(),
            siblings: Siblings::new(directory, counters.endpoint.index()),
            deferred: Deferred::default(),
            arrivals: Arrivals::default(),
            counters,
        }
    }

    #[inline(always)]
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline(always)]
    pub fn common(&self) -> &Common {
        &self.common
    }

    #[inline(always)]
    pub(crate) fn keys(&self) -> &KeyCache {
        &self.keys
    }

    #[inline(always)]
    pub(crate) fn keys_mut(&mut self) -> &mut KeyCache {
        &mut self.keys
    }

    #[inline(always)]
    pub fn cqs(&self) -> &Cqs {
        &self.cqs
    }

    #[inline(always)]
    pub(crate) fn cqs_mut(&mut self) -> &mut Cqs {
        &mut self.cqs
    }

    #[inline(always)]
    pub fn srqs(&self) -> &SparseTable<SrqId, Srq> {
        &self.srqs
    }

    #[inline(always)]
    pub(crate) fn srqs_mut(&mut self) -> &mut SparseTable<SrqId, Srq> {
        &mut self.srqs
    }

    #[inline(always)]
    pub fn errors(&self) -> &ErrorRecorder {
        &self.errors
    }

    #[inline(always)]
    pub(crate) fn errors_mut(&mut self) -> &mut ErrorRecorder {
        &mut self.errors
    }

    #[inline(always)]
    pub(crate) fn siblings(&self) -> &Siblings {
        &self.siblings
    }

    #[inline(always)]
    pub(crate) fn siblings_mut(&mut self) -> &mut Siblings {
        &mut self.siblings
    }

    #[inline(always)]
    pub(crate) fn deferred(&self) -> &Deferred {
        &self.deferred
    }

    #[inline(always)]
    pub(crate) fn deferred_mut(&mut self) -> &mut Deferred {
        &mut self.deferred
    }

    #[inline(always)]
    pub(crate) fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    #[inline(always)]
    pub(crate) fn arrivals_mut(&mut self) -> &mut Arrivals {
        &mut self.arrivals
    }

    /// A CQ, with the way to the endpoints whose send queue entries its completions free.
    #[inline(always)]
    pub(crate) fn cq_to_poll(
        &mut self,
        id: CqId,
    ) -> Result<(&mut Cq, &mut Siblings, &mut Deferred), Error> {
        Ok((self.cqs.get(id)?, &mut self.siblings, &mut self.deferred))
    }

    /// Caches the region with this key, if there is one.
    pub(crate) fn cache_key(&mut self, key: u32) {
        self.keys.fill(&self.common, key);
    }

    /// Caches the regions whose keys were not found during the current call.
    pub(crate) fn cache_missed_keys(&mut self) {
        self.keys.fill_misses(&self.common);
    }

    #[inline(always)]
    pub(crate) fn has_chaos(&self) -> bool {
        self.chaos.is_some()
    }

    /// [`chaos`](Self::chaos), for an access that only reads the resources.
    #[inline(always)]
    pub(crate) fn shared_chaos(&self) -> Option<&RefCell<Chaos>> {
        self.chaos.as_deref()
    }

    #[inline(always)]
    pub(crate) fn chaos(&mut self) -> Option<&mut Chaos> {
        self.chaos.as_deref_mut().map(RefCell::get_mut)
    }

    /// Adds a completion to a CQ, on whichever endpoint that is.
    pub(crate) fn complete(&mut self, cq: CqId, entry: Cqe) {
        match self.cqs.push(cq, entry) {
            Pushed::Done => {}
            Pushed::Overrun => self.deferred.request(),
            Pushed::Elsewhere => self.siblings.send_to_cq(cq, SiblingMessage::Completed(cq, entry)),
        }
    }

    /// [`complete`](Self::complete), with the delays of `--chaos`. An XRC receive QP's completions go to
    /// several CQs, and are not kept back.
    #[cold]
    pub(crate) fn complete_late(&mut self, cq: CqId, entry: &Cqe, is_xrc: bool) {
        match self.chaos().filter(|_| !is_xrc) {
            Some(chaos) => chaos.hold_completion(cq, *entry),
            None => self.complete(cq, *entry),
        }
        self.end_delays();
    }

    /// Adds to their CQs the completions that `--chaos` was to keep until `now` at most.
    pub(crate) fn release_completions(&mut self, now: Duration) {
        while let Some((cq, entry)) = self.chaos().and_then(|chaos| chaos.take_completion(now)) {
            self.complete(cq, entry);
        }
        if let Some(chaos) = &mut self.chaos {
            self.cqs.take_held_events(|owner, cq| chaos.get_mut().hold_completion_event(owner, cq));
        }
    }

    /// Ends the delays of `--chaos` that are over.
    pub(crate) fn end_delays(&mut self) {
        let Some(now) = self.chaos().map(|chaos| chaos.horizon()) else { return };
        self.release_completions(now);
        let Some(chaos) = self.chaos.as_deref_mut().map(RefCell::get_mut) else { return };
        chaos.carry_out_stores(now);
        // An event without a delay is due a moment after `now`.
        while let Some(cq) = chaos.take_completion_event(chaos.horizon()) {
            self.cqs.notify(cq);
        }
        while let Some((owner, kind)) = chaos.take_async_event(now) {
            self.common.lock().contexts().raise(owner, kind);
        }
    }

    /// Removes a QP's completions from a CQ, on whichever endpoint that is.
    pub(crate) fn purge(&mut self, cq: CqId, qp: QpId) {
        match self.cqs.get(cq) {
            Ok(cq) => cq.purge(qp),
            Err(_) => self.siblings.send_to_cq(cq, SiblingMessage::Purge(cq, qp)),
        }
    }

    #[cold]
    pub(crate) fn raise(&self, owner: Owner, kind: EventKind) {
        if !self.chaos.as_ref().is_some_and(|it| it.borrow_mut().hold_async_event(owner, kind)) {
            self.common.lock().contexts().raise(owner, kind);
        }
    }

    /// Raises an asynchronous event of a QP.
    pub(crate) fn raise_on_qp(&mut self, bindings: &Bindings, kind: EventKind) {
        match bindings.xrcd {
            Some(_) => self.deferred.on_xrc_event(bindings.number, Some(kind)),
            None => self.raise(bindings.owner, kind),
        }
    }

    /// Withdraws an object's events that the program has not taken, as the object is destroyed.
    pub(crate) fn withdraw_events(&self, owner: Owner) {
        if let Some(chaos) = &self.chaos {
            chaos.borrow_mut().withdraw_events(owner);
        }
        self.common.lock().contexts().withdraw(owner);
    }
}
