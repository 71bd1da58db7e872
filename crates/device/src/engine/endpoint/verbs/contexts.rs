//! Contexts and protection domains.

use std::sync::Arc;

use anyverbs_control::xrcd::XrcdId;
use anyverbs_transport::{PdId, limits};

use crate::engine::datapath::Datapath;
use crate::engine::endpoint::Endpoint;
use crate::engine::event::{Event, Object};
use crate::engine::objects::async_events::{AsyncEvent, Context};
use crate::engine::objects::resources::Pd;
use crate::engine::objects::table::{ContextId, Users};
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
        let contexts = &mut self.path.resources.contexts;
        contexts.check_room(u32::MAX, 0).map(|()| contexts.insert(Context { device, events }))
    }

    /// Begins to close a context. Returns what is left in it, in the order in which the caller is to destroy
    /// that: the handles to XRC receive QPs first.
    pub fn begin_close(&mut self, context: ContextId) -> (Vec<XrcQp>, Vec<Object>) {
        let Datapath { qps, resources, .. } = &mut self.path;
        let qps = qps.ids_where(|qpc| qpc.bindings.owner.context == context);
        let srqs = resources.srqs.ids_where(|srq| srq.owner.context == context);
        let cqs = resources.cqs.table().ids_where(|cq| cq.owner().context == context);
        let pds = resources.pds.ids_where(|pd| pd.context == context);
        for (_, pd) in resources.pds.iter_mut().filter(|(_, pd)| pd.context == context) {
            resources.handles -= std::mem::take(&mut pd.handles);
        }
        let mut objects: Vec<_> = qps.iter().map(|id| Object::Qp(id.0)).collect();
        objects.extend(srqs.iter().map(|id| Object::Srq(id.0)));
        objects.extend(cqs.iter().map(|id| Object::Cq(id.0)));
        objects.extend(resources.keys.of_domains(&pds).into_iter().map(Object::Mr));
        objects.extend(pds.iter().map(|id| Object::Pd(id.0)));
        for id in qps {
            self.path.groups.of(id).into_iter().for_each(|group| self.leave_group(id, group));
        }
        let handles = self.xrc.handles().of_context(context);
        let targets = handles.iter().filter_map(|it| self.xrc.target_id(it.number));
        let leaked: Vec<_> =
            targets.map(|id| Object::Qp(id.0)).chain(objects.iter().copied()).collect();
        self.path.emit(Event::ContextClosed(&leaked));
        (handles, objects)
    }

    pub fn finish_close(&mut self, context: ContextId) -> Result<(), Error> {
        self.path.resources.contexts.remove(context).map(drop)
    }

    pub fn alloc_pd(&mut self, context: ContextId) -> Result<PdId, Error> {
        self.check_working()?;
        let pds = &mut self.path.resources.pds;
        pds.check_room(self.limits.max_pd, 0)?;
        let pd = pds.insert(Pd { context, users: Users::default(), handles: 0, xrcd: None });
        self.path.emit(Event::Created(Object::Pd(pd.0)));
        Ok(pd)
    }

    /// Returns the XRC domain that the PD was an opening of, if it was one.
    pub fn dealloc_pd(&mut self, pd: PdId) -> Result<Option<XrcdId>, Error> {
        let pds = &mut self.path.resources.pds;
        if pds.get(pd)?.handles > 0 {
            return Err(Error::Busy("protection domain"));
        }
        let xrcd = pds.remove_unused(pd, |pd| &pd.users)?.xrcd;
        self.path.emit(Event::Destroyed(Object::Pd(pd.0)));
        Ok(xrcd)
    }

    pub fn count_pd_handle(&mut self, pd: PdId, more: bool) -> Result<(), Error> {
        let resources = &mut self.path.resources;
        let (own, all) = (&mut resources.pds.get(pd)?.handles, &mut resources.handles);
        if more {
            Error::check_room("address handle", *all, limits::OBJECTS)?;
            (*own, *all) = (*own + 1, *all + 1);
        } else if *own > 0 {
            (*own, *all) = (*own - 1, *all - 1);
        }
        Ok(())
    }
}
