//! The verbs and control events that concern every endpoint.

use anyverbs_sys::lock::{Guard, Lock};
use anyverbs_transport::limits;

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoints::{Endpoints, FIRST, Target};
use crate::engine::event::{Object, Snapshot};
use crate::engine::objects::table::{ContextId, QpId};
use crate::engine::xrc::handles::XrcQp;
use crate::error::Error;

/// Every endpoint of a device, locked.
pub struct AllEndpoints<'a> {
    owner: &'a Endpoints,
    guards: [Option<Guard<'a, Endpoint>>; limits::ENDPOINTS],
}

impl Drop for AllEndpoints<'_> {
    /// [`Endpoints::call_all`] releases the locks itself, so any that are left were left by a panic.
    fn drop(&mut self) {
        if self.count() > 0 {
            self.owner.process.on_panic();
            self.iter_mut().for_each(Endpoint::fail_after_panic);
        }
    }
}

impl Endpoints {
    /// Runs `call` with all endpoints at rest.
    pub fn call_all<T>(
        &self,
        call: impl FnOnce(&mut AllEndpoints<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.check_not_in_call()?;
        let mut all = AllEndpoints { owner: self, guards: Default::default() };
        // An endpoint is added only under the lock of the first, so this finds them all.
        self.locks().for_each(|lock| all.add(lock));
        all.iter_mut().for_each(Endpoint::read_messages);
        let value = call(&mut all);
        let follow_ups = all.guards.each_mut().map(|it| it.as_mut()?.finish_call());
        all.guards = Default::default();
        follow_ups.into_iter().flatten().for_each(|follow_up| self.follow_up(follow_up));
        value
    }

    /// Lets `change` change or remove a key, to which no endpoint then has a way of its own.
    pub fn change_key<T>(
        &self,
        key: u32,
        change: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.call_all(|all| {
            all.iter_mut().for_each(|endpoint| endpoint.forget_key(key));
            change(all.get(FIRST))
        })
    }

    /// Passes a control event to every endpoint.
    pub fn tell_all(&self, event: impl FnMut(&mut Endpoint)) -> Result<(), Error> {
        self.call_all(|all| {
            all.iter_mut().for_each(event);
            Ok(())
        })
    }
}

impl<'a> AllEndpoints<'a> {
    pub(super) fn add(&mut self, lock: &'a Lock<Endpoint>) {
        self.guards[self.count()] = lock.lock().ok();
    }

    pub(super) fn count(&self) -> usize {
        self.guards.iter().flatten().count()
    }

    pub(super) fn owner(&self) -> &'a Endpoints {
        self.owner
    }

    pub fn iter(&self) -> impl Iterator<Item = &Endpoint> + Clone {
        self.guards.iter().flatten().map(|guard| &**guard)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.guards.iter_mut().flatten().map(|guard| &mut **guard)
    }

    /// The endpoint that `target` names. If there is none, the first will not know the object.
    pub fn get(&mut self, target: impl Target) -> &mut Endpoint {
        let index = Some(usize::from(target.endpoint(&self.owner.directory)));
        let index = index.filter(|&index| index < self.count()).unwrap_or(0);
        self.guards[index].as_mut().expect("the endpoints that exist come first")
    }

    pub fn snapshots(&self) -> Vec<Snapshot<'_>> {
        self.iter().map(Endpoint::snapshot).collect()
    }

    /// Begins to close a context. Returns what is left in it, in the order in which the caller is to destroy
    /// that: the handles to XRC receive QPs first.
    pub fn begin_close(&mut self, context: ContextId) -> (Vec<XrcQp>, Vec<Object>) {
        let mut objects: Vec<_> =
            self.iter_mut().flat_map(|it| it.queues_to_close(context)).collect();
        objects.sort();
        (self.get(FIRST).begin_close(context, &mut objects), objects)
    }

    /// The `wr_id`s of a QP's receive completions that have not been polled.
    pub fn unpolled_receives(&self, id: QpId) -> Vec<u64> {
        let snapshots = self.snapshots();
        let cq = snapshots.iter().find_map(|it| it.qps.find(id)?.bindings().receive_cq);
        let unpolled = snapshots.iter().flat_map(|it| it.resources.cqs().unpolled(cq, id));
        unpolled.filter(|it| it.opcode.is_receive()).map(|it| it.id).collect()
    }

    /// Stops for good, as when the daemon has ended and with it any certainty about QP numbers.
    pub fn fail(&mut self) {
        self.iter_mut().for_each(Endpoint::stop);
        self.iter_mut().for_each(Endpoint::read_messages);
        self.owner.common.lock().on_failure();
    }
}
