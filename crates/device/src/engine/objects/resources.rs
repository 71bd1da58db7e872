//! The objects that queue pairs share.

use std::sync::Arc;

use anyverbs_control::Counters;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::{PdId, ReceiveQueue};
use anyverbs_wire::Qpn;

use crate::engine::objects::async_events::{Contexts, EventKind, Owner};
use crate::engine::objects::cq::Cqs;
use crate::engine::objects::errors::ErrorRecorder;
use crate::engine::objects::keys::Keys;
use crate::engine::objects::qps::Bindings;
use crate::engine::objects::table::{ContextId, CqId, SrqId, Table, Users};
use crate::engine::platform::Platform;
use crate::error::Error;

/// A protection domain, or one opening of an XRC domain.
pub struct Pd {
    pub context: ContextId,
    pub users: Users,
    /// This PD's share of [`Resources::handles`].
    pub handles: usize,
    /// What an XRC domain is called in the fabric.
    pub xrcd: Option<XrcdId>,
}

/// A shared receive queue.
pub struct Srq {
    pub queue: ReceiveQueue,
    pub owner: Owner,
    /// An event is due when fewer receives than this are left; 0 when disarmed.
    pub limit: u32,
    /// For XRC, the domain whose QPs may use the SRQ, and the CQ of its receives.
    pub xrc: Option<(PdId, CqId)>,
    pub users: Users,
}

/// What was found in the middle of a packet or a verb, and is acted on before the lock is released.
#[derive(Default)]
pub(crate) struct Deferred {
    any: bool,
    /// Something that a grant rests on has changed, so all grants must be revoked.
    grants_stale: bool,
    /// The events of XRC receive QPs, for their handles. `None` says that the QP has entered the error
    /// state.
    xrc_events: Vec<(Qpn, Option<EventKind>)>,
}

impl Deferred {
    /// Notes that some part has work for the end of the call.
    pub fn request(&mut self) {
        self.any = true;
    }

    pub fn revoke_grants(&mut self) {
        (self.any, self.grants_stale) = (true, true);
    }

    #[cold]
    pub fn on_xrc_event(&mut self, qp: Qpn, kind: Option<EventKind>) {
        self.xrc_events.push((qp, kind));
        self.any = true;
    }

    #[inline(always)]
    pub fn any(&self) -> bool {
        self.any
    }

    pub fn take_xrc_events(&mut self) -> Vec<(Qpn, Option<EventKind>)> {
        std::mem::take(&mut self.xrc_events)
    }

    /// Ends a round of deferred work, and returns whether grants must be revoked.
    pub fn finish(&mut self) -> bool {
        self.any = !self.xrc_events.is_empty();
        std::mem::take(&mut self.grants_stale)
    }
}

/// Everything that a QP may touch, apart from itself and the links.
pub struct Resources {
    pub counters: Counters,
    pub contexts: Contexts,
    pub pds: Table<PdId, Pd>,
    pub keys: Keys,
    pub cqs: Cqs,
    pub srqs: Table<SrqId, Srq>,
    /// The count of address handles and parent domains, which callers keep themselves.
    pub handles: usize,
    pub errors: ErrorRecorder,
    pub(crate) deferred: Deferred,
}

/// The objects that a QP or an SRQ keeps from being destroyed.
#[derive(Clone, Copy)]
pub(crate) struct Dependencies {
    pub pds: [Option<PdId>; 2],
    pub cqs: [Option<CqId>; 2],
    pub srq: Option<SrqId>,
}

impl Resources {
    pub(crate) fn new(counters: Counters, platform: Arc<dyn Platform>, seed: u64) -> Self {
        Self {
            errors: ErrorRecorder::new(counters.clone()),
            counters,
            contexts: Contexts::default(),
            pds: Table::default(),
            keys: Keys::new(seed),
            cqs: Cqs::new(platform),
            srqs: Table::default(),
            handles: 0,
            deferred: Deferred::default(),
        }
    }

    /// The fabric's name for an XRC domain.
    pub fn xrcd(&self, pd: PdId) -> Option<XrcdId> {
        self.pds.find(pd)?.xrcd
    }

    /// Counts one more user of each object, or of none if any does not exist.
    pub(crate) fn acquire(&mut self, objects: Dependencies) -> Result<(), Error> {
        self.visit(objects, |_| {})?;
        self.visit(objects, Users::add)
    }

    pub(crate) fn release(&mut self, objects: Dependencies) -> Result<(), Error> {
        self.visit(objects, Users::remove)
    }

    fn visit(&mut self, objects: Dependencies, visit: impl Fn(&mut Users)) -> Result<(), Error> {
        for id in objects.pds.into_iter().flatten() {
            visit(&mut self.pds.get(id)?.users);
        }
        for id in objects.cqs.into_iter().flatten() {
            visit(self.cqs.get(id)?.users_mut());
        }
        if let Some(id) = objects.srq {
            visit(&mut self.srqs.get(id)?.users);
        }
        Ok(())
    }

    /// Raises an asynchronous event of a QP.
    pub(crate) fn raise_on_qp(&mut self, bindings: &Bindings, kind: EventKind) {
        match bindings.xrcd {
            Some(_) => self.deferred.on_xrc_event(bindings.number, Some(kind)),
            None => self.contexts.raise(bindings.owner, kind),
        }
    }
}
