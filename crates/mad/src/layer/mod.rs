//! The MAD layer: many agents share a port's QP0 and QP1.
//!
//! The layer dispatches MADs to agents, resends requests, and runs RMPP. The caller moves MADs from
//! port to port.

mod agents;
mod retry;
mod rmpp;
mod sends;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyverbs_wire::{Gid, LidPath, Qpn, limits};

use crate::format::Status;
use crate::format::rmpp::Segment;
use crate::{Class, Dropped, Mad, Method, Refused};
use agents::Agents;
pub use agents::{AgentEvent, AgentId, Registration, Rmpp};
pub use retry::RetryPolicy;
pub use rmpp::MAX_MESSAGE_LEN;
use rmpp::{Outgoing, Transfers};
use sends::{MadSend, Sends, Transaction};
pub use sends::{Outcome, SendStatus, Transmit, WrId};

/// The local and remote address of a MAD, seen from this port for both sends and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Address {
    /// This port's address.
    pub local: Gid,
    /// The peer's address.
    pub remote: Gid,
    /// The peer's QP.
    pub remote_qpn: Qpn,
    /// In an InfiniBand subnet, the LIDs. They alone determine the route.
    pub lid: Option<LidPath>,
}

impl Address {
    /// The address of a peer's QP1.
    pub fn new(local: Gid, remote: Gid) -> Self {
        Self { local, remote, remote_qpn: Qpn::GENERAL_SERVICES, lid: None }
    }

    /// The address of the QP that takes `class` at the port with this LID.
    pub fn by_lid(lid: u16, class: Class) -> Self {
        Self {
            remote_qpn: Qpn::new((!class.belongs_on_qp0()).into()),
            lid: Some(LidPath { lid, ..LidPath::default() }),
            ..Self::new(Gid::default(), Gid::default())
        }
    }

    /// What tells one peer from another.
    fn peer(&self) -> (u16, Gid) {
        self.lid.map_or((0, self.remote), |path| (path.lid, Gid::default()))
    }

    /// The address as the peer sees it. A MAD that is looped back arrives with this address.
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
    /// The MAD's address, which is also that of the reply.
    pub address: Address,
    /// Where the MAD came from.
    pub origin: Origin,
    /// The MAD, or the first segment.
    pub mad: Mad,
    /// The reassembled RMPP message: the headers of the first segment, and the data of all segments.
    pub reassembled: Option<Vec<u8>>,
}

/// What a send owned until it was released.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Released {
    /// Its address handle.
    pub address: Address,
    /// Its buffer.
    pub buffer: Mad,
}

/// Routes the MADs of one port to agents, and resends their requests.
#[derive(Default)]
pub struct MadLayer {
    agents: Agents,
    sends: Sends,
    transfers: Transfers,
    has_qp0: bool,
    /// The port's own agent, which gets all requests of a class in preference to any other agent.
    port_agent: Option<(Class, AgentId)>,
}

impl MadLayer {
    /// The layer of an InfiniBand port. The default one is a RoCE port's, and has QP1 alone.
    pub fn with_qp0() -> Self {
        Self { has_qp0: true, ..Self::default() }
    }

    /// Adds a built-in agent that gets every request of a class, of any version and method.
    pub(crate) fn register_port_agent(&mut self, class: Class) -> Result<AgentId, Refused> {
        let agent = self.register_built_in(Registration::new(class, 0, &[]))?;
        self.port_agent = Some((class, agent));
        Ok(agent)
    }

    /// Adds an agent, which gets the requests that it registers for and the responses to its own.
    pub fn register(&mut self, registration: Registration) -> Result<AgentId, Refused> {
        if registration.qp0 && !self.has_qp0 {
            return Err(Refused::NoQp0);
        }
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
    /// A request gets the agent's ID as the upper half of its transaction ID. With `retry_policy`
    /// it is resent until its response arrives.
    pub fn send(
        &mut self,
        agent: AgentId,
        address: Address,
        mad: Mad,
        retry_policy: Option<RetryPolicy>,
    ) -> Result<WrId, Refused> {
        let send = self.prepare(agent, address, mad, retry_policy)?;
        Ok(self.sends.add(send))
    }

    /// Like [`send`](Self::send), for bytes as a program writes them: a short MAD is padded, and
    /// a message that asks for RMPP is cut into segments.
    pub fn send_message(
        &mut self,
        now: Duration,
        agent: AgentId,
        address: Address,
        message: Vec<u8>,
        retry_policy: Option<RetryPolicy>,
    ) -> Result<WrId, Refused> {
        let segmented = self.agents.rmpp(agent).segments(&message)?;
        let mad = Mad::starting(&message).map_err(|_| Refused::Length(message.len()))?;
        let mut send = self.prepare(agent, address, mad, retry_policy)?;
        send.base_version = message[0];
        if !segmented {
            return Ok(self.sends.add(send));
        }
        let transfer = Outgoing::new(address, send.mad.clone(), message, retry_policy);
        let key = transfer.key();
        if self.transfers.outgoing.contains_key(&key) {
            return Err(Refused::TransactionInUse);
        }
        self.transfers.check_room_for(transfer.len())?;
        let wr_id = self.sends.add(send.segmented());
        self.start_transfer(now, key, wr_id, transfer);
        Ok(wr_id)
    }

    fn prepare(
        &self,
        agent: AgentId,
        address: Address,
        mad: Mad,
        retry_policy: Option<RetryPolicy>,
    ) -> Result<MadSend, Refused> {
        self.check_send(agent, &mad)?;
        let agent_segment = self.agents.rmpp(agent) == Rmpp::Agent && Segment::of(&mad).is_some();
        let mut send = MadSend::new(Some(agent), address, mad);
        let header = &mut send.mad.header;
        if !header.method.is_response() {
            header.transaction = agent.transaction(header.transaction as u32);
            let transaction = Transaction::of(header);
            match self.sends.awaiting(transaction) {
                // The segments of one message share their transaction.
                Some(_) if agent_segment => {}
                Some(_) => return Err(Refused::TransactionInUse),
                None => {
                    (send.awaits, send.retry_policy) =
                        (retry_policy.and(Some(transaction)), retry_policy)
                }
            }
        }
        Ok(send)
    }

    /// Queues a MAD unchanged, for an agent that matches replies itself and then cancels the send.
    /// The connection manager's replies have the method Send, yet they keep the peer's transaction
    /// ID.
    pub(crate) fn send_verbatim(
        &mut self,
        agent: AgentId,
        address: Address,
        mad: Mad,
        retry_policy: Option<RetryPolicy>,
    ) -> Result<WrId, Refused> {
        self.check_send(agent, &mad)?;
        let mut send = MadSend::new(Some(agent), address, mad);
        send.retry_policy = retry_policy;
        Ok(self.sends.add(send))
    }

    /// Queues a response that belongs to no agent. The send owns its buffer and its address until
    /// [`handle_completion`](Self::handle_completion) names it; if it cannot be queued, both are
    /// released at once.
    pub fn respond(&mut self, address: Address, response: Mad) -> Result<WrId, Refused> {
        if self.sends.count(None) >= limits::MAD_RESPONSES {
            return Err(Refused::TooMany("unfinished responses"));
        }
        Ok(self.sends.add(MadSend::new(None, address, response)))
    }

    fn check_send(&self, agent: AgentId, mad: &Mad) -> Result<(), Refused> {
        let unreported = self.agents.unread(agent)?;
        if mad.header.class.belongs_on_qp0() && !self.has_qp0 {
            return Err(Refused::Class(mad.header.class));
        }
        if unreported + self.sends.count(Some(agent)) >= limits::MAD_SENDS {
            return Err(Refused::TooMany("unfinished sends"));
        }
        Ok(())
    }

    /// Cancels a send, unless it has finished. A posted send is kept until its completion.
    pub fn cancel(&mut self, wr_id: WrId) {
        self.end(wr_id, Outcome::Cancelled);
    }

    /// Keeps a send from timing out before `until`.
    pub(crate) fn extend(&mut self, wr_id: WrId, until: Duration) {
        self.sends.extend(wr_id, until);
    }

    /// Handles the payload of a UD SEND to QP0 or QP1. The caller has checked its Q_Key.
    pub fn handle_datagram(
        &mut self,
        now: Duration,
        address: Address,
        origin: Origin,
        payload: &[u8],
    ) -> Result<(), Dropped> {
        let mad = Mad::decode(payload)?;
        if mad.header.class.belongs_on_qp0() && !self.has_qp0 {
            return Err(Dropped::WrongQp);
        }
        let received = Received { address, origin, mad, reassembled: None };
        match Segment::of(&received.mad) {
            Some(segment) => self.on_segment(now, segment, received),
            None => self.route(received),
        }
    }

    /// The agent that a MAD is for, and the request that it answers.
    fn find_agent(&self, received: &Received) -> Result<(AgentId, Option<WrId>), Dropped> {
        let header = &received.mad.header;
        if !header.method.is_response() {
            let port_agent =
                self.port_agent.filter(|&(class, _)| class == header.class).map(|(_, agent)| agent);
            let agent = port_agent.or_else(|| self.agents.serving(&received.mad));
            return Ok((agent.ok_or(Dropped::Unclaimed)?, None));
        }
        let (transaction, directed) =
            (Transaction::of(header), header.class == Class::SUBNET_DIRECTED);
        let request = (self.sends.awaiting(transaction))
            .filter(|(_, requested)| directed || requested.peer() == received.address.peer());
        let agent = transaction.agent();
        // The first segment has completed the request, but an agent that runs RMPP itself needs the
        // others too.
        let later_segment =
            || self.agents.rmpp(agent) == Rmpp::Agent && Segment::of(&received.mad).is_some();
        match request {
            None if !later_segment() => Err(Dropped::Unmatched),
            _ => Ok((agent, request.map(|(wr_id, _)| wr_id))),
        }
    }

    fn route(&mut self, received: Received) -> Result<(), Dropped> {
        let (agent, request) = match self.find_agent(&received) {
            Ok(recipient) => recipient,
            Err(dropped) => {
                let Received { address, mad, .. } = received;
                if matches!(mad.header.method, Method::GET | Method::SET) {
                    // If the response cannot be queued, the peer retries.
                    let _ = self.respond(address, mad.into_response(Some(Status::Attribute)));
                }
                return Err(dropped);
            }
        };
        self.agents.deliver(agent, received)?;
        if let Some(wr_id) = request {
            self.end(wr_id, Outcome::Answered);
        }
        Ok(())
    }

    /// Handles the completion of a [`Transmit`], or the failure to post it. Each needs exactly one,
    /// in any order. Returns what the send owned, if this releases it.
    pub fn handle_completion(
        &mut self,
        now: Duration,
        wr_id: WrId,
        status: SendStatus,
    ) -> Result<Option<Released>, Refused> {
        let outcome = self.sends.complete(now, wr_id, status)?;
        Ok(outcome.and_then(|outcome| self.end(wr_id, outcome)))
    }

    /// Resends or fails the requests and transfers whose deadline has passed.
    pub fn handle_timeout(&mut self, now: Duration) {
        while let Some(wr_id) = self.sends.next_expired(now) {
            self.end(wr_id, Outcome::TimedOut);
        }
        self.expire_transfers(now);
    }

    fn end(&mut self, wr_id: WrId, outcome: Outcome) -> Option<Released> {
        let MadSend { agent, address, mad, .. } = *self.sends.end(wr_id, outcome)?;
        if let Some(agent) = agent {
            self.transfers.abandon(wr_id, address, &mad.header);
            let header = mad.header.clone();
            self.agents.report(agent, AgentEvent::Finished { wr_id, header, address, outcome });
        }
        Some(Released { address, buffer: mad })
    }

    /// The next MAD to post.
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
        self.sends.deadline().into_iter().chain(self.transfers.deadline()).min()
    }

    /// How many sends still hold their buffer.
    pub fn unfinished_sends(&self) -> usize {
        self.sends.total()
    }
}
