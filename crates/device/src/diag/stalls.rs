//! The watchdog notices queue pairs that get nowhere, and reports what they wait for.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use anyverbs_control::{Counter, Traffic};
use anyverbs_transport::{Outstanding, Qp, ReceiveQueue, Waiting};
use anyverbs_wire::Psn;

use crate::diag::failures;
use crate::diag::failures::its_peer;
use crate::diag::history::PacketHistory;
use crate::engine::event::Snapshot;
use crate::engine::objects::qps::QpContext;
use crate::engine::objects::resources::Srq;
use crate::engine::objects::table::QpId;
use crate::logging::MessageQueue;

/// The looks, a period apart, that must find no progress.
pub(super) const STALLED: u8 = 3;
/// A report names no more QPs than this, and no more requests of each.
const MAX_QPS: usize = 8;
const MAX_REQUESTS: usize = 4;

/// A count of progress, and for how many looks it has stood still.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stall<T>(T, u8);

impl<T: PartialEq> Stall<T> {
    /// Whether this is the look that makes it a stall.
    pub fn is_reached(&self) -> bool {
        self.1 == STALLED
    }

    pub fn after(last: Option<Self>, progress: T) -> Self {
        let looks =
            last.filter(|last| last.0 == progress).map_or(0, |last| last.1.saturating_add(1));
        Self(progress, looks)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Watchdog {
    /// By id, whether each QP waited for a response at the last look. A look allocates nothing.
    qps: BTreeMap<u32, Option<Stall<Psn>>>,
    device: Option<Stall<u64>>,
}

impl Watchdog {
    /// The time between two looks.
    pub const PERIOD: Duration = Duration::from_secs(1);

    /// A QP has been made or reset.
    pub fn watch(&mut self, id: QpId) {
        self.qps.insert(id.0, None);
    }

    pub fn forget(&mut self, id: QpId) {
        self.qps.remove(&id.0);
    }

    /// Reports what has stood still for long enough. `history` is there with `--explain`.
    pub fn look<'a>(
        &mut self,
        endpoints: impl Iterator<Item = Snapshot<'a>> + Clone,
        history: Option<&PacketHistory>,
        log: &MessageQueue,
    ) {
        let qps =
            || endpoints.clone().flat_map(|it| it.qps.iter().map(move |(_, qpc)| (it, &**qpc)));
        let mut stalled = Vec::new();
        for (snapshot, qpc) in qps() {
            let Some(stall) = self.qps.get_mut(&qpc.bindings().id.0) else { continue };
            *stall = qpc.qp().waiting().map(|waiting| Stall::after(*stall, waiting.psn));
            if stall.is_some_and(|stall| stall.is_reached()) {
                stalled.push((snapshot, qpc));
            }
        }
        let Some(history) = history else {
            // A receiver that has taken messages before is just holding its sender back.
            let is_held_back =
                |qp: &Qp| qp.waiting().is_some_and(|it| it.rnr) && qp.has_been_acked();
            for (snapshot, qpc) in stalled.into_iter().filter(|(_, qpc)| !is_held_back(qpc.qp())) {
                log.warn(awaited(snapshot, qpc));
            }
            return;
        };
        // A request that its requester carries out directly is no packet, and only that counts it.
        let total = |it: Snapshot<'_>| {
            let total = |kind| Counter::Traffic(kind).total(&it.resources.counters().stats_page);
            let direct = [Traffic::DirectWrites, Traffic::DirectReads, Traffic::DirectAtomics];
            direct.map(total).into_iter().fold(0, u64::wrapping_add)
        };
        let direct = endpoints.clone().next().map_or(0, total);
        let device = Stall::after(self.device, history.messages().wrapping_add(direct));
        self.device = Some(device);
        // A requester's own report may have covered the silence already.
        if device.is_reached() && self.qps.values().flatten().all(|stall| stall.1 <= STALLED) {
            stalled.extend(qps().filter(|&(snapshot, it)| {
                it.qp().waiting().is_none() && receives(snapshot, it) > 0
            }));
        }
        if stalled.is_empty() {
            return;
        }
        let pid = std::process::id();
        let mut report =
            format!("stall: pid {pid} has waiting QPs, and no progress for {STALLED} s");
        for &(snapshot, qpc) in stalled.iter().take(MAX_QPS) {
            let (qp, receives) = (qpc.qp(), receives(snapshot, qpc));
            let (qp_type, state, requests) = (qp.qp_type(), qp.state(), qp.outstanding().len());
            let _ = write!(report, "\n  {}", awaited(snapshot, qpc));
            let _ = write!(
                report,
                "\n    {qp_type} in {state}; requests outstanding: {requests}; receives posted: {receives}"
            );
            for Outstanding { operation, id, length, .. } in qp.outstanding().take(MAX_REQUESTS) {
                let _ = write!(report, "\n    {} wr_id {id} of {length} bytes", operation.name());
            }
            history.of(qp).for_each(|packet| _ = write!(report, "\n    {packet}"));
        }
        if stalled.len() > MAX_QPS {
            let _ = write!(report, "\n  and {} more QPs", stalled.len() - MAX_QPS);
        }
        log.report(report);
    }
}

fn receives(snapshot: Snapshot<'_>, qpc: &QpContext) -> u32 {
    let shared =
        qpc.bindings().srq.and_then(|id| snapshot.resources.srqs().find(id)).map(Srq::queue);
    qpc.qp().receive_queue().or(shared).map_or(0, ReceiveQueue::posted)
}

fn awaited(snapshot: Snapshot<'_>, qpc: &QpContext) -> String {
    let (qp, bindings) = (qpc.qp(), qpc.bindings());
    let unpolled = snapshot.resources.cqs().unpolled(bindings.receives_complete_to(), bindings.id);
    let silence =
        || failures::silence(snapshot.resources.errors().drop_records(), qp, snapshot.tap);
    match qp.waiting() {
        Some(Waiting { rnr: true, .. }) => {
            format!("QP {} waits: {} has no receive posted", qp.number(), its_peer(qp))
        }
        Some(_) if qp.attributes().timeout == 0 => {
            format!("{}. With timeout 0 it waits for ever", silence())
        }
        Some(_) => silence(),
        None => match unpolled.filter(|it| it.opcode.is_receive()).count() {
            0 => format!("QP {} waits for a message", qp.number()),
            count => format!(
                "QP {} has received messages whose completions the program has not polled, {count} of them",
                qp.number()
            ),
        },
    }
}
