//! A byte stream in each direction, with the messenger's own pacing, receive quota and shutdown.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyverbs_device::Cqe;
use anyverbs_messenger::protocol::{Lifecycle, Pacer, ReceiveQuota, Step, StreamError};
use anyverbs_transport::{Access, Completion, Data, Operation, QpType, SendFlags, Sge, State};
use anyverbs_wire::Trailer;

use crate::fabric::{Fabric, PairConfig, QueuePair, Workload};
use crate::world::pattern;

const CHUNK: usize = 1500;
const RECEIVES: usize = 16;

/// Hosts 0 and 1 talk.
pub struct Streams {
    sides: [Side; 2],
    /// The messenger's core takes `Instant`s. Only their distance from this one matters.
    epoch: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sent {
    Data { marked: bool },
    Fin,
    Beacon,
}

struct Side {
    end: QueuePair,
    lifecycle: Lifecycle,
    pacer: Pacer,
    quota: ReceiveQuota,
    pool: usize,
    sends: VecDeque<(Sent, Sge)>,
    /// The buffers of the receives that have not completed.
    receives: VecDeque<Sge>,
    /// When the peer's hang-up arrives. It travels out of band, so it is not ordered with the packets.
    hang_up: Option<Duration>,
    has_hung_up: bool,
    crashed: bool,

    /// All that the program is to write, and how much of it has been written.
    payload: Vec<u8>,
    written: usize,
    next_write: Duration,
    /// The bytes that the QP has received, polled or not.
    arrived: usize,
    /// The bytes and the chunks that the program has polled, and the chunks that it has not read yet.
    polled: usize,
    chunks: u64,
    unread: usize,
    next_read: Duration,
    /// When the program closes the stream without having read to its end.
    early_close: Option<Duration>,
}

impl Side {
    fn new(fabric: &mut Fabric, end: QueuePair) -> Self {
        let pool = 1 << fabric.rng.u8(4..11);
        let mut side = Self {
            end,
            lifecycle: Lifecycle::default(),
            pacer: Pacer::default(),
            quota: ReceiveQuota::of_pool(pool),
            pool,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            hang_up: None,
            has_hung_up: false,
            crashed: false,
            payload: pattern(
                fabric.rng.u64(..),
                [0, 1, fabric.rng.usize(..80_000)][fabric.rng.usize(..8).min(2)],
            ),
            written: 0,
            next_write: fabric.random_time(4),
            arrived: 0,
            polled: 0,
            chunks: 0,
            unread: 0,
            next_read: Duration::ZERO,
            early_close: fabric.one_in(6).then(|| fabric.random_time(2)),
        };
        side.read(fabric);
        side
    }

    fn is_over(&self) -> bool {
        self.crashed || self.lifecycle.is_dead()
    }

    fn post(&mut self, fabric: &mut Fabric, sent: Sent, bytes: &[u8]) {
        let buffer = fabric.register(self.end.path[0], bytes, Access::empty());
        self.sends.push_back((sent, buffer));
        let (send, data) = (Operation::Send(Trailer::None), Data::Registered(&[buffer]));
        self.end.post(fabric, 0, send, data, SendFlags::SIGNALED);
    }

    fn on_completion(&mut self, fabric: &mut Fabric, completion: Completion) {
        let succeeded = completion.failure.is_none();
        if !succeeded {
            self.lifecycle.on_error(StreamError::Stopped);
        }
        if completion.opcode.is_receive() {
            (self.chunks, self.polled) =
                (self.chunks + 1, self.polled + completion.length as usize);
            match completion.length {
                _ if !succeeded => {}
                0 => self.lifecycle.on_peer_fin(),
                _ => self.unread += usize::from(self.lifecycle.keeps_data()),
            }
            return;
        }
        let (sent, buffer) = self.sends.pop_front().unwrap();
        fabric.release(&[buffer]);
        match (sent, succeeded) {
            (Sent::Beacon, _) => self.lifecycle.on_destroyed(),
            (Sent::Data { .. }, false) => self.lifecycle.on_data_lost(),
            (Sent::Data { marked: true }, true) => self.pacer.on_mark_completed(),
            (Sent::Fin, true) => self.lifecycle.on_fin_delivered(),
            _ => {}
        }
    }

    /// Reads, unless the program is busy, and renews the QP's quota of SRQ receives.
    fn read(&mut self, fabric: &mut Fabric) {
        let host = self.end.path[0];
        if self.next_read <= fabric.now || !self.lifecycle.keeps_data() {
            self.unread = 0;
            self.next_read = if fabric.one_in(20) { fabric.random_time(10) } else { fabric.now };
        }
        fabric.wake(host, (self.unread > 0).then_some(self.next_read));
        self.quota.update(self.unread);
        let room = self.quota.chunks().saturating_sub(self.unread);
        self.end.limit_shared_receives(fabric, self.chunks + room as u64);
        while self.receives.len() < RECEIVES {
            let buffer = fabric.register_zeroed(host, CHUNK);
            self.receives.push_back(buffer);
            self.end.post_receive(fabric, 0, &[buffer]);
        }
    }

    fn write(&mut self, fabric: &mut Fabric) {
        while self.lifecycle.writing() == Poll::Ready(Ok(())) {
            if self.next_write > fabric.now {
                return fabric.wake(self.end.path[0], self.next_write);
            } else if self.written == self.payload.len() {
                return self.lifecycle.shut_down();
            } else if !self.pacer.allows(self.sends.len(), self.pool) {
                return;
            }
            let end = self.payload.len().min(self.written + fabric.rng.usize(1..=CHUNK));
            let (piece, marked) = (self.payload[self.written..end].to_vec(), self.pacer.on_post());
            self.post(fabric, Sent::Data { marked }, &piece);
            self.written = end;
            if fabric.one_in(30) {
                self.next_write = fabric.random_time(5);
            }
        }
    }

    fn hang_up_on(&mut self, fabric: &mut Fabric, peer: &mut Self) {
        if !std::mem::replace(&mut self.has_hung_up, true) {
            peer.hang_up =
                Some(if fabric.rng.bool() { fabric.now } else { fabric.random_time(20) });
            fabric.wake(peer.end.path[0], peer.hang_up);
        }
    }

    /// Checks that an EOF or a successful close is true at the moment when the program sees it.
    fn check_results(&self, peer: &Self) {
        if self.lifecycle.reading() == Poll::Ready(Ok(())) {
            assert_eq!(self.polled, peer.written, "a stream that is cut short ends cleanly");
        }
        if self.lifecycle.closing() == Poll::Ready(Ok(())) {
            assert_eq!(peer.arrived, self.written, "a close succeeds though data is lost");
        }
    }
}

impl Streams {
    fn sides(&mut self, host: usize) -> Option<[&mut Side; 2]> {
        self.sides.get_disjoint_mut([host, host ^ 1]).ok().filter(|[own, _]| !own.is_over())
    }
}

impl Workload for Streams {
    const SPAN: Duration = Duration::from_millis(400);

    fn new(fabric: &mut Fabric) -> Self {
        let config =
            PairConfig { kind: QpType::Rc, hosts: [0, 1], sends: Pacer::QUEUE_DEPTH, shared: true };
        Self {
            sides: QueuePair::connect(fabric, config).map(|end| Side::new(fabric, end)),
            epoch: Instant::now(),
        }
    }

    fn on_completion(&mut self, fabric: &mut Fabric, host: usize, entry: &Cqe) {
        let completion = entry.completion();
        let [own, peer] = self.sides.get_disjoint_mut([host, host ^ 1]).unwrap();
        if completion.opcode.is_receive() {
            let bytes = fabric.release(&[own.receives.pop_front().unwrap()]);
            let chunk = &bytes[..completion.length as usize];
            assert!(
                peer.payload[own.arrived..peer.written].starts_with(chunk),
                "the stream is damaged"
            );
            own.arrived += chunk.len();
        }
    }

    fn progress(&mut self, fabric: &mut Fabric, host: usize) {
        let (epoch, now) = (self.epoch, fabric.now);
        let Some([own, peer]) = self.sides(host) else { return };
        while let Some(completion) = fabric.poll(host).map(|it| it.completion()) {
            own.on_completion(fabric, completion);
        }
        if own.hang_up.take_if(|at| *at <= now).is_some() {
            own.lifecycle.on_peer_hung_up(epoch + now);
        }
        match own.early_close {
            Some(at) if at <= now => own.lifecycle.release(),
            later => fabric.wake(host, later),
        }
        own.read(fabric);
        own.write(fabric);
        while let Some(step) = own.lifecycle.step(epoch + now) {
            match step {
                Step::PostFin => own.post(fabric, Sent::Fin, &[]),
                Step::HangUp => own.hang_up_on(fabric, peer),
                Step::PostBeacon => {
                    own.end.move_to(fabric, State::Error);
                    own.post(fabric, Sent::Beacon, &[]);
                }
            }
        }
        if own.lifecycle.is_dead() {
            own.hang_up_on(fabric, peer);
        }
        own.check_results(peer);
        fabric.wake(host, own.lifecycle.deadline().map(|deadline| deadline - epoch));
    }

    fn restart(&mut self, fabric: &mut Fabric, host: usize) {
        let Some([own, peer]) = self.sides(host) else { return };
        own.crashed = true;
        fabric.kill(host);
        own.hang_up_on(fabric, peer);
    }

    fn finish(self, fabric: &mut Fabric) {
        let orderly = fabric.fault_model.is_fault_free()
            && self.sides.iter().all(|it| it.early_close.is_none());
        for side in self.sides.iter().filter(|side| !side.crashed) {
            assert!(side.lifecycle.is_dead() && side.sends.is_empty(), "a stream never ends");
            let answers = [side.lifecycle.reading(), side.lifecycle.closing()];
            assert!(answers.iter().all(Poll::is_ready), "a program waits for ever");
            let clean = answers.iter().all(|answer| *answer == Poll::Ready(Ok(())));
            assert!(
                !orderly || (clean && side.written == side.payload.len()),
                "{answers:?} with no fault"
            );
            fabric.count(if clean {
                "streams closed cleanly"
            } else {
                "streams ended with an error"
            });
        }
    }
}
