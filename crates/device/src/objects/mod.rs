//! The verbs objects of a process.

mod cq;
mod events;
mod groups;
mod host;
mod keys;
mod qps;
mod table;

use anyverbs_control::Counters;
use anyverbs_transport::{PdId, ReceiveQueue};

use crate::DebugOptions;
use crate::pending_acks::PendingAcks;
use crate::probe::{Probe, Witness};
use crate::xrc::Xrc;
pub(crate) use cq::{Arming, Cq};
pub use cq::{CompChannel, Cqe};
pub use events::{AsyncEvent, EventKind, Owner};
pub(crate) use events::{Context, Contexts};
pub(crate) use host::{Bindings, QpHost};
pub(crate) use keys::Keys;
pub use keys::MwType;
pub(crate) use qps::{QpContext, QpNumbers, Qps};
pub use table::{ContextId, CqId, QpId, SrqId};
pub(crate) use table::{Table, Users};

/// A protection domain, or one opening of an XRC domain.
pub(crate) struct Pd {
    pub context: ContextId,
    pub users: Users,
    /// Its share of [`Resources::kept_by_callers`].
    pub handles: usize,
}

/// A shared receive queue.
pub(crate) struct Srq {
    pub queue: ReceiveQueue,
    pub owner: Owner,
    /// An event is due when fewer receives than this are left; 0 when disarmed.
    pub limit: u32,
    /// For XRC, the domain whose QPs may use it, and where its completions go.
    pub xrc: Option<(PdId, CqId)>,
    pub users: Users,
}

/// All that queue pairs share.
pub(crate) struct Resources {
    pub witness: Witness,
    pub probe: Option<Box<Probe>>,
    /// There is an overflow to act on, a mishap to explain or work for XRC, before the lock is released.
    pub has_deferred_work: bool,
    pub contexts: Contexts,
    pub pds: Table<PdId, Pd>,
    pub keys: Keys,
    pub cqs: Table<CqId, Cq>,
    pub srqs: Table<SrqId, Srq>,
    pub xrc: Xrc,
    pub pending_acks: PendingAcks,
    /// Address handles and parent domains, of which the device has only this count.
    pub handles: usize,
    /// Something that a grant rests on has changed, and the lock must not be released before
    /// all grants are revoked.
    pub grants_stale: bool,
    /// A completion queue has overflowed, and its QPs are yet to be stopped or told what is `lost`.
    pub overrun: bool,
    /// Completions that queues which forgive an overflow have dropped.
    pub lost: Vec<Cqe>,
    /// Counts completion events, each of which wakes a thread of the program.
    pub notifications: u32,
    /// Completion queues that are armed.
    pub armed: u32,
}

impl Resources {
    pub fn new(counters: Counters, pending_acks: PendingAcks, debug: &DebugOptions) -> Self {
        let (contexts, pds, keys, cqs, srqs, lost) = Default::default();
        let (troubled, grants_stale, overrun, notifications, armed) = Default::default();
        let (witness, probe) = (Witness::new(counters, debug.explain), Probe::new(debug));
        Self {
            witness,
            probe,
            has_deferred_work: troubled,
            contexts,
            pds,
            keys,
            cqs,
            srqs,
            xrc: Xrc::default(),
            pending_acks,
            handles: 0,
            grants_stale,
            overrun,
            lost,
            notifications,
            armed,
        }
    }

    /// Counts one more, or one fewer, user of each of these; or of none, if any does not exist.
    pub fn count_users(
        &mut self,
        pds: [Option<PdId>; 2],
        cqs: [Option<CqId>; 2],
        srq: Option<SrqId>,
        more: bool,
    ) -> Result<(), crate::Error> {
        for counting in [false, true] {
            let count = |users: &mut Users| {
                if counting {
                    users.count(more);
                }
            };
            for id in pds.into_iter().flatten() {
                count(&mut self.pds.get(id)?.users);
            }
            for id in cqs.into_iter().flatten() {
                count(&mut self.cqs.get(id)?.users);
            }
            if let Some(id) = srq {
                count(&mut self.srqs.get(id)?.users);
            }
        }
        Ok(())
    }
}
