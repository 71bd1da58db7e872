//! Shared receive queues.

use anyverbs_transport::{PdId, ReceiveQueue};

use crate::engine::endpoint::Endpoint;
use crate::engine::event::{Event, Object};
use crate::engine::objects::async_events::Owner;
use crate::engine::objects::common::Dependencies;
use crate::engine::objects::resources::{Srq, XrcBinding};
use crate::engine::objects::siblings::Queue;
use crate::engine::objects::table::{CqId, SrqId};
use crate::error::Error;
use crate::settings::limits::Limits;

/// The choices that a shared receive queue is made with.
#[derive(Clone, Copy, Debug)]
pub struct SrqSpec {
    /// Where the SRQ's events go.
    pub owner: Owner,
    /// The protection domain of the buffers.
    pub pd: PdId,
    /// How many receives the SRQ holds.
    pub depth: u32,
    /// How many scatter-gather entries each may have.
    pub sges: u32,
    /// For XRC, the domain whose QPs may use the SRQ, and the CQ of its receives.
    pub xrc: Option<(PdId, CqId)>,
}

/// A shared receive queue's attributes. The layout is that of `ibv_srq_attr`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SrqReport {
    /// How many receives the SRQ holds.
    pub depth: u32,
    /// How many scatter-gather entries each may have.
    pub sges: u32,
    /// The armed limit, or 0.
    pub limit: u32,
}

fn check_depth(depth: u32, limits: &Limits) -> Result<(), Error> {
    Error::check_size("a shared receive queue's size", depth, 1, limits.max_srq_wr)
}

fn dependencies(pd: PdId, xrc: Option<(PdId, CqId)>) -> Dependencies {
    let (xrcd, cq) = xrc.unzip();
    Dependencies { pds: [Some(pd), xrcd], cqs: [cq, None], srq: None }
}

impl Endpoint {
    pub(crate) fn create_srq(&mut self, spec: &SrqSpec) -> Result<SrqId, Error> {
        let &SrqSpec { owner, pd, depth, sges, xrc } = spec;
        check_depth(depth, &self.limits)?;
        Error::check_size("the number of scatter-gather entries", sges, 0, self.limits.max_sge)?;
        self.check_working()?;
        self.path.resources().srqs().check_room()?;
        let (bytes, uses) = (ReceiveQueue::bytes(depth, sges.max(1)), dependencies(pd, xrc));
        let id = self.common().add_srq(bytes, xrc.is_some(), uses)?;
        let xrc = xrc.map(|(pd, cq)| XrcBinding { pd, xrcd: self.common().xrcd(pd), cq });
        self.adopt(Queue::Srq(id));
        self.on_new_user(uses.cqs);
        let queue = ReceiveQueue::new(pd, depth, sges.max(1));
        self.path.resources_mut().srqs_mut().insert(id, Srq::new(queue, owner, xrc));
        self.path.emit(Event::Created(Object::Srq(id.0)));
        Ok(id)
    }

    pub fn modify_srq(
        &mut self,
        id: SrqId,
        depth: Option<u32>,
        limit: Option<u32>,
    ) -> Result<(), Error> {
        self.check_working()?;
        let srq = self.path.resources_mut().srqs_mut().get(id)?;
        let (new_depth, new_limit) =
            (depth.unwrap_or(srq.queue().depth()), limit.unwrap_or(srq.limit()));
        check_depth(new_depth, &self.limits)?;
        Error::check_size("a shared receive queue's limit", new_limit, 0, new_depth)?;
        if depth.is_some() {
            Error::check_memory(ReceiveQueue::bytes(new_depth, srq.queue().sges()))?;
            srq.queue_mut().resize(new_depth).map_err(|_| Error::Shrink(srq.queue().posted()))?;
        }
        srq.arm(new_limit);
        Ok(())
    }

    pub fn srq_number(&mut self, id: SrqId) -> Result<u32, Error> {
        match self.path.resources_mut().srqs_mut().get(id)?.xrc() {
            Some(_) => Ok(id.number(self.path.resources().counters().slot)),
            None => Err(Error::Unsupported("a number for a plain shared receive queue")),
        }
    }

    pub fn query_srq(&mut self, id: SrqId) -> Result<SrqReport, Error> {
        let srq = self.path.resources_mut().srqs_mut().get(id)?;
        Ok(SrqReport { depth: srq.queue().depth(), sges: srq.queue().sges(), limit: srq.limit() })
    }

    pub fn destroy_srq(&mut self, id: SrqId) -> Result<(), Error> {
        let resources = self.path.resources_mut();
        let srq = resources.srqs_mut().get(id)?;
        let (owner, xrc) = (srq.owner(), srq.xrc().map(|xrc| (xrc.pd, xrc.cq)));
        let uses = dependencies(srq.queue().pd(), xrc);
        resources.common().lock().remove_srq(id, uses)?;
        resources.srqs_mut().take(id);
        if xrc.is_some() {
            self.path.qps_mut().forget_srq(id);
        }
        self.path.emit(Event::Destroyed(Object::Srq(id.0)));
        self.path.resources().withdraw_events(owner);
        Ok(())
    }
}
