//! A byte stream in each direction, paced, rationed and closed by the core of the messenger.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyverbs_messenger::protocol::{Fault, Lifecycle, Pacer, Share, Step};
use anyverbs_transport::{
    Access, Completion, Data, Kind, Operation, Packet, SendFlags, Sge, State,
};
use anyverbs_wire::Trailer;

use crate::end::{End, Plan};
use crate::world::{Scenario, World, pattern};

const CHUNK: usize = 1500;
const RECEIVES: usize = 16;

/// Hosts 0 and 1 talk.
pub struct Streams {
    sides: [Side; 2],
    /// The core counts in instants. Only their distance from this one matters.
    epoch: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sent {
    Data { marked: bool },
    Fin,
    Beacon,
}

struct Side {
    end: End,
    life: Lifecycle,
    pacer: Pacer,
    share: Share,
    pool: usize,
    sends: VecDeque<(Sent, Sge)>,
    receives: VecDeque<Sge>,
    /// When the peer's hanging up gets here. It takes another way than the packets.
    hang_up: Option<Duration>,
    has_hung_up: bool,
    crashed: bool,

    /// All that the program means to write, and how much of it it has.
    text: Vec<u8>,
    written: usize,
    next_write: Duration,
    /// What the queue pair has taken in, in bytes and in chunks, and the chunks not read yet.
    arrived: Vec<u8>,
    chunks: u64,
    unread: usize,
    next_read: Duration,
    /// When the program closes the stream without having read to its end.
    walks_out: Option<Duration>,
}

impl Side {
    fn new(world: &mut World, end: End) -> Self {
        let pool = 1 << world.rng.u8(4..11);
        let mut side = Self {
            end,
            life: Lifecycle::default(),
            pacer: Pacer::default(),
            share: Share::of_pool(pool),
            pool,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            hang_up: None,
            has_hung_up: false,
            crashed: false,
            text: pattern(
                world.rng.u64(..),
                [0, 1, world.rng.usize(..80_000)][world.rng.usize(..8).min(2)],
            ),
            written: 0,
            next_write: world.soon(4),
            arrived: Vec::new(),
            chunks: 0,
            unread: 0,
            next_read: Duration::ZERO,
            walks_out: world.one_in(6).then(|| world.soon(2)),
        };
        side.read(world);
        side
    }

    fn is_over(&self) -> bool {
        self.crashed || self.life.is_dead()
    }

    fn post(&mut self, world: &mut World, sent: Sent, bytes: &[u8]) {
        let buffer = world.memory.register(self.end.way[0], bytes, Access::empty());
        self.sends.push_back((sent, buffer));
        let (send, data) = (Operation::Send(Trailer::None), Data::Registered(&[buffer]));
        self.end.post(world, 0, send, data, SendFlags::SIGNALED);
    }

    fn on_completion(&mut self, world: &mut World, completion: Completion) {
        let succeeded = completion.failure.is_none();
        if !succeeded {
            self.life.on_fault(Fault::Stopped);
        }
        if completion.work.is_receive() {
            let bytes = world.memory.release(&[self.receives.pop_front().unwrap()]);
            self.chunks += 1;
            match &bytes[..completion.length as usize] {
                _ if !succeeded => {}
                [] => self.life.on_peer_fin(),
                chunk => {
                    self.arrived.extend(chunk);
                    self.unread += usize::from(self.life.keeps_data());
                }
            }
            return;
        }
        let (sent, buffer) = self.sends.pop_front().unwrap();
        world.memory.release(&[buffer]);
        match (sent, succeeded) {
            (Sent::Beacon, _) => self.life.on_destroyed(),
            (Sent::Data { .. }, false) => self.life.on_data_lost(),
            (Sent::Data { marked: true }, true) => self.pacer.on_mark_completed(),
            (Sent::Fin, true) => self.life.on_fin_delivered(),
            _ => {}
        }
    }

    /// Reads, unless the program is busy, and lets the queue pair fill its share again.
    fn read(&mut self, world: &mut World) {
        let host = self.end.way[0];
        if self.next_read <= world.now || !self.life.keeps_data() {
            self.unread = 0;
            self.next_read = if world.one_in(20) { world.soon(10) } else { world.now };
        }
        world.wake(host, (self.unread > 0).then_some(self.next_read));
        self.share.follow(self.unread);
        let room = self.share.chunks().saturating_sub(self.unread);
        self.end.qp.limit_shared_receives(self.chunks + room as u64);
        while self.receives.len() < RECEIVES {
            let room = world.memory.room(host, CHUNK);
            self.receives.push_back(room);
            self.end.post_receive(world, 0, &[room]);
        }
    }

    fn write(&mut self, world: &mut World) {
        while self.life.writing() == Poll::Ready(Ok(())) {
            if self.next_write > world.now {
                return world.wake(self.end.way[0], self.next_write);
            } else if self.written == self.text.len() {
                return self.life.shut_down();
            } else if !self.pacer.allows(self.sends.len(), self.pool) {
                return;
            }
            let end = self.text.len().min(self.written + world.rng.usize(1..=CHUNK));
            let (piece, marked) = (self.text[self.written..end].to_vec(), self.pacer.on_post());
            self.post(world, Sent::Data { marked }, &piece);
            self.written = end;
            if world.one_in(30) {
                self.next_write = world.soon(5);
            }
        }
    }

    fn hang_up_on(&mut self, world: &mut World, peer: &mut Self) {
        if !std::mem::replace(&mut self.has_hung_up, true) {
            peer.hang_up = Some(if world.rng.bool() { world.now } else { world.soon(20) });
            world.wake(peer.end.way[0], peer.hang_up);
        }
    }

    /// What the program is told must be true at the moment when it is told.
    fn audit(&self, peer: &Self) {
        assert!(peer.text[..peer.written].starts_with(&self.arrived), "the stream is damaged");
        if self.life.reading() == Poll::Ready(Ok(())) {
            assert_eq!(self.arrived.len(), peer.written, "a stream that is cut short ends cleanly");
        }
        if self.life.closing() == Poll::Ready(Ok(())) {
            assert_eq!(peer.arrived.len(), self.written, "a close succeeds though data is lost");
        }
    }
}

impl Streams {
    fn sides(&mut self, host: usize) -> Option<[&mut Side; 2]> {
        self.sides.get_disjoint_mut([host, host ^ 1]).ok().filter(|[own, _]| !own.is_over())
    }
}

impl Scenario for Streams {
    const SPAN: Duration = Duration::from_millis(400);

    fn new(world: &mut World) -> Self {
        let plan = Plan { kind: Kind::Rc, hosts: [0, 1], sends: Pacer::QUEUE_DEPTH, shared: true };
        Self {
            sides: End::pair(world, plan).map(|end| Side::new(world, end)),
            epoch: Instant::now(),
        }
    }

    fn arrive(&mut self, world: &mut World, [_, to]: [usize; 2], packet: &Packet<'_>) {
        let Some([own, _]) = self.sides(to) else { return };
        own.end.take(world, packet);
        while let Some(completion) = own.end.poll(world) {
            own.on_completion(world, completion);
        }
    }

    fn turn(&mut self, world: &mut World, host: usize) {
        let (epoch, now) = (self.epoch, world.now);
        let Some([own, peer]) = self.sides(host) else { return };
        while let Some(completion) = own.end.poll(world) {
            own.on_completion(world, completion);
        }
        if own.hang_up.take_if(|at| *at <= now).is_some() {
            own.life.on_peer_hung_up(epoch + now);
        }
        match own.walks_out {
            Some(at) if at <= now => own.life.release(),
            later => world.wake(host, later),
        }
        own.read(world);
        own.write(world);
        while let Some(step) = own.life.step(epoch + now) {
            match step {
                Step::PostFin => own.post(world, Sent::Fin, &[]),
                Step::HangUp => own.hang_up_on(world, peer),
                Step::PostBeacon => {
                    own.end.move_to(world, State::Error);
                    own.post(world, Sent::Beacon, &[]);
                }
            }
        }
        own.end.drive(world);
        if own.life.is_dead() {
            own.hang_up_on(world, peer);
        }
        own.audit(peer);
        world.wake(host, own.life.deadline().map(|deadline| deadline - epoch));
    }

    fn restart(&mut self, world: &mut World, host: usize) {
        let Some([own, peer]) = self.sides(host) else { return };
        own.crashed = true;
        own.hang_up_on(world, peer);
    }

    fn finish(self, world: &mut World) {
        let orderly = world.weather.is_fair() && self.sides.iter().all(|it| it.walks_out.is_none());
        for side in self.sides.iter().filter(|side| !side.crashed) {
            assert!(side.life.is_dead() && side.sends.is_empty(), "a stream never ends");
            let answers = [side.life.reading(), side.life.closing()];
            assert!(answers.iter().all(Poll::is_ready), "a program waits for ever");
            let clean = answers.iter().all(|answer| *answer == Poll::Ready(Ok(())));
            assert!(
                !orderly || (clean && side.written == side.text.len()),
                "{answers:?} with no fault"
            );
            world.count(if clean {
                "streams closed cleanly"
            } else {
                "streams ended with an error"
            });
        }
    }
}
