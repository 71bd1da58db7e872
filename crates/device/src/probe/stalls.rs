//! Noticing queue pairs that get nowhere, and reporting what they wait for.

use std::fmt::Write;
use std::time::Duration;

use anyverbs_transport::{ReceiveQueue, Waiting};
use anyverbs_wire::Psn;

use super::failures::its_peer;
use crate::engine::Engine;
use crate::logging;
use crate::objects::QpContext;
use crate::schedule::List;

const PERIOD: Duration = Duration::from_secs(1);
/// The looks, a period apart, that must find no progress.
const STALLED: u8 = 3;
/// A report names no more QPs than this, and no more requests of each.
const MAX_QPS: usize = 8;
const MAX_REQUESTS: usize = 4;

/// A count of progress, and for how many looks it has stood still.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stall<T = Psn>(Option<T>, u8);

impl<T: PartialEq> Stall<T> {
    /// Whether this look is the one that finds a stall. `None` is not waiting at all.
    fn begins(&mut self, progress: Option<T>) -> bool {
        let still = progress.is_some() && progress == self.0;
        *self = Self(progress, if still { self.1.saturating_add(1) } else { 0 });
        self.1 == STALLED
    }
}

#[derive(Debug, Default)]
pub(crate) struct Watchdog {
    next: Duration,
    device: Stall<u64>,
}

impl Engine {
    /// Looks for stalls if it is time to, and returns when it next will be.
    pub fn look_for_stalls(&mut self, now: Duration) -> Option<Duration> {
        if self.schedule.len(List::Timed) == 0 && !self.resources.witness.explains {
            return None;
        }
        if now >= self.watchdog.next {
            self.watchdog.next = now + PERIOD;
            self.look();
        }
        Some(self.watchdog.next)
    }

    #[cold]
    fn look(&mut self) {
        let mut stalled = Vec::new();
        for (id, qpc) in self.qps.table.iter_mut() {
            if qpc.stall.begins(qpc.qp.waiting().map(|waiting| waiting.psn)) {
                stalled.push(id);
            }
        }
        let Some(history) = self.links.history() else {
            for qpc in stalled.into_iter().filter_map(|id| self.qps.table.find(id)) {
                // A receiver that has taken messages before is just holding its sender back.
                let held_back = qpc.qp.waiting().is_some_and(|waiting| waiting.rnr);
                if !(held_back && qpc.qp.has_been_acked()) {
                    logging::warn(self.awaited(qpc));
                }
            }
            return;
        };
        if self.watchdog.device.begins(Some(history.messages)) && !self.any_stalled_before() {
            let idle = self
                .qps
                .table
                .ids_where(|it| it.qp.waiting().is_none() && self.receives_of(it) > 0);
            stalled.extend(idle);
        }
        if stalled.is_empty() {
            return;
        }
        let mut report = format!(
            "stall: pid {} has waiting QPs, and no progress for {STALLED} s",
            std::process::id()
        );
        for qpc in stalled.iter().take(MAX_QPS).filter_map(|&id| self.qps.table.find(id)) {
            let (qp, receives) = (&qpc.qp, self.receives_of(qpc));
            let (kind, state, requests) = (qp.qp_type(), qp.state(), qp.outstanding().len());
            let _ = write!(report, "\n  {}", self.awaited(qpc));
            let _ = write!(
                report,
                "\n    {kind} in {state}; requests outstanding: {requests}; receives posted: {receives}"
            );
            for it in qp.outstanding().take(MAX_REQUESTS) {
                let _ = write!(
                    report,
                    "\n    {} wr_id {} of {} bytes",
                    it.operation.name(),
                    it.id,
                    it.length
                );
            }
            history.of(qp).for_each(|packet| _ = write!(report, "\n    {packet}"));
        }
        if stalled.len() > MAX_QPS {
            let _ = write!(report, "\n  and {} more QPs", stalled.len() - MAX_QPS);
        }
        crate::report(report);
    }

    /// Whether a requester's own report has covered the silence already.
    fn any_stalled_before(&self) -> bool {
        self.qps.table.iter().any(|(_, qpc)| qpc.stall.1 > STALLED)
    }

    fn receives_of(&self, qpc: &QpContext) -> u32 {
        let shared =
            qpc.bindings.srq.and_then(|id| self.resources.srqs.find(id)).map(|it| &it.queue);
        qpc.qp.receive_queue().or(shared).map_or(0, ReceiveQueue::posted)
    }

    fn awaited(&self, QpContext { qp, .. }: &QpContext) -> String {
        match qp.waiting() {
            Some(Waiting { rnr: true, .. }) => {
                format!("QP {} waits: {} has no receive posted", qp.number(), its_peer(qp))
            }
            Some(_) if qp.attributes().timeout == 0 => {
                format!(
                    "{}. With timeout 0 it waits for ever",
                    self.resources.witness.silence(qp, &self.links)
                )
            }
            Some(_) => self.resources.witness.silence(qp, &self.links),
            None => format!("QP {} waits for a message", qp.number()),
        }
    }
}
