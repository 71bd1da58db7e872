//! Queue pairs of every type, with requests of every kind in both directions.

mod job;
mod model;

use std::time::Duration;

use anyverbs_transport::{Access, Operation, Packet, QpType, SendFlags, Sge, State};
use anyverbs_wire::Grh;

use crate::endpoint::{Endpoint, PairConfig};
use crate::world::{Scenario, World};
use job::{Job, MAX_UC_MESSAGE, scatter};
use model::Direction;

pub struct Verbs {
    connections: Vec<Connection>,
    /// A word on each host, for atomics.
    counters: Vec<Sge>,
}

struct Connection {
    config: PairConfig,
    ends: [Endpoint; 2],
    /// The requests of each end, and the receives for them at the other.
    directions: [Direction; 2],
    programs: [Program; 2],
    /// Something has happened for which its queue pairs may fail.
    may_fail: bool,
}

struct Program {
    alive: bool,
    /// The requests that the program has yet to post, and when it posts more.
    left: usize,
    next_send: Duration,
    next_receive: Duration,
    /// One of the program's requests is to be invalid.
    posts_invalid_request: bool,
}

impl Connection {
    fn new(world: &mut World) -> Self {
        let kind = [QpType::Rc, QpType::Rc, QpType::Rc, QpType::XrcSend, QpType::Uc, QpType::Ud];
        let kind = kind[world.rng.usize(..kind.len())];
        let shared = kind == QpType::XrcSend || world.one_in(4);
        let config =
            PairConfig { kind, hosts: world.two_hosts(), sends: world.rng.u32(1..40), shared };
        let programs = [0, 1].map(|side| Program {
            alive: true,
            left: if (kind, side) == (QpType::XrcSend, 1) { 0 } else { world.rng.usize(..40) },
            next_send: world.random_time(4),
            next_receive: Duration::ZERO,
            posts_invalid_request: side == 0 && kind.is_reliable() && world.one_in(5),
        });
        let ends = Endpoint::pair(world, config);
        Self { config, ends, directions: Default::default(), programs, may_fail: false }
    }

    fn post_sends(&mut self, world: &mut World, side: usize, counter: Sge) {
        let (program, direction) = (&mut self.programs[side], &mut self.directions[side]);
        let end = &mut self.ends[side];
        while program.left > 0 && program.next_send <= world.now {
            let room = self.config.sends as usize - (direction.jobs.len() - direction.completed);
            if room == 0 {
                return;
            }
            let mut job = Job::choose(world, end, &direction.jobs, counter);
            if program.posts_invalid_request && world.one_in(10) {
                job.make_invalid(world, end.path[1]);
                program.posts_invalid_request = job.expected_error.is_none();
                self.may_fail |= job.expected_error.is_some();
            }
            program.left -= 1;
            // Only a completion frees send queue entries.
            if program.left == 0 || room == 1 {
                job.flags |= SendFlags::SIGNALED;
            }
            end.post(world, direction.jobs.len() as u64, job.operation, job.data(), job.flags);
            direction.jobs.push(job);
            if world.one_in(8) {
                program.next_send = world.random_time(5);
            }
        }
        world.wake(end.path[0], (program.left > 0).then_some(program.next_send));
    }

    /// Posts receives for what the other end has posted.
    fn post_receives(&mut self, world: &mut World, side: usize) {
        let (program, direction) = (&mut self.programs[side], &mut self.directions[1 - side]);
        let (end, reliable) = (&mut self.ends[side], self.config.kind.is_reliable());
        while let Some(job) = direction.jobs.get(direction.receive_cursor) {
            if program.next_receive > world.now {
                return world.wake(end.path[0], program.next_receive);
            }
            let length = match job.operation {
                _ if !reliable => Grh::LEN + MAX_UC_MESSAGE,
                Operation::Send(_) if job.expected_error.is_some() => job.payload.len() - 1,
                Operation::Send(_) => job.payload.len() + world.rng.usize(..2) * 100,
                _ => world.rng.usize(..10),
            };
            if job.trailer().is_some() {
                let list = scatter(world, end.path[0], &vec![0; length], Access::LOCAL_WRITE);
                end.post_receive(world, direction.receive_cursor as u64, &list);
                direction.receives.push_back((direction.receive_cursor, list));
            }
            direction.receive_cursor += 1;
            if reliable && world.one_in(10) {
                program.next_receive = world.random_time(20);
            }
        }
    }

    fn progress(&mut self, world: &mut World, side: usize, counter: Sge) {
        self.check_completions(world, side);
        self.post_sends(world, side, counter);
        // The peer's program knows what is coming, so no datagram goes without a receive.
        for side in [0, 1] {
            if self.programs[side].alive {
                self.post_receives(world, side);
            }
        }
        let end = &mut self.ends[side];
        match end.qp.state() {
            State::Sqd if !end.qp.is_draining() => end.move_to(world, State::Rts),
            State::Rts if self.programs[side].left > 0 && world.one_in(50) => {
                end.move_to(world, State::Sqd);
                let resume = world.random_time(100);
                world.wake(end.path[0], resume);
            }
            _ => {}
        }
        end.drive(world);
    }
}

impl Verbs {
    /// Visits each endpoint on `host` whose program is still alive.
    fn for_each_endpoint(&mut self, host: usize, mut visit: impl FnMut(&mut Connection, usize)) {
        for connection in &mut self.connections {
            let side = connection.config.hosts.iter().position(|&it| it == host);
            if let Some(side) = side.filter(|&side| connection.programs[side].alive) {
                visit(connection, side);
            }
        }
    }
}

impl Scenario for Verbs {
    const SPAN: Duration = Duration::from_millis(400);

    fn new(world: &mut World) -> Self {
        let counter = |host| world.memory.register(host, &[0; 8], Access::REMOTE_ATOMIC);
        let counters = (0..world.hosts).map(counter).collect();
        let connections = (0..world.rng.u8(1..5)).map(|_| Connection::new(world)).collect();
        Self { connections, counters }
    }

    fn on_packet(&mut self, world: &mut World, [_, to]: [usize; 2], packet: &Packet<'_>) {
        self.for_each_endpoint(to, |connection, side| {
            if connection.ends[side].take(world, packet).is_some() {
                connection.check_completions(world, side);
            }
        });
    }

    fn progress(&mut self, world: &mut World, host: usize) {
        let counters = self.counters.clone();
        self.for_each_endpoint(host, |it, side| {
            it.progress(world, side, counters[it.config.hosts[1 - side]])
        });
    }

    fn restart(&mut self, world: &mut World, host: usize) {
        self.for_each_endpoint(host, |connection, side| {
            connection.check_completions(world, side);
            (connection.programs[side].alive, connection.may_fail) = (false, true);
        });
    }

    fn finish(mut self, world: &mut World) {
        for host in 0..world.hosts {
            self.for_each_endpoint(host, |connection, side| {
                connection.check_final_state(world, side)
            });
        }
    }
}
