//! The engine's events that a rule needs. No tracing is asked for, so requests take their usual path.

use std::sync::mpsc::Sender;

use anyverbs_device::engine::event::{Event, Observer, Tracing};
use anyverbs_device::engine::objects::resources::Resources;
use anyverbs_device::engine::objects::violation::AccessViolation;
use anyverbs_transport::{Attributes, Discard, Failure};
use anyverbs_wire::Qpn;

/// Something that has happened to a QP.
pub enum Finding {
    Failed(Failure, Attributes),
    Denied(AccessViolation),
    NoReceive,
}

pub struct Reporter(pub Sender<(Qpn, Finding)>);

impl Observer for Reporter {
    fn tracing(&self) -> Tracing {
        Tracing::default()
    }

    fn on_event(&mut self, resources: &Resources, event: Event<'_>) {
        let (number, finding) = match event {
            Event::Failed(Some(qp), record, _) => {
                (record.number, Some(Finding::Failed(record.failure, *qp.attributes())))
            }
            Event::Dropped(Some(qp), _, reason, _) => {
                (qp.number(), (reason == Discard::NoReceive).then_some(Finding::NoReceive))
            }
            _ => return,
        };
        let denied = resources.errors.violation(number).map(Finding::Denied);
        for finding in [finding, denied].into_iter().flatten() {
            self.0.send((number, finding)).unwrap();
        }
    }
}
