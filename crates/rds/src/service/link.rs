//! A connection with whatever carries it at the moment, and the making of that anew.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyverbs_device::Device;

use super::counters::Counter;
use super::host::Host;
use super::local::Loop;
use super::network::Network;
use super::{ib, tcp};
use crate::Transport;
use crate::info::{ConnectionInfo, State};
use crate::protocol::connection::{Arrival, Connection};
use crate::protocol::fragments::Assembly;
use crate::protocol::{Violation, congestion};

/// How soon a socket that could not take a datagram is offered it again.
pub const STALL: Duration = Duration::from_millis(2);
const SHORTEST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// An attempt to connect is given up after a second more for each that has failed, up to this many.
const MOST_PATIENCE: u32 = 4;
/// How long datagrams wait for a first connection before their senders are warned, and again.
const WARNING_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub local: IpAddr,
    pub peer: IpAddr,
    pub transport: Transport,
    pub tos: u8,
}

/// The transport cannot go on.
#[derive(Clone, Copy, Debug)]
pub struct Broken(pub Option<Violation>);

impl From<Violation> for Broken {
    fn from(violation: Violation) -> Self {
        Self(Some(violation))
    }
}

impl From<anyverbs_device::Error> for Broken {
    fn from(_: anyverbs_device::Error) -> Self {
        Self(None)
    }
}

impl From<std::io::Error> for Broken {
    fn from(_: std::io::Error) -> Self {
        Self(None)
    }
}

/// How soon a transport wants its next turn, if no event brings one.
pub type Progress = Result<Option<Duration>, Broken>;

pub fn sooner(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.into_iter().chain(b).min()
}

pub enum Wire {
    Down,
    Local(Vec<u8>),
    Ib(Box<ib::Wire>),
    Tcp(Box<tcp::Wire>),
}

/// What a transport works on.
pub struct Ends<'a> {
    pub key: Key,
    pub connection: &'a mut Connection,
    pub host: &'a mut Host,
}

/// The message that is arriving on a transport.
#[derive(Default)]
pub struct Arriving {
    pub assembly: Assembly,
    began: u64,
}

impl Arriving {
    /// Called before bytes are added.
    pub fn note_time(&mut self) {
        if self.assembly.is_empty() {
            self.began = Device::clock();
        }
    }

    /// Passes the message on if it is whole. Returns false if its socket cannot take it now, and
    /// nothing further may be taken from the peer either.
    pub fn pass_on(&mut self, Ends { key, connection, host }: &mut Ends<'_>) -> bool {
        let Some((header, payload)) = self.assembly.whole() else { return true };
        match connection.classify(header) {
            Arrival::CongestionMap => {
                payload.try_into().into_iter().for_each(|map| host.on_map(key.peer, map))
            }
            Arrival::Duplicate => host.counters.count(Counter::RecvDropOldSeq),
            Arrival::Ping => host.counters.count(Counter::RecvPing),
            Arrival::Datagram
                if !host.deliver([key.peer, key.local], header, payload, Some(self.began)) =>
            {
                return false;
            }
            Arrival::Datagram | Arrival::Nothing => {}
        }
        let [before, _] = connection.sequences();
        connection.on_message(header);
        // All that a connection sends of its own accord is the answer to a ping.
        let pongs = connection.sequences()[0] - before;
        host.counters.add(Counter::SendQueued, pongs);
        host.counters.add(Counter::SendPong, pongs);
        self.assembly.clear();
        true
    }
}

pub struct Link {
    pub key: Key,
    pub connection: Connection,
    pub wire: Wire,
    /// `None` within this host.
    pub network: Option<Rc<Network>>,
    /// When it needs its next turn.
    pub due: Option<Instant>,
    /// The peer has asked us to connect.
    pub summoned: bool,
    /// When the wire was made, or, while there is none, when the next may be.
    pub since: Instant,
    /// The attempts that have failed in a row.
    failures: u32,
    /// When senders are next warned that the peer does not answer. `None` once it has been up.
    next_warning: Option<Instant>,
}

impl Link {
    pub fn new(key: Key, network: Option<Rc<Network>>, generation: u32, now: Instant) -> Self {
        let mut connection = Connection::new(generation);
        if key.transport == Transport::Tcp {
            connection.probe();
        }
        let wire = if network.is_some() { Wire::Down } else { Wire::Local(Vec::new()) };
        Self {
            key,
            connection,
            wire,
            network,
            due: Some(now),
            summoned: false,
            since: now,
            failures: 0,
            next_warning: Some(now + WARNING_INTERVAL),
        }
    }

    pub fn state(&self) -> State {
        match &self.wire {
            Wire::Down => State::Down,
            Wire::Ib(wire) if !wire.is_up() => State::Connecting,
            Wire::Tcp(wire) if !wire.is_up() => State::Connecting,
            _ => State::Up,
        }
    }

    /// Whether anything is waiting for it to be up. Only the peer can say that congestion has ended.
    pub fn is_needed(&self, host: &Host) -> bool {
        self.summoned
            || self.connection.messages().len() > 0
            || host.peers.get(&self.key.peer).is_some_and(|(map, _)| !map.is_clear())
    }

    pub fn attach(&mut self, wire: Wire, now: Instant) {
        (self.wire, self.since, self.due, self.summoned) = (wire, now, Some(now), false);
    }

    /// Does what can be done now. `index` is its place among the links, which events carry.
    pub fn advance(&mut self, index: usize, host: &mut Host, epoll: BorrowedFd<'_>, now: Instant) {
        match self.progress(index, host, epoll, now) {
            Ok(wait) => self.due = wait.map(|wait| now + wait),
            Err(broken) => self.reset(host, broken, now),
        }
        self.report(host);
    }

    /// The processes whose datagrams have waited long for a host that has never answered.
    pub fn senders_to_warn(&mut self, now: Instant) -> BTreeSet<u32> {
        if self.next_warning.is_none_or(|due| now < due) {
            return BTreeSet::new();
        }
        self.next_warning = Some(now + WARNING_INTERVAL);
        self.connection.messages().filter_map(|(it, _)| Some(it.origin?.process)).collect()
    }

    /// Tells senders of the messages that have ended.
    pub fn report(&mut self, host: &mut Host) {
        while let Some((message, status)) = self.connection.next_finished() {
            host.finish(message, status, self.network.is_none());
        }
    }

    fn progress(
        &mut self,
        index: usize,
        host: &mut Host,
        epoll: BorrowedFd<'_>,
        now: Instant,
    ) -> Progress {
        if let (Wire::Down, Some(network)) = (&self.wire, &self.network) {
            let needed = self.is_needed(host);
            if !needed || now < self.since {
                return Ok(needed.then(|| self.since - now));
            }
            let wire = match self.key.transport {
                Transport::Tcp => Wire::Tcp(tcp::Wire::connect(self.key, index, epoll)?.into()),
                _ => Wire::Ib(
                    ib::Wire::connect(network, self.key, index, self.connection.ack())?.into(),
                ),
            };
            self.attach(wire, now);
        }
        let mut ends = Ends { key: self.key, connection: &mut self.connection, host };
        let wait = match &mut self.wire {
            Wire::Down => None,
            Wire::Local(staging) => {
                let mut wire =
                    Loop { host, ends: [self.key.local, self.key.peer], staging, delivered: 0 };
                self.connection.transmit(&congestion::CLEAR, &mut wire);
                self.connection.on_ack(wire.delivered);
                let stalled = self.connection.messages().len() > 0;
                host.counters.add(Counter::SendDelayedRetry, stalled.into());
                stalled.then_some(STALL)
            }
            Wire::Ib(wire) => wire.advance(&mut ends, now)?,
            Wire::Tcp(wire) => wire.advance(&mut ends)?,
        };
        if self.state() == State::Up {
            (self.failures, self.next_warning) = (0, None);
            return Ok(wait);
        }
        let deadline =
            self.since + Duration::from_secs(MOST_PATIENCE.min(1 + self.failures).into());
        Ok(sooner(wait, Some(deadline.checked_duration_since(now).ok_or(Broken(None))?)))
    }

    /// Ends the wire. The next is made at once, or after a failed attempt at a random time.
    pub fn reset(&mut self, host: &mut Host, Broken(violation): Broken, now: Instant) {
        let was_up = self.state() == State::Up;
        host.counters.add(Counter::ConnReset, was_up.into());
        violation.into_iter().for_each(|violation| {
            host.counters.count(match violation {
                Violation::Checksum => Counter::RecvDropBadChecksum,
                _ => Counter::RecvDropBadHeader,
            });
        });
        if let Wire::Ib(mut wire) = std::mem::replace(&mut self.wire, Wire::Down) {
            wire.drain(
                &mut Ends { key: self.key, connection: &mut self.connection, host },
                violation.is_none(),
            );
        }
        self.connection.on_reset();
        self.failures = if was_up { 0 } else { self.failures.saturating_add(1) };
        let bound = LONGEST_BACKOFF.min(SHORTEST_BACKOFF * (1 << self.failures.min(16)) / 2);
        self.since = if was_up { now } else { now + bound.mul_f32(fastrand::f32()) };
        self.due = Some(self.since);
        self.report(host);
    }

    pub fn info(&self) -> ConnectionInfo {
        let Key { local, peer, transport, tos } = self.key;
        let [next_sent, next_expected] = self.connection.sequences();
        let stream = if let Wire::Tcp(wire) = &self.wire { wire.info() } else { None };
        ConnectionInfo {
            local,
            peer,
            transport,
            tos,
            state: self.state(),
            next_sent,
            next_expected,
            stream,
        }
    }
}
