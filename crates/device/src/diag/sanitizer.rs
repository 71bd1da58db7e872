//! `--check`: following each request from its posting to the poll that gives its memory back.

use std::collections::{BTreeMap, VecDeque};

use anyverbs_control::Finding;
use anyverbs_transport::{Data, Denial, Failure, PdId, ReceiveQueue, Request, State};
use anyverbs_wire::{Body, Qpn};

use crate::diag::completions::ShadowCqs;
use crate::diag::fences::Unfenced;
use crate::diag::findings::Findings;
use crate::diag::orphans::{Orphan, OrphanedReceives};
use crate::diag::posted::{Posted, Queue, take_receive};
use crate::diag::registrations;
use crate::diag::registrations::{RemoteUse, StaleBytes};
use crate::diag::send_buffers::{Mismatch, Verifier};
use crate::diag::shared_receives::ShadowSrq;
use crate::engine::event::{Event, Object};
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::qps::{Bindings, QpContext, Qps};
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::CqId;

/// What has been posted to one QP, oldest first.
#[derive(Default)]
struct ShadowQp {
    number: Qpn,
    pd: PdId,
    sends: VecDeque<Posted>,
    /// Only so many of the last requests can have a checksum.
    unverified: usize,
    unfenced: Unfenced,
    receives: VecDeque<Posted>,
}

#[derive(Default)]
pub(super) struct Sanitizer {
    /// By id.
    qps: BTreeMap<u32, ShadowQp>,
    srqs: BTreeMap<u32, ShadowSrq>,
    cqs: ShadowCqs,
    /// The QPs that have unverified requests.
    with_checksums: Vec<u32>,
    verifier: Verifier,
    orphaned_receives: OrphanedReceives,
    /// By the packet that is being processed.
    remote_use: Option<RemoteUse>,
}

#[cold]
fn report_unmapped(findings: &mut Findings, resources: &Resources, qp: Qpn, posted: &Posted) {
    let misuse = "its memory was unmapped or protected before its completion was polled";
    let origins = StaleBytes::of(resources, posted).map(|it| it.origins()).unwrap_or_default();
    posted.report(findings, Finding::BufferUnmapped, Queue::Qp(qp), misuse, origins);
}

fn shadow_of<'a>(qps: &'a mut BTreeMap<u32, ShadowQp>, bindings: &Bindings) -> &'a mut ShadowQp {
    let &Bindings { id, number, pd, .. } = bindings;
    qps.entry(id.0).or_insert_with(|| ShadowQp { number, pd, ..ShadowQp::default() })
}

impl Sanitizer {
    pub fn on_event(&mut self, findings: &mut Findings, resources: &Resources, event: &Event<'_>) {
        if self.remote_use.is_some() {
            if matches!(*event, Event::Dropped(.., refusal) if !RemoteUse::survives(refusal)) {
                self.remote_use = None;
            }
            self.conclude(findings);
        }
        self.orphaned_receives.on_event(findings, event);
        // The completions of one poll follow each other, and the program runs between any other events.
        if !matches!(event, Event::Polled(..)) {
            self.verifier.begin();
        }
        match *event {
            Event::QpCreated(qpc) => {
                if let Bindings { srq: Some(srq), receive_cq: Some(cq), .. } = *qpc.bindings() {
                    self.srqs.entry(srq.0).or_default().on_new_qp(cq);
                }
            }
            Event::SendPosted(qpc, request) => self.on_send(findings, resources, qpc, request),
            Event::ReceivePosted(qpc, id, sges) => {
                let &Bindings { number, receive_cq, .. } = qpc.bindings();
                let mut posted = Posted::new(None, id, sges, receive_cq, findings.trace());
                registrations::on_posted(findings, resources, Queue::Qp(number), &mut posted);
                self.cqs.reserve(findings, resources, number, &posted);
                shadow_of(&mut self.qps, qpc.bindings()).receives.push_back(posted);
            }
            Event::SrqReceivePosted(srq, id, sges) => {
                let posted = Posted::new(None, id, sges, None, findings.trace());
                self.srqs.entry(srq.0).or_default().on_posted(findings, resources, srq, posted);
            }
            Event::CqArmed(id, _) => self.cqs.on_armed(id),
            Event::Polling(id) => self.cqs.on_polling(findings, resources, id),
            Event::Polled(qpc, entry) if entry.completion().opcode.is_receive() => {
                self.on_receive_polled(findings, resources, qpc.bindings(), entry)
            }
            Event::Polled(qpc, entry) => {
                self.on_send_polled(findings, resources, qpc.bindings(), entry)
            }
            Event::Arrived(packet, sender) => {
                let body = packet.header.body;
                let is_own_request =
                    sender == Some(resources.counters().slot) && !body.is_response();
                if is_own_request {
                    // Within one process, a request speaks only to the QP that it is for.
                    let is_addressed = |it: &ShadowQp| it.number == packet.header.dest;
                    self.verify_send_buffers_of(findings, resources, is_addressed);
                } else if !matches!(body, Body::Ack(_)) {
                    self.verify_send_buffers(findings, resources);
                }
                self.remote_use = RemoteUse::of(resources, packet);
            }
            Event::Deregistered(key, qps) => self.on_key_gone(findings, resources, qps, key),
            Event::QpAbandoned(qpc) => self.on_abandoned(findings, resources, qpc),
            Event::QpReset(id) => self.forget(Object::Qp(id.0)),
            Event::Destroyed(object) => self.forget(object),
            _ => {}
        }
    }

    /// Whether [`conclude`](Self::conclude) is to be called if no further event comes.
    pub fn is_pending(&self) -> bool {
        self.remote_use.is_some()
    }

    /// The last packet has not been dropped.
    pub fn conclude(&mut self, findings: &mut Findings) {
        if let Some(remote_use) = self.remote_use.take() {
            remote_use.report(findings);
        }
    }

    fn on_send(
        &mut self,
        findings: &mut Findings,
        resources: &Resources,
        qpc: &QpContext,
        request: &Request<'_>,
    ) {
        let (qp, bindings) = (qpc.qp(), qpc.bindings());
        let (sges, inline) = match request.data {
            Data::Registered(sges) => (sges, 0),
            Data::Inline(bytes) => (&[][..], bytes.len() as u64),
        };
        let cq = bindings.send_cq.filter(|_| qp.signals(request.flags));
        let mut posted =
            Posted::new(Some(request.operation), request.id, sges, cq, findings.trace());
        let shadow = shadow_of(&mut self.qps, bindings);
        self.cqs.reserve(findings, resources, bindings.number, &posted);
        // In an error state a request is only flushed, and programs post such to drain the queue.
        if matches!(qp.state(), State::Error | State::Sqe) {
            shadow.unfenced.on_flushed();
        } else {
            registrations::on_posted(findings, resources, Queue::Qp(bindings.number), &mut posted);
            let new = (&posted, posted.length() + inline, request.flags);
            shadow.unfenced.on_posted(findings, resources, qp, &shadow.sends, new);
            if !posted.stores() && !sges.is_empty() {
                posted.checksum = posted.compute_checksum(resources, bindings.pd).ok();
            }
        }
        if shadow.unverified == 0 && posted.checksum.is_some() {
            self.with_checksums.push(bindings.id.0);
        }
        shadow.unverified += usize::from(shadow.unverified > 0 || posted.checksum.is_some());
        shadow.sends.push_back(posted);
    }

    /// Something has come in. That may land in a send buffer, or tell the program that its messages have
    /// arrived, so a change after this proves nothing.
    fn verify_send_buffers(&mut self, findings: &mut Findings, resources: &Resources) {
        self.verify_send_buffers_of(findings, resources, |_| true);
    }

    fn verify_send_buffers_of(
        &mut self,
        findings: &mut Findings,
        resources: &Resources,
        is_chosen: impl Fn(&ShadowQp) -> bool,
    ) {
        let mut mismatches = Vec::new();
        self.with_checksums.retain(|id| {
            let Some(shadow) = self.qps.get_mut(id) else { return false };
            if !is_chosen(shadow) {
                return true;
            }
            let owner = (shadow.number, shadow.pd);
            let unverified =
                shadow.sends.iter_mut().rev().take(std::mem::take(&mut shadow.unverified));
            mismatches.extend(
                unverified.rev().filter_map(|it| self.verifier.verify(resources, owner, it)),
            );
            false
        });
        for mismatch in mismatches {
            self.on_mismatch(findings, resources, &mismatch);
        }
    }

    #[cold]
    fn on_mismatch(&self, findings: &mut Findings, resources: &Resources, mismatch: &Mismatch) {
        let Mismatch { qp, posted, is_unmapped } = mismatch;
        if *is_unmapped {
            return report_unmapped(findings, resources, *qp, posted);
        }
        // The device may store what has come in as late as the poll of its completion.
        let queues = self.qps.values().flat_map(|it| [&it.sends, &it.receives]);
        let mut unpolled = queues.chain(self.srqs.values().map(ShadowSrq::receives)).flatten();
        if !unpolled.any(|it| it.stores() && it.overlaps(posted).next().is_some()) {
            let misuse = "its send buffer was changed before its completion was polled";
            posted.report(findings, Finding::SendBufferChanged, Queue::Qp(*qp), misuse, Vec::new());
        }
    }

    /// The completion of a request or a receive has been polled.
    fn on_completed(findings: &mut Findings, resources: &Resources, posted: &Posted, entry: &Cqe) {
        let is_unmapped = match entry.completion().failure {
            None => posted.stores() && StaleBytes::of(resources, posted).is_some(),
            Some(failure) => failure == Failure::LocalMemory(Denial::Unmapped),
        };
        if is_unmapped && !posted.was_stale {
            report_unmapped(findings, resources, entry.number(), posted);
        }
    }

    fn on_receive_polled(
        &mut self,
        findings: &mut Findings,
        resources: &Resources,
        bindings: &Bindings,
        entry: &Cqe,
    ) {
        self.verify_send_buffers(findings, resources);
        let receive = match bindings.srq.or(bindings.xrc.map(|(srq, _)| srq)) {
            Some(srq) => self.srqs.entry(srq.0).or_default().take(entry.completion().id),
            None => take_receive(
                &mut shadow_of(&mut self.qps, bindings).receives,
                entry.completion().id,
            ),
        };
        if let Some(posted) = receive {
            self.cqs.release(&posted);
            Self::on_completed(findings, resources, &posted, entry);
        }
    }

    fn on_send_polled(
        &mut self,
        findings: &mut Findings,
        resources: &Resources,
        bindings: &Bindings,
        entry: &Cqe,
    ) {
        let sends = &shadow_of(&mut self.qps, bindings).sends;
        let ended = sends.len().min(entry.completion().frees as usize);
        if sends.range(..ended).any(Posted::stores) {
            self.verify_send_buffers(findings, resources);
        }
        let (sends, mut mismatches) = (&mut shadow_of(&mut self.qps, bindings).sends, Vec::new());
        if let Some(own) = ended.checked_sub(1).map(|last| &sends[last]) {
            Self::on_completed(findings, resources, own, entry);
        }
        for posted in sends.range_mut(..ended) {
            self.cqs.release(posted);
            if entry.completion().failure.is_none() {
                mismatches.extend(self.verifier.verify(
                    resources,
                    (bindings.number, bindings.pd),
                    posted,
                ));
            }
        }
        sends.drain(..ended);
        for mismatch in mismatches {
            self.on_mismatch(findings, resources, &mismatch);
        }
    }

    /// A region has been deregistered.
    fn on_key_gone(&mut self, findings: &mut Findings, resources: &Resources, qps: &Qps, key: u32) {
        let uses =
            |posted: &&Posted| posted.sges.iter().any(|sge| sge.key.0 == key && sge.length > 0);
        let orphan = |findings: &mut Findings, posted: &Posted| Orphan {
            posted: posted.clone(),
            key,
            deregistered_by: findings.trace(),
        };
        for (id, qpc) in qps.iter() {
            let (Some(shadow), qp) = (self.qps.get(&id.0), qpc.qp()) else { continue };
            let (completed, posted_receives) = (
                shadow.sends.len().saturating_sub(qp.outstanding().len()),
                qp.receive_queue().map_or(0, ReceiveQueue::posted),
            );
            // One that has completed still counts if the program cannot know that it has.
            let unknown = |posted: &&Posted| {
                posted.checksum.is_some() && posted.cq.is_some() && qp.state().receives()
            };
            let mut sends = shadow
                .sends
                .range(..completed)
                .filter(unknown)
                .chain(shadow.sends.range(completed..));
            let mut receives = shadow.receives.iter().rev().take(posted_receives as usize);
            if let Some(posted) = sends.find(uses) {
                orphan(findings, posted).report(findings, Queue::Qp(qp.number()));
            } else if let Some(posted) = receives.find(uses) {
                self.orphaned_receives.add(qpc.bindings(), orphan(findings, posted));
            }
        }
        for (id, srq) in resources.srqs().iter() {
            let in_use = qps
                .iter()
                .any(|(_, it)| it.bindings().srq == Some(id) && it.qp().state().receives());
            let shadow = self.srqs.get(&id.0).filter(|_| in_use);
            let receives = shadow.into_iter().flat_map(ShadowSrq::receives);
            if let Some(posted) = receives.rev().take(srq.queue().posted() as usize).find(uses) {
                orphan(findings, posted).report(findings, Queue::Srq);
            }
        }
    }

    /// A QP is about to be destroyed. The buffers of its unfinished requests are still the device's.
    fn on_abandoned(&mut self, findings: &mut Findings, resources: &Resources, qpc: &QpContext) {
        let (qp, bindings) = (qpc.qp(), qpc.bindings());
        let unfinished = shadow_of(&mut self.qps, bindings).sends.iter_mut().rev();
        let mismatches: Vec<_> = (unfinished.take(qp.outstanding().len()))
            .filter_map(|posted| {
                self.verifier.verify(resources, (bindings.number, bindings.pd), posted)
            })
            .collect();
        for mismatch in mismatches {
            self.on_mismatch(findings, resources, &mismatch);
        }
        self.cqs.on_abandoned(findings, resources, bindings);
        if let Some(shadow) = bindings.srq.and_then(|srq| self.srqs.get_mut(&srq.0)) {
            shadow.on_abandoned(resources, bindings);
        }
    }

    /// A queue is gone, or has been reset.
    fn forget(&mut self, object: Object) {
        match object {
            Object::Qp(id) => {
                let Some(ShadowQp { sends, receives, .. }) = self.qps.remove(&id) else { return };
                sends.iter().chain(&receives).for_each(|it| self.cqs.release(it));
                self.with_checksums.retain(|&it| it != id);
            }
            Object::Srq(id) => drop(self.srqs.remove(&id)),
            Object::Cq(id) => self.cqs.forget(CqId(id)),
            Object::Mr(_) | Object::Pd(_) => {}
        }
    }
}
