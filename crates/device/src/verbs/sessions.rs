//! Contexts and domains.

use std::sync::Arc;

use anyverbs_sys::events::EventQueue;
use anyverbs_transport::{Domain, limits};

use crate::objects::{Context, Pd, Users};
use crate::probe::Object;
use crate::{AsyncEvent, Device, Error, SessionId, Verb};

impl Device {
    /// Opens a context on the listed device with this index. Its asynchronous events go to `events`.
    pub fn open_session(
        &self,
        device: u8,
        events: Arc<EventQueue<AsyncEvent>>,
    ) -> Result<SessionId, Error> {
        let sessions = &mut self.enter_verb_unfailed(Verb::OpenDevice)?.resources.contexts;
        sessions.check_room(u32::MAX, 0).map(|()| sessions.insert(Context { device, events }))
    }

    /// Closes a context, and destroys what is left in it.
    pub fn close_session(&self, session: SessionId) -> Result<(), Error> {
        let mut engine = self.lock()?;
        let qps = engine.qps.table.ids_where(|queued| queued.bindings.owner.session == session);
        for &id in &qps {
            engine.qps.groups.of(id).into_iter().for_each(|group| engine.leave(id, group));
        }
        let resources = &engine.resources;
        let srqs = resources.srqs.ids_where(|srq| srq.owner.session == session);
        let cqs = resources.cqs.ids_where(|cq| cq.owner.session == session);
        let domains = resources.pds.ids_where(|domain| domain.context == session);
        let keys = resources.keys.of_domains(&domains);
        let xrc_qps = resources.xrc.handles_of(session);
        engine.resources.warn_of_leaks("when the device is closed", |object| match *object {
            Object::Qp(id) => {
                qps.iter().chain(xrc_qps.iter().flat_map(|it| &it.1)).any(|it| it.0 == id)
            }
            Object::Srq(id) => srqs.iter().any(|it| it.0 == id),
            Object::Cq(id) => cqs.iter().any(|it| it.0 == id),
            Object::Mr(key) => keys.contains(&key),
            Object::Pd(id) => domains.contains(&Domain(id)),
        });
        for &id in &domains {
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
        domains.into_iter().for_each(|id| drop(self.close_xrcd(id)));
        self.lock()?.resources.contexts.remove(session).map(drop)
    }

    /// Makes a protection domain.
    pub fn create_domain(&self, session: SessionId) -> Result<Domain, Error> {
        let resources = &mut self.enter_verb_unfailed(Verb::AllocPd)?.resources;
        resources.pds.check_room(self.port().limits().max_pd, 0)?;
        let domain =
            resources.pds.insert(Pd { context: session, users: Users::default(), handles: 0 });
        resources.on_made(Object::Pd(domain.0));
        Ok(domain)
    }

    /// Destroys a domain that holds nothing.
    pub fn destroy_domain(&self, domain: Domain) -> Result<(), Error> {
        let resources = &mut self.enter_verb(Verb::DeallocPd)?.resources;
        if resources.pds.get(domain)?.handles > 0 {
            return Err(Error::Busy("protection domain"));
        }
        resources.pds.remove_unused(domain, |domain| &domain.users)?;
        resources.on_destroyed(Object::Pd(domain.0));
        Ok(())
    }

    /// Counts an object that the caller keeps in a domain, such as an address handle, or its end.
    pub fn count_in_domain(&self, domain: Domain, more: bool) -> Result<(), Error> {
        if more {
            Error::check_memory(0)?;
        }
        let resources = &mut self.lock()?.resources;
        let (own, all) = (&mut resources.pds.get(domain)?.handles, &mut resources.handles);
        if more {
            Error::check_room("address handle", *all, limits::OBJECTS)?;
            (*own, *all) = (*own + 1, *all + 1);
        } else if *own > 0 {
            (*own, *all) = (*own - 1, *all - 1);
        }
        Ok(())
    }
}
