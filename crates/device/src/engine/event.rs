//! What the engine tells its observer. An observer reads, and cannot change what the engine does.

use anyverbs_control::Slot;
use anyverbs_transport::{Discard, Failure, Packet, Qp, QpAttr, Request, Sge};
use anyverbs_wire::{Header, Qpn};

use crate::engine::links::raw::LinkError;
use crate::engine::links::tap::Tap;
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::errors::ErrorRecord;
use crate::engine::objects::qps::{QpContext, Qps};
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::{CqId, QpId, SrqId};
use crate::error::Error;

/// An object, by its id or key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Object {
    Qp(u32),
    Srq(u32),
    Cq(u32),
    Mr(u32),
    Pd(u32),
}

/// Which completion a CQ is armed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notify {
    Next,
    Solicited,
}

/// Something that has just happened, in the thread whose call made it happen.
pub enum Event<'a> {
    Created(Object),
    Destroyed(Object),
    /// The program cannot destroy this object, so it is no leak.
    Exempted(Object),
    /// Follows `Created`.
    QpCreated(&'a QpContext),
    /// With [`Tracing::packets`]: these attributes have been set.
    QpModified(&'a QpContext, &'a QpAttr),
    QpReset(QpId),
    /// Precedes `Destroyed`. The QP's completions are still in their CQs, and it will give no more.
    QpAbandoned(&'a QpContext),
    /// A region's or a window's key has been removed.
    Deregistered(u32, &'a Qps),
    /// A context is closed, and these objects are still in it.
    ContextClosed(&'a [Object]),
    /// The process is ending, or closing the device.
    Exiting,

    /// With [`Tracing::work`]: a request has been queued, and has not left yet.
    SendPosted(&'a QpContext, &'a Request<'a>),
    /// With [`Tracing::work`]: a receive, by its `wr_id` and list.
    ReceivePosted(&'a QpContext, u64, &'a [Sge]),
    /// With [`Tracing::work`].
    SrqReceivePosted(SrqId, u64, &'a [Sge]),
    /// With [`Tracing::packets`].
    CqArmed(CqId, Notify),
    /// With [`Tracing::work`]: the program polls a CQ, which may be empty.
    Polling(CqId),
    /// With [`Tracing::work`]: a completion leaves its CQ.
    Polled(&'a QpContext, &'a Cqe),

    /// With [`Tracing::sent`]: the headers of a frame, and the length of its payload.
    Sent(&'a Header, usize),
    /// With [`Tracing::packets`]: a packet is about to be processed. Its sender is known if local.
    Arrived(&'a Packet<'a>, Option<Slot>),
    /// A packet has been dropped. If its QP has refused it, the failure says why.
    Dropped(Option<&'a Qp>, &'a Packet<'a>, Discard, Option<Failure>),

    /// Work has failed, on a QP that may be gone by now.
    Failed(Option<&'a Qp>, &'a ErrorRecord, Option<&'a Tap>),
    /// A datagram has been posted for a QP that no process of this fabric has made.
    ForeignQp(Qpn),
    /// A CQ of this size has overflowed.
    CqOverrun(u32),
    LinkFailed(&'a LinkError),
    /// An XRC receive QP stops, since this process cannot execute its requests.
    XrcProxyFailed(Qpn, &'a Error),
    /// An XRC receive QP to which this process has a handle has ended with its owner.
    XrcOwnerGone(Qpn),
}

/// The events of the data path that an observer wants. Each costs an untaken branch while it is not wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tracing {
    pub work: bool,
    pub packets: bool,
    pub sent: bool,
    /// The observer must see every WRITE before it lands, so peers get no grant to store one themselves.
    pub all_writes: bool,
}

pub trait Observer: Send {
    fn tracing(&self) -> Tracing;
    fn on_event(&mut self, resources: &Resources, event: Event<'_>);
    /// A call that has had events is about to release the endpoint.
    fn on_call_end(&mut self) {}
}

/// An endpoint's state, for reading.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub qps: &'a Qps,
    pub resources: &'a Resources,
    pub tap: Option<&'a Tap>,
}

/// An observer, with its wishes where the data path can test them without a call.
pub(crate) struct Tracer {
    observer: Box<dyn Observer>,
    tracing: Tracing,
    has_emitted: bool,
}

impl Tracer {
    pub fn new(observer: Box<dyn Observer>) -> Self {
        Self { tracing: observer.tracing(), observer, has_emitted: false }
    }

    #[inline(always)]
    pub fn wants(&self) -> &Tracing {
        &self.tracing
    }

    #[cold]
    #[inline(never)]
    pub fn emit(&mut self, resources: &Resources, event: Event<'_>) {
        self.has_emitted = true;
        self.observer.on_event(resources, event);
    }

    /// Whether there has been an event since the last [`take_emitted`](Self::take_emitted).
    #[inline(always)]
    pub fn has_emitted(&self) -> bool {
        self.has_emitted
    }

    /// Ends a call.
    pub fn take_emitted(&mut self) -> bool {
        if self.has_emitted {
            self.observer.on_call_end();
        }
        std::mem::take(&mut self.has_emitted)
    }
}
