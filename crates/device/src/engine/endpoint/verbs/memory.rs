//! Memory regions and windows.

use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Denial, MemoryRange, PdId, Sge};
use anyverbs_wire::Qpn;

use crate::engine::datapath::Datapath;
use crate::engine::endpoint::Endpoint;
use crate::engine::event::{Event, Object};
use crate::engine::objects::keys::MwType;
use crate::engine::objects::resources::Resources;
use crate::error::Error;

impl Endpoint {
    /// `start` is what [`Keys::check_region`] has returned.
    pub fn register(
        &mut self,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<u32, Error> {
        self.check_working()?;
        let Resources { pds, keys, .. } = &mut self.path.resources;
        let users = &mut pds.get(pd)?.users;
        keys.check_limits(&self.limits, &memory, access, None)?;
        let key = keys.register(pd, memory, start, access)?;
        users.add();
        self.path.emit(Event::Created(Object::Mr(key)));
        Ok(key)
    }

    pub fn reregister(
        &mut self,
        key: u32,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<(), Error> {
        self.check_working()?;
        let Resources { pds, keys, deferred, .. } = &mut self.path.resources;
        pds.get(pd)?;
        keys.check_limits(&self.limits, &memory, access, Some(key))?;
        let old = keys.reregister(key, pd, memory, start, access)?;
        deferred.revoke_grants();
        pds.get(old)?.users.remove();
        pds.get(pd)?.users.add();
        Ok(())
    }

    pub fn empty_region(&mut self, pd: PdId, key: u32) -> Result<(), Error> {
        self.path
            .resources
            .keys
            .reregister(key, pd, Region::default(), 0, Access::empty())
            .map(drop)
    }

    /// The memory of a range of an on-demand region, if that allows `access`.
    pub fn on_demand_range(&self, pd: PdId, sge: &Sge, access: Access) -> Result<Region, Denial> {
        let &Sge { address, length, key } = sge;
        let range =
            MemoryRange { pd, key: key.0, address, length, access: access | Access::ON_DEMAND };
        let (memory, offset) = self.path.resources.keys.resolve(range, Qpn::default())?;
        memory.part(offset, length.into()).map_err(|_| Denial::Range)
    }

    pub fn create_window(&mut self, pd: PdId, mw_type: MwType) -> Result<u32, Error> {
        self.check_working()?;
        let Resources { pds, keys, .. } = &mut self.path.resources;
        keys.check_limits(&self.limits, &Region::default(), Access::ON_DEMAND, None)?;
        let users = &mut pds.get(pd)?.users;
        keys.create_window(pd, mw_type).inspect(|_| users.add())
    }

    pub fn remove_key(&mut self, key: u32) -> Result<(), Error> {
        let Datapath { qps, resources, output, tracer, .. } = &mut self.path;
        // The grants go first, since the key may be what keeps their memory mapped.
        output.links.shm.revoke_grants();
        let pd = resources.keys.remove(key)?;
        tracer.emit(resources, Event::Deregistered(key, qps));
        tracer.emit(resources, Event::Destroyed(Object::Mr(key)));
        resources.pds.get(pd).map(|pd| pd.users.remove())
    }
}
