//! The states of a send: queued, posted, waiting for a response, and queued again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;

use super::{Address, AgentId, RetryPolicy};
use crate::format::BASE_VERSION;
use crate::{Class, Header, Mad, Refused};

/// The ID of a send. It is unique, and a resend keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WrId(pub u64);

/// A UD SEND from QP0 or QP1, which the caller posts and then completes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transmit {
    /// The ID that the completion must carry.
    pub wr_id: WrId,
    /// The source and destination.
    pub address: Address,
    /// The MAD.
    pub payload: [u8; Mad::LEN],
}

/// The completion status of a [`Transmit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStatus {
    /// The MAD was sent, or was lost for a transient reason, such as a full socket buffer.
    Sent,
    /// There is no route to the destination, so resending is pointless.
    Unreachable,
    /// The destination host has reported that its RoCE port is closed, so resending is pointless.
    PortClosed,
}

/// How a send ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The MAD was sent, and expected no response.
    Sent,
    /// The response arrived.
    Answered,
    /// No response came, after all resends.
    TimedOut,
    /// The completion had [`SendStatus::Unreachable`], or the RMPP transfer was stopped or aborted.
    Unreachable,
    /// The completion had [`SendStatus::PortClosed`].
    PortClosed,
    /// The agent cancelled the send.
    Cancelled,
}

/// The transaction ID and class, which a response shares with its request.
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
enum SendState {
    Queued,
    /// The send must not be released before its completion, so an earlier outcome is stored here.
    Posted(Option<Outcome>),
    /// An RMPP message, which is not posted itself: its segments are sends of their own.
    Segmented,
    Waiting(Duration),
}

/// A send. It owns its buffer and its address handle, which are released with it.
pub(super) struct MadSend {
    /// `None` for the port's own responses, and for RMPP segments.
    pub agent: Option<AgentId>,
    pub address: Address,
    pub mad: Mad,
    /// A program may send any base version, to see its MAD dropped.
    pub base_version: u8,
    pub retry_policy: Option<RetryPolicy>,
    pub awaits: Option<Transaction>,
    state: SendState,
}

impl MadSend {
    /// A send that waits for nothing but its completion.
    pub fn new(agent: Option<AgentId>, address: Address, mad: Mad) -> Self {
        let (base_version, state) = (BASE_VERSION, SendState::Queued);
        Self { agent, address, mad, base_version, retry_policy: None, awaits: None, state }
    }

    pub fn segmented(self) -> Self {
        Self {
            state: SendState::Segmented,
            retry_policy: self.retry_policy.map(RetryPolicy::once),
            ..self
        }
    }
}

#[derive(Default)]
pub(super) struct Sends {
    all: BTreeMap<WrId, Box<MadSend>>,
    by_agent: HashMap<Option<AgentId>, BTreeSet<WrId>>,
    by_transaction: HashMap<Transaction, WrId>,
    /// IDs increase, so this set is in the order in which the sends were made.
    queued: BTreeSet<WrId>,
    waiting: BTreeSet<(Duration, WrId)>,
    last: u64,
}

impl Sends {
    pub fn add(&mut self, send: MadSend) -> WrId {
        self.last += 1;
        let wr_id = WrId(self.last);
        self.by_agent.entry(send.agent).or_default().insert(wr_id);
        self.by_transaction.extend(send.awaits.map(|transaction| (transaction, wr_id)));
        if matches!(send.state, SendState::Queued) {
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
        if let Some(retry_policy) =
            self.all.get_mut(&wr_id).and_then(|send| send.retry_policy.as_mut())
        {
            retry_policy.extend(until);
        }
    }

    pub fn post(&mut self) -> Option<Transmit> {
        let wr_id = self.queued.pop_first()?;
        let send = self.all.get_mut(&wr_id)?;
        send.state = SendState::Posted(None);
        let mut payload = send.mad.encode();
        payload[0] = send.base_version;
        Some(Transmit { wr_id, address: send.address, payload })
    }

    /// Handles the ACK of a send's last segment. If that gives an outcome, the caller must end the send.
    pub fn transferred(&mut self, now: Duration, wr_id: WrId) -> Option<Outcome> {
        self.all.get_mut(&wr_id)?.state = SendState::Posted(None);
        self.complete(now, wr_id, SendStatus::Sent).ok()?
    }

    /// Handles a send's completion. If that gives an outcome, the caller must end the send.
    pub fn complete(
        &mut self,
        now: Duration,
        wr_id: WrId,
        status: SendStatus,
    ) -> Result<Option<Outcome>, Refused> {
        let send = self.all.get_mut(&wr_id).ok_or(Refused::NotPosted)?;
        let SendState::Posted(pending) = send.state else { return Err(Refused::NotPosted) };
        let deadline = send.retry_policy.map_or(now, |retry_policy| retry_policy.deadline(now));
        send.state = SendState::Waiting(deadline);
        let outcome = pending.or(match status {
            SendStatus::Unreachable => Some(Outcome::Unreachable),
            SendStatus::PortClosed => Some(Outcome::PortClosed),
            SendStatus::Sent => send.retry_policy.is_none().then_some(Outcome::Sent),
        });
        if outcome.is_none() {
            self.waiting.insert((deadline, wr_id));
        }
        Ok(outcome)
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.waiting.first().map(|&(deadline, _)| deadline)
    }

    /// Queues the resends that are due, and returns the first expired send that has no resend left.
    pub fn next_expired(&mut self, now: Duration) -> Option<WrId> {
        while self.deadline()? <= now {
            let (_, wr_id) = self.waiting.pop_first()?;
            let send = self.all.get_mut(&wr_id)?;
            if !send.retry_policy.as_mut().is_some_and(|retry_policy| retry_policy.retry(now)) {
                return Some(wr_id);
            }
            send.state = SendState::Queued;
            self.queued.insert(wr_id);
        }
        None
    }

    /// The one place where a send is released. A posted send stays until its completion.
    pub fn end(&mut self, wr_id: WrId, outcome: Outcome) -> Option<Box<MadSend>> {
        let send = self.all.get_mut(&wr_id)?;
        if let Some(transaction) = send.awaits.take() {
            self.by_transaction.remove(&transaction);
        }
        match send.state {
            SendState::Posted(pending) => {
                send.state = SendState::Posted(pending.or(Some(outcome)));
                return None;
            }
            SendState::Queued | SendState::Segmented => self.queued.remove(&wr_id),
            SendState::Waiting(deadline) => self.waiting.remove(&(deadline, wr_id)),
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
