//! Completion queues.

use std::io;
use std::sync::Arc;

use anyverbs_transport::{Completion, Failure, Fifo, Sender, WcOpcode};
use anyverbs_wire::{Qpn, Trailer};
use rustix::io::Errno;

use crate::engine::objects::async_events::Owner;
use crate::engine::objects::table::{CqId, Id, QpId, SparseTable};
use crate::engine::platform::{EventSink, Platform};
use crate::error::Error;

/// A completion queue entry.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cqe {
    id: u64,
    length: u32,
    frees: u32,
    qp: QpId,
    number: Qpn,
    opcode: WcOpcode,
    solicited: bool,
    /// If so, `details` means nothing, and neither a completion nor a poll touches it.
    is_plain: bool,
    details: Details,
}

/// What few completions have.
#[derive(Clone, Copy, Debug, Default)]
struct Details {
    failure: Option<Failure>,
    trailer: Trailer,
    sender: Option<Sender>,
    timestamp: u64,
}

impl Cqe {
    pub(crate) fn new(completion: Completion, qp: QpId, number: Qpn) -> Self {
        let mut entry = Self::default();
        entry.set(completion, qp, number);
        entry
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, completion: Completion, qp: QpId, number: Qpn) {
        let Completion { id, opcode, failure, length, trailer, sender, solicited, frees } =
            completion;
        let is_plain = failure.is_none() && matches!(trailer, Trailer::None) && sender.is_none();
        (self.id, self.length, self.frees, self.qp, self.number) = (id, length, frees, qp, number);
        (self.opcode, self.solicited, self.is_plain) = (opcode, solicited, is_plain);
        if !is_plain {
            self.details = Details { failure, trailer, sender, timestamp: 0 };
        }
    }

    #[inline(always)]
    fn details(&self) -> Details {
        if self.is_plain { Details::default() } else { self.details }
    }

    /// The work completion.
    #[inline(always)]
    pub fn completion(&self) -> Completion {
        let (
            &Self { id, length, frees, opcode, solicited, .. },
            Details { failure, trailer, sender, .. },
        ) = (self, self.details());
        Completion { id, opcode, failure, length, trailer, sender, solicited, frees }
    }

    #[inline(always)]
    pub(crate) fn qp(&self) -> QpId {
        self.qp
    }

    /// The number of its QP.
    #[inline(always)]
    pub fn number(&self) -> Qpn {
        self.number
    }

    /// When it was made, in nanoseconds of the monotonic clock, if the CQ records that.
    pub fn timestamp(&self) -> u64 {
        self.details().timestamp
    }

    fn set_timestamp(&mut self, timestamp: u64) {
        (self.details, self.is_plain) = (Details { timestamp, ..self.details() }, false);
    }

    /// Whether the completion is a success with no trailer, sender or timestamp, so that a poll need not test each.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }
}

/// Which completion raises the next event on a CQ's channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Arming {
    Off,
    Solicited,
    Next,
}

/// The choices that a CQ is made with.
#[derive(Clone, Debug)]
pub struct CqSpec {
    /// Where the CQ's asynchronous events go, and the token that all its events carry.
    pub owner: Owner,
    /// The least number of completions that the CQ must hold.
    pub entries: u32,
    /// The completion channel.
    pub channel: Option<Arc<dyn EventSink<u64>>>,
    /// Whether completions record their time.
    pub timestamps: bool,
    /// Whether a completion too many replaces the oldest, rather than ending the CQ.
    pub ignore_overrun: bool,
}

pub struct Cq {
    entries: Fifo<Cqe>,
    /// `entries` is the true size here.
    spec: CqSpec,
    arming: Arming,
    overrun: bool,
    /// `--chaos` delays the completions.
    is_delayed: bool,
    /// Below this length a new entry needs nothing but its slot. It is 0 while the CQ is armed.
    plain_below: usize,
    /// The CQ has been polled since the progress thread last asked.
    was_polled: bool,
}

impl Cq {
    pub(crate) fn new(spec: CqSpec, max_entries: u32) -> Result<Self, Error> {
        let mut cq = Self {
            entries: Fifo::new(0),
            spec,
            arming: Arming::Off,
            overrun: false,
            is_delayed: false,
            plain_below: 0,
            was_polled: false,
        };
        cq.resize(cq.spec.entries, max_entries).map(|_| cq)
    }

    /// Makes room for at least `wanted` entries. Like an adapter's, the ring has a power of two of
    /// them, one of which stays empty. Its memory is touched only as it fills.
    pub(crate) fn resize(&mut self, wanted: u32, max: u32) -> Result<u32, Error> {
        Error::check_size("a completion queue's size", wanted, 1, max)?;
        if (wanted as usize) < self.entries.len() {
            return Err(Error::Shrink(self.entries.len() as u32));
        }
        let capacity = ((wanted + 1).next_power_of_two() - 1).min(max);
        let entries = self.entries.resized(capacity).map_err(|_| io::Error::from(Errno::NOMEM))?;
        (self.entries, self.spec.entries) = (entries, capacity);
        self.set_state(self.arming, self.overrun);
        Ok(capacity)
    }

    fn set_state(&mut self, arming: Arming, overrun: bool) {
        let is_plain =
            arming == Arming::Off && !overrun && !self.spec.timestamps && !self.is_delayed;
        (self.arming, self.overrun) = (arming, overrun);
        self.plain_below = if is_plain { self.spec.entries as usize } else { 0 };
    }

    pub fn capacity(&self) -> u32 {
        self.spec.entries
    }

    pub fn owner(&self) -> Owner {
        self.spec.owner
    }

    pub fn ignores_overrun(&self) -> bool {
        self.spec.ignore_overrun
    }

    #[inline(always)]
    pub fn has_overrun(&self) -> bool {
        self.overrun
    }

    /// The completions that have not been polled, oldest first.
    #[inline(always)]
    pub fn entries(&self) -> &Fifo<Cqe> {
        &self.entries
    }

    /// Says whether the CQ is empty. It then starts over at its first slot, so one that is kept short touches few.
    #[inline(always)]
    pub(crate) fn rewind_if_empty(&mut self) -> bool {
        let is_empty = self.entries.is_empty();
        if is_empty {
            self.entries.clear();
        }
        is_empty
    }

    /// Removes up to `max` completions, and shows each to `take` with its position.
    #[inline(always)]
    pub(crate) fn poll(&mut self, max: usize, mut take: impl FnMut(usize, &Cqe)) -> usize {
        self.was_polled = true;
        let mut count = 0;
        while count < max
            && let Some(entry) = self.entries.pop_front()
        {
            take(count, entry);
            count += 1;
        }
        count
    }

    /// Removes a QP's completions, as adapters do when it is reset or destroyed.
    pub(crate) fn purge(&mut self, qp: QpId) {
        self.entries.retain(|entry| entry.qp != qp);
    }

    pub(crate) fn is_armed(&self) -> bool {
        self.arming != Arming::Off
    }

    /// Takes back the completion events that the program has not taken.
    pub(crate) fn withdraw_events(&self) {
        if let Some(channel) = &self.spec.channel {
            channel.withdraw(&|&token| token == self.spec.owner.token);
        }
    }

    fn notify(&self) {
        if let Some(channel) = &self.spec.channel {
            channel.push(self.spec.owner.token);
        }
    }
}

/// The completion channels that have had events and are yet to be signalled.
pub(crate) type Unsignalled = Vec<Arc<dyn EventSink<u64>>>;

/// What has not fitted into the CQs.
#[derive(Default)]
pub(crate) struct Overruns {
    /// The CQs that have ended, and whose QPs are yet to be moved to the error state.
    pub ended: Vec<CqId>,
    /// The completions that CQs with `ignore_overrun` have dropped. Their WQEs are yet to be freed.
    pub lost: Vec<Cqe>,
}

/// What has become of a completion.
pub(crate) enum Pushed {
    Done,
    /// It has left something for [`Cqs::take_overruns`].
    Overrun,
    /// The CQ is not on this endpoint.
    Elsewhere,
}

/// The CQs of one endpoint.
pub struct Cqs {
    table: SparseTable<CqId, Cq>,
    platform: Arc<dyn Platform>,
    armed: u32,
    /// The CQs that are to be armed once the program stops polling them.
    deferred: Vec<CqId>,
    /// Counts completion events, each of which wakes a thread of the program.
    notifications: u32,
    last_notified: Option<CqId>,
    /// In a turn of the progress thread, which signals these channels once it has released the endpoint. The list
    /// must not grow, so any that it has no room for are signalled at once.
    unsignalled: Option<Unsignalled>,
    overruns: Option<Overruns>,
    /// With `--chaos`, the CQs that have fired and whose events are yet to be given their delays.
    held_events: Option<Vec<(Owner, CqId)>>,
}

impl Cqs {
    pub(crate) fn new(platform: Arc<dyn Platform>, holds_events: bool) -> Self {
        Self {
            table: SparseTable::default(),
            platform,
            armed: 0,
            deferred: Vec::new(),
            notifications: 0,
            last_notified: None,
            unsignalled: None,
            overruns: None,
            held_events: holds_events.then(Vec::new),
        }
    }

    pub(crate) fn insert(&mut self, id: CqId, mut cq: Cq) {
        cq.is_delayed = self.held_events.is_some();
        cq.set_state(cq.arming, cq.overrun);
        self.armed += u32::from(cq.is_armed());
        self.table.insert(id, cq);
    }

    pub(crate) fn take(&mut self, id: CqId) -> Option<Cq> {
        self.arm_deferred();
        self.table.take(id).inspect(|cq| self.armed -= u32::from(cq.is_armed()))
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, id: CqId) -> Result<&mut Cq, Error> {
        self.table.get(id)
    }

    #[inline(always)]
    pub fn table(&self) -> &SparseTable<CqId, Cq> {
        &self.table
    }

    pub(crate) fn is_empty(&self, id: CqId) -> Result<bool, Error> {
        Ok(self.table.find(id).ok_or(Error::Unknown(CqId::NOUN))?.entries.is_empty())
    }

    /// A QP's completions that have not been polled from a CQ, if that is on this endpoint.
    pub(crate) fn unpolled(&self, id: Option<CqId>, qp: QpId) -> impl Iterator<Item = Completion> {
        let cq = id.and_then(|id| self.table.find(id));
        let entries = cq.into_iter().flat_map(|cq| cq.entries.iter());
        entries.filter(move |it| it.qp == qp).map(|it| it.completion())
    }

    /// Asks for one event, and returns whether the CQ has a channel to get it.
    pub(crate) fn arm(&mut self, id: CqId, solicited_only: bool) -> Result<bool, Error> {
        let cq = self.table.get(id)?;
        if cq.spec.channel.is_some() {
            self.armed += u32::from(cq.arming == Arming::Off);
            let arming = if solicited_only { Arming::Solicited } else { Arming::Next };
            cq.set_state(cq.arming.max(arming), cq.overrun);
        }
        Ok(cq.spec.channel.is_some())
    }

    pub(crate) fn defer_arming(&mut self, id: CqId) -> Result<(), Error> {
        self.table.get(id)?;
        if !self.deferred.contains(&id) {
            self.deferred.push(id);
        }
        Ok(())
    }

    /// Arms every CQ whose arming was deferred. One that holds a completion has its event at once.
    pub(crate) fn arm_deferred(&mut self) {
        self.arm_deferred_where(|_| true);
    }

    /// The same, for those that have not been polled since the last call.
    pub(crate) fn arm_unpolled(&mut self) {
        self.arm_deferred_where(|cq| !std::mem::take(&mut cq.was_polled));
    }

    fn arm_deferred_where(&mut self, is_due: impl Fn(&mut Cq) -> bool) {
        let mut deferred = std::mem::take(&mut self.deferred);
        deferred.retain(|&id| match self.table.find_mut(id).map(|cq| (is_due(cq), cq)) {
            Some((false, _)) => true,
            Some((true, cq)) if !cq.entries.is_empty() || cq.overrun => {
                cq.notify();
                false
            }
            _ => {
                let _ = self.arm(id, false);
                false
            }
        });
        self.deferred = deferred;
    }

    pub(crate) fn any_armed(&self) -> bool {
        self.armed > 0
    }

    /// Whether the program has yet to come to the CQ of the latest event. Event loops serve the oldest first.
    pub(crate) fn has_backlog(&self) -> bool {
        let cq = self.last_notified.and_then(|id| self.table.find(id));
        cq.is_some_and(|cq| !cq.is_armed() && !cq.entries.is_empty())
    }

    pub(crate) fn notifications(&self) -> u32 {
        self.notifications
    }

    /// Adds an entry for the caller to fill in, if a completion takes nothing but its slot.
    #[inline(always)]
    pub(crate) fn next_plain_slot(&mut self, id: CqId) -> Option<&mut Cqe> {
        let cq = self.table.find_mut(id).filter(|cq| cq.entries.len() < cq.plain_below)?;
        cq.entries.push_touched()
    }

    pub(crate) fn push(&mut self, id: CqId, mut entry: Cqe) -> Pushed {
        let Some(cq) = self.table.find_mut(id) else { return Pushed::Elsewhere };
        let fits = cq.entries.len() < cq.spec.entries as usize && !cq.overrun;
        if !fits {
            let overruns = self.overruns.get_or_insert_default();
            if !cq.spec.ignore_overrun {
                overruns.ended.extend((!cq.overrun).then_some(id));
                cq.set_state(cq.arming, true);
                return Pushed::Overrun;
            }
            overruns.lost.extend(cq.entries.pop_front());
        }
        if cq.spec.timestamps {
            entry.set_timestamp(self.platform.now().as_nanos() as u64);
        }
        cq.entries.push_back(entry);
        let fires = match cq.arming {
            Arming::Off => false,
            Arming::Solicited => {
                entry.completion().solicited || entry.completion().failure.is_some()
            }
            Arming::Next => true,
        };
        if fires {
            cq.set_state(Arming::Off, cq.overrun);
            self.armed -= 1;
            self.notifications = self.notifications.wrapping_add(1);
            self.last_notified = Some(id);
            let unsignalled = self.unsignalled.as_mut().filter(|it| it.len() < it.capacity());
            match (&mut self.held_events, cq.spec.channel.as_ref().zip(unsignalled)) {
                (Some(held), _) => held.push((cq.owner(), id)),
                (None, Some((channel, unsignalled))) => {
                    channel.push_unsignalled(cq.spec.owner.token);
                    unsignalled.push(channel.clone());
                }
                (None, None) => cq.notify(),
            }
        }
        if fits { Pushed::Done } else { Pushed::Overrun }
    }

    /// Until [`take_unsignalled`](Self::take_unsignalled), channels are added to `list` and not signalled.
    pub(crate) fn defer_signals(&mut self, list: Unsignalled) {
        self.unsignalled = Some(list);
    }

    pub(crate) fn take_unsignalled(&mut self) -> Unsignalled {
        self.unsignalled.take().unwrap_or_default()
    }

    pub(crate) fn take_held_events(&mut self, mut take: impl FnMut(Owner, CqId)) {
        for (owner, id) in self.held_events.iter_mut().flat_map(|held| held.drain(..)) {
            take(owner, id);
        }
    }

    /// Raises an event that was held.
    pub(crate) fn notify(&self, id: CqId) {
        if let Some(cq) = self.table.find(id) {
            cq.notify();
        }
    }

    pub(crate) fn take_overruns(&mut self) -> Option<Overruns> {
        self.overruns.take()
    }

    /// Some completions will never come. So a poll must fail where it would find none, and a thread
    /// that waits on a channel must get to poll.
    pub(crate) fn fail_all(&mut self) {
        for cq in self.table.values_mut() {
            cq.set_state(cq.arming, true);
            cq.notify();
        }
    }
}
