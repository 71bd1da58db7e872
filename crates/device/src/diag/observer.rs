//! Giving each of the engine's events to the diagnostics that have been asked for.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_control::run_stats;
use anyverbs_control::run_stats::RunCounter;
use anyverbs_sys::lock::Lock;
use anyverbs_transport::{Denial, Failure, Qp};
use anyverbs_wire::{Body, Qpn};
use rustix::io::Errno;

use crate::diag::attributes::AttributeChecks;
use crate::diag::findings::Findings;
use crate::diag::history::{Direction, PacketHistory};
use crate::diag::leaks::Leaks;
use crate::diag::sanitizer::Sanitizer;
use crate::diag::stalls::Watchdog;
use crate::diag::wakeups::Wakeups;
use crate::diag::{drops, failures};
use crate::engine::event::{Event, Notify, Object, Observer, Snapshot, Tracing};
use crate::engine::links::raw::LinkError;
use crate::engine::links::tap::Tap;
use crate::engine::objects::errors::ErrorRecord;
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::CqId;
use crate::error::Error;
use crate::logging::MessageQueue;
use crate::settings::config::DebugOptions;

/// The one observer of all endpoints.
#[derive(Clone)]
pub(crate) struct SharedDiagnostics {
    tracing: Tracing,
    diagnostics: Arc<Lock<Diagnostics>>,
    /// The number of the last QP that was found to be in another fabric, or 0.
    foreign_qp: Arc<AtomicU32>,
    explains: bool,
    /// The sanitizer waits for this endpoint's next event, or for the end of its call.
    is_pending: bool,
}

struct Diagnostics {
    log: Arc<MessageQueue>,
    /// With `--explain`.
    history: Option<PacketHistory>,
    /// With `--check`.
    checks: Option<(Sanitizer, Leaks)>,
    /// With either.
    warnings: Option<(AttributeChecks, Wakeups)>,
    findings: Findings,
    watchdog: Watchdog,
    /// This process was forked from one that had a device open.
    is_forked: bool,
}

impl SharedDiagnostics {
    pub fn new(options: &DebugOptions, log: Arc<MessageQueue>, is_forked: bool) -> Self {
        let &DebugOptions { check, explain, .. } = options;
        if check {
            anyverbs_sys::pin::record_history();
        }
        let diagnostics = Diagnostics {
            history: explain.then(PacketHistory::default),
            checks: check.then(Default::default),
            warnings: (check || explain).then(Default::default),
            findings: Findings::new(log.clone(), check),
            watchdog: Watchdog::default(),
            log,
            is_forked,
        };
        let tracing =
            Tracing { work: check, packets: check || explain, sent: explain, all_writes: check };
        Self {
            tracing,
            diagnostics: Arc::new(Lock::new(diagnostics)),
            foreign_qp: Arc::default(),
            explains: explain,
            is_pending: false,
        }
    }

    /// A QP that the user is to hear of. Finding its fabric takes I/O, and so no lock may be held.
    pub fn take_foreign_qp(&self) -> Option<Qpn> {
        (self.foreign_qp.load(Relaxed) != 0)
            .then(|| Qpn::new(self.foreign_qp.swap(0, Relaxed)))
            .filter(|qp| qp.get() != 0)
    }

    /// To be called once in each [`Watchdog::PERIOD`], while any QP waits, or with `--explain` or `--check`.
    pub fn look_for_stalls<'a>(&self, endpoints: impl Iterator<Item = Snapshot<'a>> + Clone) {
        if let Ok(mut diagnostics) = self.diagnostics.lock() {
            let Diagnostics { watchdog, history, log, warnings, findings, .. } = &mut *diagnostics;
            if let Some((_, wakeups)) = warnings {
                wakeups.look(endpoints.clone(), findings);
            }
            watchdog.look(endpoints, history.as_ref(), log);
        }
    }
}

impl Observer for SharedDiagnostics {
    fn tracing(&self) -> Tracing {
        self.tracing
    }

    fn on_event(&mut self, resources: &Resources, event: Event<'_>) {
        match event {
            Event::ForeignQp(qp) => self.foreign_qp.store(qp.get(), Relaxed),
            // Only the packet history wants these.
            Event::Arrived(packet, _)
                if !self.explains
                    && matches!(packet.header.body, Body::Ack(_))
                    && !self.is_pending =>
            {
                return;
            }
            _ => {}
        }
        // This fails only in a signal handler that has interrupted the same thread here.
        if let Ok(mut diagnostics) = self.diagnostics.lock() {
            diagnostics.on_event(resources, event);
            self.is_pending = diagnostics.checks.as_ref().is_some_and(|it| it.0.is_pending());
        }
    }

    fn on_call_end(&mut self) {
        if std::mem::take(&mut self.is_pending)
            && let Ok(mut diagnostics) = self.diagnostics.lock()
            && let Diagnostics { checks: Some((sanitizer, _)), findings, .. } = &mut *diagnostics
        {
            sanitizer.conclude(findings);
        }
    }
}

impl Diagnostics {
    fn on_failed(
        &mut self,
        resources: &Resources,
        qp: Option<&Qp>,
        record: &ErrorRecord,
        tap: Option<&Tap>,
    ) {
        // The program has asked for a flush, or it follows an error that is explained by itself.
        if record.failure == Failure::Flushed {
            return;
        }
        run_stats::add(RunCounter::ErrorCompletions, record.completion.is_some().into());
        if let Failure::LocalMemory(Denial::Key) | Failure::RequestAccess(Denial::Key) =
            record.failure
            && self.is_forked
        {
            self.log.warn(format_args!(
                "QP {} was given a key that this process does not have; memory that was registered before this process was forked must be registered again",
                record.number
            ));
        }
        let (Some(qp), drops) = (qp, resources.errors().drop_records()) else { return };
        if self.history.is_some() {
            self.log.warn(failures::explain(drops, qp, record, tap));
        }
        if let (Some(_), Some((attributes, _))) = (&self.checks, &self.warnings) {
            attributes.on_failed(&mut self.findings, drops, qp, record);
        }
    }

    /// What both `--check` and `--explain` look for.
    fn look_for_warnings(&mut self, resources: &Resources, event: &Event<'_>) {
        let (Some((attributes, wakeups)), findings) = (&mut self.warnings, &mut self.findings)
        else {
            return;
        };
        let holds_completions =
            |id| resources.cqs().table().find(id).is_some_and(|cq| !cq.entries().is_empty());
        match *event {
            Event::QpModified(qpc, attr) => {
                attributes.on_modified(findings, qpc.bindings().number, attr)
            }
            Event::QpAbandoned(qpc) => attributes.forget(qpc.bindings().number),
            Event::Dropped(Some(qp), _, discard, _) => attributes.on_dropped(findings, qp, discard),
            Event::CqArmed(id, Notify::Next) if holds_completions(id) => {
                wakeups.on_armed(id, findings.trace())
            }
            Event::CqArmed(id, _) => wakeups.forget(id),
            Event::Destroyed(Object::Cq(id)) => wakeups.forget(CqId(id)),
            _ => {}
        }
    }

    fn on_link_error(&self, error: &LinkError) {
        match error {
            LinkError::Channel(error) => self.log.report(format_args!(
                "cannot open the shared memory to another process, so its QPs cannot be reached: {error}"
            )),
            LinkError::Send(dest, error) => {
                let cure = match Errno::from_io_error(error) {
                    Some(Errno::MSGSIZE) => "use a smaller path MTU",
                    _ => "check that the --net interface is up and has a route there",
                };
                self.log.report(format_args!("cannot send to {dest}: {error}; {cure}"));
            }
            LinkError::Capture(error) => self.log.warn(error),
        }
    }

    fn on_event(&mut self, resources: &Resources, event: Event<'_>) {
        if let Some((sanitizer, leaks)) = &mut self.checks {
            sanitizer.on_event(&mut self.findings, resources, &event);
            leaks.on_event(&self.log, &event);
        }
        self.look_for_warnings(resources, &event);
        match (event, &mut self.history) {
            (Event::Created(Object::Qp(_)), _) => run_stats::add(RunCounter::QpsCreated, 1),
            (Event::Created(Object::Mr(_)), _) => run_stats::add(RunCounter::RegionsRegistered, 1),
            (Event::QpCreated(qpc), _) => self.watchdog.watch(qpc.bindings().id),
            (Event::QpReset(id), _) => self.watchdog.watch(id),
            (Event::QpAbandoned(qpc), _) => self.watchdog.forget(qpc.bindings().id),
            (Event::Sent(header, length), Some(history)) => history.add(Direction::Sent, header, length),
            (Event::Arrived(packet, _), Some(history)) => {
                history.add(Direction::Received, &packet.header, packet.payload.len())
            }
            (Event::Dropped(qp, packet, discard, refusal), history) => {
                let message = drops::record(resources, qp, packet, (discard, refusal), history.is_some());
                message.inspect(|message| self.log.warn(message));
            }
            (Event::Failed(qp, record, tap), _) => self.on_failed(resources, qp, record, tap),
            (Event::CqOverrun(capacity), _) => self.log.report(format_args!(
                "a completion queue of {capacity} entries has overflowed, and its QPs have stopped; make it larger, or poll it sooner"
            )),
            (Event::LinkFailed(error), _) => self.on_link_error(error),
            (Event::XrcProxyFailed(qp, error), _) => self.log.report(format_args!(
                "XRC receive QP {qp} stops, since it cannot deliver to this process: {error}"
            )),
            (Event::XrcOwnerGone(qp), _) => self.log.report(Error::XrcOwnerGone(qp)),
            _ => {}
        }
    }
}
