//! The InfiniBand connection manager, as an agent on the MAD layer.
//!
//! `setup` has REQ, REP, RTU and MRA; `teardown` has REJ, DREQ, DREP and time-wait; `lookup` has
//! SIDR. Ports and listeners are the business of the layer above, which decides on each new
//! [`Request`].

mod lookup;
mod setup;
mod state;
mod table;
mod teardown;
mod timing;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use crate::format::{CommId, Message, Rej, Req, SidrRep, SidrReq, Subject};
use crate::random::Random;
use crate::{
    Address, AgentEvent, AgentId, Class, Dropped, EventKind, Failure, Id, MadLayer, Method, Origin,
    Outcome, Patience, Received, Refused, Registration, RejectReason, WrId,
};
pub(crate) use state::{Connection, State, Terms};
use state::{Ending, Name};
use table::Table;

/// How a message came, which is also how to answer it.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub address: Address,
    pub origin: Origin,
    transaction: u64,
    /// The attribute modifier, which in a REQ or REP holds the sender's [`Ece`](crate::Ece) options.
    pub modifier: u32,
}

/// A request that repeats no earlier one. Nothing is kept of it unless it is admitted.
pub(crate) struct Request {
    pub envelope: Envelope,
    pub kind: RequestKind,
}

pub(crate) enum RequestKind {
    Connect(Req),
    Lookup(SidrReq),
}

pub(crate) struct Manager {
    pub layer: MadLayer,
    pub random: Random,
    pub events: VecDeque<(Id, EventKind)>,
    agent: AgentId,
    guid: u64,
    table: Table,
    /// The connection behind each message that is being resent.
    resending: HashMap<WrId, CommId>,
    /// The connections in [`State::Lingering`], by when that ends.
    lingering: BTreeSet<(Duration, CommId)>,
}

impl Manager {
    pub fn new(guid: u64, random: Random) -> Self {
        let mut layer = MadLayer::default();
        let sends = Registration::new(Class::CONNECTION, Message::CLASS_VERSION, &[Method::SEND]);
        let agent = layer.register_built_in(sends).expect("a new layer has no agent to clash with");
        Self {
            layer,
            random,
            events: VecDeque::new(),
            agent,
            guid,
            table: Table::default(),
            resending: HashMap::new(),
            lingering: BTreeSet::new(),
        }
    }

    /// A connection that has a user, and so is certain to exist.
    pub fn connection(&self, id: CommId) -> &Connection {
        &self.table[id]
    }

    pub fn connections(&self) -> usize {
        self.table.len()
    }

    /// Acts on what the MAD layer has to report, up to the first incoming message.
    pub fn advance(&mut self, now: Duration) -> Result<Option<Request>, Dropped> {
        while let Some(event) = self.layer.poll_event_of(self.agent) {
            match event {
                AgentEvent::Received(received) => return self.receive(now, &received),
                AgentEvent::Finished { wr_id, outcome, .. } => self.finished(now, wr_id, outcome),
            }
        }
        Ok(None)
    }

    /// Acts on finished sends, when no message can have come.
    pub fn settle(&mut self, now: Duration) {
        while let Some(AgentEvent::Finished { wr_id, outcome, .. }) =
            self.layer.poll_event_of(self.agent)
        {
            self.finished(now, wr_id, outcome);
        }
    }

    fn receive(&mut self, now: Duration, received: &Received) -> Result<Option<Request>, Dropped> {
        let Received { address, origin, ref mad, .. } = *received;
        let crate::Header { transaction, modifier, .. } = mad.header;
        let envelope = Envelope { address, origin, transaction, modifier };
        match Message::decode(mad)? {
            Message::Req(req) => return self.on_req(now, envelope, req).map(Some),
            Message::SidrReq(req) => return self.on_sidr_req(envelope, req).map(Some),
            Message::Mra(mra) => self.on_mra(now, envelope, &mra),
            Message::Rej(rej) => self.on_rej(now, envelope, &rej),
            Message::Rep(rep) => self.on_rep(now, envelope, &rep),
            Message::Rtu(rtu) => self.on_rtu(envelope, &rtu),
            Message::Dreq(dreq) => self.on_dreq(now, envelope, &dreq),
            Message::Drep(drep) => self.on_drep(now, envelope, &drep),
            Message::SidrRep(rep) => self.on_sidr_rep(envelope, &rep),
        }?;
        Ok(None)
    }

    fn finished(&mut self, now: Duration, wr_id: WrId, outcome: Outcome) {
        let Some(id) = self.resending.remove(&wr_id) else { return };
        self.table[id].resend = None;
        let failure = match outcome {
            Outcome::Unreachable => Failure::NoRoute,
            Outcome::PortClosed => Failure::PortClosed,
            _ => Failure::TimedOut,
        };
        if let State::DreqSent = self.table[id].state {
            self.disconnected(now, id, Some(failure));
        } else {
            self.tell(id, EventKind::Unreachable(failure));
            self.abandon(now, id);
        }
    }

    /// Makes a connection of a request, for `user` to accept or reject.
    pub fn admit(&mut self, request: &Request, user: Id, terms: Terms) -> CommId {
        let Request { envelope, ref kind } = *request;
        match kind {
            RequestKind::Connect(req) => self.admit_req(envelope, req, Some(user), terms),
            RequestKind::Lookup(req) => self.admit_lookup(envelope, req, user, terms),
        }
    }

    /// Says no to a request, and keeps nothing: its duplicates will fare the same.
    pub fn turn_away(&mut self, request: &Request, reason: RejectReason) {
        let answer = match &request.kind {
            RequestKind::Connect(req) => {
                Message::Rej(Rej::new(CommId::NONE, req.sender, Subject::Req, reason))
            }
            RequestKind::Lookup(req) => {
                Message::SidrRep(SidrRep::new(req.sender, req.service, SidrRep::UNSUPPORTED))
            }
        };
        self.answer(request.envelope, &answer);
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        self.layer.handle_timeout(now);
        self.settle(now);
        while self.lingering.first().is_some_and(|&(until, _)| until <= now) {
            self.forget_next();
        }
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        let lingering = self.lingering.first().map(|&(until, _)| until);
        [lingering, self.layer.poll_timeout()].into_iter().flatten().min()
    }

    fn tell(&mut self, id: CommId, event: EventKind) {
        self.events.extend(self.table[id].user.map(|user| (user, event)));
    }

    /// Every change of state ends the wait for an answer.
    fn enter(&mut self, id: CommId, state: State) {
        let connection = &mut self.table[id];
        connection.state = state;
        if let Some(wr_id) = connection.resend.take() {
            self.resending.remove(&wr_id);
            self.layer.cancel(wr_id);
        }
    }

    /// Enters `state` and resends `message` for as long as it lasts.
    fn ask(
        &mut self,
        id: CommId,
        message: &Message,
        patience: Patience,
        state: State,
    ) -> Result<(), Refused> {
        let Connection { address, transaction, terms, .. } = self.table[id];
        let mut mad = message.encode(transaction);
        if let Message::Req(_) | Message::Rep(_) = message {
            mad.header.modifier = terms.ece_options;
        }
        let wr_id = self.layer.send_verbatim(self.agent, address, mad, Some(patience))?;
        self.enter(id, state);
        self.table[id].resend = Some(wr_id);
        self.resending.insert(wr_id, id);
        Ok(())
    }

    /// Opens a connection with its first message, or leaves nothing behind.
    fn start(
        &mut self,
        now: Duration,
        user: Id,
        terms: Terms,
        state: State,
        message: impl FnOnce(CommId) -> Message,
    ) -> Result<CommId, Refused> {
        let id = self.table.unused_id(&mut self.random);
        let address = Address::new(terms.path.source, terms.path.dest);
        let transaction = self.agent.transaction(id.0);
        self.table.insert(id, Connection::new(Some(user), address, transaction, terms));
        let patience = timing::own_patience(now, &terms.path);
        self.ask(id, &message(id), patience, state).inspect_err(|_| self.table.remove(id))?;
        Ok(id)
    }

    /// Opens a connection for a peer's request, under the name that its duplicates will carry.
    fn open(&mut self, envelope: Envelope, name: Name, user: Option<Id>, terms: Terms) -> CommId {
        let id = self.table.unused_id(&mut self.random);
        self.table.insert(id, Connection::new(user, envelope.address, envelope.transaction, terms));
        self.table.claim(id, envelope, name);
        id
    }

    /// Sends a message of a connection once.
    fn say(&mut self, id: CommId, message: &Message) {
        let Connection { address, transaction, .. } = self.table[id];
        self.send_once(address, transaction, message);
    }

    fn answer(&mut self, envelope: Envelope, message: &Message) {
        self.send_once(envelope.address, envelope.transaction, message);
    }

    fn send_once(&mut self, address: Address, transaction: u64, message: &Message) {
        // With the queue full it is lost as it might be on the wire, and the peer asks again.
        let _ = self.layer.send_verbatim(self.agent, address, message.encode(transaction), None);
    }
}
