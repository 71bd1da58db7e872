//! Choosing a QP's endpoint, and adding endpoints.
//!
//! A QP goes where its SRQ or one of its CQs is in use, or else where its thread domain is. Queues that no QP
//! uses yet follow it. Any other QP begins a group of queues that one thread may have to itself, whichever
//! thread makes it. So it gets an endpoint of its own, as long as there are cores for more.

use std::io;

use anyverbs_transport::{QpCap, limits};
use anyverbs_wire::Qpn;

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::verbs::qps::QpSpec;
use crate::engine::endpoint::verbs::srqs::SrqSpec;
use crate::engine::endpoints::all::AllEndpoints;
use crate::engine::endpoints::{Endpoints, FIRST, LockedEndpoint};
use crate::engine::objects::siblings::Queue;
use crate::engine::objects::table::{QpId, SrqId};
use crate::error::Error;

impl AllEndpoints<'_> {
    pub fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, Qpn, QpCap), Error> {
        let cqs = [spec.send_cq, spec.receive_cq].into_iter().flatten().map(Queue::Cq);
        let queues = spec.srq.map(Queue::Srq).into_iter().chain(cqs);
        let bound = queues.clone().find_map(|queue| self.bound_to(queue));
        let index = bound
            .or(spec
                .thread_domain
                .map(QpId::endpoint_index)
                .filter(|&it| usize::from(it) < self.count()))
            .unwrap_or_else(|| self.least_used());
        queues.for_each(|queue| self.bind(queue, index));
        self.get(index).create_qp(spec)
    }

    pub fn create_srq(&mut self, spec: &SrqSpec) -> Result<SrqId, Error> {
        if let Some((_, cq)) = spec.xrc {
            self.bind(Queue::Cq(cq), FIRST);
        }
        self.get(FIRST).create_srq(spec)
    }

    /// The endpoint that a queue cannot leave now.
    fn bound_to(&self, queue: Queue) -> Option<u8> {
        let Endpoints { common, directory, .. } = self.owner();
        let is_in_use = match queue {
            Queue::Cq(id) => common.lock().cq_users(id) > 0,
            Queue::Srq(id) => common.lock().is_srq_in_use(id),
        };
        (is_in_use || !directory.is_movable(queue)).then(|| directory.home(queue))
    }

    /// Moves a queue to an endpoint, unless it is bound.
    fn bind(&mut self, queue: Queue, to: u8) {
        let directory = &self.owner().directory;
        let from = directory.home(queue);
        if from != to
            && self.bound_to(queue).is_none()
            && let Some(taken) = self.get(from).take_queue(queue)
        {
            self.get(to).put_queue(taken);
            directory.set_home(queue, to);
        }
    }

    fn least_used(&mut self) -> u8 {
        let loads = (0..).zip(self.iter().map(Endpoint::qp_count));
        let (index, qps) = loads.min_by_key(|&(_, qps)| qps).unwrap_or_default();
        let max = || self.owner().process.max_endpoints().min(limits::ENDPOINTS);
        let may_add = qps > 0 && self.count() < max() && !self.get(FIRST).has_failed();
        // A process that is short of memory or descriptors makes do with the endpoints that it has.
        if may_add { self.add_endpoint().unwrap_or(index) } else { index }
    }

    fn add_endpoint(&mut self) -> io::Result<u8> {
        let (Endpoints { entries, common, directory, process, .. }, count) =
            (self.owner(), self.count());
        let channels = (0..count).map(|_| process.channel()).collect::<io::Result<Vec<_>>>()?;
        let parts = process.parts(count as u8)?;
        Error::check_memory(ENDPOINT_MEMORY).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let mut new = Endpoint::new(parts, common, directory.clone());
        new.copy_faults(self.get(FIRST));
        for (old, [to_new, to_old]) in self.iter_mut().zip(channels) {
            old.on_new_sibling(new.id(), to_new);
            new.on_new_sibling(old.id(), to_old);
        }
        self.add(&entries[count].get_or_init(|| LockedEndpoint::new(new)).0);
        // The thread has yet to arm the new rings' doorbells.
        process.wake_thread();
        Ok(count as u8)
    }
}

/// More than an endpoint allocates when it is made.
const ENDPOINT_MEMORY: usize = 1 << 20;
