//! `--check`: receives whose MR has been deregistered.
//!
//! Many programs tear a connection down in just that order, and no harm comes if its QP goes next. So such a
//! receive is reported only once its QP is posted to, fails, or outlives the program.

use std::collections::BTreeMap;

use anyverbs_control::Finding;
use anyverbs_sys::trace::Backtrace;
use anyverbs_transport::Failure;
use anyverbs_wire::Qpn;

use crate::diag::findings::Findings;
use crate::diag::posted::{Posted, Queue};
use crate::engine::event::{Event, Object};
use crate::engine::objects::qps::Bindings;
use crate::engine::objects::table::QpId;

/// A request or receive, and the deregistration of one of its MRs.
pub(super) struct Orphan {
    pub posted: Posted,
    pub key: u32,
    pub deregistered_by: Backtrace,
}

impl Orphan {
    pub fn report(self, findings: &mut Findings, queue: Queue) {
        let misuse = format_args!("its MR {:#x} was deregistered while it was posted", self.key);
        let origins = vec![("deregistered by", self.deregistered_by)];
        self.posted.report(findings, Finding::MrDeregisteredInUse, queue, misuse, origins);
    }
}

/// The first of each QP, by the QP's id.
#[derive(Default)]
pub(super) struct OrphanedReceives(BTreeMap<u32, (Qpn, Orphan)>);

impl OrphanedReceives {
    pub fn add(&mut self, qp: &Bindings, orphan: Orphan) {
        self.0.entry(qp.id.0).or_insert((qp.number, orphan));
    }

    pub fn on_event(&mut self, findings: &mut Findings, event: &Event<'_>) {
        if self.0.is_empty() {
            return;
        }
        let (id, goes_on) = match *event {
            Event::SendPosted(qpc, _) | Event::ReceivePosted(qpc, ..) => {
                (qpc.bindings().id.0, true)
            }
            Event::Failed(_, record, _) => (record.qp.0, record.failure != Failure::Flushed),
            Event::QpReset(QpId(id)) | Event::Destroyed(Object::Qp(id)) => (id, false),
            Event::Exiting => {
                let all = std::mem::take(&mut self.0).into_values();
                return all.for_each(|(number, orphan)| orphan.report(findings, Queue::Qp(number)));
            }
            _ => return,
        };
        if let Some((number, orphan)) = self.0.remove(&id).filter(|_| goes_on) {
            orphan.report(findings, Queue::Qp(number));
        }
    }
}
