//! Contexts and protection domains. They are common to all endpoints, and any of those can make them.

use std::sync::Arc;

use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::PdId;

use crate::engine::endpoint::Endpoint;
use crate::engine::event::{Event, Object};
use crate::engine::objects::async_events::{AsyncEvent, Context};
use crate::engine::objects::table::ContextId;
use crate::engine::platform::EventSink;
use crate::engine::xrc::handles::XrcQp;
use crate::error::Error;

impl Endpoint {
    pub fn open_context(
        &mut self,
        device: u8,
        events: Arc<dyn EventSink<AsyncEvent>>,
    ) -> Result<ContextId, Error> {
        self.check_working()?;
        self.common().add_context(Context::new(device, events))
    }

    /// Takes the QPs of a context out of their groups, and returns its QPs, SRQs and CQs on this endpoint.
    pub(crate) fn queues_to_close(&mut self, context: ContextId) -> Vec<Object> {
        let (qps, resources) = (self.path.qps(), self.path.resources());
        let qps = qps.ids_where(|qpc| qpc.bindings().owner.context == context);
        let srqs = resources.srqs().iter().filter(|(_, srq)| srq.owner().context == context);
        let cqs = resources.cqs().table().iter().filter(|(_, cq)| cq.owner().context == context);
        let mut objects: Vec<_> = qps.iter().map(|id| Object::Qp(id.0)).collect();
        objects.extend(srqs.map(|(id, _)| Object::Srq(id.0)));
        objects.extend(cqs.map(|(id, _)| Object::Cq(id.0)));
        for id in qps {
            self.path.groups().of(id).into_iter().for_each(|group| self.leave_group(id, group));
        }
        objects
    }

    /// Adds a context's keys and PDs to its other `objects`, and returns its handles to XRC receive QPs.
    pub(crate) fn begin_close(
        &mut self,
        context: ContextId,
        objects: &mut Vec<Object>,
    ) -> Vec<XrcQp> {
        let (keys, pds) = self.common().begin_close(context);
        objects.extend(keys.into_iter().map(Object::Mr));
        objects.extend(pds.iter().map(|id| Object::Pd(id.0)));
        let handles = self.xrc.handles().of_context(context);
        let targets = handles.iter().filter_map(|it| self.xrc.target_id(it.number));
        let leaked: Vec<_> =
            targets.map(|id| Object::Qp(id.0)).chain(objects.iter().copied()).collect();
        self.path.emit(Event::ContextClosed(&leaked));
        handles
    }

    pub fn finish_close(&mut self, context: ContextId) -> Result<(), Error> {
        self.common().remove_context(context)
    }

    pub fn alloc_pd(&mut self, context: ContextId) -> Result<PdId, Error> {
        self.check_working()?;
        let pd = self.common().add_pd(context)?;
        self.path.emit(Event::Created(Object::Pd(pd.0)));
        Ok(pd)
    }

    /// Tells the observer that the program cannot destroy an object.
    pub(crate) fn exempt(&mut self, object: Object) {
        self.path.emit(Event::Exempted(object));
    }

    /// Returns the XRC domain that the PD was an opening of, if it was one.
    pub fn dealloc_pd(&mut self, pd: PdId) -> Result<Option<XrcdId>, Error> {
        let xrcd = self.common().remove_pd(pd)?.xrcd();
        self.path.emit(Event::Destroyed(Object::Pd(pd.0)));
        Ok(xrcd)
    }

    pub fn count_pd_handle(&mut self, pd: PdId, more: bool) -> Result<(), Error> {
        self.common().count_pd_handle(pd, more)
    }
}
