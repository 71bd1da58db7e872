//! Posting requests and receives, and polling their completions.

use anyverbs_transport::{Data, Destination, PostError, Posted, Request, Sge, Status};
use anyverbs_wire::cold_path;

use crate::engine::datapath::{Datapath, Queues};
use crate::engine::event::{Event, Tracer};
use crate::engine::links::transmit::Links;
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::host::with_host;
use crate::engine::objects::qp_numbers::QpNumbers;
use crate::engine::objects::qps::QpContext;
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::{CqId, QpId, SrqId};
use crate::engine::schedule::List;
use crate::error::Error;

/// What counts the posted requests, and fails those that `--fault` has chosen.
pub(crate) struct Inspection {
    requests: u64,
    /// Which requests fail, counted from 1, and with which status.
    failing_requests: Vec<(u64, Status)>,
}

impl Inspection {
    pub fn new(failing_requests: Vec<(u64, Status)>) -> Self {
        Self { requests: 0, failing_requests }
    }

    #[cold]
    fn on_posted(&mut self, qpc: &mut QpContext) {
        self.requests += 1;
        if let Some(&(_, status)) = self.failing_requests.iter().find(|it| it.0 == self.requests) {
            qpc.qp_mut().inject_error(status);
        }
    }
}

/// Adds requests to one send queue. Those for the network leave together, after the last.
pub struct Poster<'a> {
    qpc: &'a mut QpContext,
    resources: &'a mut Resources,
    tracer: &'a mut Tracer,
    links: &'a mut Links,
    inspection: Option<&'a mut Inspection>,
    expects_more: bool,
    /// The last request has left at once, and so have all before it.
    is_in_flight: bool,
}

impl Poster<'_> {
    /// Adds a request.
    #[inline(always)]
    pub fn post(&mut self, request: &Request<'_>) -> Result<(), PostError> {
        // An inspection may fail the request, and so must come before its packet.
        if self.inspection.is_none()
            && self.qpc.local_peer().is_some()
            && let Some(mut rings) = self.links.rings_only()
        {
            let (qp, mut host) = with_host(self.qpc, self.resources);
            let posted = qp.post_and_send(request, &mut host, &mut rings);
            if posted != Posted::No {
                self.is_in_flight = posted == Posted::InFlight;
                return Ok(());
            }
        }
        cold_path();
        self.is_in_flight = false;
        // Copies are passed, so that the other path can keep the originals in registers.
        let inspection = self.inspection.as_deref_mut();
        queue(self.qpc, self.resources, self.tracer, inspection, &{ *request })
    }

    /// Lets requests for the network wait for the next post or pass, so that they share its system call.
    pub fn expect_more(&mut self) {
        self.expects_more = true;
    }

    /// Whether `request` could be added, after `before` others that could.
    pub fn check(&self, request: &Request<'_>, before: u32) -> Result<(), PostError> {
        self.qpc.qp().check_send(request, before)
    }
}

#[inline(never)]
fn queue(
    qpc: &mut QpContext,
    resources: &mut Resources,
    tracer: &mut Tracer,
    inspection: Option<&mut Inspection>,
    request: &Request<'_>,
) -> Result<(), PostError> {
    let (qp, mut host) = with_host(qpc, resources);
    qp.post_send(request, &mut host)?;
    if let Destination::Datagram { route, qp, .. } = request.destination
        && QpNumbers::is_foreign(&resources.counters().stats_page, route, qp)
    {
        tracer.emit(resources, Event::ForeignQp(qp));
    }
    if let Some(inspection) = inspection {
        inspection.on_posted(qpc);
        if let (Some(chaos), Data::Registered(sges)) = (resources.chaos(), request.data) {
            chaos.on_send_posted(sges);
        }
        tracer.emit(resources, Event::SendPosted(qpc, request));
    }
    Ok(())
}

impl Datapath {
    /// Lets `post` add requests, and sends them if it succeeds. Says whether the QP is left with work.
    #[inline(always)]
    pub fn post_sends(
        &mut self,
        id: QpId,
        inspection: Option<&mut Inspection>,
        post: impl FnOnce(&mut Poster<'_>) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let Self { queues: Queues { qps, resources, output, tracer, .. }, links } = self;
        let qpc = qps.get(id)?;
        let mut poster = Poster {
            qpc,
            resources,
            tracer,
            links,
            inspection,
            expects_more: false,
            is_in_flight: false,
        };
        post(&mut poster)?;
        let Poster { expects_more, is_in_flight, .. } = poster;
        resources.arrivals_mut().on_post(id);
        if is_in_flight {
            output.schedule.add(List::Timed, qpc);
            return Ok(true);
        }
        match qpc.local_peer() {
            Some(_) if !qpc.qp().has_unsent_request() => output.watch_timer(qpc),
            None if expects_more => output.schedule.add(List::Blocked, qpc),
            _ => output.transmit(qpc, resources, links),
        }
        Ok(!qpc.qp().is_idle())
    }

    #[inline(always)]
    pub fn post_receives<'a>(
        &mut self,
        id: QpId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        let Queues { qps, resources, tracer, .. } = &mut self.queues;
        let qpc = qps.get(id)?;
        for (wr_id, sges) in receives {
            let (qp, mut host) = with_host(qpc, resources);
            qp.post_receive(wr_id, sges, &mut host)?;
            if tracer.wants().work {
                tracer.emit(resources, Event::ReceivePosted(qpc, wr_id, sges));
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn post_srq_receives<'a>(
        &mut self,
        id: SrqId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        let Queues { resources, tracer, .. } = &mut self.queues;
        for (wr_id, sges) in receives {
            resources.srqs_mut().get(id)?.queue_mut().post(wr_id, sges)?;
            if tracer.wants().work {
                tracer.emit(resources, Event::SrqReceivePosted(id, wr_id, sges));
            }
        }
        Ok(())
    }

    /// Passes up to `max` completions to `take`, each with its position, and frees their WQEs.
    #[inline(always)]
    pub fn poll(
        &mut self,
        id: CqId,
        max: usize,
        mut take: impl FnMut(usize, &Cqe),
    ) -> Result<usize, Error> {
        let Queues { qps, resources, .. } = &mut self.queues;
        let (cq, siblings, deferred) = resources.cq_to_poll(id)?;
        let count = cq.poll(
            max,
            #[inline(always)]
            |position, entry| {
                // A plain entry has a copy of `take` to itself, in which that is known.
                if entry.is_plain() {
                    take(position, entry);
                } else {
                    cold_path();
                    take(position, entry);
                    if entry.completion().failure.is_some() {
                        deferred.on_error_polled();
                    }
                }
                qps.free_sends(entry.qp(), entry.completion().frees, siblings);
            },
        );
        if count == 0 && cq.has_overrun() && cq.entries().is_empty() {
            cold_path();
            return Err(Error::Overrun);
        }
        Ok(count)
    }

    /// A completion leaves its CQ, and the observer or `--chaos` wants to know.
    pub fn on_polled(&mut self, entry: &Cqe) {
        if let Some(chaos) = self.queues.resources.chaos() {
            chaos.on_polled(entry.qp(), entry.completion().opcode);
        }
        self.emit_of(entry.qp(), |qpc| Event::Polled(qpc, entry));
    }

    /// A CQ with `ignore_overrun` has dropped a completion, which counts as polled.
    pub fn on_lost(&mut self, entry: &Cqe) {
        self.on_polled(entry);
        let Queues { qps, resources, .. } = &mut self.queues;
        qps.free_sends_late(entry.qp(), entry.completion().frees, resources.siblings_mut());
    }
}
