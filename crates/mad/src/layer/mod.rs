//! The MAD layer: many agents share QP1.
//!
//! It only routes and resends. The port's own agents are built-in ones, and what stands between
//! the wire and routing (directed routes, reassembly) has its place in
//! [`MadLayer::handle_datagram`].

mod agents;
mod patience;
mod sends;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyverbs_wire::{Gid, Qpn};

use crate::{Dropped, Mad, Method, Refused};
use agents::Agents;
pub use agents::{AgentEvent, AgentId, Registration};
pub use patience::Patience;
pub use sends::{Outcome, SendStatus, Transmit, WrId};
use sends::{Sends, Transaction};

/// The status for a method and attribute that nobody serves.
const STATUS_UNSUPPORTED: u16 = 0x0C;

/// The most sends that one agent may have unfinished or unreported.
const MAX_SENDS: usize = 1 << 17;

/// The most answers to unclaimed requests that may be unfinished.
const MAX_UNCLAIMED: usize = 256;

/// The two ends of a MAD's way, seen from this port in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// This port's address.
    pub local: Gid,
    /// The peer's address.
    pub remote: Gid,
    /// The peer's QP.
    pub remote_qpn: Qpn,
}

impl Address {
    /// The way to a peer's QP1.
    pub fn new(local: Gid, remote: Gid) -> Self {
        Self { local, remote, remote_qpn: Qpn::GENERAL_SERVICES }
    }

    /// The way as the peer sees it. A MAD that is looped back arrives with this.
    pub fn reversed(self) -> Self {
        Self::new(self.remote, self.local)
    }
}

/// Where a MAD came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// It was looped back and never left the host.
    Local,
    /// It arrived on a socket.
    Network,
}

/// A MAD that has arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received {
    /// Its way, which is also that of the reply.
    pub address: Address,
    /// Where it came from.
    pub origin: Origin,
    /// The MAD.
    pub mad: Mad,
}

/// Routes the MADs of one QP1 to agents, and resends their requests.
#[derive(Default)]
pub struct MadLayer {
    agents: Agents,
    sends: Sends,
}

impl MadLayer {
    /// Adds an agent, which gets the requests that it registers for and the responses to its own.
    pub fn register(&mut self, registration: Registration) -> Result<AgentId, Refused> {
        self.agents.add(registration, false)
    }

    /// Adds an agent of this crate. Only [`Self::poll_event_of`] gives its events.
    pub(crate) fn register_built_in(&mut self, what: Registration) -> Result<AgentId, Refused> {
        self.agents.add(what, true)
    }

    /// Removes an agent with its unread events, and cancels its sends.
    pub fn unregister(&mut self, agent: AgentId) -> Result<(), Refused> {
        self.agents.remove(agent)?;
        for wr_id in self.sends.of(agent) {
            self.cancel(wr_id);
        }
        Ok(())
    }

    /// Queues a MAD. Exactly one [`AgentEvent::Finished`] follows.
    ///
    /// A request gets the agent's ID as the upper half of its transaction ID. With `patience` it
    /// is resent until its response comes.
    pub fn send(
        &mut self,
        agent: AgentId,
        address: Address,
        mut mad: Mad,
        patience: Option<Patience>,
    ) -> Result<WrId, Refused> {
        self.admit(agent, &mad)?;
        let mut awaits = None;
        if !mad.header.method.is_response() {
            mad.header.transaction = agent.transaction(mad.header.transaction as u32);
            let transaction = Transaction::of(&mad);
            if self.sends.awaiting(transaction).is_some() {
                return Err(Refused::TransactionInUse);
            }
            awaits = patience.and(Some(transaction));
        }
        Ok(self.sends.add(Some(agent), address, mad, patience, awaits))
    }

    /// Queues a MAD as it is, for an agent that matches answers itself and then cancels. The
    /// connection manager's answers are Sends, yet they keep the peer's transaction ID.
    pub(crate) fn send_verbatim(
        &mut self,
        agent: AgentId,
        address: Address,
        mad: Mad,
        patience: Option<Patience>,
    ) -> Result<WrId, Refused> {
        self.admit(agent, &mad)?;
        Ok(self.sends.add(Some(agent), address, mad, patience, None))
    }

    fn admit(&self, agent: AgentId, mad: &Mad) -> Result<(), Refused> {
        let unreported = self.agents.unread(agent)?;
        if mad.header.class.belongs_on_qp0() {
            return Err(Refused::Class(mad.header.class));
        }
        if unreported + self.sends.count(Some(agent)) >= MAX_SENDS {
            return Err(Refused::TooMany("unfinished sends"));
        }
        Ok(())
    }

    /// Stops a send, unless it is over. One that is posted lives on until its completion.
    pub fn cancel(&mut self, wr_id: WrId) {
        self.end(wr_id, Outcome::Cancelled);
    }

    /// Keeps a send from timing out before `until`.
    pub(crate) fn extend(&mut self, wr_id: WrId, until: Duration) {
        self.sends.extend(wr_id, until);
    }

    /// Takes the payload of a UD SEND to QP1. The caller has checked its Q_Key.
    pub fn handle_datagram(
        &mut self,
        address: Address,
        origin: Origin,
        payload: &[u8],
    ) -> Result<(), Dropped> {
        let mad = Mad::decode(payload)?;
        if mad.header.class.belongs_on_qp0() {
            return Err(Dropped::WrongQp);
        }
        let received = Received { address, origin, mad };
        if received.mad.header.method.is_response() {
            self.route_response(received)
        } else {
            self.route_request(received)
        }
    }

    fn route_response(&mut self, received: Received) -> Result<(), Dropped> {
        let transaction = Transaction::of(&received.mad);
        let (wr_id, _) = (self.sends.awaiting(transaction))
            .filter(|(_, asked)| asked.remote == received.address.remote)
            .ok_or(Dropped::Unmatched)?;
        self.agents.deliver(transaction.agent(), received)?;
        self.end(wr_id, Outcome::Answered);
        Ok(())
    }

    fn route_request(&mut self, received: Received) -> Result<(), Dropped> {
        if let Some(agent) = self.agents.serving(&received.mad) {
            return self.agents.deliver(agent, received);
        }
        let Received { address, mut mad, .. } = received;
        if matches!(mad.header.method, Method::GET | Method::SET)
            && self.sends.count(None) < MAX_UNCLAIMED
        {
            mad.header.method = Method::GET_RESPONSE;
            mad.header.status = STATUS_UNSUPPORTED;
            self.sends.add(None, address, mad, None, None);
        }
        Err(Dropped::Unclaimed)
    }

    /// Takes the completion of a [`Transmit`]. Each needs exactly one, in any order.
    pub fn handle_completion(
        &mut self,
        now: Duration,
        wr_id: WrId,
        status: SendStatus,
    ) -> Result<(), Refused> {
        if let Some(outcome) = self.sends.complete(now, wr_id, status)? {
            self.end(wr_id, outcome);
        }
        Ok(())
    }

    /// Resends or fails the requests whose time has come.
    pub fn handle_timeout(&mut self, now: Duration) {
        while let Some(wr_id) = self.sends.next_expired(now) {
            self.end(wr_id, Outcome::TimedOut);
        }
    }

    fn end(&mut self, wr_id: WrId, outcome: Outcome) {
        if let Some((agent, event)) = self.sends.end(wr_id, outcome) {
            self.agents.report(agent, event);
        }
    }

    /// The next MAD to put on its way.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.sends.post()
    }

    /// The next event of any registered agent.
    pub fn poll_event(&mut self) -> Option<(AgentId, AgentEvent)> {
        let agent = self.agents.ready()?;
        Some((agent, self.poll_event_of(agent)?))
    }

    /// The next event of one agent.
    pub fn poll_event_of(&mut self, agent: AgentId) -> Option<AgentEvent> {
        self.agents.next_event(agent)
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.sends.deadline()
    }

    /// How many sends still hold their buffer.
    pub fn unfinished_sends(&self) -> usize {
        self.sends.total()
    }
}
