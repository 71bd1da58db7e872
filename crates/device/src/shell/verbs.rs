//! The verbs, as a program's threads call them. What may take long is done outside the lock.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyverbs_sys::events::EventQueue;
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, PdId, QpAttr, QpCap, Sge, State};
use anyverbs_wire::{Gid, Qpn};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::diag::probes::Step;
use crate::engine::datapath::work::Poster;
use crate::engine::endpoint::verbs::qps::QpSpec;
use crate::engine::endpoint::verbs::srqs::{SrqReport, SrqSpec};
use crate::engine::endpoints::FIRST;
use crate::engine::endpoints::polling::{AfterPoll, Attempt, Polled};
use crate::engine::event::Object;
use crate::engine::objects::async_events::AsyncEvent;
use crate::engine::objects::cq::{CqSpec, Cqe};
use crate::engine::objects::keys::{Keys, MwType};
use crate::engine::objects::qps::QpReport;
use crate::engine::objects::table::{ContextId, CqId, QpId, SrqId};
use crate::engine::policy::spin::SPIN;
use crate::error::Error;
use crate::settings::faults::Verb;
use crate::shell::call_faults::Uncounted;
use crate::shell::device::Device;
use crate::shell::platform::CompChannel;

/// Checks a region and brings its pages in.
fn prepare(memory: &Region, start: u64, access: Access) -> Result<u64, Error> {
    let start = Keys::check_region(memory, start, access)?;
    if !access.contains(Access::ON_DEMAND) {
        memory.populate(access.contains(Access::LOCAL_WRITE)).map_err(|_| Error::Unmapped)?;
    }
    Ok(start)
}

impl Device {
    /// Opens a context. Its asynchronous events go to `events`.
    pub fn open_context(&self, events: Arc<EventQueue<AsyncEvent>>) -> Result<ContextId, Error> {
        self.verb(Verb::OpenDevice, FIRST, |it| it.open_context(self.position(), events))
    }

    /// Closes a context, and destroys what is left in it. What another context still uses stays until the
    /// device closes.
    pub fn close_context(&self, context: ContextId) -> Result<(), Error> {
        let (handles, objects) =
            self.endpoints_for(None)?.call_all(|all| Ok(all.begin_close(context)))?;
        let _uncounted = Uncounted::begin();
        handles.into_iter().for_each(|qp| drop(self.close_xrc_qp(qp)));
        for object in objects {
            let _ = match object {
                Object::Qp(id) => self.destroy_qp(QpId(id)),
                Object::Srq(id) => self.destroy_srq(SrqId(id)),
                Object::Cq(id) => self.destroy_cq(CqId(id)),
                Object::Mr(key) => self.remove_key(key),
                Object::Pd(id) => self.close_xrcd(PdId(id)),
            };
        }
        self.call(FIRST, |it| it.finish_close(context))
    }

    /// Makes a protection domain.
    pub fn alloc_pd(&self, context: ContextId) -> Result<PdId, Error> {
        self.verb(Verb::AllocPd, FIRST, |it| it.alloc_pd(context)).inspect(|&pd| self.on_new_pd(pd))
    }

    /// Destroys a protection domain that holds nothing.
    pub fn dealloc_pd(&self, pd: PdId) -> Result<(), Error> {
        self.verb(Verb::DeallocPd, FIRST, |it| it.dealloc_pd(pd))
            .map(drop)
            .map_err(|error| self.name_holders(Object::Pd(pd.0), error))
    }

    /// Counts an object that the caller keeps in a PD, such as an address handle, or its end.
    pub fn count_pd_handle(&self, pd: PdId, more: bool) -> Result<(), Error> {
        if more {
            Error::check_memory(0)?;
        }
        self.call(FIRST, |it| it.count_pd_handle(pd, more))
    }

    /// Registers memory, which requests then address from `start`. The key is local and remote.
    pub fn register(
        &self,
        pd: PdId,
        memory: Region,
        start: u64,
        access: Access,
    ) -> Result<u32, Error> {
        let start = prepare(&memory, start, access)?;
        self.verb(Verb::RegMr, FIRST, |it| it.register(pd, memory, start, access))
            .inspect(|_| self.on_keys_changed())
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
        self.endpoints_for(Some(Verb::ReregMr))?
            .change_key(key, |it| it.reregister(key, pd, memory, start, access))
            .inspect(|()| self.on_keys_changed())
            .map_err(|error| self.name_holders(Object::Mr(key), error))
    }

    /// Takes the memory and the rights away from a region that peers cannot reach. Its key stays
    /// taken, so requests that still name it fail, and never find another region under it.
    pub fn empty_region(&self, pd: PdId, key: u32) -> Result<(), Error> {
        self.endpoints_for(None)?.change_key(key, |it| it.empty_region(pd, key))
    }

    /// Checks a range of an on-demand region for `access`, and with `populate` brings its pages in.
    pub fn prefetch(
        &self,
        pd: PdId,
        sge: &Sge,
        access: Access,
        populate: bool,
    ) -> Result<(), Error> {
        let memory =
            self.call(FIRST, |it| it.on_demand_range(pd, sge, access).map_err(Error::Denied))?;
        if populate {
            memory.populate(!access.is_empty()).map_err(|_| Error::Unmapped)
        } else {
            Ok(())
        }
    }

    /// Makes an unbound window, and returns its key.
    pub fn create_window(&self, pd: PdId, mw_type: MwType) -> Result<u32, Error> {
        self.verb(Verb::AllocMw, FIRST, |it| it.create_window(pd, mw_type))
    }

    /// [`remove_key`](Self::remove_key) as a program's verb, which `--fault` can make fail.
    pub fn deregister(&self, key: u32) -> Result<(), Error> {
        self.endpoints_for(Some(Verb::DeregMr))?
            .change_key(key, |it| it.remove_key(key))
            .inspect(|()| self.on_keys_changed())
            .map_err(|error| self.name_holders(Object::Mr(key), error))
    }

    /// Removes a region or a window. When this returns, no byte is touched through it any more.
    pub fn remove_key(&self, key: u32) -> Result<(), Error> {
        self.endpoints_for(None)?
            .change_key(key, |it| it.remove_key(key))
            .inspect(|()| self.on_keys_changed())
    }

    /// Makes a completion queue, and returns it with its true size.
    pub fn create_cq(&self, spec: CqSpec) -> Result<(CqId, u32), Error> {
        self.verb(Verb::CreateCq, FIRST, |it| it.create_cq(spec))
    }

    /// Changes a CQ's size and keeps its completions in order. Returns the true size.
    pub fn resize_cq(&self, id: CqId, entries: u32) -> Result<u32, Error> {
        self.verb(Verb::ResizeCq, id, |it| it.resize_cq(id, entries))
    }

    /// Destroys a CQ that nothing completes to, with its events that are still queued.
    pub fn destroy_cq(&self, id: CqId) -> Result<(), Error> {
        self.verb(Verb::DestroyCq, id, |it| it.destroy_cq(id))
            .inspect(|()| self.on_step(Step::DestroyedCq(id)))
            .map_err(|error| self.name_holders(Object::Cq(id.0), error))
    }

    /// Asks for one event: at the next completion, or at the next solicited or failed one.
    pub fn arm_cq(&self, id: CqId, solicited_only: bool) -> Result<(), Error> {
        self.endpoints_for(Some(Verb::ReqNotifyCq))?.arm_cq(id, solicited_only)
    }

    /// Asks for one event, at the first completion that is in the CQ once the program has stopped polling it.
    pub fn arm_cq_when_unpolled(&self, id: CqId) -> Result<(), Error> {
        self.call(id, |it| it.arm_cq_when_unpolled(id))
    }

    /// Makes progress, and passes up to `max` completions to `take`, each with its position.
    #[inline(always)]
    pub fn poll_cq(
        &self,
        id: CqId,
        max: usize,
        mut take: impl FnMut(usize, &Cqe),
    ) -> Result<usize, Error> {
        let endpoints = self.endpoints_for(Some(Verb::PollCq))?;
        let run_stats = self.shared().run_stats();
        let (count, attempt) = endpoints.try_poll(
            id,
            max,
            #[inline(always)]
            |position, entry| take(position, entry),
        )?;
        if !matches!(attempt, Attempt::Done) || run_stats.is_prompt() {
            return self.finish_poll(id, max, (count, attempt), take);
        }
        Ok(count)
    }

    /// Does what a poll has left for its caller to do, without the endpoint's lock.
    #[cold]
    #[inline(never)]
    fn finish_poll(
        &self,
        id: CqId,
        max: usize,
        tried: (usize, Attempt),
        mut take: impl FnMut(usize, &Cqe),
    ) -> Result<usize, Error> {
        let endpoints = self.shared().endpoints();
        let mut polled = endpoints.finish_poll(id, max, tried, &mut take)?;
        if polled.next == AfterPoll::Yield {
            let start = Instant::now();
            std::thread::yield_now();
            polled = endpoints.poll_again(id, max, Some(start.elapsed()), &mut take)?;
        }
        let Polled { mut count, next } = polled;
        if next == AfterPoll::SpinForReply {
            while endpoints.spin_for_reply(id) {}
            if count < max {
                count +=
                    endpoints.take_waiting(id, max - count, |at, it| take(polled.count + at, it));
            }
        }
        if count > 0 {
            self.shared().run_stats().on_completions();
        }
        Ok(count)
    }

    /// For a thread that is about to sleep on a completion channel: makes progress for a moment, if that is likely
    /// to bring an event. Returns whether there is one.
    pub fn spin_for_event(&self, channel: &CompChannel) -> Result<bool, Error> {
        let endpoints = self.endpoints_for(None)?;
        let Some(spin) = endpoints.begin_event_spin() else { return Ok(false) };
        let start = Instant::now();
        while channel.is_empty() && start.elapsed() < SPIN {
            endpoints.run_event_spin(&spin);
        }
        // An event that has come while this thread was off its core speaks against spinning.
        let has_event = !channel.is_empty();
        endpoints.end_event_spin(spin, has_event && start.elapsed() < 2 * SPIN);
        Ok(has_event)
    }

    /// Makes a shared receive queue.
    pub fn create_srq(&self, spec: &SrqSpec) -> Result<SrqId, Error> {
        self.endpoints_for(Some(Verb::CreateSrq))?.call_all(|all| all.create_srq(spec))
    }

    /// Changes an SRQ's size, keeping its receives in order, or arms its limit.
    pub fn modify_srq(
        &self,
        id: SrqId,
        depth: Option<u32>,
        limit: Option<u32>,
    ) -> Result<(), Error> {
        self.verb(Verb::ModifySrq, id, |it| it.modify_srq(id, depth, limit))
    }

    /// The number by which XRC requests name an SRQ. No other in the fabric has it.
    pub fn srq_number(&self, id: SrqId) -> Result<u32, Error> {
        self.call(id, |it| it.srq_number(id))
    }

    /// An SRQ's attributes.
    pub fn query_srq(&self, id: SrqId) -> Result<SrqReport, Error> {
        self.call(id, |it| it.query_srq(id))
    }

    /// Destroys an SRQ that no QP uses.
    pub fn destroy_srq(&self, id: SrqId) -> Result<(), Error> {
        self.verb(Verb::DestroySrq, id, |it| it.destroy_srq(id))
            .map_err(|error| self.name_holders(Object::Srq(id.0), error))
    }

    /// Makes a queue pair, and returns it with its number and the true sizes of its queues.
    pub fn create_qp(&self, spec: &QpSpec) -> Result<(QpId, Qpn, QpCap), Error> {
        self.endpoints_for(Some(Verb::CreateQp))?
            .call_all(|all| all.create_qp(spec))
            .inspect(|&(id, ..)| self.on_step(Step::Created(id, spec.send_cq)))
            .map_err(|error| self.excuse_probe(spec, error))
    }

    /// Sets attributes and changes state, or refuses and changes nothing.
    pub fn modify_qp(&self, id: QpId, attr: &QpAttr) -> Result<State, Error> {
        self.on_step(Step::Modified(id));
        self.verb(Verb::ModifyQp, id, |it| it.modify_qp(id, attr))
            .inspect(|_| self.check_peer(attr))
    }

    /// Makes the changes for RTR and for RTS, or refuses and makes neither. No state change leads
    /// back from RTR without discarding the receives. For `--fault` these are two calls.
    pub fn connect_qp(&self, id: QpId, rtr: &QpAttr, rts: &QpAttr) -> Result<(), Error> {
        self.admit(Verb::ModifyQp)?;
        self.verb(Verb::ModifyQp, id, |it| it.connect_qp(id, rtr, rts))
            .inspect(|()| self.check_peer(rtr))
    }

    /// A queue pair's state and attributes.
    pub fn query_qp(&self, id: QpId) -> Result<QpReport, Error> {
        self.verb(Verb::QueryQp, id, |it| it.query_qp(id))
    }

    /// A queue pair's state. This is no verb, and `--fault` does not count it.
    pub fn state_of(&self, id: QpId) -> Result<State, Error> {
        Ok(self.call(id, |it| it.query_qp(id))?.state)
    }

    /// Destroys a queue pair. Its work ends without completions, and its queued events go too.
    pub fn destroy_qp(&self, id: QpId) -> Result<(), Error> {
        if self.call(id, |it| Ok(it.has_unsent_output_of(id)))? {
            self.shared().linger(|it| it.has_unsent_output_of(id));
        }
        self.verb(Verb::DestroyQp, id, |it| it.destroy_qp(id))
            .inspect(|()| self.on_step(Step::Destroyed(id)))
    }

    /// Lets a UD queue pair receive what is sent to a group. Joining again changes nothing.
    pub fn attach(&self, id: QpId, group: Gid) -> Result<(), Error> {
        self.verb(Verb::AttachMcast, id, |it| it.attach(id, group))
    }

    /// Ends an attachment.
    pub fn detach(&self, id: QpId, group: Gid) -> Result<(), Error> {
        self.call(id, |it| it.detach(id, group))
    }

    /// Lets `post` add requests, and sends those that it did add, however it ends, unless it expects more.
    #[inline(always)]
    pub fn post_sends(
        &self,
        id: QpId,
        post: impl FnOnce(&mut Poster<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.endpoints_for(Some(Verb::PostSend))?.call_on_data_path(
            id,
            #[inline(always)]
            |it| it.post_sends(id, post),
        )
    }

    /// Posts receives until one is refused.
    #[inline(always)]
    pub fn post_receives<'a>(
        &self,
        id: QpId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        self.endpoints_for(Some(Verb::PostRecv))?.call_on_data_path(
            id,
            #[inline(always)]
            |it| it.post_receives(id, receives),
        )
    }

    /// Posts receives to an SRQ until one is refused.
    #[inline(always)]
    pub fn post_srq_receives<'a>(
        &self,
        id: SrqId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        self.endpoints_for(Some(Verb::PostSrqRecv))?.call_on_data_path(
            id,
            #[inline(always)]
            |it| it.post_srq_receives(id, receives),
        )
    }
}

/// What no C verb does, for RDS and the messenger.
impl Device {
    /// Lets a queue pair take receives from its SRQ until it has taken `total` in all.
    pub fn limit_shared_receives(&self, id: QpId, total: u64) -> Result<(), Error> {
        self.call(id, |it| it.limit_shared_receives(id, total))
    }

    /// Stops a queue pair, and names the receives that it has taken from its SRQ and that nobody has
    /// polled. Destroying the QP forgets those, and nothing else would tell that their memory is free.
    pub fn reclaim_srq_receives(&self, id: QpId) -> Result<Vec<u64>, Error> {
        self.modify_qp(id, &QpAttr { state: Some(State::Error), ..QpAttr::default() })?;
        self.endpoints_for(None)?.call_all(|all| Ok(all.unpolled_receives(id)))
    }

    /// Runs a pass in which a queue pair's plain SENDs of up to `max_length` bytes go into `into`, with
    /// neither a receive nor a completion, until one cannot. Returns how many did, and their bytes.
    pub fn receive_directly(
        &self,
        id: QpId,
        into: &mut [u8],
        max_length: usize,
    ) -> Result<(usize, usize), Error> {
        self.endpoints_for(None)?
            .call_on_data_path(id, |it| it.receive_directly(id, into, max_length))
    }

    /// Lets the caller's event loop make progress on the network in place of the progress thread, which on
    /// one core saves two changes of thread for each packet that completes something.
    ///
    /// Returns the sockets. The caller must [`drive`](Self::drive) when one is readable, and ask for
    /// [`poll_timeout`](Self::poll_timeout) before it sleeps. It must join no multicast group. If it is
    /// stopped, nobody sends the ACKs that it has delayed for SENDs, so its protocol must acknowledge those itself.
    /// Once the interface has gained an address, the thread watches the sockets too.
    pub fn take_over(&self) -> Result<Vec<impl AsFd + use<>>, Error> {
        self.call(FIRST, |it| {
            it.take_over();
            Ok(it.descriptors().to_vec())
        })
    }

    /// Takes in what has arrived on the socket at position `readable`, or on all, and sends what
    /// can go. For one socket, ACKs wait for a reply to travel with, until the call before the sleep.
    pub fn drive(&self, readable: Option<usize>) -> Result<(), Error> {
        self.tell(|it| it.drive(readable))
    }

    /// Acts on the timers that have expired, and says how soon to [`drive`](Self::drive) in any case.
    pub fn poll_timeout(&self) -> Result<Option<Duration>, Error> {
        self.call(FIRST, |it| Ok(it.poll_timeout()))
    }

    /// Waits until the progress thread has begun a new turn and the verbs under way have ended. None
    /// then goes by the number that a descriptor had before this call.
    pub fn synchronize(&self) {
        /// The thread may have ended with the daemon.
        const TIMEOUT: Duration = Duration::from_secs(1);
        let (doorbell, start) = (self.shared().signals().doorbell(), Instant::now());
        let is_ringing = || {
            let mut polled = [PollFd::new(doorbell, PollFlags::IN)];
            rustix::event::poll(&mut polled, Some(&Timespec::default())) != Ok(0)
        };
        // The thread clears the doorbell between two turns.
        doorbell.ring();
        while is_ringing() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_micros(50));
        }
        drop(self.endpoints_for(None).and_then(|it| it.tell_all(|_| {})));
    }
}
