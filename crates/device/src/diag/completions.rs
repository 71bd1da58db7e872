//! `--check`: CQs that are too small for what is posted, or are polled for completions that are gone.

use std::collections::BTreeMap;

use anyverbs_control::Finding;
use anyverbs_sys::thread_id;
use anyverbs_sys::trace::Backtrace;
use anyverbs_transport::Failure;
use anyverbs_wire::Qpn;

use crate::diag::findings::Findings;
use crate::diag::posted::{Posted, Queue};
use crate::engine::objects::qps::Bindings;
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::CqId;

/// A CQ that is polled from more places than this is in an event loop.
const MAX_POLLERS: usize = 16;

/// Flushed completions that have left their CQ with their QP.
struct Discarded {
    qp: Qpn,
    count: usize,
    destroyed_by: Backtrace,
    thread: usize,
}

#[derive(Default)]
struct ShadowCq {
    /// The completions that it holds or is sure to get.
    reserved: u32,
    /// The calls that have polled it.
    pollers: Vec<Backtrace>,
    /// The program polls it when it has had an event, whether or not anything is left.
    has_been_armed: bool,
    /// Since the last poll.
    discarded: Option<Discarded>,
}

/// By id.
#[derive(Default)]
pub(super) struct ShadowCqs(BTreeMap<u32, ShadowCq>);

impl ShadowCqs {
    pub fn reserve(
        &mut self,
        findings: &mut Findings,
        resources: &Resources,
        qp: Qpn,
        posted: &Posted,
    ) {
        let Some((id, cq)) = posted.cq.and_then(|id| Some((id, resources.cqs().table().find(id)?)))
        else {
            return;
        };
        let reserved = &mut self.0.entry(id.0).or_default().reserved;
        *reserved += 1;
        if *reserved == cq.capacity() + 1 && !cq.ignores_overrun() {
            let misuse = format_args!(
                "its CQ is too small: it holds {} completions, and {reserved} are now due",
                cq.capacity()
            );
            posted.report(findings, Finding::CqTooSmall, Queue::Qp(qp), misuse, Vec::new());
        }
    }

    pub fn release(&mut self, posted: &Posted) {
        if let Some(cq) = posted.cq.and_then(|id| self.0.get_mut(&id.0)) {
            cq.reserved = cq.reserved.saturating_sub(1);
        }
    }

    pub fn forget(&mut self, id: CqId) {
        self.0.remove(&id.0);
    }

    pub fn on_armed(&mut self, id: CqId) {
        self.0.entry(id.0).or_default().has_been_armed = true;
    }

    /// A QP is about to be destroyed, and takes its completions along.
    pub fn on_abandoned(&mut self, findings: &mut Findings, resources: &Resources, qp: &Bindings) {
        for id in [qp.send_cq, qp.receive_cq].into_iter().flatten() {
            let unpolled = resources.cqs().unpolled(Some(id), qp.id);
            let count = unpolled.filter(|it| it.failure == Some(Failure::Flushed)).count();
            if count > 0 {
                let discarded = Discarded {
                    qp: qp.number,
                    count,
                    destroyed_by: findings.trace(),
                    thread: thread_id(),
                };
                self.0.entry(id.0).or_default().discarded = Some(discarded);
            }
        }
    }

    /// Many correct programs destroy a QP with completions, and their event loop goes on polling. So a poll
    /// is taken to look for those only if nothing else can come, and it is the same thread's, from code that
    /// has never polled this CQ.
    pub fn on_polling(&mut self, findings: &mut Findings, resources: &Resources, id: CqId) {
        let shadow = self.0.entry(id.0).or_default();
        let discarded = shadow.discarded.take();
        if shadow.pollers.len() == MAX_POLLERS {
            return;
        }
        let trace = findings.trace();
        if shadow.pollers.contains(&trace) {
            return;
        }
        let may_answer_an_event = shadow.has_been_armed && shadow.pollers.is_empty();
        shadow.pollers.push(trace.clone());
        if let Some(Discarded { qp, count, destroyed_by, thread }) = discarded
            && thread == thread_id()
            && !may_answer_an_event
            && resources.common().lock().cq_users(id) == 0
        {
            let misuse = format_args!(
                "a CQ is polled in vain: destroying QP {qp} has discarded its flushed completions, {count} of them; poll them before ibv_destroy_qp"
            );
            let origins = vec![("polled by", trace), ("destroyed by", destroyed_by)];
            findings.report(Finding::CompletionsDiscarded, misuse, origins);
        }
    }
}
