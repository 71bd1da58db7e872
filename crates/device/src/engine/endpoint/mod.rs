//! An endpoint: some of a device's queues, with their rings, sockets and timers.
//!
//! One caller has the endpoint at a time. It calls any verbs, control events or a turn of the progress thread,
//! and then [`Endpoint::finish_call`]. [`Endpoints`](crate::engine::endpoints::Endpoints) sees to both.
//!
//! The files of this module each use only those before them: this one, `progress`, `quiesce`, `thread`,
//! `replies`, `control_events`, `verbs`.

mod control_events;
mod progress;
mod quiesce;
mod replies;
pub mod thread;
pub mod verbs;

use std::sync::Arc;
use std::time::Duration;

use anyverbs_control::reachability::ReachabilityTable;
use anyverbs_control::{Counters, EndpointId};
use anyverbs_sys::lock::Guard;
use anyverbs_transport::Status;
use anyverbs_wire::Mtu;

use crate::engine::datapath::Datapath;
use crate::engine::datapath::work::Inspection;
use crate::engine::event::{Event, Observer, Snapshot, Tracer, Tracing};
use crate::engine::links::forwarding::Forwarding;
use crate::engine::links::peer::ChannelEnd;
use crate::engine::links::raw::RawLinks;
use crate::engine::links::shm::Shm;
use crate::engine::links::tap::{Tap, TapOptions};
use crate::engine::links::transmit::Links;
use crate::engine::links::udp::link::Udp;
use crate::engine::objects::async_events::EventKind;
use crate::engine::objects::common::{Common, CommonObjects};
use crate::engine::objects::cq::Overruns;
use crate::engine::objects::resources::Resources;
use crate::engine::objects::siblings::{Directory, SiblingMessage};
use crate::engine::objects::table::CqId;
use crate::engine::pending_acks::PendingAcks;
use crate::engine::platform::{NetworkPort, Platform};
use crate::engine::policy::program::ProgramActivity;
use crate::engine::policy::reply_spin::ReplySpin;
use crate::engine::policy::thread::ThreadPolicy;
use crate::engine::xrc::router::Xrc;
use crate::error::Error;
use crate::settings::limits::Limits;
use crate::settings::policies::{Policies, Policy};

/// What an endpoint is made of.
pub struct EndpointParts {
    pub platform: Arc<dyn Platform>,
    pub observer: Box<dyn Observer>,
    /// The statistics page, and the endpoint's place in it.
    pub counters: Counters,
    /// The channel on which the endpoint's QPs reach each other.
    pub loopback: ChannelEnd,
    pub port: NetworkPort,
    /// On an InfiniBand adapter, where the subnet carries packets to.
    pub reachability: Option<ReachabilityTable>,
    pub tap: Option<TapOptions>,
    pub limits: Limits,
    pub policies: Policies,
    pub mtu: Mtu,
    /// Which requests fail, counted from 1, and with which status.
    pub failing_requests: Vec<(u64, Status)>,
}

/// What the caller must do once it has released the endpoint.
#[derive(Clone, Copy)]
pub(crate) struct FollowUp {
    pub wake_thread: bool,
    /// A bit for each endpoint that has been sent a message, and must be called.
    pub addressed: u8,
    /// The observer has had events.
    pub has_events: bool,
    /// The program is about to see an error completion.
    pub has_polled_error: bool,
}

#[repr(C)]
pub struct Endpoint {
    /// This comes first, so that its resources do.
    path: Datapath,
    xrc: Xrc,
    program: ProgramActivity,
    thread: ThreadPolicy,
    reply_spin: ReplySpin,
    platform: Arc<dyn Platform>,
    limits: Limits,
    policies: Policies,
    mtu: Mtu,
    /// Present if the observer or `--chaos` follows each request and completion, or if any is to fail.
    inspection: Option<Box<Inspection>>,
    /// The daemon has ended, or has been told to say so, or the engine has panicked.
    failed: bool,
    /// Some QP completes to another endpoint's CQ, on whose channel the program may sleep at any time.
    feeds_siblings: bool,
    next_link_check: Duration,
    next_sweep: Duration,
    /// The earliest deadline at the last sweep.
    deadline: Option<Duration>,
}

impl Endpoint {
    pub(crate) fn new(parts: EndpointParts, common: &Common, directory: Arc<Directory>) -> Self {
        let EndpointParts { platform, counters, limits, policies, mtu, failing_requests, .. } =
            parts;
        // A subnet must see each request, for its routes and its counters.
        let policies =
            if parts.reachability.is_some() { policies.without(Policy::Mapping) } else { policies };
        let mut shm = Shm::new(platform.clone(), counters.clone(), policies);
        shm.link(counters.endpoint, parts.loopback);
        let udp = Udp::new(parts.port, platform.clone(), counters.clone(), policies);
        let forwarding = parts.reachability.map(|table| Forwarding::new(table, counters.clone()));
        let chaos_seed = parts.tap.as_ref().filter(|it| it.chaos).map(|it| it.seed);
        let tap = parts.tap.map(|options| Tap::new(options, platform.clone(), counters.clone()));
        let tracer = Tracer::new(parts.observer);
        let &Tracing { work, packets, sent, .. } = tracer.wants();
        let links =
            Links::new(RawLinks::new(shm, udp, forwarding, counters.clone()), tap, packets, sent);
        let pending_acks = PendingAcks::new(counters.clone(), platform.clone());
        let resources = Resources::new(counters, platform.clone(), common, directory, chaos_seed);
        Self {
            path: Datapath::new(resources, links, pending_acks, tracer),
            xrc: Xrc::default(),
            program: ProgramActivity::new(policies),
            thread: ThreadPolicy::new(policies),
            reply_spin: ReplySpin::default(),
            platform,
            limits,
            policies,
            mtu,
            inspection: (work || chaos_seed.is_some() || !failing_requests.is_empty())
                .then(|| Box::new(Inspection::new(failing_requests))),
            failed: false,
            feeds_siblings: false,
            next_link_check: Duration::ZERO,
            next_sweep: Duration::ZERO,
            deadline: None,
        }
    }

    #[inline(always)]
    pub fn snapshot(&self) -> Snapshot<'_> {
        self.path.snapshot()
    }

    pub(crate) fn id(&self) -> EndpointId {
        self.path.resources().counters().endpoint
    }

    pub(crate) fn qp_count(&self) -> usize {
        self.path.qps().len()
    }

    fn common(&self) -> Guard<'_, CommonObjects> {
        self.path.resources().common().lock()
    }

    /// Whether objects can only be polled and destroyed from now on.
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Refuses a verb that makes or changes an object, once the endpoint has failed.
    pub fn check_working(&self) -> Result<(), Error> {
        if self.failed { Err(Error::Fatal) } else { Ok(()) }
    }

    /// Whether [`finish_call`](Self::finish_call) may have anything to do.
    #[inline(always)]
    pub(crate) fn has_unfinished_call(&self) -> bool {
        self.path.has_unfinished_call() | self.program.needs_wakeup()
    }

    /// Ends a call: sends the batch of packets, and does the work that was deferred.
    #[inline]
    #[must_use]
    pub(crate) fn finish_call(&mut self) -> Option<FollowUp> {
        self.run_deferred();
        if self.chaos_deadline().is_some() {
            self.program.on_post();
        }
        let wake_thread = self.program.take_wakeup();
        let (addressed, has_events) = self.path.take_follow_up();
        let has_polled_error = self.path.resources_mut().deferred_mut().take_polled_error();
        (wake_thread || addressed != 0 || has_events || has_polled_error).then_some(FollowUp {
            wake_thread,
            addressed,
            has_events,
            has_polled_error,
        })
    }

    /// When the next delay of `--chaos` ends.
    #[inline(always)]
    fn chaos_deadline(&self) -> Option<Duration> {
        self.path.resources().shared_chaos()?.borrow().deadline()
    }

    /// Acts on what other endpoints have sent.
    #[inline(always)]
    pub(crate) fn read_messages(&mut self) {
        if self.path.resources().siblings().has_messages() {
            self.take_messages();
        }
    }

    #[cold]
    fn take_messages(&mut self) {
        self.path.take_messages().into_iter().for_each(|cq| self.stop_users(cq));
        self.run_deferred();
    }

    #[inline(always)]
    fn run_deferred(&mut self) {
        self.path.send_batch();
        if self.path.resources().deferred().any() {
            self.run_deferred_work();
        }
    }

    #[cold]
    fn run_deferred_work(&mut self) {
        while self.path.resources().deferred().any() {
            self.xrc.run(&mut self.path);
            while let Some(overruns) = self.path.resources_mut().cqs_mut().take_overruns() {
                self.on_overruns(overruns);
            }
            self.path.report_failures();
            self.path.resources_mut().cache_missed_keys();
            if self.path.resources_mut().deferred_mut().finish() {
                self.path.links_mut().shm_mut().revoke_grants();
            }
        }
        if self.xrc.timeout().is_some() {
            self.program.on_post();
        }
    }

    fn on_overruns(&mut self, Overruns { ended, lost }: Overruns) {
        let path = &mut self.path;
        lost.iter().for_each(|entry| path.on_lost(entry));
        for id in ended {
            let Some(cq) = path.resources().cqs().table().find(id) else { continue };
            path.resources().raise(cq.owner(), EventKind::CqOverrun);
            path.emit(Event::CqOverrun(cq.capacity()));
        }
        let cqs = path.resources().cqs().table().iter().filter(|(_, cq)| cq.has_overrun());
        for id in cqs.map(|(id, _)| id).collect::<Vec<_>>() {
            self.path.resources_mut().siblings_mut().broadcast(SiblingMessage::Overrun(id));
            self.stop_users(id);
        }
    }

    /// Moves the QPs that complete to a CQ to the error state.
    fn stop_users(&mut self, cq: CqId) {
        let users = self.path.qps().ids_where(|qpc| {
            let cqs = [qpc.bindings().send_cq, qpc.bindings().receives_complete_to()];
            qpc.qp().state().receives() && cqs.contains(&Some(cq))
        });
        for id in users {
            self.path.move_to_error(id, Some(EventKind::QpFatal));
        }
    }
}
