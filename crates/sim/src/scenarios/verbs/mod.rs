//! Queue pairs of every type, with requests of every kind in both directions.

mod atomics;
mod job;
mod model;

use std::time::Duration;

use anyverbs_device::Cqe;
use anyverbs_transport::{Access, Operation, QpType, SendFlags, State};
use anyverbs_wire::Grh;
use fastrand::Rng;

use crate::fabric::{Fabric, PairConfig, QueuePair, Workload};
use atomics::Counter;
use job::{Job, MAX_UC_MESSAGE, scatter};
use model::Direction;

pub struct Verbs {
    connections: Vec<Connection>,
    /// One for each host.
    counters: Vec<Counter>,
}

struct Connection {
    config: PairConfig,
    ends: [QueuePair; 2],
    /// The requests of each end, and the receives for them at the other.
    directions: [Direction; 2],
    programs: [Program; 2],
    /// Something has happened for which its queue pairs may fail.
    may_fail: bool,
    is_bulk: bool,
}

struct Program {
    /// The requests that the program has yet to post, and when it posts more.
    left: usize,
    next_send: Duration,
    next_receive: Duration,
    /// The send queue entries that no polled completion has freed yet.
    unpolled: u32,
    /// One of the program's requests is to be invalid.
    posts_invalid_request: bool,
}

/// What the seed chooses for several connections together.
#[derive(Clone, Copy)]
struct Load {
    /// Each program posts fewer requests than this.
    requests: usize,
    /// Every message is as long as it may be, so that a few fill a ring.
    is_bulk: bool,
    /// If these are `None`, each connection has its own.
    kind: Option<QpType>,
    start: Option<Duration>,
}

fn choose_kind(fabric: &mut Fabric) -> QpType {
    let kinds = [QpType::Rc, QpType::Rc, QpType::Rc, QpType::XrcSend, QpType::Uc, QpType::Ud];
    fabric.rng.choice(kinds).unwrap()
}

impl Connection {
    fn new(fabric: &mut Fabric, hosts: [usize; 2], load: Load) -> Self {
        let Load { requests, is_bulk, kind, start } = load;
        let kind = kind.unwrap_or_else(|| choose_kind(fabric));
        let shared = kind == QpType::XrcSend || fabric.one_in(4);
        let config = PairConfig { kind, hosts, sends: fabric.rng.u32(1..40), shared };
        let programs = [0, 1].map(|side| Program {
            unpolled: 0,
            left: if (kind, side) == (QpType::XrcSend, 1) {
                0
            } else {
                fabric.rng.usize(..requests)
            },
            next_send: start.unwrap_or_else(|| fabric.random_time(4)),
            next_receive: Duration::ZERO,
            posts_invalid_request: side == 0 && kind.is_reliable() && fabric.one_in(5),
        });
        let ends = QueuePair::connect(fabric, config);
        Self { config, ends, directions: Default::default(), programs, may_fail: false, is_bulk }
    }

    fn post_sends(&mut self, fabric: &mut Fabric, side: usize, counter: &mut Counter) {
        let (program, direction) = (&mut self.programs[side], &mut self.directions[side]);
        let end = &self.ends[side];
        while program.left > 0 && program.next_send <= fabric.now {
            let room = self.config.sends - program.unpolled;
            if room == 0 {
                return;
            }
            let mut job = Job::choose(fabric, end, &direction.jobs, counter, self.is_bulk);
            if program.posts_invalid_request && fabric.one_in(10) {
                job.make_invalid(fabric, end);
                program.posts_invalid_request = job.expected_error.is_none();
                self.may_fail |= job.expected_error.is_some();
            }
            (program.left, program.unpolled) = (program.left - 1, program.unpolled + 1);
            // Only a completion frees send queue entries.
            if program.left == 0 || room == 1 {
                job.flags |= SendFlags::SIGNALED;
            }
            end.post(fabric, direction.jobs.len() as u64, job.operation, job.data(), job.flags);
            direction.jobs.push(job);
            if fabric.one_in(8) {
                program.next_send = fabric.random_time(5);
            }
        }
        fabric.wake(end.path[0], (program.left > 0).then_some(program.next_send));
    }

    /// Posts receives for what the other end has posted.
    fn post_receives(&mut self, fabric: &mut Fabric, side: usize) {
        let (program, direction) = (&mut self.programs[side], &mut self.directions[1 - side]);
        let (end, reliable) = (&self.ends[side], self.config.kind.is_reliable());
        while let Some(job) = direction.jobs.get(direction.receive_cursor) {
            if program.next_receive > fabric.now {
                return fabric.wake(end.path[0], program.next_receive);
            }
            let length = match job.operation {
                _ if !reliable => Grh::LEN + MAX_UC_MESSAGE,
                Operation::Send(_) if job.expected_error.is_some() => job.payload.len() - 1,
                Operation::Send(_) => job.payload.len() + fabric.rng.usize(..2) * 100,
                _ => fabric.rng.usize(..10),
            };
            if job.trailer().is_some() {
                let list = scatter(fabric, end.path[0], &vec![0; length], Access::LOCAL_WRITE);
                end.post_receive(fabric, direction.receive_cursor as u64, &list);
                direction.receives.push_back((direction.receive_cursor, list));
            }
            direction.receive_cursor += 1;
            if reliable && fabric.one_in(10) {
                program.next_receive = fabric.random_time(20);
            }
        }
    }

    fn progress(&mut self, fabric: &mut Fabric, side: usize, counter: &mut Counter) {
        let left = self.programs[side].left;
        self.post_sends(fabric, side, counter);
        // The peer's program knows what is coming, so no datagram goes without a receive.
        for side in [0, 1] {
            if fabric.is_alive(self.config.hosts[side]) {
                self.post_receives(fabric, side);
            }
        }
        let (end, has_posted) = (&self.ends[side], self.programs[side].left < left);
        let (state, is_draining) = end.inspect(fabric, |it| (it.state(), it.is_draining()));
        match state {
            State::Sqd if !is_draining => end.move_to(fabric, State::Rts),
            State::Rts if has_posted && fabric.one_in(20) => end.move_to(fabric, State::Sqd),
            _ => {}
        }
    }
}

/// The connections that have an end on `host`, each with that end's side.
fn ends_on(
    connections: &mut [Connection],
    host: usize,
) -> impl Iterator<Item = (&mut Connection, usize)> {
    connections.iter_mut().filter_map(move |connection| {
        let side = connection.config.hosts.iter().position(|&it| it == host)?;
        Some((connection, side))
    })
}

fn end_of<'a>(
    connections: &'a mut [Connection],
    host: usize,
    entry: &Cqe,
) -> (&'a mut Connection, usize) {
    let mut ends = ends_on(connections, host);
    ends.find(|(it, side)| it.ends[*side].number == entry.number()).expect("a completion of no QP")
}

impl Workload for Verbs {
    const SPAN: Duration = Duration::from_millis(400);
    const MAY_STOP_POLLING: bool = true;
    const MAX_CQS: usize = 4;

    fn hosts(rng: &mut Rng) -> usize {
        if rng.u8(..6) == 0 { rng.usize(5..=7) } else { rng.usize(2..=4) }
    }

    fn new(fabric: &mut Fabric) -> Self {
        let (hosts, mut connections) = (fabric.hosts, Vec::new());
        let load = Load { requests: 40, is_bulk: false, kind: None, start: None };
        if fabric.one_in(8) {
            // Many QPs send to one process at once, and contend for its socket or its rings.
            let kind = (!fabric.one_in(4)).then(|| choose_kind(fabric));
            let load = Load { requests: 12, kind, start: Some(fabric.random_time(4)), ..load };
            for _ in 0..fabric.rng.u8(10..40) {
                let sender = fabric.rng.usize(1..hosts);
                connections.push(Connection::new(fabric, [sender, 0], load));
            }
        } else if fabric.one_in(10) {
            let load =
                Load { requests: 12, is_bulk: true, start: Some(fabric.random_time(4)), ..load };
            // The network has its share of long messages anyway, and takes far longer over them.
            let count = if fabric.route([1, 0]).local { 8 } else { 2 };
            connections.extend((0..count).map(|_| Connection::new(fabric, [1, 0], load)));
        } else if hosts > 4 {
            // One process has more peers than it polls while they are quiet.
            for peer in 1..hosts {
                let path = if fabric.rng.bool() { [0, peer] } else { [peer, 0] };
                connections.push(Connection::new(fabric, path, Load { requests: 20, ..load }));
            }
        } else {
            for _ in 0..fabric.rng.u8(1..5) {
                let path = fabric.two_hosts();
                connections.push(Connection::new(fabric, path, load));
            }
        }
        Self { connections, counters: (0..hosts).map(|_| Counter::default()).collect() }
    }

    fn on_completion(&mut self, fabric: &mut Fabric, host: usize, entry: &Cqe) {
        let (connection, side) = end_of(&mut self.connections, host, entry);
        let counter = &mut self.counters[connection.config.hosts[1 - side]];
        connection.check_completion(fabric, side, entry.completion(), counter);
    }

    fn progress(&mut self, fabric: &mut Fabric, host: usize) {
        while let Some(entry) = fabric.poll(host) {
            let (connection, side) = end_of(&mut self.connections, host, &entry);
            connection.programs[side].unpolled -= entry.completion().frees;
        }
        for (connection, side) in ends_on(&mut self.connections, host) {
            let counter = &mut self.counters[connection.config.hosts[1 - side]];
            connection.progress(fabric, side, counter);
        }
    }

    fn restart(&mut self, fabric: &mut Fabric, host: usize) {
        fabric.kill(host);
        ends_on(&mut self.connections, host).for_each(|(connection, _)| connection.may_fail = true);
    }

    fn finish(mut self, fabric: &mut Fabric) {
        for host in (0..fabric.hosts).filter(|&host| fabric.is_alive(host)) {
            ends_on(&mut self.connections, host)
                .for_each(|(it, side)| it.check_final_state(fabric, side));
        }
    }
}
