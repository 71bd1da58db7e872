//! The engine's events that a rule needs. No tracing is asked for, so requests take their usual path.

use std::sync::mpsc::Sender;

use anyverbs_device::engine::event::{Event, Observer, Tracing};
use anyverbs_device::engine::objects::resources::Resources;
use anyverbs_device::engine::objects::violation::AccessViolation;
use anyverbs_transport::{Attributes, Discard, Failure};
use anyverbs_wire::Qpn;

/// Something that has happened to a QP.
pub enum QpEvent {
    Failed(Failure, Attributes),
    Denied(AccessViolation),
    NoReceive,
}

pub struct Reporter(pub Sender<(Qpn, QpEvent)>);

impl Observer for Reporter {
    fn tracing(&self) -> Tracing {
        Tracing::default()
    }

    fn on_event(&mut self, resources: &Resources, event: Event<'_>) {
        let (number, reported) = match event {
            Event::Failed(Some(qp), record, _) => {
                (record.number, Some(QpEvent::Failed(record.failure, *qp.attributes())))
            }
            Event::Dropped(Some(qp), _, reason, _) => {
                (qp.number(), (reason == Discard::NoReceive).then_some(QpEvent::NoReceive))
            }
            _ => return,
        };
        let denied = resources.errors().violation(number).map(QpEvent::Denied);
        for event in [reported, denied].into_iter().flatten() {
            self.0.send((number, event)).unwrap();
        }
    }
}
