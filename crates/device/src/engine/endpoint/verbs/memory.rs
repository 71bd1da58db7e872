//! Memory regions and windows. Before a key is changed or removed, every endpoint must
//! [forget](Endpoint::forget_key) it.

use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Denial, MemoryRange, PdId, Sge};
use anyverbs_wire::Qpn;

use crate::engine::endpoint::Endpoint;
use crate::engine::event::{Event, Object};
use crate::engine::objects::keys::MwType;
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
        let key = self.common().register(pd, memory, start, access)?;
        self.path.emit(Event::Created(Object::Mr(key)));
        Ok(key)
    }

    /// Ends this endpoint's ways to a key's memory that bypass the device's table.
    pub(crate) fn forget_key(&mut self, key: u32) {
        self.path.links_mut().shm_mut().revoke_grants();
        self.path.resources_mut().keys_mut().evict(key);
        if let Some(chaos) = self.path.resources_mut().chaos() {
            chaos.complete_stores();
        }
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
        self.common().reregister(key, pd, memory, start, access)
    }

    pub fn empty_region(&mut self, pd: PdId, key: u32) -> Result<(), Error> {
        self.common()
            .keys_mut()
            .reregister(key, pd, Region::default(), 0, Access::empty())
            .map(drop)
    }

    /// The memory of a range of an on-demand region, if that allows `access`.
    pub fn on_demand_range(&self, pd: PdId, sge: &Sge, access: Access) -> Result<Region, Denial> {
        let &Sge { address, length, key } = sge;
        let range =
            MemoryRange { pd, key: key.0, address, length, access: access | Access::ON_DEMAND };
        let (memory, offset) = self.common().keys().resolve(range, Qpn::default())?;
        memory.part(offset, length.into()).map_err(|_| Denial::Range)
    }

    pub fn create_window(&mut self, pd: PdId, mw_type: MwType) -> Result<u32, Error> {
        self.check_working()?;
        self.common().create_window(pd, mw_type)
    }

    pub fn remove_key(&mut self, key: u32) -> Result<(), Error> {
        self.common().remove_key(key)?;
        self.path.on_deregistered(key);
        self.path.emit(Event::Destroyed(Object::Mr(key)));
        Ok(())
    }
}
