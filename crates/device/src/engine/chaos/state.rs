//! What `--chaos` keeps for an endpoint, and the rules that bound its delays.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyverbs_sys::memory::{Fault, Region};
use anyverbs_transport::{Failure, Qp, Sge, WcOpcode};
use anyverbs_wire::AtomicOp;
use fastrand::Rng;

use crate::engine::chaos::completions::LateCompletions;
use crate::engine::chaos::delay::{self, MAX_DELAY};
use crate::engine::chaos::events::LateEvents;
use crate::engine::chaos::pauses::{Held, Pause};
use crate::engine::chaos::stores::{Store, StoreKind, Stores};
use crate::engine::objects::async_events::{EventKind, Owner};
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::table::{CqId, QpId};
use crate::engine::platform::Platform;

/// A thread that arms a CQ is held up once in so many times.
const ARMINGS_PER_DELAY: u8 = 4;
/// One local store in so many is not deferred, so that data can also come well before its completion.
const STORES_PER_PROMPT_ONE: u8 = 4;

struct QpChaos {
    requests: Pause,
    responses: Pause,
    /// The completions that the send queue and the receive queue have given, and those that were polled.
    completed: [u64; 2],
    polled: [u64; 2],
    /// When each queue's last completion is due in its CQ.
    last_due: [Duration; 2],
}

/// Why the device writes to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteKind {
    /// For a receive, or the result of a READ or an atomic.
    Local,
    Remote,
    /// For a peer's WRITE to an MR with `IBV_ACCESS_RELAXED_ORDERING`.
    Relaxed,
}

pub(crate) struct Chaos {
    platform: Arc<dyn Platform>,
    /// Gives each QP its choices, in the order of their first use.
    seeds: Rng,
    random: Rng,
    /// By id.
    qps: BTreeMap<u32, QpChaos>,
    /// When pauses end.
    pause_ends: BTreeSet<Duration>,
    stores: Stores,
    completions: LateCompletions,
    completion_events: LateEvents<CqId>,
    async_events: LateEvents<EventKind>,
    /// The device has failed, and may have no thread that would end a delay.
    has_ended: bool,
}

impl Chaos {
    pub fn new(platform: Arc<dyn Platform>, seed: u64) -> Self {
        let mut seeds = Rng::with_seed(seed);
        let (qps, pause_ends, stores, completions, has_ended) = Default::default();
        let (completion_events, async_events) = Default::default();
        Self {
            platform,
            random: seeds.fork(),
            seeds,
            qps,
            pause_ends,
            stores,
            completions,
            completion_events,
            async_events,
            has_ended,
        }
    }

    fn qp(&mut self, id: QpId) -> &mut QpChaos {
        self.qps.entry(id.0).or_insert_with(|| QpChaos {
            requests: Pause::new(self.seeds.fork()),
            responses: Pause::new(self.seeds.fork()),
            completed: [0; 2],
            polled: [0; 2],
            last_due: [Duration::ZERO; 2],
        })
    }

    /// For how long a thread that is about to arm a CQ is to be held up, unless a completion comes.
    pub fn arming_delay(&mut self) -> Option<Duration> {
        (self.random.u8(..ARMINGS_PER_DELAY) == 0).then_some(MAX_DELAY / 2)
    }

    /// A QP is about to send. What its responses would acknowledge is in memory before they leave.
    pub fn begin_turn(&mut self, id: QpId, qp: &Qp) -> Held {
        let now = self.platform.now();
        let side = usize::from(qp.number().get() > qp.attributes().dest.get());
        let QpChaos { requests, responses, .. } = self.qp(id);
        let held = Held {
            requests: qp.has_unsent_request() && requests.holds(now, side),
            responses: qp.has_pending_response() && responses.holds(now, side),
        };
        let ends = [requests.end(), responses.end()];
        self.pause_ends.extend(ends.into_iter().flatten().filter(|&end| end > now));
        if qp.has_pending_response() && !held.responses {
            self.complete_remote_stores(id);
        }
        held
    }

    fn complete_remote_stores(&mut self, id: QpId) {
        self.stores.drain(|store| store.qp == id && store.kind != StoreKind::Local);
    }

    /// Lets the next responses of one QP, or of all, leave at once.
    pub fn release_responses(&mut self, only: Option<QpId>) {
        match only {
            Some(id) => self.qp(id).responses.cut_short(),
            None => self.qps.values_mut().for_each(|qp| qp.responses.cut_short()),
        }
    }

    /// On a bus, a read pushes the same requester's earlier writes ahead of it. An atomic is not such a
    /// write: only a fence orders later requests behind it.
    fn order_behind_stores(&mut self, id: QpId) {
        self.stores.drain(|store| store.qp == id && store.kind != StoreKind::Atomic);
    }

    /// Copies all of `memory` out for a QP.
    pub fn read(&mut self, id: QpId, memory: &Region, into: &mut [u8]) -> Result<(), Fault> {
        self.stores.drain_for(memory.address(), memory.length());
        self.order_behind_stores(id);
        memory.read(0, into)
    }

    /// Replaces all of `memory` for a QP.
    pub fn write(
        &mut self,
        id: QpId,
        kind: WriteKind,
        memory: &Region,
        from: &[u8],
    ) -> Result<(), Fault> {
        self.stores.drain_for(memory.address(), memory.length());
        let (late, kind) = match kind {
            WriteKind::Remote => {
                self.order_behind_stores(id);
                return memory.write(0, from);
            }
            WriteKind::Local if self.random.u8(..STORES_PER_PROMPT_ONE) == 0 => {
                self.order_behind_stores(id);
                return memory.write(0, from);
            }
            WriteKind::Local => (from.len(), StoreKind::Local),
            // An aligned word is never torn.
            WriteKind::Relaxed => {
                let cut = (memory.address() + self.random.u64(..memory.length() + 8)) & !7;
                (
                    (cut.saturating_sub(memory.address()) as usize).min(from.len()),
                    StoreKind::Relaxed,
                )
            }
        };
        let (head, tail) = from.split_at(late);
        if !head.is_empty() {
            // Writing back what is there finds memory that is not writable, while an error can still be given.
            let (part, mut bytes) = (memory.part(0, late as u64)?, vec![0; late]);
            part.read(0, &mut bytes).and_then(|()| part.write(0, &bytes))?;
            bytes.copy_from_slice(head);
            self.defer(id, kind, part, bytes);
        }
        if tail.is_empty() { Ok(()) } else { memory.write(late as u64, tail) }
    }

    /// Executes an atomic as a read and a later write, between which the processor may change the word:
    /// `IBV_ATOMIC_HCA` makes it atomic only against the device's other atomics. Returns `None` for memory
    /// that other processes may map, since their endpoints are the same device and would not wait.
    pub fn update(&mut self, id: QpId, word: &Region, op: AtomicOp) -> Result<Option<u64>, Fault> {
        self.stores.drain_for(word.address(), word.length());
        self.stores.drain(|store| store.qp == id || store.kind == StoreKind::Atomic);
        let old = word.fetch_add(0, 0)?;
        if !self.platform.is_private_memory(word.address()) {
            return Ok(None);
        }
        let new = match op {
            AtomicOp::FetchAdd(add) => old.wrapping_add(add),
            AtomicOp::CompareSwap { compare, swap } if compare == old => swap,
            AtomicOp::CompareSwap { .. } => old,
        };
        if new != old {
            self.defer(id, StoreKind::Atomic, word.clone(), new.to_ne_bytes().into());
        }
        Ok(Some(old))
    }

    fn defer(&mut self, qp: QpId, kind: StoreKind, memory: Region, bytes: Vec<u8>) {
        let (completed, due) = (self.qp(qp).completed, self.platform.now() + MAX_DELAY);
        self.stores.push(Store { qp, kind, memory, bytes, completed, due });
    }

    /// What has arrived in a request's buffer before its posting must not look, to `--check`, like a change
    /// that the program has made afterwards.
    #[cold]
    pub fn on_send_posted(&mut self, sges: &[Sge]) {
        for sge in sges {
            self.stores.drain_for(sge.address, sge.length.into());
        }
    }

    /// Keeps a completion for a while.
    pub fn hold_completion(&mut self, cq: CqId, entry: Cqe) {
        let (now, queue) =
            (self.platform.now(), usize::from(entry.completion().opcode.is_receive()));
        let delay = delay::draw(&mut self.random);
        let qp = self.qp(entry.qp());
        qp.completed[queue] += 1;
        // Adapters report the error that has stopped a QP before they flush either of its queues.
        let is_flush = entry.completion().failure == Some(Failure::Flushed);
        let behind = if is_flush { qp.last_due[0].max(qp.last_due[1]) } else { qp.last_due[queue] };
        let due = behind.max(now + delay);
        qp.last_due[queue] = due;
        self.completions.push(due, cq, entry);
    }

    /// The next completion that is to be in its CQ by `now`.
    pub fn take_completion(&mut self, now: Duration) -> Option<(CqId, Cqe)> {
        self.completions.take_due(now)
    }

    /// A completion leaves its CQ, and promises the stores that its QP had accepted before it.
    pub fn on_polled(&mut self, id: QpId, opcode: WcOpcode) {
        let (queue, Some(qp)) = (usize::from(opcode.is_receive()), self.qps.get_mut(&id.0)) else {
            return;
        };
        qp.polled[queue] += 1;
        let polled = qp.polled[queue];
        self.stores.drain(|store| {
            store.qp == id && store.kind != StoreKind::Atomic && store.completed[queue] < polled
        });
    }

    /// A QP is reset or destroyed, with its completions.
    pub fn forget(&mut self, id: QpId) {
        self.stores.drain(|store| store.qp == id);
        self.qps.remove(&id.0);
    }

    /// Carries out all stores, before a key stops being valid.
    pub fn complete_stores(&mut self) {
        self.stores.drain(|_| true);
    }

    /// Keeps the event of a CQ for a while.
    pub fn hold_completion_event(&mut self, owner: Owner, cq: CqId) {
        let due = self.platform.now() + delay::draw(&mut self.random);
        self.completion_events.push(due, owner, cq);
    }

    /// Keeps an object's asynchronous event for a while, and says whether it has. LAST_WQE_REACHED promises
    /// that the QP's completions are in their CQ, so these events outwait every completion.
    pub fn hold_async_event(&mut self, owner: Owner, kind: EventKind) -> bool {
        if !self.has_ended {
            let due = self.platform.now() + MAX_DELAY + delay::draw(&mut self.random);
            self.async_events.push(due, owner, kind);
        }
        !self.has_ended
    }

    pub fn take_completion_event(&mut self, now: Duration) -> Option<CqId> {
        self.completion_events.take_due(now).map(|(_, cq)| cq)
    }

    pub fn take_async_event(&mut self, now: Duration) -> Option<(Owner, EventKind)> {
        self.async_events.take_due(now)
    }

    pub fn withdraw_events(&mut self, owner: Owner) {
        self.completion_events.withdraw(owner);
        self.async_events.withdraw(owner);
    }

    /// The device has failed. Nothing is delayed from now on.
    pub fn end(&mut self) {
        self.has_ended = true;
    }

    /// The time up to which delays are over.
    pub fn horizon(&self) -> Duration {
        if self.has_ended { Duration::MAX } else { self.platform.now() }
    }

    pub fn carry_out_stores(&mut self, now: Duration) {
        self.stores.drain(|store| store.due <= now);
    }

    /// A pass begins, which gives a turn to the QPs whose pause is over.
    pub fn on_pass(&mut self) {
        let now = self.platform.now();
        self.pause_ends.retain(|&end| end > now);
    }

    /// When the next delay ends. A pass must run then.
    pub fn deadline(&self) -> Option<Duration> {
        let deadlines = [
            self.pause_ends.first().copied(),
            self.stores.deadline(),
            self.completions.deadline(),
            self.completion_events.deadline(),
            self.async_events.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }
}
