//! The endpoints of one device, each behind a lock of its own, so that threads with their own queues share
//! nothing on the data path.
//!
//! # Driving them
//!
//! Any thread may [call](Endpoints::call) an endpoint at any time, for a verb or a control event. One thread,
//! the progress thread, takes a [turn](Endpoints::thread_turn) when [`Process::wake_thread`] or a peer has rung
//! its doorbell, when a socket that it was told to watch is readable, and when the timeout of its last turn
//! is over. Then no work waits while everyone sleeps.
//!
//! A call takes one endpoint's lock, and [`Endpoints::call_all`] all of them, in the order of their indexes.

pub mod all;
mod placement;
pub mod polling;
pub mod thread;

use std::io;
use std::sync::Arc;

use anyverbs_sys::lock::{Guard, Lock, Reentered};
use anyverbs_transport::limits;
use anyverbs_wire::cold_path;
use once_cell::race::OnceBox;

use crate::engine::endpoint::{Endpoint, EndpointParts, FollowUp};
use crate::engine::links::peer::ChannelEnd;
use crate::engine::objects::common::Common;
use crate::engine::objects::siblings::{Directory, Queue};
use crate::engine::objects::table::{CqId, QpId, SrqId};
use crate::engine::platform::Platform;
use crate::error::Error;
use crate::settings::policies::Policies;

/// What the endpoints need from the process that they are in.
pub trait Process: Send + Sync {
    /// How many endpoints are of use, as far as the calling thread can tell.
    fn max_endpoints(&self) -> usize;
    /// What another endpoint is made of.
    fn parts(&self, index: u8) -> io::Result<EndpointParts>;
    /// The two ends of a channel between two endpoints.
    fn channel(&self) -> io::Result<[ChannelEnd; 2]>;
    /// Rings the progress thread's doorbell.
    fn wake_thread(&self);
    /// The observer has had events, and no lock is held any more.
    fn after_events(&self);
    /// A poll is about to return an error completion, and no lock is held any more.
    fn after_error_completion(&self);
    /// An endpoint is about to fail after a panic. The progress thread must then call
    /// [`Endpoints::fail_after_panic`].
    fn on_panic(&self);
}

/// What names the endpoint for a call: its index, or an object that it has.
pub trait Target: Copy {
    fn endpoint(self, directory: &Directory) -> u8;

    /// False if the object may have moved on before its endpoint's lock was held.
    #[inline(always)]
    fn is_on(self, _: &Endpoint) -> bool {
        true
    }
}

/// The index of the endpoint that every device has. The network and XRC domains are its alone.
pub const FIRST: u8 = 0;

impl Target for u8 {
    #[inline(always)]
    fn endpoint(self, _: &Directory) -> u8 {
        self
    }
}

impl Target for QpId {
    #[inline(always)]
    fn endpoint(self, _: &Directory) -> u8 {
        self.endpoint_index()
    }
}

impl Target for CqId {
    #[inline(always)]
    fn endpoint(self, directory: &Directory) -> u8 {
        directory.home(Queue::Cq(self))
    }

    #[inline(always)]
    fn is_on(self, endpoint: &Endpoint) -> bool {
        endpoint.snapshot().resources.cqs().table().find(self).is_some()
    }
}

impl Target for SrqId {
    #[inline(always)]
    fn endpoint(self, directory: &Directory) -> u8 {
        directory.home(Queue::Srq(self))
    }

    #[inline(always)]
    fn is_on(self, endpoint: &Endpoint) -> bool {
        endpoint.snapshot().resources.srqs().find(self).is_some()
    }
}

/// How a caller waits for a lock: [`Lock::wait`] if it has just tried that, and else [`Lock::lock`].
type LockWay<'a> = fn(&'a Lock<Endpoint>) -> Result<Guard<'a, Endpoint>, Reentered>;

/// No two of these share a cache line.
#[repr(align(128))]
struct LockedEndpoint(Lock<Endpoint>);

impl LockedEndpoint {
    fn new(endpoint: Endpoint) -> Box<Self> {
        Box::new(Self(Lock::new(endpoint)))
    }
}

pub struct Endpoints {
    /// Those that exist come first. None is ever removed.
    entries: [OnceBox<LockedEndpoint>; limits::ENDPOINTS],
    common: Common,
    directory: Arc<Directory>,
    platform: Arc<dyn Platform>,
    process: Box<dyn Process>,
    policies: Policies,
}

/// Fails an endpoint if it is dropped, which only a panic does.
struct OnUnwind<'a>(&'a Endpoints, &'a mut Endpoint);

impl Drop for OnUnwind<'_> {
    fn drop(&mut self) {
        self.0.process.on_panic();
        self.1.fail_after_panic();
    }
}

impl Endpoints {
    /// `seed` chooses keys and QP numbers.
    pub fn new(first: EndpointParts, process: Box<dyn Process>, seed: u64) -> Self {
        let (common, directory) =
            (Common::new(&first.counters, first.limits, seed), Directory::new());
        let policies = first.policies;
        let (platform, entries) = (first.platform.clone(), <[OnceBox<_>; _]>::default());
        entries[0]
            .get_or_init(|| LockedEndpoint::new(Endpoint::new(first, &common, directory.clone())));
        Self { entries, common, directory, platform, process, policies }
    }

    #[inline(always)]
    fn lock_of(&self, index: u8) -> Option<&Lock<Endpoint>> {
        self.entries[usize::from(index) % limits::ENDPOINTS].get().map(|entry| &entry.0)
    }

    /// Whether there is more than one endpoint.
    #[inline(always)]
    pub fn are_several(&self) -> bool {
        self.lock_of(1).is_some()
    }

    /// The locks, for a caller that must not wait for one for ever.
    pub fn locks(&self) -> impl Iterator<Item = &Lock<Endpoint>> {
        self.entries.iter().map_while(|entry| Some(&entry.get()?.0))
    }

    /// Refuses a call from a signal handler that has interrupted another call.
    pub fn check_not_in_call(&self) -> Result<(), Error> {
        if self.locks().any(Lock::is_held_here) { Err(Error::Reentered) } else { Ok(()) }
    }

    /// Returns `None` where [`lock_slowly`](Self::lock_slowly) is needed.
    #[inline(always)]
    fn try_lock(&self, target: impl Target) -> Option<Guard<'_, Endpoint>> {
        let index = target.endpoint(&self.directory);
        let guard = self.lock_of(index)?.try_lock()?;
        // This may be a signal handler, on a thread that has the common objects through another endpoint.
        (!guard.snapshot().resources.common().is_held() && target.is_on(&guard)).then_some(guard)
    }

    /// Locks the target's endpoint through `lock`. Returns `None` in a signal handler that has interrupted
    /// another call.
    #[cold]
    #[inline(never)]
    fn lock_slowly<'a>(
        &'a self,
        target: impl Target,
        lock: LockWay<'a>,
    ) -> Option<Guard<'a, Endpoint>> {
        self.check_not_in_call().ok()?;
        loop {
            let index = target.endpoint(&self.directory);
            // An id that names no endpoint is unknown to the first.
            let guard = lock(self.lock_of(index).or(self.lock_of(FIRST))?).ok()?;
            if target.endpoint(&self.directory) == index {
                return Some(guard);
            }
        }
    }

    /// Runs `call` on an endpoint.
    pub fn call<T>(
        &self,
        target: impl Target,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut endpoint = self.lock_slowly(target, Lock::lock).ok_or(Error::Reentered)?;
        self.run(&mut endpoint, Endpoint::read_messages);
        self.run_and_release(endpoint, call)
    }

    /// [`call`](Self::call), for what the endpoint cannot refuse.
    pub fn tell(
        &self,
        target: impl Target,
        event: impl FnOnce(&mut Endpoint),
    ) -> Result<(), Error> {
        self.call(target, |endpoint| {
            event(endpoint);
            Ok(())
        })
    }

    /// [`call`](Self::call), for posting and polling. It reads no other endpoint's lock unless it has to wait,
    /// so in a signal handler it may succeed where `call` is refused.
    #[inline(always)]
    pub fn call_on_data_path<T>(
        &self,
        target: impl Target,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match self.try_lock(target).or_else(|| self.lock_slowly(target, Lock::wait)) {
            Some(endpoint) => self.run_and_release(endpoint, call),
            None => {
                cold_path();
                Err(Error::Reentered)
            }
        }
    }

    #[inline(always)]
    fn run<T>(&self, endpoint: &mut Endpoint, call: impl FnOnce(&mut Endpoint) -> T) -> T {
        let on_unwind = OnUnwind(self, endpoint);
        let value = call(on_unwind.1);
        std::mem::forget(on_unwind);
        value
    }

    /// Whatever wakes a thread that wants the lock, or takes another lock, comes after the release.
    #[inline(always)]
    fn run_and_release<T>(
        &self,
        mut endpoint: Guard<'_, Endpoint>,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // Success and failure each have their own release, so that a large error stays off the usual path.
        match self.run(&mut endpoint, call) {
            Ok(value) => {
                self.release(endpoint);
                Ok(value)
            }
            Err(error) => {
                cold_path();
                self.finish_and_release(endpoint);
                Err(error)
            }
        }
    }

    #[inline(always)]
    fn release(&self, endpoint: Guard<'_, Endpoint>) {
        if endpoint.has_unfinished_call() {
            cold_path();
            self.finish_and_release(endpoint);
        }
    }

    #[inline(never)]
    fn finish_and_release(&self, mut endpoint: Guard<'_, Endpoint>) {
        let follow_up = self.run(&mut endpoint, Endpoint::finish_call);
        drop(endpoint);
        if let Some(follow_up) = follow_up {
            self.follow_up(follow_up);
        }
    }

    #[cold]
    fn follow_up(
        &self,
        FollowUp { mut wake_thread, addressed, has_events, has_polled_error }: FollowUp,
    ) {
        if has_events {
            self.process.after_events();
        }
        for index in (0..limits::ENDPOINTS as u8).filter(|index| addressed >> index & 1 != 0) {
            // Every call reads the endpoint's messages. If none can be made here, the thread makes one.
            wake_thread |= self.tell(index, |_| {}).is_err();
        }
        if wake_thread {
            self.process.wake_thread();
        }
        if has_polled_error {
            self.process.after_error_completion();
        }
    }

    /// Fails every endpoint, after a panic in any.
    pub fn fail_after_panic(&self) {
        self.process.on_panic();
        // The second round takes in the completions that the first has flushed to other endpoints' CQs.
        for lock in self.locks().chain(self.locks()) {
            if let Ok(mut endpoint) = lock.lock() {
                endpoint.fail_after_panic();
            }
        }
    }
}
