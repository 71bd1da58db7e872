//! An endpoint: one range of QP numbers with its objects, rings, sockets and timers.
//!
//! # Driving it
//!
//! One caller has the endpoint at a time, and calls, in this order:
//!
//! 1. any verbs, control events, or one [`Endpoint::thread_turn`];
//! 2. [`Endpoint::finish_call`], except after a turn. If that returns true, the progress thread must be
//!    woken.
//!
//! The progress thread takes a turn when it is woken, when a socket that it was told to watch is readable,
//! and when the timeout of its last turn is over. Then no work waits while everyone sleeps.
//!
//! The files of this module each use only those before them: this one, `progress`, `quiesce`, `thread`,
//! `control_events`, `verbs`.

mod control_events;
mod progress;
mod quiesce;
pub mod thread;
pub mod verbs;

use std::sync::Arc;
use std::time::Duration;

use anyverbs_control::Counters;
use anyverbs_control::reachability::ReachabilityTable;
use anyverbs_transport::Status;
use anyverbs_wire::Mtu;

use crate::engine::datapath::{Datapath, Output};
use crate::engine::event::{Event, Observer, Snapshot, Tracer, Tracing};
use crate::engine::links::forwarding::Forwarding;
use crate::engine::links::peer::ChannelEnd;
use crate::engine::links::raw::RawLinks;
use crate::engine::links::shm::Shm;
use crate::engine::links::tap::{Tap, TapOptions};
use crate::engine::links::transmit::Links;
use crate::engine::links::udp::link::Udp;
use crate::engine::objects::async_events::EventKind;
use crate::engine::objects::cq::{Cq, Overruns};
use crate::engine::objects::groups::Groups;
use crate::engine::objects::qps::{QpContext, Qps};
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::CqId;
use crate::engine::pending_acks::PendingAcks;
use crate::engine::platform::{NetworkPort, Platform};
use crate::engine::policy::budget::Budgets;
use crate::engine::policy::wait::{ProgramActivity, ThreadPolicy};
use crate::engine::schedule::Schedule;
use crate::engine::xrc::router::Xrc;
use crate::error::Error;
use crate::settings::limits::Limits;

/// What an endpoint is made of.
pub struct EndpointParts {
    pub platform: Arc<dyn Platform>,
    pub observer: Box<dyn Observer>,
    /// The statistics page, and the slot that the daemon has given out.
    pub counters: Counters,
    /// The channel on which the endpoint's QPs reach each other.
    pub loopback: ChannelEnd,
    pub port: NetworkPort,
    /// On an InfiniBand adapter, where the subnet carries packets to.
    pub reachability: Option<ReachabilityTable>,
    pub tap: Option<TapOptions>,
    pub limits: Limits,
    pub mtu: Mtu,
    /// Which requests fail, counted from 1, and with which status.
    pub failing_requests: Vec<(u64, Status)>,
    /// Chooses keys and QP numbers.
    pub seed: u64,
}

pub struct Endpoint {
    path: Datapath,
    xrc: Xrc,
    program: ProgramActivity,
    thread: ThreadPolicy,
    platform: Arc<dyn Platform>,
    limits: Limits,
    mtu: Mtu,
    /// Whether each posted request is shown to the observer, or counted for `failing_requests`.
    inspects_requests: bool,
    requests: u64,
    failing_requests: Vec<(u64, Status)>,
    /// The daemon has ended, or has been told to say so, or the engine has panicked.
    failed: bool,
    next_sweep: Duration,
    /// The earliest deadline at the last sweep.
    deadline: Option<Duration>,
}

impl Endpoint {
    pub fn new(parts: EndpointParts) -> Self {
        let EndpointParts { platform, counters, limits, mtu, failing_requests, seed, .. } = parts;
        let mut shm = Shm::new(platform.clone(), counters.clone());
        shm.link(counters.slot, parts.loopback);
        let udp = Udp::new(parts.port, platform.clone(), counters.clone());
        let forwarding = parts.reachability.map(|table| Forwarding::new(table, counters.clone()));
        let tap = parts.tap.map(|options| Tap::new(options, platform.clone(), counters.clone()));
        let tracer = Tracer::new(parts.observer);
        let &Tracing { work, packets, .. } = tracer.wants();
        let output = Output {
            budgets: Budgets::new(udp.window()),
            links: Links::new(RawLinks { shm, udp, forwarding }, tap, packets),
            schedule: Schedule::default(),
            pending_acks: PendingAcks::new(counters.clone(), platform.clone()),
        };
        let qps = Qps::new(counters.clone(), (seed >> 48) as u16);
        let resources = Resources::new(counters, platform.clone(), seed);
        Self {
            path: Datapath { qps, groups: Groups::default(), resources, output, tracer },
            xrc: Xrc::default(),
            program: ProgramActivity::default(),
            thread: ThreadPolicy::default(),
            platform,
            limits,
            mtu,
            inspects_requests: work || !failing_requests.is_empty(),
            requests: 0,
            failing_requests,
            failed: false,
            next_sweep: Duration::ZERO,
            deadline: None,
        }
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        let Datapath { qps, resources, output, .. } = &self.path;
        Snapshot { qps, resources, tap: output.links.tap() }
    }

    /// Whether objects can only be polled and destroyed from now on.
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Refuses a verb that makes or changes an object, once the endpoint has failed.
    pub fn check_working(&self) -> Result<(), Error> {
        if self.failed { Err(Error::Fatal) } else { Ok(()) }
    }

    /// Ends a call: sends the batch of packets, and does the work that was deferred. Returns true if the
    /// progress thread must be woken.
    #[inline(always)]
    #[must_use]
    pub fn finish_call(&mut self) -> bool {
        self.run_deferred();
        self.program.take_wakeup()
    }

    #[inline(always)]
    fn run_deferred(&mut self) {
        self.path.send_batch();
        if self.path.resources.deferred.any() {
            self.run_deferred_work();
        }
    }

    #[cold]
    fn run_deferred_work(&mut self) {
        while self.path.resources.deferred.any() {
            self.xrc.run(&mut self.path);
            while let Some(overruns) = self.path.resources.cqs.take_overruns() {
                self.on_overruns(overruns);
            }
            let Datapath { qps, resources, output, tracer, .. } = &mut self.path;
            for record in resources.errors.take_records() {
                let qp = qps.find(record.qp).map(|qpc| &qpc.qp);
                tracer.emit(resources, Event::Failed(qp, &record, output.links.tap()));
            }
            if resources.deferred.finish() {
                output.links.shm.revoke_grants();
            }
        }
        if self.xrc.timeout().is_some() {
            self.program.on_post();
        }
    }

    fn on_overruns(&mut self, Overruns { ended, lost }: Overruns) {
        let path = &mut self.path;
        for entry in &lost {
            path.trace_polled(entry);
            path.qps.free_sends(entry);
        }
        for cq in ended.iter().filter_map(|&id| path.resources.cqs.table().find(id)) {
            path.resources.contexts.raise(cq.owner(), EventKind::CqOverrun);
            path.tracer.emit(&path.resources, Event::CqOverrun(cq.capacity()));
        }
        let has_overrun = |cq: Option<CqId>| {
            cq.and_then(|cq| path.resources.cqs.table().find(cq)).is_some_and(Cq::has_overrun)
        };
        let victims = path.qps.ids_where(|qpc| {
            let QpContext { qp, bindings, .. } = &**qpc;
            qp.state().receives()
                && (has_overrun(bindings.send_cq) || has_overrun(bindings.receives_complete_to()))
        });
        for id in victims {
            path.move_to_error(id, Some(EventKind::QpFatal));
        }
    }
}
