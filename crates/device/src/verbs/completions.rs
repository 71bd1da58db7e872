//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::objects::{Arming, Cq, Users};
use crate::probe::Object;
use crate::{CompChannel, CqId, Cqe, Device, Error, Owner, Verb};

/// What a completion queue is to be.
#[derive(Clone, Debug)]
pub struct CqSpec {
    /// Where its events go, and the token that they carry.
    pub owner: Owner,
    /// The least number of completions that it must hold.
    pub entries: u32,
    /// Its completion channel.
    pub channel: Option<Arc<CompChannel>>,
    /// Whether completions record their time.
    pub timestamps: bool,
    /// Whether an overflow only loses the oldest completion.
    pub ignore_overrun: bool,
}

impl Device {
    /// Makes a completion queue, and returns it with its true size.
    pub fn create_cq(&self, spec: CqSpec) -> Result<(CqId, u32), Error> {
        let mut cq = Cq {
            entries: VecDeque::new(),
            capacity: 0,
            owner: spec.owner,
            channel: spec.channel,
            arming: Arming::Off,
            timestamps: spec.timestamps,
            ignore_overrun: spec.ignore_overrun,
            overrun: false,
            users: Users::default(),
        };
        let limits = self.port().limits();
        let capacity = cq.resize(spec.entries, limits.max_cqe)?;
        let resources = &mut self.enter_verb_unfailed(Verb::CreateCq)?.resources;
        resources.cqs.check_room(limits.max_cq, 0)?;
        let id = resources.cqs.insert(cq);
        resources.on_made(Object::Cq(id.0));
        Ok((id, capacity))
    }

    /// Changes a queue's size and keeps its completions in order. Returns the true size.
    pub fn resize_cq(&self, id: CqId, entries: u32) -> Result<u32, Error> {
        self.enter_verb_unfailed(Verb::ResizeCq)?
            .resources
            .cqs
            .get(id)?
            .resize(entries, self.port().limits().max_cqe)
    }

    /// Destroys a queue that nothing completes to. Its events that are still queued go with it.
    pub fn destroy_cq(&self, id: CqId) -> Result<(), Error> {
        let resources = &mut self.enter_verb(Verb::DestroyCq)?.resources;
        let cq = resources.cqs.remove_unused(id, |cq| &cq.users)?;
        resources.on_destroyed(Object::Cq(id.0));
        resources.armed -= u32::from(cq.arming != Arming::Off);
        cq.owner.withdraw(&resources.contexts);
        cq.channel
            .iter()
            .for_each(|channel| drop(channel.remove(|&token| token == cq.owner.token)));
        Ok(())
    }

    /// Asks for one event: at the next completion, or at the next solicited or failed one.
    pub fn arm_cq(&self, id: CqId, solicited_only: bool) -> Result<(), Error> {
        let mut engine = self.enter_verb(Verb::ReqNotifyCq)?;
        let cq = engine.resources.cqs.get(id)?;
        if cq.channel.is_some() {
            let before = cq.arming;
            cq.arming = before.max(if solicited_only { Arming::Solicited } else { Arming::Next });
            engine.resources.armed += u32::from(before == Arming::Off);
            engine.policy.on_arming();
        }
        Ok(())
    }

    /// Makes progress, and passes up to `max` completions to `take`, each with its position.
    #[inline(always)]
    pub fn poll_cq(
        &self,
        id: CqId,
        max: usize,
        mut take: impl FnMut(usize, &Cqe),
    ) -> Result<usize, Error> {
        let mut guard = self.enter_verb(Verb::PollCq)?;
        let engine = &mut *guard;
        if engine.resources.cqs.get(id)?.entries.is_empty() {
            engine.program_pass();
        } else {
            engine.coast();
        }
        let qps = &engine.qps;
        engine.resources.sanitize(move |sanitizer, resources| {
            let entries = resources.cqs.find(id).into_iter().flat_map(|cq| &cq.entries);
            entries.take(max).for_each(|entry| sanitizer.on_polled(resources, qps, entry));
        });
        let cq = engine.resources.cqs.get(id)?;
        let count = max.min(cq.entries.len());
        if cq.overrun && cq.entries.is_empty() {
            return Err(Error::Overrun);
        }
        for position in 0..count {
            let Some(entry) = cq.entries.front() else { break };
            take(position, entry);
            engine.qps.free_sends(entry);
            cq.entries.pop_front();
        }
        if count > 0 && cq.entries.is_empty() {
            // This moves the ring back to its start, so a large one uses little of its memory.
            cq.entries.clear();
        }
        // A short run that ends by a signal must not look like one without traffic.
        if let Some(probe) =
            engine.resources.probe.as_mut().filter(|it| count > 0 && it.prompt_tallies > 0)
        {
            probe.prompt_tallies -= 1;
            engine.update_run_stats();
        }
        if engine.after_poll(count > 0) {
            drop(guard);
            self.give_way()?;
        }
        Ok(count)
    }

    #[cold]
    fn give_way(&self) -> Result<(), Error> {
        let start = std::time::Instant::now();
        std::thread::yield_now();
        self.lock().map(|mut engine| engine.after_yield(start.elapsed()))
    }
}
