//! Datagrams, WRITEs and atomics through the core of RDS, on queue pairs that fail and are reconnected.

use std::collections::BTreeMap;
use std::time::Duration;

use anyverbs_rds::protocol::congestion::{self, Map};
use anyverbs_rds::protocol::connection::{Arrival, Connection, Transport};
use anyverbs_rds::protocol::credits::Credits;
use anyverbs_rds::protocol::fragments::{FRAGMENT, Reassembly};
use anyverbs_rds::protocol::header::{Flags, Header};
use anyverbs_rds::protocol::message::*;
use anyverbs_transport::{self as verbs, Access, Data, QpType, SendFlags, Sge, State};
use anyverbs_wire::{AtomicOp, Trailer};

use crate::fabric::memory::remote;
use crate::fabric::{Fabric, PairConfig, QueuePair, Workload};
use crate::world::pattern;

const RING_SIZE: u32 = 24;
const ACK_DELAY: Duration = Duration::from_millis(20);

/// Hosts 0 and 1 talk. Each host's message models are indexed by sequence number minus one.
pub struct Rds {
    stacks: [Stack; 2],
    models: [Vec<MessageModel>; 2],
}

/// What the model knows of a message.
struct MessageModel {
    payload: Vec<u8>,
    socket: u64,
    /// The message's RDMA or atomic operation: its memory at the peer, and the operand or the bytes.
    operation: Option<(Action, Sge, u64)>,
    has_datagram: bool,
    may_be_cancelled: bool,
    delivered: bool,
    ended: bool,
}

struct Stack {
    connection: Connection,
    link: Option<RcLink>,
    /// When this stack learns that its link is broken.
    breaks_at: Option<Duration>,
    has_broken: bool,
    map: Box<Map>,
    /// The peer's congestion map, as it last arrived.
    peers_map: Vec<u8>,
    left: usize,
    next_send: Duration,
}

struct RcLink {
    end: QueuePair,
    credits: Credits,
    has_credits: bool,
    assembly: Reassembly,
    receives: Vec<Sge>,
    /// By `wr_id`: the buffer, and the sequence number and step of the operation.
    sends: BTreeMap<u64, (Sge, Option<(u64, usize)>)>,
    last_wr_id: u64,
    /// The last acknowledgement sent to the peer, and when a newer one is due.
    last_ack_sent: u64,
    ack_due: Option<Duration>,
}

impl RcLink {
    fn check_credits(&self, fabric: &Fabric) {
        assert!(
            !self.has_credits || !fabric.has_lacked_receive(self.end.number),
            "a SEND had no credit"
        );
    }
}

struct Transmitter<'a> {
    fabric: &'a mut Fabric,
    link: &'a mut RcLink,
    models: &'a [MessageModel],
    ack: u64,
}

impl Transmitter<'_> {
    fn has_room(&self) -> bool {
        self.link.sends.len() < RING_SIZE as usize
    }

    fn post(
        &mut self,
        operation: verbs::Operation,
        bytes: &[u8],
        operation_step: Option<(u64, usize)>,
    ) {
        let link = &mut *self.link;
        let buffer = self.fabric.register(link.end.path[0], bytes, Access::LOCAL_WRITE);
        link.last_wr_id += 1;
        link.sends.insert(link.last_wr_id, (buffer, operation_step));
        let data = Data::Registered(&[buffer]);
        link.end.post(self.fabric, link.last_wr_id, operation, data, SendFlags::SIGNALED);
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> bool {
        let Some(credits) = self.has_room().then(|| self.link.credits.spend()).flatten() else {
            return false;
        };
        let head = Header { ack: self.ack, credits, ..*header }.encode(true);
        self.post(verbs::Operation::Send(Trailer::None), &[&head, payload].concat(), None);
        (self.link.last_ack_sent, self.link.ack_due) = (self.ack, None);
        true
    }
}

impl Transport for Transmitter<'_> {
    fn data(&mut self, header: &Header, payload: &[u8], sent: &mut usize) -> bool {
        while self.send(header, &payload[*sent..payload.len().min(*sent + FRAGMENT)]) {
            *sent = payload.len().min(*sent + FRAGMENT);
            if *sent == payload.len() {
                return true;
            }
        }
        false
    }

    fn start(&mut self, message: &Message, step: usize) -> Stage {
        if !self.has_room() {
            return Stage::Waiting;
        }
        let sequence = message.header.sequence;
        let (action, target, unique) = self.models[sequence as usize - 1].operation.unwrap();
        let operation = match action {
            Action::Write => verbs::Operation::Write(remote(target), None),
            Action::Read => verbs::Operation::Read(remote(target)),
            Action::Atomic(_) => {
                verbs::Operation::Atomic(remote(target), AtomicOp::FetchAdd(unique))
            }
        };
        self.post(operation, &unique.to_ne_bytes(), Some((sequence, step)));
        Stage::Posted
    }
}

impl MessageModel {
    /// Whether the message's operation has executed at the peer, which it may do only once.
    fn has_executed(&self, fabric: &Fabric) -> bool {
        self.operation.is_none_or(|(action, target, unique)| {
            assert!(!fabric.memory.is_stored_twice(target), "an operation happens twice");
            action == Action::Read || fabric.memory.word(target) == unique
        })
    }
}

impl Rds {
    /// Does what the connection manager would, once both ends have dropped the previous link.
    fn connect(&mut self, fabric: &mut Fabric) {
        let config =
            PairConfig { kind: QpType::Rc, hosts: [0, 1], sends: RING_SIZE, shared: false };
        // A handshake that acknowledges nothing, as on TCP, causes duplicates.
        let handshake_acks = u64::from(fabric.rng.bool());
        let acks = self.stacks.each_ref().map(|stack| handshake_acks * stack.connection.ack());
        let has_credits = !fabric.one_in(4);
        let credits = Credits::new(if has_credits { RING_SIZE } else { 0 });
        for (host, end) in QueuePair::connect(fabric, config).into_iter().enumerate() {
            let new_buffer = |_| fabric.register_zeroed(host, Header::LEN + FRAGMENT);
            let receives: Vec<_> = (0..RING_SIZE).map(new_buffer).collect();
            for (id, &buffer) in (0..).zip(&receives) {
                end.post_receive(fabric, id, &[buffer]);
            }
            let (assembly, sends, last_wr_id, ack_due) = Default::default();
            let (stack, last_ack_sent) = (&mut self.stacks[host], acks[host]);
            stack.link = Some(RcLink {
                end,
                credits,
                has_credits,
                assembly,
                receives,
                sends,
                last_wr_id,
                last_ack_sent,
                ack_due,
            });
            stack.connection.on_ack(acks[1 - host]);
            stack.breaks_at = None;
            let now = fabric.now;
            fabric.wake(host, now);
        }
    }

    fn send_message(&mut self, fabric: &mut Fabric, host: usize) {
        let length = match fabric.rng.u8(..4) {
            0 => 0,
            1 => FRAGMENT * fabric.rng.usize(1..3) + fabric.rng.usize(..3) - 1,
            _ => fabric.rng.usize(..6000),
        };
        // No byte of `unique` is zero, so a sentinel sees each store.
        let (unique, socket) = (fabric.rng.u64(..) | 0x0101_0101_0101_0101, fabric.rng.u64(..3));
        let actions = [Action::Write, Action::Read, Action::Atomic(Atomic::FetchAdd(unique))];
        let action = actions.get(fabric.rng.usize(..9)).copied();
        let mut message = Message {
            header: Header { length: length as u32, source: 4000, dest: 4001, ..Header::default() },
            body: pattern(unique, length),
            origin: Some(Origin { socket, process: 0, zerocopy: None }),
            ..Message::default()
        };
        let (silent, fence) = (fabric.rng.bool(), fabric.rng.bool());
        message.operations[usize::from(matches!(action, Some(Action::Atomic(_))))] =
            action.map(|action| {
                let (cookie, notify) = (Cookie(0), true);
                Operation {
                    action,
                    cookie,
                    offset: 0,
                    length: 8,
                    vectors: 0,
                    token: 0,
                    notify,
                    silent,
                    fence,
                }
            });
        let operation = action.map(|action| {
            let target = fabric.register(1 - host, &[0; 8], Access::REMOTE | Access::LOCAL_WRITE);
            fabric.memory.watch(target, 0);
            (action, target, unique)
        });
        self.models[host].push(MessageModel {
            payload: message.body.clone(),
            socket,
            operation,
            has_datagram: length > 0 || action.is_none() || !silent,
            may_be_cancelled: false,
            delivered: false,
            ended: false,
        });
        self.stacks[host].connection.send(message, fabric.one_in(4));
    }

    fn run_program(&mut self, fabric: &mut Fabric, host: usize) {
        while self.stacks[host].left > 0 && self.stacks[host].next_send <= fabric.now {
            self.send_message(fabric, host);
            let stack = &mut self.stacks[host];
            stack.left -= 1;
            match fabric.rng.u8(..60) {
                0 => {
                    let cancelled = self.models[host].iter_mut().filter(|it| it.socket == 0);
                    cancelled.for_each(|model| model.may_be_cancelled = true);
                    stack.connection.cancel(0, None);
                }
                1 | 2 => {
                    congestion::set(&mut stack.map, fabric.rng.u16(..), true);
                    stack.connection.on_map_changed();
                }
                3..6 => stack.breaks_at = Some(fabric.random_time(1000)),
                6..20 => stack.next_send = fabric.random_time(2000),
                20..26 => stack.next_send = fabric.random_time(5),
                _ => {}
            }
        }
        fabric.wake(host, Some(self.stacks[host].next_send).filter(|_| self.stacks[host].left > 0));
    }

    fn take_completions(&mut self, fabric: &mut Fabric, host: usize) {
        let Stack { connection, link: Some(link), peers_map, .. } = &mut self.stacks[host] else {
            return;
        };
        while let Some(completion) = fabric.poll(host).map(|it| it.completion()) {
            let succeeded = completion.failure.is_none();
            if !completion.opcode.is_receive() {
                let (buffer, operation_step) = link.sends.remove(&completion.id).unwrap();
                fabric.release(&[buffer]);
                let status = if succeeded { Status::Success } else { Status::Dropped };
                if let Some((sequence, step)) = operation_step {
                    connection.on_operation(sequence, step, status);
                }
                continue;
            } else if !succeeded {
                continue;
            }
            let recv_buffer = link.receives[completion.id as usize];
            let bytes = &fabric.memory.bytes(recv_buffer)[..completion.length as usize];
            let (head, fragment) = bytes.split_first_chunk().unwrap();
            let header = Header::decode(*head, true).unwrap();
            connection.on_ack(header.ack);
            link.credits.on_received(header.credits);
            if !header.is_ack_only() {
                link.assembly.fragment(header, fragment.len()).unwrap().copy_from_slice(fragment);
            }
            if let Some((header, payload)) = link.assembly.whole() {
                match connection.classify(header) {
                    Arrival::CongestionMap => *peers_map = payload.into(),
                    Arrival::Duplicate => fabric.count("duplicates dropped"),
                    _ => deliver(fabric, &mut self.models[1 - host], header.sequence, payload),
                }
                connection.on_message(header);
                let wait = if header.flags.contains(Flags::ACK_REQUIRED) {
                    Duration::ZERO
                } else {
                    ACK_DELAY
                };
                link.ack_due = Some(link.ack_due.unwrap_or(Duration::MAX).min(fabric.now + wait));
                link.assembly.clear();
            }
            link.end.post_receive(fabric, completion.id, &[recv_buffer]);
        }
    }

    fn reset(&mut self, fabric: &mut Fabric, host: usize) {
        let Some(link) = &mut self.stacks[host].link else { return };
        link.end.move_to(fabric, State::Error);
        self.take_completions(fabric, host);
        let stack = &mut self.stacks[host];
        let link = stack.link.take().unwrap();
        assert_eq!(link.sends.len(), 0, "a send is not flushed");
        link.check_credits(fabric);
        link.end.destroy(fabric);
        fabric.release(&link.receives);
        stack.connection.on_reset();
        stack.has_broken = true;
        fabric.count("transports broken");

        let peer = &mut self.stacks[1 - host];
        if peer.link.is_none() {
            return self.connect(fabric);
        }
        peer.breaks_at = Some(fabric.random_time(50));
        fabric.wake(1 - host, peer.breaks_at);
    }

    fn transmit(&mut self, fabric: &mut Fabric, host: usize) {
        let Stack { connection, link: Some(link), map, .. } = &mut self.stacks[host] else {
            return;
        };
        let (now, ack) = (fabric.now, connection.ack());
        let mut transmitter = Transmitter { fabric, link, models: &self.models[host], ack };
        connection.transmit(map, &mut transmitter);
        let ack_is_due = transmitter.link.last_ack_sent != ack
            && transmitter.link.ack_due.is_some_and(|due| due <= now);
        if ack_is_due || transmitter.link.credits.needs_update() {
            transmitter.send(&Header::default(), &[]);
        }
        fabric.wake(host, link.ack_due.filter(|&due| due > now));
    }

    fn take_finished(&mut self, fabric: &mut Fabric, host: usize) {
        while let Some((message, status)) = self.stacks[host].connection.next_finished() {
            let sequence = message.header.sequence;
            let model = &mut self.models[host][sequence as usize - 1];
            // A message that no longer has an origin is reported to no socket.
            if message.origin.is_none() {
                continue;
            }
            assert!(!std::mem::replace(&mut model.ended, true), "message {sequence} ends twice");
            let (fits, outcome) = match status {
                Status::Success => (
                    model.delivered == model.has_datagram && model.has_executed(fabric),
                    "messages done",
                ),
                Status::Cancelled => (model.may_be_cancelled, "messages cancelled"),
                Status::Dropped => (
                    model.operation.is_some() && self.stacks[host].has_broken,
                    "operations dropped",
                ),
                _ => (false, ""),
            };
            assert!(fits, "message {sequence} ends with {status:?}");
            fabric.count(outcome);
        }
    }
}

fn deliver(fabric: &Fabric, models: &mut [MessageModel], sequence: u64, payload: &[u8]) {
    let from_here = &mut models[sequence as usize - 1..];
    assert!(!from_here.iter().any(|it| it.delivered), "{sequence} comes twice or out of order");
    assert!(from_here[0].payload == payload, "datagram {sequence} is damaged");
    assert!(from_here[0].has_executed(fabric), "datagram {sequence} overtakes its operation");
    from_here[0].delivered = true;
}

impl Workload for Rds {
    const SPAN: Duration = Duration::from_millis(400);

    fn new(fabric: &mut Fabric) -> Self {
        let stacks = [1, 2].map(|generation| Stack {
            connection: Connection::new(generation),
            link: None,
            breaks_at: None,
            has_broken: false,
            map: congestion::CLEAR.into(),
            peers_map: Vec::new(),
            left: fabric.rng.usize(..60),
            next_send: Duration::ZERO,
        });
        let mut rds = Self { stacks, models: Default::default() };
        rds.connect(fabric);
        rds
    }

    fn progress(&mut self, fabric: &mut Fabric, host: usize) {
        self.take_completions(fabric, host);
        let stack = &self.stacks[host];
        let has_failed = stack.link.as_ref().is_some_and(|link| link.end.has_failed(fabric));
        if has_failed || stack.breaks_at.is_some_and(|at| at <= fabric.now) {
            self.reset(fabric, host);
        }
        self.run_program(fabric, host);
        self.transmit(fabric, host);
        self.take_finished(fabric, host);
        let stack = &self.stacks[host];
        fabric.wake(host, stack.breaks_at.filter(|_| stack.link.is_some()));
    }

    /// The QP is lost, while the RDS stack keeps its state.
    fn restart(&mut self, fabric: &mut Fabric, host: usize) {
        self.reset(fabric, host);
    }

    fn finish(self, fabric: &mut Fabric) {
        for (host, stack) in self.stacks.iter().enumerate() {
            assert_eq!(
                (stack.left, stack.connection.messages().len()),
                (0, 0),
                "messages are stuck"
            );
            assert!(stack.peers_map == *self.stacks[1 - host].map, "a congestion map is stale");
            if let Some(link) = &stack.link {
                link.check_credits(fabric);
            }
            for model in &self.models[host] {
                assert!(model.ended, "a message never ends");
                // A cancelled or dropped operation need not have executed, but none may have twice.
                model.has_executed(fabric);
            }
        }
    }
}
