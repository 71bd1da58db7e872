//! The processes of a run, with the links, the daemon and the memory that they share.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyverbs_device::engine::endpoints::FIRST;
use anyverbs_device::{Cqe, MwType};
use anyverbs_transport::{Access, Completion, Route, Sge};
use anyverbs_wire::{Lkey, Qpn, Rkey};

use super::daemon::{Daemon, Notice};
use super::memory::{Memory, NO_KEY};
use super::observer::{QpEvent, Reporter};
use super::platform::{Clock, slot_of};
use super::polling::{Polling, WaitMode};
use super::process::{Process, Setup};
use super::socket::Socket;
use super::watchdog::Watchdog;
use crate::Report;
use crate::world::{Datagram, Event, World, address};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Actor {
    Daemon,
    Thread(usize),
    Program(usize),
}

pub struct Fabric {
    world: World,
    pub memory: Memory,
    clock: Clock,
    daemon: Daemon,
    /// `None` for one that has died.
    processes: Vec<Option<Process>>,
    programs: Vec<Polling>,
    /// A bit for each host whose endpoint may have been called in the current event.
    called: u32,
    /// The pairs of hosts that use shared memory, in both orders.
    local_pairs: BTreeSet<[usize; 2]>,
    watchdog: Watchdog,
    qp_events: Receiver<(Qpn, QpEvent)>,
    /// The QPs that get an invalid request on purpose, so that a denied access is no bug.
    expect_denial: BTreeSet<Qpn>,
    lacked_receive: BTreeSet<Qpn>,
}

impl Deref for Fabric {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Fabric {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

/// What a workload uses.
impl Fabric {
    pub fn is_alive(&self, host: usize) -> bool {
        self.processes[host].is_some()
    }

    /// Ends a process between two calls, as SIGKILL would.
    pub fn kill(&mut self, host: usize) {
        if self.processes[host].take().is_some() {
            self.daemon.on_death(host);
            self.watchdog.on_peer_gone();
        }
    }

    pub fn route(&self, path @ [from, to]: [usize; 2]) -> Route {
        let local = self.local_pairs.contains(&path);
        Route { source: address(from).into(), dest: address(to).into(), local, ..Route::default() }
    }

    /// Whether the run has no faults, and no socket has overflowed so far.
    pub fn is_lossless(&self) -> bool {
        self.fault_model.is_fault_free() && !self.watchdog.has_overflows()
    }

    /// Registers a buffer with these contents. A process that has died gives it no key.
    pub fn register(&mut self, host: usize, bytes: &[u8], rights: Access) -> Sge {
        let (sge, region) = self.memory.allocate(host, bytes);
        let key = self.process(host).map_or(NO_KEY, |process| {
            let pd = process.objects().pd;
            process.call(FIRST, |it| it.register(pd, region, sge.address, rights))
        });
        Sge { key: Lkey(key), ..sge }
    }

    /// Registers a zeroed buffer that a receive, a READ or an atomic may store into.
    pub fn register_zeroed(&mut self, host: usize, length: usize) -> Sge {
        self.register(host, &vec![0; length], Access::LOCAL_WRITE)
    }

    /// Deregisters buffers, and returns their contents.
    pub fn release(&mut self, list: &[Sge]) -> Vec<u8> {
        let mut contents = Vec::new();
        for &sge in list {
            let (host, bytes) = self.memory.release(sge);
            contents.extend_from_slice(&bytes);
            if let Some(process) = self.process(host) {
                process.endpoints().change_key(sge.key.0, |it| it.remove_key(sge.key.0)).unwrap();
            }
        }
        contents
    }

    /// A memory window that a SEND may invalidate.
    pub fn create_window(&mut self, host: usize) -> Rkey {
        Rkey(self.process(host).map_or(NO_KEY, |process| {
            let pd = process.objects().pd;
            process.call(FIRST, |it| it.create_window(pd, MwType::Type2))
        }))
    }

    pub fn expect_denial(&mut self, qp: Qpn) {
        self.expect_denial.insert(qp);
    }

    /// Whether a message has ever found a QP without a receive.
    pub fn has_lacked_receive(&self, qp: Qpn) -> bool {
        self.lacked_receive.contains(&qp)
    }

    /// Polls a program's CQs, as often as its wait mode asks.
    pub fn poll(&mut self, host: usize) -> Option<Cqe> {
        let tries = self.programs[host].take_tries();
        let process = self.process(host)?;
        let entry = (0..tries).find_map(|_| process.poll_cqs());
        // The poll's own pass may have stored what the completion reports.
        entry.inspect(|_| self.memory.check_sentinels(host))
    }

    pub(super) fn process(&mut self, host: usize) -> Option<&mut Process> {
        self.called |= 1 << host;
        self.processes[host].as_mut()
    }

    pub(super) fn inspect(&self, host: usize) -> Option<&Process> {
        self.processes[host].as_ref()
    }
}

/// What the loop uses.
impl Fabric {
    pub(super) fn new(mut world: World, may_stop_polling: bool, max_cqs: usize) -> Self {
        let (hosts, mut local_pairs) = (world.hosts, BTreeSet::new());
        let share_of_local = world.rng.choice([0.0, 0.0, 0.5, 1.0]).unwrap();
        for [a, b] in (0..hosts).flat_map(|a| (0..a).map(move |b| [a, b])) {
            if world.rng.f64() < share_of_local {
                local_pairs.extend([[a, b], [b, a]]);
            }
        }
        world.trace(format_args!("on shared memory: {local_pairs:?}"));
        let (clock, daemon, (reports, qp_events)) =
            (Clock::default(), Daemon::new(hosts), mpsc::channel());
        let capacity = Socket::choose_capacity(&mut world);
        let start = |host| {
            let setup = Setup {
                host,
                clock: clock.clone(),
                cqs: world.rng.usize(1..=max_cqs),
                reporter: Reporter(reports.clone()),
                socket: Socket::new(&mut world, host, capacity),
                is_on_network: (0..hosts)
                    .any(|it| it != host && !local_pairs.contains(&[host, it])),
                cores: 2..5,
                adjust: Box::new(|parts| parts),
                hooks: Default::default(),
            };
            Some(Process::new(&mut world, &daemon, setup))
        };
        Self {
            processes: (0..hosts).map(start).collect(),
            programs: (0..hosts).map(|_| Polling::new(may_stop_polling)).collect(),
            memory: Memory::new(hosts),
            world,
            clock,
            daemon,
            called: 0,
            local_pairs,
            watchdog: Watchdog::default(),
            qp_events,
            expect_denial: BTreeSet::new(),
            lacked_receive: BTreeSet::new(),
        }
    }

    /// Wakes those whom the last event has woken, and says who runs next, and when.
    pub(super) fn next_actor(&mut self) -> Option<(Duration, Actor)> {
        let Self { world, daemon, processes, programs, .. } = self;
        let mut next = daemon.deadline(world).map(|due| (due, Actor::Daemon));
        for (host, (process, program)) in processes.iter_mut().zip(programs).enumerate() {
            let Some(process) = process else { continue };
            if process.take_event() {
                program.poll_by(world.now + world.scheduling_delay());
            }
            let turn = process.next_turn(world, daemon).map(|due| (due, Actor::Thread(host)));
            let poll = program.next_poll().map(|due| (due, Actor::Program(host)));
            next = [next, turn, poll].into_iter().flatten().min();
        }
        next
    }

    /// Moves the clock to the next event. Returns `None` if everyone sleeps for ever.
    pub(super) fn next_event(&mut self, deadline: Option<Duration>) -> Option<Event> {
        let event = self.world.advance(deadline);
        self.clock.set(self.now);
        let until = if event.is_some() { self.now } else { self.now + Duration::from_secs(3600) };
        self.watchdog.check(&mut self.world, until, &self.processes, self.daemon.stats_page());
        event
    }

    pub(super) fn deliver(&mut self, datagram: Datagram) {
        let [from, to] = datagram.path;
        let Some(process) = &self.processes[to] else { return };
        if !process.socket().deliver(self.world.now, datagram) {
            let is_overrun = self.fault_model.is_fault_free()
                && process.socket().has_only_paced_packets_of(from);
            assert!(!is_overrun, "the UC and UD packets of host {from} alone overrun a socket");
            self.world.trace(format_args!("a full socket drops a packet"));
            self.world.count("packets lost to full sockets");
            self.watchdog.on_overflow();
        }
    }

    pub(super) fn run_daemon(&mut self) {
        self.daemon.serve(&mut self.world);
        let is_loss = |it: &Notice| !matches!(it, Notice::Linked(.., Ok(_)));
        if (0..self.hosts).any(|host| self.daemon.notices(host).iter().any(is_loss)) {
            self.watchdog.on_peer_gone();
        }
    }

    pub(super) fn run_thread(&mut self, host: usize) {
        if self.daemon.stats_page().ready_set(slot_of(host).index()).load(Relaxed) != 0 {
            self.world.count("rings that rejoin the active set");
        }
        self.called |= 1 << host;
        self.processes[host].as_mut().unwrap().take_turn(&mut self.world, &mut self.daemon);
    }

    /// Prepares a step of a program. Returns false if the program cannot run.
    pub(super) fn begin_step(&mut self, host: usize) -> bool {
        let Some(process) = &mut self.processes[host] else { return false };
        if let Some(end) = self.world.fault_model.pause(self.world.now, host) {
            self.programs[host].postpone(end);
            return false;
        }
        self.called |= 1 << host;
        let mode = self.programs[host].begin_step(&mut self.world);
        self.world.trace(format_args!("program {host}: {mode:?}"));
        if mode == WaitMode::Events {
            process.cqs().into_iter().for_each(|cq| process.endpoints().arm_cq(cq, false).unwrap());
        }
        true
    }

    /// Sends what the event's calls have sent, and returns their completions, each with its host.
    pub(super) fn finish_event(&mut self) -> Vec<(usize, Cqe)> {
        let (called, mut completions) = (std::mem::take(&mut self.called), Vec::new());
        for host in (0..self.hosts).filter(|host| called >> host & 1 != 0) {
            let Some(process) = &mut self.processes[host] else { continue };
            process.socket().transmit(&mut self.world);
            self.memory.check_sentinels(host);
            for entry in process.take_fresh_completions() {
                let (number, Completion { id, opcode, failure, .. }) =
                    (entry.number(), entry.completion());
                self.world
                    .trace(format_args!("QP {number} completes {id}: {opcode:?} {failure:?}"));
                self.world.record((number.get(), id, failure.is_some()));
                completions.push((host, entry));
            }
        }
        for (number, event) in self.qp_events.try_iter() {
            match event {
                QpEvent::Failed(failure, attributes) => {
                    self.watchdog.on_failure(self.world.now, number, failure, &attributes);
                }
                QpEvent::Denied(violation) => assert!(
                    self.expect_denial.contains(&number),
                    "QP {number} reaches for what was not granted: {}",
                    violation.in_process(None)
                ),
                QpEvent::NoReceive => drop(self.lacked_receive.insert(number)),
            }
        }
        completions
    }

    /// Lets the programs that had stopped polling finish their work. Returns false if there are none.
    pub(super) fn resume_stopped_programs(&mut self) -> bool {
        let mut has_resumed = false;
        for program in &mut self.programs {
            if program.resume() {
                self.world.count("programs that stop polling");
                program.poll_by(self.world.now);
                has_resumed = true;
            }
        }
        has_resumed
    }

    pub(super) fn into_report(self) -> Report {
        self.memory.check_unused();
        self.world.into_report()
    }
}
