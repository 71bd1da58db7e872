//! Contexts and domains.

use std::sync::Arc;

use anyverbs_sys::events::EventQueue;
use anyverbs_transport::{PdId, limits};

use crate::objects::{Context, Pd, Users};
use crate::probe::Object;
use crate::{AsyncEvent, ContextId, Device, Error, Verb};

impl Device {
    /// Opens a context on the listed device with this index. Its asynchronous events go to `events`.
    pub fn open_context(
        &self,
        device: u8,
        events: Arc<EventQueue<AsyncEvent>>,
    ) -> Result<ContextId, Error> {
        let contexts = &mut self.enter_verb_unfailed(Verb::OpenDevice)?.resources.contexts;
        contexts.check_room(u32::MAX, 0).map(|()| contexts.insert(Context { device, events }))
    }

    /// Closes a context, and destroys what is left in it.
    pub fn close_context(&self, context: ContextId) -> Result<(), Error> {
        let mut engine = self.lock()?;
        let qps = engine.qps.table.ids_where(|qpc| qpc.bindings.owner.context == context);
        for &id in &qps {
            engine.qps.groups.of(id).into_iter().for_each(|group| engine.leave(id, group));
        }
        let resources = &engine.resources;
        let srqs = resources.srqs.ids_where(|srq| srq.owner.context == context);
        let cqs = resources.cqs.ids_where(|cq| cq.owner.context == context);
        let pds = resources.pds.ids_where(|pd| pd.context == context);
        let keys = resources.keys.of_domains(&pds);
        let xrc_qps = resources.xrc.handles_of(context);
        engine.resources.warn_of_leaks("when the device is closed", |object| match *object {
            Object::Qp(id) => {
                qps.iter().chain(xrc_qps.iter().flat_map(|it| &it.1)).any(|it| it.0 == id)
            }
            Object::Srq(id) => srqs.iter().any(|it| it.0 == id),
            Object::Cq(id) => cqs.iter().any(|it| it.0 == id),
            Object::Mr(key) => keys.contains(&key),
            Object::Pd(id) => pds.contains(&PdId(id)),
        });
        for &id in &pds {
            let kept = std::mem::take(&mut engine.resources.pds.get(id)?.handles);
            engine.resources.handles -= kept;
        }
        drop(engine);

        // What another context still uses stays, until the device closes.
        qps.into_iter().for_each(|id| drop(self.destroy_qp(id)));
        xrc_qps.into_iter().for_each(|(qp, _)| drop(self.close_xrc_qp(qp)));
        srqs.into_iter().for_each(|id| drop(self.destroy_srq(id)));
        cqs.into_iter().for_each(|id| drop(self.destroy_cq(id)));
        keys.into_iter().for_each(|key| drop(self.remove_key(key)));
        pds.into_iter().for_each(|id| drop(self.close_xrcd(id)));
        self.lock()?.resources.contexts.remove(context).map(drop)
    }

    /// Makes a protection domain.
    pub fn alloc_pd(&self, context: ContextId) -> Result<PdId, Error> {
        let resources = &mut self.enter_verb_unfailed(Verb::AllocPd)?.resources;
        resources.pds.check_room(self.port().limits().max_pd, 0)?;
        let pd = resources.pds.insert(Pd { context, users: Users::default(), handles: 0 });
        resources.on_made(Object::Pd(pd.0));
        Ok(pd)
    }

    /// Destroys a domain that holds nothing.
    pub fn dealloc_pd(&self, pd: PdId) -> Result<(), Error> {
        let resources = &mut self.enter_verb(Verb::DeallocPd)?.resources;
        if resources.pds.get(pd)?.handles > 0 {
            return Err(Error::Busy("protection domain"));
        }
        resources.pds.remove_unused(pd, |pd| &pd.users)?;
        resources.on_destroyed(Object::Pd(pd.0));
        Ok(())
    }

    /// Counts an object that the caller keeps in a domain, such as an address handle, or its end.
    pub fn count_pd_handle(&self, pd: PdId, more: bool) -> Result<(), Error> {
        if more {
            Error::check_memory(0)?;
        }
        let resources = &mut self.lock()?.resources;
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
