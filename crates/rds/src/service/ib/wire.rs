//! The life of one QP: connecting, taking turns, and draining.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyverbs_control::cm::Action;
use anyverbs_device::{CqId, CqSpec, Device, Error, Owner, QpId, QpSpec};
use anyverbs_mad::{EventKind, Id, IdOption, Params, PortSpace, QpType, Timeout};
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Access, Capacity, Changes, Completion, Kind, Sge, State};
use anyverbs_wire::{Lkey, Qpn};

use super::receive::{self, Receiver};
use super::send::{self, Sender};
use crate::protocol::credits::Credits;
use crate::protocol::handshake::{self, Greeting};
use crate::service::link::{Broken, Ends, Key, Progress, sooner};
use crate::service::network::Network;

/// 0.27 s, seven times. Linux gives up after one retry, which a software peer may well miss.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;
/// 0.32 ms, for ever.
const RNR_TIMER: u8 = 10;
const RNR_RETRIES: u8 = 7;
/// READs and atomics under way, in each direction.
const READS: u8 = 64;
/// How long what was received goes unacknowledged if the peer does not ask. Linux would wait for
/// ever, but then a later start of this service would be sent it again.
const ACK_DELAY: Duration = Duration::from_millis(20);

/// A QP with its memory, its completion queues and its id. Each is there from when it is `Some`.
pub(super) struct Queues {
    network: Rc<Network>,
    id: Id,
    qp: Option<(QpId, Qpn)>,
    /// For sends and for receives.
    cqs: [Option<CqId>; 2],
    key: Option<u32>,
    /// The receive ring, and then what the sender needs.
    pub memory: Region,
}

impl Queues {
    fn open(network: &Rc<Network>, id: Id, index: usize) -> Result<Self, Error> {
        let (adapter, memory) = (&network.adapter, Region::default());
        let mut queues =
            Self { network: network.clone(), id, qp: None, cqs: [None; 2], key: None, memory };
        let (device, session) = (&adapter.device, adapter.session);
        adapter
            .channel
            .act(id, Action::Set(IdOption::AckTimeout(Timeout::saturating(ACK_TIMEOUT))))?;
        queues.memory = Region::allocate((receive::BYTES + send::BYTES) as usize)?;
        let access = Access::LOCAL_WRITE | Access::ON_DEMAND;
        queues.key = Some(device.register(adapter.domain, queues.memory.clone(), 0, access)?);
        for (at, entries) in super::RINGS.into_iter().enumerate() {
            let (owner, notifier) =
                (Owner { session, token: (2 * index + at) as u64 }, Some(adapter.notifier.clone()));
            let spec =
                CqSpec { owner, entries, notifier, timestamps: false, ignore_overrun: false };
            queues.cqs[at] = Some(device.create_cq(spec)?.0);
        }
        let (qp, number, _) = device.create_qp(&QpSpec {
            owner: Owner { session, token: !(index as u64) },
            kind: Kind::Rc,
            domain: adapter.domain,
            send_cq: queues.cqs[0],
            receive_cq: queues.cqs[1],
            srq: None,
            capacity: Capacity {
                sends: send::ENTRIES,
                receives: receive::ENTRIES,
                ..Capacity::default()
            },
            signal_all: false,
        })?;
        queues.qp = Some((qp, number));
        queues.agree(State::Init)?;
        Ok(queues)
    }

    pub fn device(&self) -> &Device {
        &self.network.adapter.device
    }

    pub fn qp(&self) -> Result<QpId, Error> {
        self.qp.map(|(id, _)| id).ok_or(Error::Unknown("QP"))
    }

    pub fn sge(&self, address: u64, length: usize) -> Sge {
        Sge { address, length: length as u32, key: Lkey(self.key.unwrap_or(0)) }
    }

    fn cq(&self, receives: bool) -> Result<CqId, Error> {
        self.cqs[usize::from(receives)].ok_or(Error::Unknown("completion queue"))
    }

    /// Moves completions to `into`, and says whether there were any.
    pub fn poll(&self, receives: bool, into: &mut impl Extend<Completion>) -> Result<bool, Error> {
        let take = |_, entry: &anyverbs_device::Entry| into.extend([entry.completion]);
        Ok(self.device().poll_cq(self.cq(receives)?, usize::MAX, take)? > 0)
    }

    pub fn arm(&self, receives: bool, solicited_only: bool) -> Result<(), Error> {
        self.device().arm_cq(self.cq(receives)?, solicited_only)
    }

    fn act(&self, action: Action) -> Result<(), Error> {
        self.network.adapter.channel.act(self.id, action).map(drop)
    }

    /// Takes the QP to a state, as the two ends have agreed.
    fn agree(&self, state: State) -> Result<(), Error> {
        let mut changes = self.network.adapter.channel.qp_changes(self.id, state)?;
        changes.rnr_timer = changes.rnr_timer.and(Some(RNR_TIMER));
        changes.access = changes
            .access
            .and(Some(Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC));
        self.device().modify_qp(self.qp()?, &changes).map(drop)
    }

    fn offer(&self, greeting: Greeting, key: Key) -> Params {
        Params {
            qpn: self.qp.map(|(_, number)| number).unwrap_or_default(),
            private_data: greeting.encode(key.local, key.peer),
            responder_resources: READS,
            initiator_depth: READS,
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            ..Params::default()
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // Each fails only if there is nothing to undo, or if the device has failed.
        let _ = (self.act(Action::Disconnect), self.act(Action::Destroy));
        let _ = self.qp.map(|(qp, _)| self.device().destroy_qp(qp));
        let _ = self.cqs.map(|cq| cq.map(|cq| self.device().destroy_cq(cq)));
        let _ = self.key.map(|key| self.device().remove_key(key));
    }
}

/// What the two directions tell each other.
#[derive(Default)]
pub(super) struct Account {
    pub credits: Credits,
    /// The peer has asked for an acknowledgement.
    pub asked: bool,
    /// The last one that it was sent.
    pub told: u64,
}

pub struct Wire {
    queues: Queues,
    up: bool,
    sender: Sender,
    receiver: Receiver,
    account: Account,
    /// When an acknowledgement that nobody asked for is due.
    ack_due: Option<Instant>,
    /// Whether the send queue, and the receive queue, have to be looked at and armed.
    fired: [bool; 2],
}

impl Wire {
    fn open(network: &Rc<Network>, id: Id, index: usize) -> Result<Self, Error> {
        let queues = Queues::open(network, id, index)?;
        let (sender, receiver) = (Sender::default(), Receiver::new(&queues)?);
        Ok(Self {
            queues,
            up: false,
            sender,
            receiver,
            account: Account::default(),
            ack_due: None,
            fired: [true; 2],
        })
    }

    pub fn connect(network: &Rc<Network>, key: Key, index: usize, ack: u64) -> Result<Self, Error> {
        let channel = &network.adapter.channel;
        let id = channel.create(index as u64, PortSpace::Tcp, QpType::Rc)?;
        let (from, to) =
            (SocketAddr::new(key.local, 0), SocketAddr::new(key.peer, handshake::port(key.peer)));
        let resolved = channel.resolve(id, Some(from), to).and_then(|way| way);
        resolved.inspect_err(|_| drop(channel.act(id, Action::Destroy)))?;
        let wire = Self::open(network, id, index)?;
        let greeting =
            Greeting { version: handshake::VERSION, tos: key.tos, ack, credits: receive::ENTRIES };
        wire.queues.act(Action::ResolveRoute)?;
        wire.queues.act(Action::Connect(wire.queues.offer(greeting, key)))?;
        Ok(wire)
    }

    /// Says yes to the request `id`, which came with `params` and `greeting`.
    pub fn accept(
        network: &Rc<Network>,
        ends: &mut Ends<'_>,
        index: usize,
        (id, params, greeting): (Id, &Params, Greeting),
    ) -> Result<Self, Error> {
        let mut wire = Self::open(network, id, index)?;
        wire.agree(ends, greeting)?;
        let credits = if greeting.credits > 0 { receive::ENTRIES } else { 0 };
        let offer = Params {
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            ..wire
                .queues
                .offer(Greeting { ack: ends.connection.ack(), credits, ..greeting }, ends.key)
        };
        wire.queues.act(Action::Accept(Some((index as u64, offer))))?;
        Ok(wire)
    }

    fn agree(&mut self, ends: &mut Ends<'_>, peer: Greeting) -> Result<(), Error> {
        ends.connection.on_ack(peer.ack);
        self.account.credits = Credits::new(peer.credits);
        self.queues.agree(State::Rtr)?;
        self.queues.agree(State::Rts)
    }

    pub fn id(&self) -> Id {
        self.queues.id
    }

    pub fn is_up(&self) -> bool {
        self.up
    }

    /// Takes an event of the connection manager.
    pub fn on_event(&mut self, ends: &mut Ends<'_>, event: EventKind) -> Result<(), Broken> {
        match event {
            EventKind::ConnectResponse(params) => {
                self.agree(
                    ends,
                    Greeting::decode(&params.private_data, ends.key.local).ok_or(Broken(None))?,
                )?;
                self.queues.act(Action::Accept(None))?;
                self.up = true;
            }
            EventKind::Established => self.up = true,
            EventKind::Rejected { .. } | EventKind::Unreachable(_) | EventKind::Disconnected(_) => {
                return Err(Broken(None));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn on_fired(&mut self, receives: bool) {
        self.fired[usize::from(receives)] = true;
    }

    pub fn advance(&mut self, ends: &mut Ends<'_>, now: Instant) -> Progress {
        let Self { queues, sender, receiver, account, .. } = self;
        if std::mem::take(&mut self.fired[0]) {
            // Whatever completes after the arming fires, so nothing is missed.
            queues.arm(false, false)?;
            sender.complete(queues, ends)?;
        }
        let mut wait = None;
        if self.fired[1] {
            wait = receiver.advance(queues, account, ends)?;
            self.fired[1] = wait.is_some();
        }
        if self.up {
            let overdue = self.ack_due.is_some_and(|due| due <= now);
            account.asked |= overdue && account.told != ends.connection.ack();
            sender.transmit(queues, account, ends)?;
            let untold = account.told != ends.connection.ack() && !account.asked;
            self.ack_due =
                untold.then(|| self.ack_due.filter(|_| !overdue).unwrap_or(now + ACK_DELAY));
        }
        Ok(sooner(wait, self.ack_due.map(|due| due - now)))
    }

    /// Stops the QP, and takes what it had completed. The rest is flushed, which is no error.
    pub fn drain(&mut self, ends: &mut Ends<'_>, trusted: bool) {
        let Self { queues, sender, receiver, account, .. } = self;
        // The NAK for which the peer ended the connection may still be in the socket.
        let _ = sender.complete(queues, ends);
        let stop = Changes { state: Some(State::Error), ..Changes::default() };
        let _ = queues.qp().and_then(|qp| queues.device().modify_qp(qp, &stop));
        let _ = sender.complete(queues, ends);
        if trusted {
            let _ = receiver.advance(queues, account, ends);
        }
    }
}
