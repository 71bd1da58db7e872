//! Shared receive queues.

use anyverbs_transport::{PdId, ReceiveQueue, Sge, limits};

use crate::engine::Engine;
use crate::objects::{Resources, Srq, Users};
use crate::probe::Object;
use crate::{CqId, Device, Error, Limits, Owner, SrqId, Verb};

/// What a shared receive queue is to be.
#[derive(Clone, Copy, Debug)]
pub struct SrqSpec {
    /// Where its events go.
    pub owner: Owner,
    /// The domain of its buffers.
    pub pd: PdId,
    /// How many receives it holds.
    pub depth: u32,
    /// How many scatter-gather entries each may have.
    pub sges: u32,
    /// For XRC, the domain whose QPs may use it, and where its completions go.
    pub xrc: Option<(PdId, CqId)>,
}

/// A shared receive queue's attributes. The layout is that of `ibv_srq_attr`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SrqReport {
    /// How many receives it holds.
    pub depth: u32,
    /// How many scatter-gather entries each may have.
    pub sges: u32,
    /// The armed limit, or 0.
    pub limit: u32,
}

fn check_depth(depth: u32, limits: &Limits) -> Result<(), Error> {
    Error::check_size("a shared receive queue's size", depth, 1, limits.max_srq_wr)
}

impl Device {
    /// Makes a shared receive queue.
    pub fn create_srq(&self, spec: &SrqSpec) -> Result<SrqId, Error> {
        let limits = self.port().limits();
        check_depth(spec.depth, limits)?;
        Error::check_size("the number of scatter-gather entries", spec.sges, 0, limits.max_sge)?;
        let (depth, sges) = (spec.depth, spec.sges.max(1));
        let resources = &mut self.enter_verb_unfailed(Verb::CreateSrq)?.resources;
        resources.srqs.check_room(limits.max_srq, ReceiveQueue::bytes(depth, sges))?;
        if spec.xrc.is_some() {
            let position = resources.srqs.next_id().0 as usize;
            Error::check_room("XRC shared receive queue", position, limits::XRC_SRQS)?;
        }
        let queue = ReceiveQueue::new(spec.pd, depth, sges);
        count_users(resources, spec.pd, spec.xrc, true)?;
        let id = resources.srqs.insert(Srq {
            queue,
            owner: spec.owner,
            limit: 0,
            xrc: spec.xrc,
            users: Users::default(),
        });
        resources.on_made(Object::Srq(id.0));
        Ok(id)
    }

    /// Changes a queue's size, keeping its receives in order, or arms its limit.
    pub fn modify_srq(
        &self,
        id: SrqId,
        depth: Option<u32>,
        limit: Option<u32>,
    ) -> Result<(), Error> {
        let mut engine = self.enter_verb_unfailed(Verb::ModifySrq)?;
        let srq = engine.resources.srqs.get(id)?;
        let (new_depth, new_limit) =
            (depth.unwrap_or(srq.queue.depth()), limit.unwrap_or(srq.limit));
        check_depth(new_depth, self.port().limits())?;
        Error::check_size("a shared receive queue's limit", new_limit, 0, new_depth)?;
        if depth.is_some() {
            Error::check_memory(ReceiveQueue::bytes(new_depth, srq.queue.sges()))?;
            srq.queue.resize(new_depth).map_err(|_| Error::Shrink(srq.queue.posted()))?;
        }
        srq.limit = new_limit;
        Ok(())
    }

    /// The number by which XRC requests name a queue. No other in the fabric has it.
    pub fn srq_number(&self, id: SrqId) -> Result<u32, Error> {
        let mut engine = self.lock()?;
        match engine.resources.srqs.get(id)?.xrc {
            Some(_) => Ok(id.number(engine.counters.slot)),
            None => Err(Error::Unsupported("a number for a plain shared receive queue")),
        }
    }

    /// A queue's attributes.
    pub fn query_srq(&self, id: SrqId) -> Result<SrqReport, Error> {
        let mut engine = self.lock()?;
        let srq = engine.resources.srqs.get(id)?;
        Ok(SrqReport { depth: srq.queue.depth(), sges: srq.queue.sges(), limit: srq.limit })
    }

    /// Destroys a queue that no QP uses.
    pub fn destroy_srq(&self, id: SrqId) -> Result<(), Error> {
        let mut engine = self.enter_verb(Verb::DestroySrq)?;
        let Engine { qps, resources, .. } = &mut *engine;
        let srq = resources.srqs.remove_unused(id, |srq| &srq.users)?;
        if srq.xrc.is_some() {
            for qp in qps.table.ids_where(|it| it.bindings.xrc.is_some_and(|(last, _)| last == id))
            {
                qps.table.get(qp)?.bindings.xrc = None;
            }
        }
        resources.on_destroyed(Object::Srq(id.0));
        srq.owner.withdraw(&resources.contexts);
        count_users(resources, srq.queue.pd(), srq.xrc, false)
    }

    /// Posts receives until one is refused.
    #[inline(always)]
    pub fn post_srq_receives<'a>(
        &self,
        id: SrqId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        let resources = &mut self.enter_verb(Verb::PostSrqRecv)?.resources;
        for (receive, sges) in receives {
            resources.srqs.get(id)?.queue.post(receive, sges)?;
            resources.sanitize(|sanitizer, _| sanitizer.on_shared_receive(id, receive, sges));
        }
        Ok(())
    }
}

fn count_users(
    resources: &mut Resources,
    pd: PdId,
    xrc: Option<(PdId, CqId)>,
    more: bool,
) -> Result<(), Error> {
    let pds = [Some(pd), xrc.map(|(pd, _)| pd)];
    resources.count_users(pds, [xrc.map(|(_, cq)| cq), None], None, more)
}
