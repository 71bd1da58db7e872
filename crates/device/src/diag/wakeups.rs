//! CQs that hold completions while their program waits for an event.
//!
//! Arming asks for an event at the *next* completion. One that is there already raises none.

use std::collections::BTreeMap;

use anyverbs_control::Finding;
use anyverbs_sys::trace::Backtrace;

use crate::diag::findings::Findings;
use crate::diag::stalls::{STALLED, Stall};
use crate::engine::event::Snapshot;
use crate::engine::objects::table::CqId;

/// By id, the CQs that were armed for any completion while they held some.
#[derive(Default)]
pub(super) struct Wakeups(BTreeMap<u32, Arming>);

struct Arming {
    trace: Backtrace,
    /// Of the number of completions.
    stall: Option<Stall<usize>>,
}

impl Wakeups {
    pub fn on_armed(&mut self, id: CqId, trace: Backtrace) {
        self.0.insert(id.0, Arming { trace, stall: None });
    }

    pub fn forget(&mut self, id: CqId) {
        self.0.remove(&id.0);
    }

    /// To be called at each look of the watchdog.
    pub fn look<'a>(
        &mut self,
        endpoints: impl Iterator<Item = Snapshot<'a>> + Clone,
        findings: &mut Findings,
    ) {
        self.0.retain(|&id, Arming { trace, stall }| {
            let cq = endpoints.clone().find_map(|it| it.resources.cqs().table().find(CqId(id)));
            let Some(entries) = cq.filter(|cq| cq.is_armed()).map(|cq| cq.entries()) else {
                return false;
            };
            let Some(first) = entries.front() else { return false };
            if !stall.insert(Stall::after(*stall, entries.len())).is_reached() {
                return true;
            }
            let (count, qp, wr_id) = (entries.len(), first.number(), first.completion().id);
            let misuse = format_args!(
                "an armed CQ has not been polled for {STALLED} s, and holds completions that raise no event, {count} of them, the first for wr_id {wr_id} on QP {qp}; after ibv_req_notify_cq, poll until the CQ is empty before waiting"
            );
            findings.report(Finding::LostWakeup, misuse, vec![("armed by", trace.clone())]);
            false
        });
    }
}
