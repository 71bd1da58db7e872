//! The life of a send: queued, posted, waiting, and queued again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;

use super::{Address, AgentId, Patience};
use crate::format::BASE_VERSION;
use crate::{Class, Header, Mad, Refused};

/// The name of a send. No two sends have the same; a resend keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WrId(pub u64);

/// A UD SEND from QP0 or QP1, to be made and then completed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transmit {
    /// What its completion must name.
    pub wr_id: WrId,
    /// From where to where.
    pub address: Address,
    /// The MAD.
    pub payload: [u8; Mad::LEN],
}

/// What became of a [`Transmit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStatus {
    /// It left, or was lost in a way that a resend may mend, such as a full socket buffer.
    Sent,
    /// There is no way to its destination, so resending is pointless.
    Unreachable,
    /// The same, because that host has said that its RoCE port is closed.
    PortClosed,
}

/// How a send ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It left, and waited for nothing.
    Sent,
    /// Its response came.
    Answered,
    /// No response came, after all resends.
    TimedOut,
    /// Its completion said so.
    Unreachable,
    /// Its completion said so.
    PortClosed,
    /// Its agent stopped it.
    Cancelled,
}

/// What a response shares with its request.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Transaction(u64, Class);

impl Transaction {
    pub fn of(header: &Header) -> Self {
        Self(header.transaction, header.class)
    }

    pub fn agent(self) -> AgentId {
        AgentId((self.0 >> 32) as u32)
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Queued,
    /// Until its completion nothing may release it, so an earlier end is only noted.
    Posted(Option<Outcome>),
    /// It is not posted itself: its segments are sends of their own.
    Segmented,
    Waiting(Duration),
}

/// A send. It owns its buffer and its address handle, which go when it does.
pub(super) struct Send {
    /// None for the port's own answers, and for segments.
    pub agent: Option<AgentId>,
    pub address: Address,
    pub mad: Mad,
    /// A program may send any, to see its MAD dropped.
    pub base_version: u8,
    pub patience: Option<Patience>,
    pub awaits: Option<Transaction>,
    stage: Stage,
}

impl Send {
    /// A send that waits for nothing but its completion.
    pub fn new(agent: Option<AgentId>, address: Address, mad: Mad) -> Self {
        let (base_version, stage) = (BASE_VERSION, Stage::Queued);
        Self { agent, address, mad, base_version, patience: None, awaits: None, stage }
    }

    pub fn segmented(self) -> Self {
        Self { stage: Stage::Segmented, patience: self.patience.map(Patience::once), ..self }
    }
}

#[derive(Default)]
pub(super) struct Sends {
    all: BTreeMap<WrId, Box<Send>>,
    by_agent: HashMap<Option<AgentId>, BTreeSet<WrId>>,
    by_transaction: HashMap<Transaction, WrId>,
    /// Names rise, so this is the order in which the sends were made.
    queued: BTreeSet<WrId>,
    waiting: BTreeSet<(Duration, WrId)>,
    last: u64,
}

impl Sends {
    pub fn add(&mut self, send: Send) -> WrId {
        self.last += 1;
        let wr_id = WrId(self.last);
        self.by_agent.entry(send.agent).or_default().insert(wr_id);
        self.by_transaction.extend(send.awaits.map(|transaction| (transaction, wr_id)));
        if matches!(send.stage, Stage::Queued) {
            self.queued.insert(wr_id);
        }
        self.all.insert(wr_id, Box::new(send));
        wr_id
    }

    pub fn total(&self) -> usize {
        self.all.len()
    }

    pub fn count(&self, agent: Option<AgentId>) -> usize {
        self.by_agent.get(&agent).map_or(0, BTreeSet::len)
    }

    pub fn of(&self, agent: AgentId) -> BTreeSet<WrId> {
        self.by_agent.get(&Some(agent)).cloned().unwrap_or_default()
    }

    pub fn awaiting(&self, transaction: Transaction) -> Option<(WrId, Address)> {
        let wr_id = *self.by_transaction.get(&transaction)?;
        Some((wr_id, self.all.get(&wr_id)?.address))
    }

    pub fn extend(&mut self, wr_id: WrId, until: Duration) {
        if let Some(patience) = self.all.get_mut(&wr_id).and_then(|send| send.patience.as_mut()) {
            patience.extend(until);
        }
    }

    pub fn post(&mut self) -> Option<Transmit> {
        let wr_id = self.queued.pop_first()?;
        let send = self.all.get_mut(&wr_id)?;
        send.stage = Stage::Posted(None);
        let mut payload = send.mad.encode();
        payload[0] = send.base_version;
        Some(Transmit { wr_id, address: send.address, payload })
    }

    /// The peer has all segments of a send. If it has an outcome now, the caller must end it.
    pub fn transferred(&mut self, now: Duration, wr_id: WrId) -> Option<Outcome> {
        self.all.get_mut(&wr_id)?.stage = Stage::Posted(None);
        self.complete(now, wr_id, SendStatus::Sent).ok()?
    }

    /// Takes a send back from the wire. If it has an outcome now, the caller must end it.
    pub fn complete(
        &mut self,
        now: Duration,
        wr_id: WrId,
        status: SendStatus,
    ) -> Result<Option<Outcome>, Refused> {
        let send = self.all.get_mut(&wr_id).ok_or(Refused::NotPosted)?;
        let Stage::Posted(noted) = send.stage else { return Err(Refused::NotPosted) };
        let deadline = send.patience.map_or(now, |patience| patience.deadline(now));
        send.stage = Stage::Waiting(deadline);
        let outcome = noted.or(match status {
            SendStatus::Unreachable => Some(Outcome::Unreachable),
            SendStatus::PortClosed => Some(Outcome::PortClosed),
            SendStatus::Sent => send.patience.is_none().then_some(Outcome::Sent),
        });
        if outcome.is_none() {
            self.waiting.insert((deadline, wr_id));
        }
        Ok(outcome)
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.waiting.first().map(|&(deadline, _)| deadline)
    }

    /// Queues the resends that are due, up to the first send that has none left.
    pub fn next_expired(&mut self, now: Duration) -> Option<WrId> {
        while self.deadline()? <= now {
            let (_, wr_id) = self.waiting.pop_first()?;
            let send = self.all.get_mut(&wr_id)?;
            if !send.patience.as_mut().is_some_and(|patience| patience.retry(now)) {
                return Some(wr_id);
            }
            send.stage = Stage::Queued;
            self.queued.insert(wr_id);
        }
        None
    }

    /// The one place where a send is released. One that is posted stays.
    pub fn end(&mut self, wr_id: WrId, outcome: Outcome) -> Option<Box<Send>> {
        let send = self.all.get_mut(&wr_id)?;
        if let Some(transaction) = send.awaits.take() {
            self.by_transaction.remove(&transaction);
        }
        match send.stage {
            Stage::Posted(noted) => {
                send.stage = Stage::Posted(noted.or(Some(outcome)));
                return None;
            }
            Stage::Queued | Stage::Segmented => self.queued.remove(&wr_id),
            Stage::Waiting(deadline) => self.waiting.remove(&(deadline, wr_id)),
        };
        let send = self.all.remove(&wr_id)?;
        let siblings = self.by_agent.get_mut(&send.agent)?;
        siblings.remove(&wr_id);
        if siblings.is_empty() {
            self.by_agent.remove(&send.agent);
        }
        Some(send)
    }
}
