//! Keeping the events that a program or an observer gets, for a script to read.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use anyverbs_control::Slot;
use anyverbs_device::engine::event::{Event, Object, Observer, Tracing};
use anyverbs_device::engine::objects::resources::Resources;
use anyverbs_device::engine::platform::EventSink;
use anyverbs_transport::{Discard, Failure, Operation};
use anyverbs_wire::Qpn;

#[derive(Clone, Debug)]
pub struct Recorder<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Recorder<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Recorder<T> {
    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl<T: Send + Debug> EventSink<T> for Recorder<T> {
    fn push(&self, event: T) {
        self.0.lock().unwrap().push(event);
    }

    fn withdraw(&self, unwanted: &dyn Fn(&T) -> bool) {
        self.0.lock().unwrap().retain(|event| !unwanted(event));
    }
}

/// What is kept of an observer's [`Event`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seen {
    Leaked(Vec<Object>),
    QpReset,
    Exiting,
    Posted(u64),
    Polled(u64),
    /// With the length of the payload.
    Sent(usize),
    Arrived(Option<Slot>),
    Dropped(Discard, Option<Failure>),
    /// With whether an access violation comes with it.
    Failed(Failure, Option<Operation>, bool),
    ForeignQp(Qpn),
    CqOverrun(u32),
    LinkFailed,
}

pub struct RecordingObserver(pub Tracing, pub Recorder<Seen>);

impl Observer for RecordingObserver {
    fn tracing(&self) -> Tracing {
        self.0
    }

    fn on_event(&mut self, _: &Resources, event: Event<'_>) {
        self.1.push(match event {
            Event::ContextClosed(objects) => Seen::Leaked(objects.into()),
            Event::QpReset(_) => Seen::QpReset,
            Event::Exiting => Seen::Exiting,
            Event::SendPosted(_, request) => Seen::Posted(request.id),
            Event::ReceivePosted(_, id, _) => Seen::Posted(id),
            Event::Polled(_, entry) => Seen::Polled(entry.completion().id),
            Event::Sent(_, length) => Seen::Sent(length),
            Event::Arrived(_, sender) => Seen::Arrived(sender),
            Event::Dropped(.., reason, refusal) => Seen::Dropped(reason, refusal),
            Event::Failed(_, it, _) => {
                Seen::Failed(it.failure, it.operation, it.violation.is_some())
            }
            Event::ForeignQp(qp) => Seen::ForeignQp(qp),
            Event::CqOverrun(size) => Seen::CqOverrun(size),
            Event::LinkFailed(_) => Seen::LinkFailed,
            _ => return,
        });
    }
}
