//! `--check`: what has been posted to an SRQ.

use std::collections::{BTreeMap, VecDeque};

use anyverbs_control::Finding;

use crate::diag::findings::Findings;
use crate::diag::posted::{Posted, Queue, take_receive};
use crate::diag::registrations;
use crate::engine::objects::qps::Bindings;
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::{CqId, SrqId};

/// A receive that a QP has taken may end without a completion. So past this many, the oldest is forgotten.
const MAX_TAKEN: usize = 1 << 16;

#[derive(Default)]
pub(super) struct ShadowSrq {
    /// Those whose completions have not been polled, oldest first.
    receives: VecDeque<Posted>,
    /// By id, the receive CQs of its QPs, each with the number of those.
    cqs: BTreeMap<u32, u32>,
    has_exceeded_cq: bool,
}

impl ShadowSrq {
    pub fn receives(&self) -> &VecDeque<Posted> {
        &self.receives
    }

    /// The receive with this `wr_id` has been polled.
    pub fn take(&mut self, id: u64) -> Option<Posted> {
        take_receive(&mut self.receives, id)
    }

    pub fn on_new_qp(&mut self, receive_cq: CqId) {
        *self.cqs.entry(receive_cq.0).or_default() += 1;
    }

    pub fn on_posted(
        &mut self,
        findings: &mut Findings,
        resources: &Resources,
        id: SrqId,
        mut posted: Posted,
    ) {
        registrations::on_posted(findings, resources, Queue::Srq, &mut posted);
        let due = resources.srqs().find(id).map_or(0, |srq| srq.queue().posted());
        // With several CQs, nothing says which will get the completions.
        if let (1, Some(&cq)) = (self.cqs.len(), self.cqs.keys().next())
            && let Some(cq) = resources.cqs().table().find(CqId(cq))
            && due > cq.capacity()
            && !cq.ignores_overrun()
            && !std::mem::replace(&mut self.has_exceeded_cq, true)
        {
            let misuse = format_args!(
                "the CQ of its QPs holds {} completions, and overflows if peers use the {due} posted receives before it is polled",
                cq.capacity()
            );
            posted.report(findings, Finding::SrqExceedsCq, Queue::Srq, misuse, Vec::new());
        }
        if self.receives.len() > due as usize + MAX_TAKEN {
            self.receives.pop_front();
        }
        self.receives.push_back(posted);
    }

    /// One of its QPs is about to be destroyed, with the completions that have not been polled.
    pub fn on_abandoned(&mut self, resources: &Resources, qp: &Bindings) {
        let Some(cq) = qp.receive_cq else { return };
        for receive in resources.cqs().unpolled(Some(cq), qp.id).filter(|it| it.opcode.is_receive())
        {
            take_receive(&mut self.receives, receive.id);
        }
        self.cqs.entry(cq.0).and_modify(|qps| *qps -= 1);
        self.cqs.retain(|_, qps| *qps > 0);
    }
}
