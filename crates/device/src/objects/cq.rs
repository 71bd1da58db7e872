//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;

use anyverbs_sys::events::EventQueue;
use anyverbs_transport::Completion;
use anyverbs_wire::Qpn;

use super::{CqId, EventKind, Owner, QpId, Resources, Users};
use crate::Error;

/// A completion channel: the tokens of the queues that have fired.
pub type CompChannel = EventQueue<u64>;

/// A completion in its queue.
#[derive(Clone, Copy, Debug)]
pub struct Cqe {
    /// The completion.
    pub completion: Completion,
    /// The number of its QP.
    pub number: Qpn,
    /// When it was made, in nanoseconds of the monotonic clock, if the queue records that.
    pub timestamp: u64,
    pub(crate) qp: QpId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Arming {
    Off,
    Solicited,
    Next,
}

pub(crate) struct Cq {
    pub entries: VecDeque<Cqe>,
    pub capacity: u32,
    pub owner: Owner,
    pub channel: Option<Arc<CompChannel>>,
    pub arming: Arming,
    pub timestamps: bool,
    /// Whether a completion too many replaces the oldest, rather than ending the queue.
    pub ignore_overrun: bool,
    pub overrun: bool,
    pub users: Users,
}

impl Cq {
    /// Makes room for at least `wanted` entries. Like an adapter's, the ring has a power of two of
    /// them, one of which stays empty. Its memory is touched only as it fills.
    pub fn resize(&mut self, wanted: u32, max: u32) -> Result<u32, Error> {
        Error::check_size("a completion queue's size", wanted, 1, max)?;
        if (wanted as usize) < self.entries.len() {
            return Err(Error::Shrink(self.entries.len() as u32));
        }
        let capacity = ((wanted + 1).next_power_of_two() - 1).min(max);
        let mut entries = VecDeque::new();
        entries
            .try_reserve_exact(capacity as usize)
            .map_err(|_| std::io::Error::from(rustix::io::Errno::NOMEM))?;
        entries.append(&mut self.entries);
        (self.entries, self.capacity) = (entries, capacity);
        Ok(capacity)
    }
}

impl Resources {
    #[inline(always)]
    pub fn complete(&mut self, id: CqId, qp: QpId, number: Qpn, completion: Completion) {
        let Some(cq) = self.cqs.find_mut(id) else { return };
        if cq.entries.len() >= cq.capacity as usize || cq.overrun {
            if !cq.ignore_overrun {
                return self.overflow(id);
            }
            self.lost.extend(cq.entries.pop_front());
            (self.overrun, self.has_deferred_work) = (true, true);
        }
        let timestamp = if cq.timestamps { crate::Device::clock() } else { 0 };
        cq.entries.push_back(Cqe { completion, number, timestamp, qp });
        let fires = match cq.arming {
            Arming::Off => false,
            Arming::Solicited => completion.solicited || completion.failure.is_some(),
            Arming::Next => true,
        };
        if fires {
            cq.arming = Arming::Off;
            self.armed -= 1;
            self.notifications = self.notifications.wrapping_add(1);
            cq.channel.iter().for_each(|channel| channel.push(cq.owner.token));
        }
    }

    #[cold]
    fn overflow(&mut self, id: CqId) {
        let Some(cq) = self.cqs.find_mut(id).filter(|cq| !cq.overrun) else { return };
        (cq.overrun, self.overrun, self.has_deferred_work) = (true, true, true);
        cq.owner.raise(&self.contexts, EventKind::CqOverrun);
        crate::report(format_args!(
            "a completion queue of {} entries has overflowed, and its QPs have stopped; make it larger, or poll it sooner",
            cq.capacity
        ));
    }
}
