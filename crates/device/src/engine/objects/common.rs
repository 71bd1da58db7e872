//! The objects that all endpoints of a device have in common: contexts, PDs, keys, QP numbers, and the ids
//! and users of CQs and SRQs. The data path comes here only for a key that it has not cached, or an event.

use std::sync::Arc;

use anyverbs_control::Counters;
use anyverbs_control::xrcd::XrcdId;
use anyverbs_sys::lock::{Guard, Lock};
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, PdId, limits};

use crate::engine::objects::async_events::{Context, Contexts, EventKind};
use crate::engine::objects::groups::GroupSizes;
use crate::engine::objects::keys::{Keys, MwType};
use crate::engine::objects::qp_numbers::QpNumbers;
use crate::engine::objects::table::{ContextId, CqId, Id, SrqId, Table, Users};
use crate::error::Error;
use crate::settings::limits::Limits;

/// A protection domain, or one opening of an XRC domain.
pub struct Pd {
    context: ContextId,
    users: Users,
    /// The address handles and parent domains in the PD, which callers keep themselves.
    handles: usize,
    xrcd: Option<XrcdId>,
}

impl Pd {
    pub fn context(&self) -> ContextId {
        self.context
    }

    pub fn users(&self) -> u32 {
        self.users.get()
    }

    /// How many address handles and parent domains it has.
    pub fn handles(&self) -> usize {
        self.handles
    }

    /// What an XRC domain is called in the fabric.
    pub fn xrcd(&self) -> Option<XrcdId> {
        self.xrcd
    }
}

/// The objects that a QP, an SRQ or a handle keeps from being destroyed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dependencies {
    pub pds: [Option<PdId>; 2],
    pub cqs: [Option<CqId>; 2],
    pub srq: Option<SrqId>,
}

impl From<PdId> for Dependencies {
    fn from(pd: PdId) -> Self {
        Self { pds: [Some(pd), None], ..Self::default() }
    }
}

/// The common objects behind their lock, which only a thread that has an endpoint takes.
#[derive(Clone)]
pub struct Common(Arc<Lock<CommonObjects>>);

impl Common {
    /// `seed` chooses keys and QP numbers.
    pub(crate) fn new(counters: &Counters, limits: Limits, seed: u64) -> Self {
        Self(Arc::new(Lock::new(CommonObjects {
            limits,
            contexts: Contexts::default(),
            pds: Table::default(),
            handles: 0,
            keys: Keys::new(seed),
            cqs: Table::default(),
            srqs: Table::default(),
            qp_numbers: QpNumbers::new(counters, (seed >> 48) as u16),
            group_sizes: GroupSizes::default(),
            has_failed: false,
        })))
    }

    pub fn lock(&self) -> Guard<'_, CommonObjects> {
        self.0.lock().expect("no call begins on a thread that has this lock")
    }

    #[inline(always)]
    pub(crate) fn is_held(&self) -> bool {
        self.0.is_held()
    }
}

pub struct CommonObjects {
    limits: Limits,
    contexts: Contexts,
    pds: Table<PdId, Pd>,
    /// The sum of the PDs' handles.
    handles: usize,
    keys: Keys,
    cqs: Table<CqId, Users>,
    /// Each with whether it is for XRC.
    srqs: Table<SrqId, (Users, bool)>,
    qp_numbers: QpNumbers,
    group_sizes: GroupSizes,
    has_failed: bool,
}

impl CommonObjects {
    pub fn contexts(&self) -> &Contexts {
        &self.contexts
    }

    pub fn pds(&self) -> &Table<PdId, Pd> {
        &self.pds
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    /// For binding and invalidating windows.
    pub(crate) fn keys_mut(&mut self) -> &mut Keys {
        &mut self.keys
    }

    pub(crate) fn qp_numbers(&mut self) -> &mut QpNumbers {
        &mut self.qp_numbers
    }

    pub(crate) fn group_sizes(&mut self) -> &mut GroupSizes {
        &mut self.group_sizes
    }

    /// Raises `DEVICE_FATAL`, the first time.
    pub(crate) fn on_failure(&mut self) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.contexts.raise_everywhere(EventKind::DeviceFatal, 0);
        }
    }

    pub(crate) fn add_context(&mut self, context: Context) -> Result<ContextId, Error> {
        self.contexts.check_room(u32::MAX, 0).map(|()| self.contexts.insert(context))
    }

    /// Forgets the handles in a context that is being closed, and returns its keys and its PDs.
    pub(crate) fn begin_close(&mut self, context: ContextId) -> (Vec<u32>, Vec<PdId>) {
        for (_, pd) in self.pds.iter_mut().filter(|(_, pd)| pd.context == context) {
            self.handles -= std::mem::take(&mut pd.handles);
        }
        let pds = self.pds.ids_where(|pd| pd.context == context);
        (self.keys.of_domains(&pds), pds)
    }

    pub(crate) fn remove_context(&mut self, context: ContextId) -> Result<(), Error> {
        self.contexts.remove(context).map(drop)
    }

    pub(crate) fn add_pd(&mut self, context: ContextId) -> Result<PdId, Error> {
        self.pds.check_room(self.limits.max_pd, 0)?;
        Ok(self.pds.insert(Pd { context, users: Users::default(), handles: 0, xrcd: None }))
    }

    pub(crate) fn remove_pd(&mut self, pd: PdId) -> Result<Pd, Error> {
        if self.pds.get(pd)?.handles > 0 {
            return Err(Error::Busy(PdId::NOUN));
        }
        self.pds.remove_unused(pd, |pd| &pd.users)
    }

    /// Makes a PD an opening of an XRC domain.
    pub(crate) fn set_xrcd(&mut self, pd: PdId, xrcd: XrcdId) -> Result<(), Error> {
        self.pds.get(pd).map(|pd| pd.xrcd = Some(xrcd))
    }

    pub(crate) fn xrcd(&self, pd: PdId) -> Option<XrcdId> {
        self.pds.find(pd)?.xrcd
    }

    pub(crate) fn count_pd_handle(&mut self, pd: PdId, more: bool) -> Result<(), Error> {
        let (own, all) = (&mut self.pds.get(pd)?.handles, &mut self.handles);
        if more {
            Error::check_room("address handle", *all, limits::OBJECTS)?;
            (*own, *all) = (*own + 1, *all + 1);
        } else if *own > 0 {
            (*own, *all) = (*own - 1, *all - 1);
        }
        Ok(())
    }

    pub(crate) fn register(
        &mut self,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<u32, Error> {
        let users = &mut self.pds.get(pd)?.users;
        self.keys.check_limits(&self.limits, &memory, access, None)?;
        self.keys.register(pd, memory, start, access).inspect(|_| users.add())
    }

    pub(crate) fn reregister(
        &mut self,
        key: u32,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<(), Error> {
        self.pds.get(pd)?;
        self.keys.check_limits(&self.limits, &memory, access, Some(key))?;
        let old = self.keys.reregister(key, pd, memory, start, access)?;
        self.acquire(pd.into()).and(self.release(old.into()))
    }

    pub(crate) fn create_window(&mut self, pd: PdId, mw_type: MwType) -> Result<u32, Error> {
        self.keys.check_limits(&self.limits, &Region::default(), Access::ON_DEMAND, None)?;
        let users = &mut self.pds.get(pd)?.users;
        self.keys.create_window(pd, mw_type).inspect(|_| users.add())
    }

    pub(crate) fn remove_key(&mut self, key: u32) -> Result<(), Error> {
        let pd = self.keys.remove(key)?;
        self.release(pd.into())
    }

    pub(crate) fn add_cq(&mut self) -> Result<CqId, Error> {
        self.cqs.check_room(self.limits.max_cq, 0).map(|()| self.cqs.insert(Users::default()))
    }

    pub(crate) fn remove_cq(&mut self, id: CqId) -> Result<(), Error> {
        self.cqs.remove_unused(id, |users| users).map(drop)
    }

    /// The QPs and SRQs that complete to a CQ.
    pub fn cq_users(&self, id: CqId) -> u32 {
        self.cqs.find(id).map_or(0, Users::get)
    }

    /// Makes the id of an SRQ whose queue takes these `bytes`.
    pub(crate) fn add_srq(
        &mut self,
        bytes: usize,
        is_xrc: bool,
        uses: Dependencies,
    ) -> Result<SrqId, Error> {
        self.srqs.check_room(self.limits.max_srq, bytes)?;
        if is_xrc {
            let position = self.srqs.next_id().0 as usize;
            Error::check_room("XRC shared receive queue", position, limits::XRC_SRQS)?;
        }
        self.acquire(uses).map(|()| self.srqs.insert((Users::default(), is_xrc)))
    }

    pub(crate) fn remove_srq(&mut self, id: SrqId, uses: Dependencies) -> Result<(), Error> {
        self.srqs.remove_unused(id, |(users, _)| users)?;
        self.release(uses)
    }

    /// Whether QPs take receives from an SRQ, or may by its XRC number.
    pub(crate) fn is_srq_in_use(&self, id: SrqId) -> bool {
        self.srqs.find(id).is_some_and(|(users, is_xrc)| *is_xrc || users.get() > 0)
    }

    /// Counts one more user of each object, or of none if any does not exist.
    pub(crate) fn acquire(&mut self, objects: Dependencies) -> Result<(), Error> {
        self.visit(objects, |_| {})?;
        self.visit(objects, Users::add)
    }

    pub(crate) fn release(&mut self, objects: Dependencies) -> Result<(), Error> {
        self.visit(objects, Users::remove)
    }

    fn visit(&mut self, objects: Dependencies, visit: impl Fn(&mut Users)) -> Result<(), Error> {
        for id in objects.pds.into_iter().flatten() {
            visit(&mut self.pds.get(id)?.users);
        }
        for id in objects.cqs.into_iter().flatten() {
            visit(self.cqs.get(id)?);
        }
        if let Some(id) = objects.srq {
            visit(&mut self.srqs.get(id)?.0);
        }
        Ok(())
    }
}
