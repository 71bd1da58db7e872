//! Queue pairs of every type, with requests of every kind in both directions.

mod job;
mod model;

use std::time::Duration;

use anyverbs_transport::{Access, Kind, Operation, Packet, SendFlags, Sge, State};
use anyverbs_wire::Grh;

use crate::end::{End, Plan};
use crate::world::{Scenario, World};
use job::{Job, LONGEST_UNRELIABLE, scatter};
use model::Ledger;

pub struct Verbs {
    connections: Vec<Connection>,
    /// A word on each host, for atomics.
    counters: Vec<Sge>,
}

struct Connection {
    plan: Plan,
    ends: [End; 2],
    /// The requests of each end, and the receives for them at the other.
    ledgers: [Ledger; 2],
    programs: [Program; 2],
    /// Something has happened for which its queue pairs may fail.
    doomed: bool,
}

struct Program {
    alive: bool,
    /// The requests that it has yet to post, and when it posts more.
    left: usize,
    next_send: Duration,
    next_receive: Duration,
    /// One of its requests is to be wrong.
    careless: bool,
}

impl Connection {
    fn new(world: &mut World) -> Self {
        let kind = [Kind::Rc, Kind::Rc, Kind::Rc, Kind::XrcSend, Kind::Uc, Kind::Ud];
        let kind = kind[world.rng.usize(..kind.len())];
        let shared = kind == Kind::XrcSend || world.one_in(4);
        let plan = Plan { kind, hosts: world.two_hosts(), sends: world.rng.u32(1..40), shared };
        let programs = [0, 1].map(|side| Program {
            alive: true,
            left: if (kind, side) == (Kind::XrcSend, 1) { 0 } else { world.rng.usize(..40) },
            next_send: world.soon(4),
            next_receive: Duration::ZERO,
            careless: side == 0 && kind.is_reliable() && world.one_in(5),
        });
        let ends = End::pair(world, plan);
        Self { plan, ends, ledgers: Default::default(), programs, doomed: false }
    }

    fn post_sends(&mut self, world: &mut World, side: usize, counter: Sge) {
        let (program, ledger) = (&mut self.programs[side], &mut self.ledgers[side]);
        let end = &mut self.ends[side];
        while program.left > 0 && program.next_send <= world.now {
            let room = self.plan.sends as usize - (ledger.jobs.len() - ledger.completed);
            if room == 0 {
                return;
            }
            let mut job = Job::choose(world, end, &ledger.jobs, counter);
            if program.careless && world.one_in(10) {
                job.spoil(world, end.way[1]);
                program.careless = job.flaw.is_none();
                self.doomed |= job.flaw.is_some();
            }
            program.left -= 1;
            // Only a completion frees entries.
            if program.left == 0 || room == 1 {
                job.flags |= SendFlags::SIGNALED;
            }
            end.post(world, ledger.jobs.len() as u64, job.operation, job.data(), job.flags);
            ledger.jobs.push(job);
            if world.one_in(8) {
                program.next_send = world.soon(5);
            }
        }
        world.wake(end.way[0], (program.left > 0).then_some(program.next_send));
    }

    /// Posts receives for what the other end has posted.
    fn post_receives(&mut self, world: &mut World, side: usize) {
        let (program, ledger) = (&mut self.programs[side], &mut self.ledgers[1 - side]);
        let (end, reliable) = (&mut self.ends[side], self.plan.kind.is_reliable());
        while let Some(job) = ledger.jobs.get(ledger.foreseen) {
            if program.next_receive > world.now {
                return world.wake(end.way[0], program.next_receive);
            }
            let length = match job.operation {
                _ if !reliable => Grh::LEN + LONGEST_UNRELIABLE,
                Operation::Send(_) if job.flaw.is_some() => job.payload.len() - 1,
                Operation::Send(_) => job.payload.len() + world.rng.usize(..2) * 100,
                _ => world.rng.usize(..10),
            };
            if job.trailer().is_some() {
                let list = scatter(world, end.way[0], &vec![0; length], Access::LOCAL_WRITE);
                end.post_receive(world, ledger.foreseen as u64, &list);
                ledger.receives.push_back((ledger.foreseen, list));
            }
            ledger.foreseen += 1;
            if reliable && world.one_in(10) {
                program.next_receive = world.soon(20);
            }
        }
    }

    fn turn(&mut self, world: &mut World, side: usize, counter: Sge) {
        self.audit(world, side);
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
                let resume = world.soon(100);
                world.wake(end.way[0], resume);
            }
            _ => {}
        }
        end.drive(world);
    }
}

impl Verbs {
    /// The living ends on a host.
    fn on(&mut self, host: usize, mut visit: impl FnMut(&mut Connection, usize)) {
        for connection in &mut self.connections {
            let side = connection.plan.hosts.iter().position(|&it| it == host);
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

    fn arrive(&mut self, world: &mut World, [_, to]: [usize; 2], packet: &Packet<'_>) {
        self.on(to, |connection, side| {
            if connection.ends[side].take(world, packet).is_some() {
                connection.audit(world, side);
            }
        });
    }

    fn turn(&mut self, world: &mut World, host: usize) {
        let counters = self.counters.clone();
        self.on(host, |it, side| it.turn(world, side, counters[it.plan.hosts[1 - side]]));
    }

    fn restart(&mut self, world: &mut World, host: usize) {
        self.on(host, |connection, side| {
            connection.audit(world, side);
            (connection.programs[side].alive, connection.doomed) = (false, true);
        });
    }

    fn finish(mut self, world: &mut World) {
        for host in 0..world.hosts {
            self.on(host, |connection, side| connection.close_the_books(world, side));
        }
    }
}
