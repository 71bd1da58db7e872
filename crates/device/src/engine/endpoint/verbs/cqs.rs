//! Completion queues.

use std::time::Duration;

use crate::engine::endpoint::Endpoint;
use crate::engine::event::{Event, Notify, Object};
use crate::engine::objects::cq::{Cq, CqSpec, Cqe};
use crate::engine::objects::siblings::Queue;
use crate::engine::objects::table::CqId;
use crate::error::Error;
use crate::settings::policies::Policy;

impl Endpoint {
    pub fn create_cq(&mut self, spec: CqSpec) -> Result<(CqId, u32), Error> {
        let cq = Cq::new(spec, self.limits.max_cqe)?;
        self.check_working()?;
        let capacity = cq.capacity();
        self.path.resources().cqs().table().check_room()?;
        let id = self.common().add_cq()?;
        self.adopt(Queue::Cq(id));
        self.path.resources_mut().cqs_mut().insert(id, cq);
        self.path.emit(Event::Created(Object::Cq(id.0)));
        Ok((id, capacity))
    }

    pub fn resize_cq(&mut self, id: CqId, entries: u32) -> Result<u32, Error> {
        self.check_working()?;
        self.path.resources_mut().cqs_mut().get(id)?.resize(entries, self.limits.max_cqe)
    }

    pub fn destroy_cq(&mut self, id: CqId) -> Result<(), Error> {
        self.common().remove_cq(id)?;
        if let Some(cq) = self.path.resources_mut().cqs_mut().take(id) {
            cq.withdraw_events();
            self.path.resources().withdraw_events(cq.owner());
        }
        self.path.emit(Event::Destroyed(Object::Cq(id.0)));
        Ok(())
    }

    /// For how long `--chaos` holds up a thread that is about to arm a CQ.
    pub(crate) fn arming_delay(&mut self) -> Option<Duration> {
        self.path.resources_mut().chaos()?.arming_delay()
    }

    /// Runs a pass, and says whether a CQ is empty after it.
    pub(crate) fn stays_empty(&mut self, id: CqId) -> Result<bool, Error> {
        self.program_pass();
        self.is_cq_empty(id)
    }

    pub(crate) fn is_cq_empty(&self, id: CqId) -> Result<bool, Error> {
        self.path.resources().cqs().is_empty(id)
    }

    /// Returns whether the CQ has a channel, on which the program may sleep.
    pub(crate) fn arm_cq(&mut self, id: CqId, solicited_only: bool) -> Result<bool, Error> {
        let has_channel = self.path.resources_mut().cqs_mut().arm(id, solicited_only)?;
        if has_channel {
            self.program.on_arming(self.path.resources().cqs().has_backlog());
            if self.path.tracing().packets {
                let notify = if solicited_only { Notify::Solicited } else { Notify::Next };
                self.path.emit(Event::CqArmed(id, notify));
            }
            self.arm_in_threads_place();
        }
        Ok(has_channel)
    }

    pub fn arm_cq_when_unpolled(&mut self, id: CqId) -> Result<(), Error> {
        self.path.resources_mut().cqs_mut().defer_arming(id)?;
        if self.failed || self.program.is_external() {
            self.path.resources_mut().cqs_mut().arm_deferred();
        }
        self.program.on_post();
        Ok(())
    }

    /// The thread that has been making this endpoint's progress has armed a CQ of another.
    pub(crate) fn on_sibling_armed(&mut self) {
        self.program.on_sibling_arming(self.path.resources().cqs().has_backlog());
    }

    /// See [`Endpoints::begin_event_spin`](crate::engine::endpoints::Endpoints::begin_event_spin).
    pub(crate) fn begin_event_spin(&mut self) -> bool {
        self.program.begin_event_spin()
    }

    pub(crate) fn end_event_spin(&mut self, has_paid: bool) {
        self.program.end_event_spin(has_paid);
        self.path.links_mut().shm_mut().set_polling(false);
    }

    #[inline(always)]
    pub(crate) fn poll_cq(
        &mut self,
        id: CqId,
        max: usize,
        take: impl FnMut(usize, &Cqe),
    ) -> Result<usize, Error> {
        if self.path.resources_mut().cqs_mut().get(id)?.rewind_if_empty() {
            self.program_pass();
        } else {
            // A program takes a short count to mean that the CQ is drained.
            self.read_messages();
            self.pass_now_and_then();
        }
        self.path.resources_mut().siblings_mut().on_poll();
        if self.inspection.is_some() {
            self.inspect_poll(id, max);
        }
        let count = self.path.poll(id, max, take)?;
        self.path.links_mut().shm_mut().set_polling(self.program.on_poll(count == 0));
        Ok(count)
    }

    #[cold]
    fn inspect_poll(&mut self, id: CqId, max: usize) {
        self.path.resources_mut().end_delays();
        if self.path.tracing().work {
            self.path.emit(Event::Polling(id));
        }
        for position in 0..max {
            let cq = self.path.resources().cqs().table().find(id);
            let Some(&entry) = cq.and_then(|cq| cq.entries().get(position)) else { break };
            self.path.on_polled(&entry);
        }
    }

    /// After an empty poll: the sibling that the caller is to help, and whether it is to offer its core to
    /// others and then to call [`on_yield`](Self::on_yield).
    #[inline(always)]
    pub(crate) fn on_empty_poll(&mut self) -> (Option<u8>, bool) {
        (
            self.path
                .resources_mut()
                .siblings_mut()
                .next_to_help()
                .filter(|_| self.policies.has(Policy::Help)),
            self.program.yielding().is_due(),
        )
    }

    pub fn on_yield(&mut self, took: Duration) {
        self.program.yielding().on_yield(took);
    }
}
