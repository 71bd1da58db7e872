//! The error recorder: it keeps the causes of errors, which completions and NAKs have no room for.

use std::cell::Cell;

use anyverbs_control::Counters;
use anyverbs_transport::{Completion, Discard, Failure, Operation};
use anyverbs_wire::Qpn;

use crate::engine::objects::drop_record::{DropReason, DropRecords};
use crate::engine::objects::qps::Bindings;
use crate::engine::objects::table::QpId;
use crate::engine::objects::violation::AccessViolation;

/// Flushed WQEs are all alike, so no more of them are kept for the observer.
const MAX_FLUSH_RECORDS: usize = 1024;

/// An error completion or a refused request, with what is known of its cause.
pub struct ErrorRecord {
    pub qp: QpId,
    pub number: Qpn,
    pub failure: Failure,
    /// Absent if only an asynchronous event reports the error.
    pub completion: Option<Completion>,
    /// Absent for a receive, and for a peer's request.
    pub operation: Option<Operation>,
    pub violation: Option<AccessViolation>,
}

pub struct ErrorRecorder {
    drop_records: DropRecords,
    /// The last access that was denied, and to which QP.
    denied: Cell<Option<(Qpn, AccessViolation)>>,
    /// The request whose error completion comes next.
    failing: Option<Operation>,
    /// Why the responder has refused the packet that is being delivered.
    refusal: Option<Failure>,
    records: Vec<ErrorRecord>,
}

impl ErrorRecorder {
    pub(crate) fn new(counters: Counters) -> Self {
        let (denied, failing, refusal, records) = Default::default();
        Self { drop_records: DropRecords::new(counters), denied, failing, refusal, records }
    }

    pub fn drop_records(&self) -> &DropRecords {
        &self.drop_records
    }

    #[cold]
    pub(crate) fn on_denial(&self, qp: Qpn, violation: AccessViolation) {
        self.denied.set(Some((qp, violation)));
    }

    pub(crate) fn on_failing(&mut self, operation: Operation) {
        self.failing = Some(operation);
    }

    /// The access that has just been denied to a QP.
    pub fn violation(&self, qp: Qpn) -> Option<AccessViolation> {
        self.denied.get().filter(|denied| denied.0 == qp).map(|denied| denied.1)
    }

    /// A QP has failed some work, or with no `completion` has refused a request. The drop record is
    /// published now, so that it is there before the NAK leaves.
    #[cold]
    pub(crate) fn on_failure(
        &mut self,
        &Bindings { id: qp, number, .. }: &Bindings,
        failure: Failure,
        completion: Option<Completion>,
    ) {
        let about_memory = matches!(failure, Failure::LocalMemory(_) | Failure::RequestAccess(_));
        let violation = self.violation(number).filter(|_| about_memory);
        let operation = self.failing.take();
        if failure != Failure::Flushed && operation.is_none() {
            self.refusal = Some(failure);
            let reason = match (failure, violation) {
                (Failure::LocalMemory(_), Some(violation)) => DropReason::Buffer(violation),
                (_, Some(violation)) => DropReason::Memory(violation),
                (_, None) => DropReason::Refused(failure),
            };
            self.drop_records.publish(number, reason);
        }
        // A QP may flush a million WQEs at once, perhaps with no memory to spare.
        if failure != Failure::Flushed || self.records.len() < MAX_FLUSH_RECORDS {
            self.records.push(ErrorRecord {
                qp,
                number,
                failure,
                completion,
                operation,
                violation,
            });
        }
    }

    /// Why the packet that has just been dropped was refused, if it was.
    pub(crate) fn take_refusal(&mut self, reason: Discard) -> Option<Failure> {
        self.refusal.take().filter(|_| reason == Discard::Refused)
    }

    pub(crate) fn take_records(&mut self) -> Vec<ErrorRecord> {
        std::mem::take(&mut self.records)
    }
}
