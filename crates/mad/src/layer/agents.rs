//! MAD agents: their registrations and their event queues.

use std::collections::{BTreeSet, VecDeque};

use anyverbs_wire::limits;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Address, Outcome, Received, WrId};
use crate::{Class, Dropped, Header, Mad, Method, Refused};

/// An agent's ID: 24 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AgentId(pub(super) u32);

impl AgentId {
    /// The transaction ID that leads a response back to this agent.
    pub fn transaction(self, low: u32) -> u64 {
        u64::from(self.0) << 32 | u64::from(low)
    }
}

/// The requests that an agent serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    /// The management class.
    pub class: Class,
    /// The class version.
    pub class_version: u8,
    /// Bit N stands for method N. A pure client sets none.
    pub methods: u128,
    /// The vendor, for classes 0x30 to 0x4F. Others ignore it.
    pub oui: u32,
    /// Whether the agent is on QP0, and not on QP1.
    pub qp0: bool,
    /// Who segments and reassembles the agent's long messages.
    pub rmpp: Rmpp,
}

/// Who runs RMPP, the protocol for messages of many segments, for an agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rmpp {
    /// Nobody.
    None,
    /// The MAD layer, so that the agent sees whole messages.
    Layer,
    /// The agent itself, which sees each segment and acknowledgement.
    Agent,
}

impl Registration {
    /// Serves `methods` of a class that has no OUI. Responses need no registering.
    pub fn new(class: Class, class_version: u8, methods: &[Method]) -> Self {
        let methods = methods.iter().fold(0, |mask, &method| mask | bit(method));
        Self {
            class,
            class_version,
            methods,
            oui: 0,
            qp0: class.belongs_on_qp0(),
            rmpp: Rmpp::None,
        }
    }

    fn check(&self) -> Result<Service, Refused> {
        // A pure client registers with class 0.
        let fits = match self.class {
            Class(0) => self.methods == 0,
            class if class.belongs_on_qp0() => self.qp0,
            class => class.0 <= 0x4F && !self.qp0,
        };
        if !fits {
            return Err(Refused::Class(self.class));
        }
        let segmented = self.class.0 == 0 || self.class.segment_headers().is_some();
        if self.rmpp == Rmpp::Layer && !segmented {
            return Err(Refused::Rmpp);
        }
        if self.class.has_oui() && !(1..1 << 24).contains(&self.oui) {
            return Err(Refused::Oui);
        }
        Ok(Service::new(self.class, self.class_version, self.oui))
    }
}

fn bit(method: Method) -> u128 {
    1u128.checked_shl(method.0.into()).unwrap_or(0)
}

/// An event for an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AgentEvent {
    /// A request that the agent serves, or a response that it waited for.
    Received(Box<Received>),
    /// A send has finished, and its buffer is released.
    Finished {
        /// The send's ID.
        wr_id: WrId,
        /// The send's header, which a timeout hands back to the program.
        header: Header,
        /// The send's address.
        address: Address,
        /// How the send ended.
        outcome: Outcome,
    },
}

/// A class, version and OUI. Each of its methods has at most one agent.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Service {
    class: Class,
    version: u8,
    oui: Option<u32>,
}

impl Service {
    fn new(class: Class, version: u8, oui: u32) -> Self {
        Self { class, version, oui: class.has_oui().then_some(oui) }
    }
}

struct Agent {
    service: Service,
    rmpp: Rmpp,
    built_in: bool,
    events: VecDeque<AgentEvent>,
    /// How many of `events` are incoming MADs. Only those may be dropped.
    received: usize,
}

#[derive(Default)]
pub(super) struct Agents {
    all: HashMap<AgentId, Agent>,
    /// Method masks, which do not overlap.
    servers: HashMap<Service, Vec<(u128, AgentId)>>,
    /// The agents that have events and are not built in.
    ready: BTreeSet<AgentId>,
    /// The last ID assigned. IDs are allocated cyclically, so that a late response does not find a
    /// newer agent.
    last: u32,
}

impl Agents {
    pub fn add(&mut self, registration: Registration, built_in: bool) -> Result<AgentId, Refused> {
        let service = registration.check()?;
        if self.server(service, registration.methods).is_some() {
            return Err(Refused::MethodsTaken);
        }
        if self.all.len() >= limits::AGENTS {
            return Err(Refused::TooMany("agents"));
        }
        let id = loop {
            self.last = self.last % 0xFF_FFFF + 1;
            if !self.all.contains_key(&AgentId(self.last)) {
                break AgentId(self.last);
            }
        };
        if registration.methods != 0 {
            self.servers.entry(service).or_default().push((registration.methods, id));
        }
        let rmpp = registration.rmpp;
        self.all
            .insert(id, Agent { service, rmpp, built_in, events: VecDeque::new(), received: 0 });
        Ok(id)
    }

    pub fn remove(&mut self, id: AgentId) -> Result<(), Refused> {
        let agent = self.all.remove(&id).ok_or(Refused::UnknownAgent)?;
        self.ready.remove(&id);
        if let Some(servers) = self.servers.get_mut(&agent.service) {
            servers.retain(|&(_, server)| server != id);
            if servers.is_empty() {
                self.servers.remove(&agent.service);
            }
        }
        Ok(())
    }

    fn server(&self, service: Service, methods: u128) -> Option<AgentId> {
        self.servers.get(&service)?.iter().find(|(mask, _)| mask & methods != 0).map(|&(_, id)| id)
    }

    pub fn serving(&self, request: &Mad) -> Option<AgentId> {
        let Header { class, class_version, method, .. } = request.header;
        self.server(Service::new(class, class_version, request.oui()), bit(method))
    }

    pub fn rmpp(&self, id: AgentId) -> Rmpp {
        self.all.get(&id).map_or(Rmpp::None, |agent| agent.rmpp)
    }

    pub fn unread(&self, id: AgentId) -> Result<usize, Refused> {
        self.all.get(&id).map(|agent| agent.events.len()).ok_or(Refused::UnknownAgent)
    }

    pub fn deliver(&mut self, id: AgentId, received: Received) -> Result<(), Dropped> {
        let agent = self.all.get_mut(&id).ok_or(Dropped::Unmatched)?;
        if agent.received >= limits::UNREAD_MADS {
            return Err(Dropped::InboxFull);
        }
        agent.received += 1;
        self.report(id, AgentEvent::Received(Box::new(received)));
        Ok(())
    }

    /// Queues an event, unless the agent has gone.
    pub fn report(&mut self, id: AgentId, event: AgentEvent) {
        if let Some(agent) = self.all.get_mut(&id) {
            agent.events.push_back(event);
            if !agent.built_in {
                self.ready.insert(id);
            }
        }
    }

    pub fn ready(&self) -> Option<AgentId> {
        self.ready.first().copied()
    }

    pub fn next_event(&mut self, id: AgentId) -> Option<AgentEvent> {
        let agent = self.all.get_mut(&id)?;
        let event = agent.events.pop_front()?;
        agent.received -= usize::from(matches!(event, AgentEvent::Received(_)));
        if agent.events.is_empty() {
            self.ready.remove(&id);
        }
        Some(event)
    }
}
