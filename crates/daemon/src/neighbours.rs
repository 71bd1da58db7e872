//! Ids whose address resolution waits for the next hop to answer ARP or neighbour discovery.

use std::collections::HashMap;
use std::time::Duration;

use anyverbs_control::cm::{Resolution, Unresolved};
use anyverbs_mad::Id;
use anyverbs_sys::udp::{Neighbour, Rtnetlink};

struct Query {
    next_hop: Neighbour,
    deadline: Duration,
    resolution: Resolution,
}

#[derive(Default)]
pub(crate) struct AddressQueries {
    waiting: HashMap<Id, Query>,
    /// When the newest query began, and when the kernel's neighbour table is next read.
    newest: Duration,
    next_poll: Duration,
}

impl AddressQueries {
    pub fn add(&mut self, now: Duration, id: Id, resolution: Resolution, wait: &Unresolved) {
        let next_hop = Neighbour { ip: wait.next_hop.ip, interface: wait.next_hop.interface };
        let deadline = now + Duration::from_millis(wait.timeout_ms.into());
        self.waiting.insert(id, Query { next_hop, deadline, resolution });
        (self.newest, self.next_poll) = (now, now + Neighbour::poll_interval(Duration::ZERO));
    }

    pub fn cancel(&mut self, id: Id) {
        self.waiting.remove(&id);
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then_some(self.next_poll)
    }

    /// Takes the ids that wait no longer, each with its resolution unless its time has run out.
    pub fn finish(&mut self, now: Duration) -> Vec<(Id, Option<Resolution>)> {
        if self.poll_timeout().is_none_or(|due| now < due) {
            return Vec::new();
        }
        self.next_poll = now + Neighbour::poll_interval(now - self.newest);
        let (tables, mut answers, mut finished) = (Rtnetlink::open(), HashMap::new(), Vec::new());
        self.waiting.retain(|&id, query| {
            let resolved = *answers.entry(query.next_hop).or_insert_with(|| {
                tables.as_ref().ok().and_then(|it| it.is_resolved(query.next_hop).ok())
                    != Some(false)
            });
            let over = resolved || now >= query.deadline;
            finished.extend(over.then_some((id, resolved.then_some(query.resolution))));
            !over
        });
        finished
    }
}
