//! Memory regions and windows.

use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Denial, MemoryRange, PdId, Sge};
use anyverbs_wire::Qpn;

use crate::objects::Keys;
use crate::probe::Object;
use crate::{Device, Error, MwType, Verb};

/// Checks a region and brings its pages in, which may take long and so holds no lock.
fn prepare(memory: &Region, start: u64, access: Access) -> Result<u64, Error> {
    let start = Keys::check_region(memory, start, access)?;
    if !access.contains(Access::ON_DEMAND) {
        memory.populate(access.contains(Access::LOCAL_WRITE)).map_err(|_| Error::Unmapped)?;
    }
    Ok(start)
}

impl Device {
    /// Registers memory, which requests then address from `start`. The key is local and remote.
    pub fn register(
        &self,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<u32, Error> {
        let start = prepare(&memory, start, access)?;
        let resources = &mut self.enter_verb_unfailed(Verb::RegMr)?.resources;
        let users = &mut resources.pds.get(pd)?.users;
        resources.keys.check_limits(self.port().limits(), &memory, access, None)?;
        let key = resources.keys.register(pd, memory, start, access)?;
        users.count(true);
        resources.on_made(Object::Mr(key));
        Ok(key)
    }

    /// Changes a region, which keeps its key.
    pub fn reregister(
        &self,
        key: u32,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<(), Error> {
        let start = prepare(&memory, start, access)?;
        let resources = &mut self.enter_verb_unfailed(Verb::ReregMr)?.resources;
        resources.pds.get(pd)?;
        resources.keys.check_limits(self.port().limits(), &memory, access, Some(key))?;
        let old = resources.keys.reregister(key, pd, memory, start, access)?;
        resources.grants_stale = true;
        resources.pds.get(old)?.users.count(false);
        resources.pds.get(pd)?.users.count(true);
        Ok(())
    }

    /// Takes the memory and the rights away from a region that peers cannot reach. Its key stays
    /// taken, so requests that still name it fail, and never find another region under it.
    pub fn empty_region(&self, pd: PdId, key: u32) -> Result<(), Error> {
        let keys = &mut self.lock()?.resources.keys;
        keys.reregister(key, pd, Region::default(), 0, Access::empty()).map(drop)
    }

    /// Checks a range of an on-demand region for `access`, and with `populate` brings its pages in.
    pub fn prefetch(
        &self,
        pd: PdId,
        range: &Sge,
        access: Access,
        populate: bool,
    ) -> Result<(), Error> {
        let &Sge { address, length, key } = range;
        let range =
            MemoryRange { pd, key: key.0, address, length, access: access | Access::ON_DEMAND };
        let part = |(memory, offset): (&Region, u64)| {
            memory.part(offset, length.into()).map_err(|_| Denial::Range)
        };
        let memory = self.lock()?.resources.keys.resolve(range, Qpn::default()).and_then(part);
        match memory.map_err(Error::Denied)? {
            memory if populate => memory.populate(!access.is_empty()).map_err(|_| Error::Unmapped),
            _ => Ok(()),
        }
    }

    /// Makes an unbound window, and returns its key.
    pub fn create_window(&self, pd: PdId, kind: MwType) -> Result<u32, Error> {
        let resources = &mut self.enter_verb_unfailed(Verb::AllocMw)?.resources;
        resources.keys.check_limits(
            self.port().limits(),
            &Region::default(),
            Access::ON_DEMAND,
            None,
        )?;
        let users = &mut resources.pds.get(pd)?.users;
        resources.keys.create_window(pd, kind).inspect(|_| users.count(true))
    }

    /// [`remove_key`](Self::remove_key) as a program's verb, which `--fault` can strike.
    pub fn deregister(&self, key: u32) -> Result<(), Error> {
        self.admit(Verb::DeregMr).and_then(|()| self.remove_key(key))
    }

    /// Removes a region or a window. When this returns, no byte is touched through it any more.
    pub fn remove_key(&self, key: u32) -> Result<(), Error> {
        let mut guard = self.lock()?;
        let engine = &mut *guard;
        // This comes first, since the key may be what keeps the memory mapped.
        engine.links.shm.revoke_grants();
        let pd = engine.resources.keys.remove(key)?;
        engine.resources.sanitize(|it, resources| it.on_key_gone(resources, &engine.qps, key));
        engine.resources.on_destroyed(Object::Mr(key));
        engine.resources.pds.get(pd)?.users.count(false);
        Ok(())
    }
}
