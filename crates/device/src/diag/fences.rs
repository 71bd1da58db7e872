//! `--check`: requests that overlap an earlier READ or atomic of their send queue, with nothing to order them.
//!
//! In the specification's table "Work Request Operation Ordering", a SEND, a WRITE or an atomic stays behind
//! an earlier READ or atomic only if it has the fence indicator. A READ always does, and so does whatever
//! follows a SEND or a WRITE. Two atomics on one word are no finding: each is atomic in either order.

use std::collections::VecDeque;

use anyverbs_control::Finding;
use anyverbs_sys::memory::overlap;
use anyverbs_transport::{Operation, Qp, Remote, SendFlags, Sge};
use anyverbs_wire::Trailer;

use crate::diag::findings::Findings;
use crate::diag::posted::{Posted, Queue};
use crate::engine::objects::resources::Resources;

/// One send queue's READs and atomics that a new request may overtake.
#[derive(Default)]
pub(super) struct Unfenced {
    /// Their places in the sequence of all requests, oldest first.
    fetches: VecDeque<u64>,
    /// The place of the next request.
    next: u64,
}

impl Unfenced {
    /// A request has been flushed as it was posted.
    pub fn on_flushed(&mut self) {
        self.next += 1;
    }

    /// `earlier` has the requests whose completions have not been polled. `length` is the new one's.
    pub fn on_posted(
        &mut self,
        findings: &mut Findings,
        resources: &Resources,
        qp: &Qp,
        earlier: &VecDeque<Posted>,
        (posted, length, flags): (&Posted, u64, SendFlags),
    ) {
        let (place, oldest) = (self.next, self.next - earlier.len() as u64);
        self.next += 1;
        if flags.contains(SendFlags::FENCE) {
            self.fetches.clear();
        }
        // A requester begins no READ or atomic past `max_rd_atomic` until the oldest has ended.
        let outstanding = usize::from(qp.attributes().max_rd_atomic.max(1));
        let others = outstanding - usize::from(posted.stores());
        while self.fetches.len() > others || self.fetches.front().is_some_and(|&it| it < oldest) {
            self.fetches.pop_front();
        }
        if !matches!(posted.operation, Some(Operation::Read(_))) {
            let fetches = self.fetches.iter().filter_map(|it| earlier.get((it - oldest) as usize));
            let conflict_with = |fetch| Some((fetch, conflict(resources, fetch, posted, length)?));
            if let Some((fetch, conflict)) = fetches.rev().find_map(conflict_with) {
                let (name, id) = (fetch.name(), fetch.id);
                let misuse = format_args!(
                    "it {conflict} {name} wr_id {id}, and may overtake that; set IBV_SEND_FENCE on it, or first poll a completion that covers the {name}"
                );
                let overtaken = vec![("the earlier request posted by", fetch.trace.clone())];
                let queue = Queue::Qp(qp.number());
                posted.report(findings, Finding::MissingFence, queue, misuse, overtaken);
            }
        }
        if posted.stores() {
            self.fetches.push_back(place);
        }
    }
}

/// What a `later` request of this length does to a READ or an atomic that it overtakes, if anything.
fn conflict(
    resources: &Resources,
    fetch: &Posted,
    later: &Posted,
    length: u64,
) -> Option<&'static str> {
    use Operation::*;
    let (source, fetched) = match fetch.operation? {
        Read(remote) => (remote, fetch.length()),
        Atomic(remote, _) => (remote, 8),
        _ => return None,
    };
    let hits = |Remote { address, key }, length| {
        key == source.key && overlap((address, length), (source.address, fetched))
    };
    // Regions that are zero-based or have an iova can give one address to different memory.
    let is_same_memory = |sges: [&Sge; 2]| {
        let common = resources.common().lock();
        let bytes = sges.map(|it| common.keys().bytes(it.key.0, it.address, it.length));
        let spans = bytes.map(|it| it.map_or((0, 0), |it| (it.address(), it.length())));
        overlap(spans[0], spans[1])
    };
    const CHANGES: &str = "changes the remote bytes of";
    match (fetch.operation?, later.operation?) {
        (_, Write(target, _) | AtomicWrite(target)) if hits(target, length) => Some(CHANGES),
        (Read(_), Atomic(target, _)) if hits(target, 8) => Some(CHANGES),
        (_, Send(Trailer::Invalidate(key))) if key == source.key => Some("invalidates the rkey of"),
        (_, Send(_) | Write(..)) if later.overlaps(fetch).any(is_same_memory) => {
            Some("sends from the local buffer of")
        }
        _ => None,
    }
}
