//! `--check`: following each request from its posting to the poll that gives its memory back.

use std::collections::{BTreeMap, VecDeque};

use anyverbs_sys::trace::Backtrace;
use anyverbs_transport::{
    Access, Data, Denial, Failure, MemoryRange, PdId, Qp, QpCap, ReceiveQueue, Request, SendFlags,
    Sge,
};
use anyverbs_wire::Qpn;

use super::Object;
use super::leaks::Origins;
use crate::objects::{Bindings, Qps, Resources};
use crate::{CqId, Cqe, SrqId, logging};

/// A request or a receive whose completion has not been polled.
struct Posted {
    name: &'static str,
    id: u64,
    sges: Vec<Sge>,
    /// The checksum of what is to be sent, until the program could know that it has been.
    checksum: Option<u32>,
    /// The queue that is sure to get a completion for it.
    cq: Option<CqId>,
    trace: Backtrace,
}

impl Posted {
    fn report(&self, queue: impl std::fmt::Display, misuse: impl std::fmt::Display) {
        let Self { name, id, trace, .. } = self;
        logging::finding(
            format_args!("{name} wr_id {id} on {queue}: {misuse}"),
            "posted by",
            trace,
        );
    }

    fn verify(&mut self, resources: &Resources, (number, pd): (Qpn, PdId)) {
        let Some(sum) = self.checksum.take() else { return };
        match checksum(resources, pd, &self.sges) {
            Ok(now) if now != sum => {
                self.report(
                    format_args!("QP {number}"),
                    "its send buffer was changed before its completion was polled",
                );
            }
            Err(Denial::Unmapped) => self.report(format_args!("QP {number}"), UNMAPPED),
            _ => {}
        }
    }
}

const UNMAPPED: &str = "its memory was unmapped or protected before its completion was polled";

/// What has been posted to one QP, oldest first.
#[derive(Default)]
struct ShadowQueues {
    owner: (Qpn, PdId),
    sends: VecDeque<Posted>,
    receives: VecDeque<Posted>,
}

#[derive(Default)]
pub(crate) struct Sanitizer {
    /// By id.
    qps: BTreeMap<u32, ShadowQueues>,
    srqs: BTreeMap<u32, VecDeque<Posted>>,
    reserved_cqes: BTreeMap<u32, u32>,
    /// The QPs that may have a request with a checksum.
    with_checksums: Vec<u32>,
    pub(super) origins: Origins,
}

fn checksum(resources: &Resources, pd: PdId, sges: &[Sge]) -> Result<u32, Denial> {
    let (mut hasher, mut piece) = (crc32fast::Hasher::new(), [0; 4096]);
    for &Sge { address, length, key } in sges {
        let range = MemoryRange { pd, key: key.0, address, length, access: Access::empty() };
        let (memory, offset) = resources.keys.resolve(range, Qpn::default())?;
        for at in (0..length as usize).step_by(piece.len()) {
            let piece = &mut piece[..(length as usize - at).min(4096)];
            memory.read_as_program(offset + at as u64, piece).map_err(|_| Denial::Unmapped)?;
            hasher.update(piece);
        }
    }
    Ok(hasher.finalize())
}

impl Sanitizer {
    fn shadow_queues(&mut self, bindings: &Bindings) -> &mut ShadowQueues {
        let owner = (bindings.number, bindings.pd);
        self.qps
            .entry(bindings.id.0)
            .or_insert_with(|| ShadowQueues { owner, ..ShadowQueues::default() })
    }

    fn reserve_cqe(&mut self, resources: &Resources, bindings: &Bindings, posted: &Posted) {
        let Some((id, cq)) = posted.cq.and_then(|id| Some((id, resources.cqs.find(id)?))) else {
            return;
        };
        let pledged = self.reserved_cqes.entry(id.0).or_default();
        *pledged += 1;
        if *pledged == cq.capacity + 1 && !cq.ignore_overrun {
            let misuse = format_args!(
                "its CQ is too small: it holds {} completions, and {pledged} are now due",
                cq.capacity
            );
            posted.report(format_args!("QP {}", bindings.number), misuse);
        }
    }

    fn release_cqe(pledges: &mut BTreeMap<u32, u32>, posted: &Posted) {
        if let Some(pledged) = posted.cq.and_then(|cq| pledges.get_mut(&cq.0)) {
            *pledged = pledged.saturating_sub(1);
        }
    }

    /// Looks at the queues of which every entry gives a completion.
    pub fn on_new_qp(&self, resources: &Resources, qp: &Qp, bindings: &Bindings, capacity: &QpCap) {
        let send_cq = bindings.send_cq.filter(|_| qp.signals(SendFlags::empty()));
        let shared =
            bindings.srq.and_then(|id| resources.srqs.find(id)).map(|srq| srq.queue.depth());
        let queues = [
            ("send", capacity.sends, send_cq),
            ("receive", shared.unwrap_or(capacity.receives), bindings.receive_cq),
        ];
        for (name, depth, cq) in queues {
            if let Some(cq) = cq
                .and_then(|id| resources.cqs.find(id))
                .filter(|cq| depth > cq.capacity && !cq.ignore_overrun)
            {
                let misuse = format_args!(
                    "the CQ of QP {} is too small: it holds {} completions, and the {name} queue can give {depth}",
                    bindings.number, cq.capacity
                );
                logging::finding(misuse, "made by", &Backtrace::capture());
            }
        }
    }

    pub fn on_send(
        &mut self,
        resources: &Resources,
        qp: &Qp,
        bindings: &Bindings,
        request: &Request<'_>,
    ) {
        let sges = match request.data {
            Data::Registered(sges) => sges.to_vec(),
            Data::Inline(_) => Vec::new(),
        };
        let sends = !request.operation.fetches() && !sges.is_empty();
        let sum = sends.then(|| checksum(resources, bindings.pd, &sges).ok()).flatten();
        let pledge = bindings.send_cq.filter(|_| qp.signals(request.flags));
        let (name, id) = (request.operation.name(), request.id);
        let posted =
            Posted { name, id, sges, checksum: sum, cq: pledge, trace: Backtrace::capture() };
        self.reserve_cqe(resources, bindings, &posted);
        if sum.is_some() && !self.with_checksums.contains(&bindings.id.0) {
            self.with_checksums.push(bindings.id.0);
        }
        self.shadow_queues(bindings).sends.push_back(posted);
    }

    fn receive(id: u64, sges: &[Sge], pledge: Option<CqId>) -> Posted {
        Posted {
            name: "RECV",
            id,
            sges: sges.into(),
            checksum: None,
            cq: pledge,
            trace: Backtrace::capture(),
        }
    }

    pub fn on_receive(
        &mut self,
        resources: &Resources,
        bindings: &Bindings,
        id: u64,
        sges: &[Sge],
    ) {
        let posted = Self::receive(id, sges, bindings.receive_cq);
        self.reserve_cqe(resources, bindings, &posted);
        self.shadow_queues(bindings).receives.push_back(posted);
    }

    pub fn on_shared_receive(&mut self, srq: SrqId, id: u64, sges: &[Sge]) {
        self.srqs.entry(srq.0).or_default().push_back(Self::receive(id, sges, None));
    }

    /// A receive has been polled, or another process has sent something. That may land in a send buffer, or tell the program
    /// that its messages have arrived, so a change after this proves nothing.
    pub fn verify_send_buffers(&mut self, resources: &Resources) {
        for id in self.with_checksums.drain(..) {
            let Some(ShadowQueues { owner, sends, .. }) = self.qps.get_mut(&id) else { continue };
            sends.iter_mut().for_each(|posted| posted.verify(resources, *owner));
        }
    }

    /// A completion leaves its queue.
    pub fn on_polled(&mut self, resources: &Resources, qps: &Qps, entry: &Cqe) {
        let Some(qpc) = qps.table.find(entry.qp) else { return };
        let (bindings, completion) = (&qpc.bindings, &entry.completion);
        let ended: Vec<_> = if completion.opcode.is_receive() {
            self.verify_send_buffers(resources);
            let queue = match bindings.srq.or(bindings.xrc.map(|(srq, _)| srq)) {
                Some(srq) => self.srqs.entry(srq.0).or_default(),
                None => &mut self.shadow_queues(bindings).receives,
            };
            let position = queue.iter().position(|posted| posted.id == completion.id);
            position.and_then(|at| queue.remove(at)).into_iter().collect()
        } else {
            let sends = &mut self.shadow_queues(bindings).sends;
            sends.drain(..sends.len().min(completion.frees as usize)).collect()
        };
        if let Some(posted) = ended
            .last()
            .filter(|_| completion.failure == Some(Failure::LocalMemory(Denial::Unmapped)))
        {
            posted.report(format_args!("QP {}", bindings.number), UNMAPPED);
        }
        for mut posted in ended {
            Self::release_cqe(&mut self.reserved_cqes, &posted);
            if completion.failure.is_none() {
                posted.verify(resources, (bindings.number, bindings.pd));
            }
        }
    }

    /// A region has been deregistered.
    pub fn on_key_gone(&self, resources: &Resources, qps: &Qps, key: u32) {
        let uses =
            |posted: &&Posted| posted.sges.iter().any(|sge| sge.key.0 == key && sge.length > 0);
        let misuse = format!("its MR {key:#x} was deregistered while it was posted");
        for (id, qpc) in qps.table.iter() {
            let (Some(book), qp) = (self.qps.get(&id.0), &qpc.qp) else { continue };
            let (completed, guard) = (
                book.sends.len().saturating_sub(qp.outstanding().len()),
                qp.receive_queue().map_or(0, ReceiveQueue::posted),
            );
            // One that has completed still counts if the program cannot know that it has.
            let unknown = |posted: &&Posted| {
                posted.checksum.is_some() && posted.cq.is_some() && qp.state().receives()
            };
            let sends =
                book.sends.range(..completed).filter(unknown).chain(book.sends.range(completed..));
            if let Some(posted) =
                sends.chain(book.receives.iter().rev().take(guard as usize)).find(uses)
            {
                posted.report(format_args!("QP {}", qp.number()), &misuse);
            }
        }
        for (id, srq) in resources.srqs.iter() {
            let in_use = qps
                .table
                .iter()
                .any(|(_, it)| it.bindings.srq == Some(id) && it.qp.state().receives());
            let receives = self.srqs.get(&id.0).filter(|_| in_use).into_iter().flatten();
            if let Some(posted) = receives.rev().take(srq.queue.posted() as usize).find(uses) {
                posted.report("an SRQ", &misuse);
            }
        }
    }

    /// A QP is destroyed. Requests that it has not finished were still the device's.
    pub fn on_abandoned(&mut self, resources: &Resources, qp: &Qp, bindings: &Bindings) {
        let ShadowQueues { owner, sends, .. } = self.shadow_queues(bindings);
        let unfinished = sends.iter_mut().rev().take(qp.outstanding().len());
        unfinished.for_each(|posted| posted.verify(resources, *owner));
    }

    /// A queue is gone, or has been reset.
    pub fn forget(&mut self, object: Object) {
        match object {
            Object::Qp(id) => {
                let Some(ShadowQueues { sends, receives, .. }) = self.qps.remove(&id) else {
                    return;
                };
                sends
                    .iter()
                    .chain(&receives)
                    .for_each(|it| Self::release_cqe(&mut self.reserved_cqes, it));
            }
            Object::Srq(id) => drop(self.srqs.remove(&id)),
            Object::Cq(id) => drop(self.reserved_cqes.remove(&id)),
            Object::Mr(_) | Object::Pd(_) => {}
        }
    }
}
