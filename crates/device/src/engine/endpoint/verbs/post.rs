//! Posting requests and receives.

use anyverbs_transport::{Data, Destination, PostError, Request, Sge};

use crate::engine::datapath::Datapath;
use crate::engine::delivery::Receivers;
use crate::engine::endpoint::progress::Pass;
use crate::engine::endpoint::{Endpoint, Inspection};
use crate::engine::event::{Event, Tracer};
use crate::engine::links::peer::{Origin, PASS_BYTES};
use crate::engine::objects::host::with_host;
use crate::engine::objects::qp_numbers::QpNumbers;
use crate::engine::objects::qps::QpContext;
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::{QpId, SrqId};
use crate::engine::schedule::List;
use crate::error::Error;

/// Adds requests to one send queue. They leave together, after the last.
pub struct Poster<'a> {
    qpc: &'a mut QpContext,
    resources: &'a mut Resources,
    tracer: &'a mut Tracer,
    inspection: Option<&'a mut Inspection>,
    expects_more: bool,
}

impl Inspection {
    #[cold]
    fn on_posted(&mut self, qpc: &mut QpContext) {
        self.requests += 1;
        if let Some(&(_, status)) = self.failing_requests.iter().find(|it| it.0 == self.requests) {
            qpc.qp.inject_error(status);
        }
    }
}

impl Poster<'_> {
    /// Adds a request.
    #[inline(always)]
    pub fn post(&mut self, request: &Request<'_>) -> Result<(), PostError> {
        let (qp, mut host) = with_host(self.qpc, self.resources);
        qp.post_send(request, &mut host)?;
        if let Destination::Datagram { route, qp, .. } = request.destination
            && QpNumbers::is_foreign(&self.resources.counters.stats_page, route, qp)
        {
            self.tracer.emit(self.resources, Event::ForeignQp(qp));
        }
        if let Some(inspection) = &mut self.inspection {
            inspection.on_posted(self.qpc);
            if let (Some(chaos), Data::Registered(sges)) = (self.resources.chaos(), request.data) {
                chaos.on_send_posted(sges);
            }
            self.tracer.emit(self.resources, Event::SendPosted(self.qpc, &{ *request }));
        }
        Ok(())
    }

    /// Lets requests for the network wait for the next post or pass, so that they share its system call.
    pub fn expect_more(&mut self) {
        self.expects_more = true;
    }

    /// Whether `request` could be added, after `before` others that could.
    pub fn check(&self, request: &Request<'_>, before: u32) -> Result<(), PostError> {
        self.qpc.qp.check_send(request, before)
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn post_sends(
        &mut self,
        id: QpId,
        post: impl FnOnce(&mut Poster<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Datapath { qps, resources, output, tracer, .. } = &mut self.path;
        let (qpc, inspection) = (qps.get(id)?, self.inspection.as_deref_mut());
        let mut poster = Poster { qpc, resources, tracer, inspection, expects_more: false };
        if let Err(error) = post(&mut poster) {
            self.send_posted(id);
            return Err(error);
        }
        let expects_more = poster.expects_more;
        resources.arrivals.on_post(id);
        if expects_more && qpc.local_peer().is_none() {
            output.schedule.add(List::Blocked, qpc);
        } else {
            output.transmit(qpc, resources);
        }
        // A WRITE that was stored directly leaves the thread nothing to do.
        if !qpc.qp.is_idle() {
            self.program.on_post();
        }
        self.pass_now_and_then();
        Ok(())
    }

    /// Sends the requests that came before a refused one.
    #[cold]
    #[inline(never)]
    fn send_posted(&mut self, id: QpId) {
        let _ = self.post_sends(id, |_| Ok(()));
    }

    #[inline(always)]
    pub fn post_receives<'a>(
        &mut self,
        id: QpId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        self.judge_earlier_packets();
        let Datapath { qps, resources, tracer, .. } = &mut self.path;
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
        self.judge_earlier_packets();
        let Datapath { resources, tracer, .. } = &mut self.path;
        for (wr_id, sges) in receives {
            resources.srqs.get(id)?.queue_mut().post(wr_id, sges)?;
            if tracer.wants().work {
                tracer.emit(resources, Event::SrqReceivePosted(id, wr_id, sges));
            }
        }
        Ok(())
    }

    pub fn receive_directly(
        &mut self,
        id: QpId,
        into: &mut [u8],
        max_length: usize,
    ) -> Result<(usize, usize), Error> {
        let (mut receivers, raw) = Receivers::of(&mut self.path, &mut self.xrc);
        let qpc = receivers.qps.get(id)?;
        let cq = qpc.bindings.receive_cq.and_then(|cq| receivers.resources.cqs.table().find(cq));
        let is_first_in_line = cq.is_some_and(|cq| cq.entries().is_empty() && !cq.has_overrun());
        // The tap may drop a message, and `--check` follows each from its receive to its completion.
        let needs_receives = receivers.tap.is_some() || receivers.tracer.wants().work;
        let Some(peer) = qpc.local_peer().filter(|_| is_first_in_line && !needs_receives) else {
            return Ok((0, 0));
        };
        let (number, mut messages, mut filled, mut open) = (qpc.bindings.number, 0, 0, true);
        // A message that might not fit is left in the ring, for the caller's next bytes.
        let enough = PASS_BYTES.min(into.len().saturating_sub(max_length) + 1);
        let moved = raw.shm.receive(false, enough, |packet, origin, wants_grant| {
            if open && packet.header.dest == number && !packet.header.body.is_response() {
                let room = into[filled..].get_mut(..packet.payload.len());
                if let Some(room) = room.filter(|room| (1..=max_length).contains(&room.len()))
                    && let Some(qpc) =
                        receivers.qps.find_mut(id).filter(|_| origin == Origin::Local(peer))
                    && qpc.qp.receive_directly(packet)
                {
                    anyverbs_sys::memory::copy(room, packet.payload);
                    (messages, filled) = (messages + 1, filled + room.len());
                    receivers.schedule.add(List::Ready, qpc);
                    if receivers.is_observed() {
                        receivers.observe(packet, origin)?;
                    }
                    return Ok(None);
                }
                open = false;
            }
            receivers.deliver(packet, origin, wants_grant)
        });
        let moved = self.finish_pass(Pass::Program, moved);
        self.count_program_pass(moved);
        Ok((messages, filled))
    }
}
