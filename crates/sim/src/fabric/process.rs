//! One process: the shell around its endpoints. Its progress thread takes a turn only when their
//! driving contract says so, so a wake-up that the engine forgets never comes.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{Counters, NetAddress};
use anyverbs_device::engine::endpoint::thread::NextStep;
use anyverbs_device::engine::endpoint::{Endpoint, EndpointParts};
use anyverbs_device::engine::endpoints::all::AllEndpoints;
use anyverbs_device::engine::endpoints::polling::AfterPoll;
use anyverbs_device::engine::endpoints::thread::Turns;
use anyverbs_device::engine::endpoints::{self, Endpoints, FIRST, Process as _, Target};
use anyverbs_device::engine::event::Snapshot;
use anyverbs_device::engine::links::peer::ChannelEnd;
use anyverbs_device::engine::platform::{NetworkPort, Waker};
use anyverbs_device::{CqId, CqSpec, Cqe, Error, Limits, Owner};
use anyverbs_sys::channel::{self, End};
use anyverbs_transport::PdId;
use anyverbs_wire::Mtu;

use super::daemon::{Daemon, Notice, open_channel};
use super::observer::Reporter;
use super::platform::{Clock, Kernel, Signal, slot_of};
use super::socket::{Socket, SocketHandle};
use crate::world::{World, address};

/// What the progress thread does until its next turn.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    Running,
    Asleep {
        network: bool,
    },
    /// It has been woken, and waits for a core.
    Woken,
}

/// The objects that all of a process's QPs share.
#[derive(Clone, Copy)]
pub struct Objects {
    pub owner: Owner,
    pub pd: PdId,
}

pub struct Process {
    host: usize,
    endpoints: Endpoints,
    turns: Turns,
    objects: Objects,
    /// Each with how many of its entries the model has been given.
    cqs: Vec<(CqId, usize)>,
    socket: Arc<Mutex<Socket>>,
    doorbell: Signal,
    /// The completion channel and the asynchronous events, on which the program sleeps.
    events: Signal,
    thread: Thread,
    next_turn: Option<Duration>,
    /// The completions that the model has yet to see.
    fresh: Vec<Cqe>,
}

/// What a process starts with.
pub struct Setup {
    pub host: usize,
    pub clock: Clock,
    pub reporter: Reporter,
    pub socket: Socket,
    pub is_on_network: bool,
    pub cqs: usize,
    /// The seed chooses its number of cores from these.
    pub cores: Range<usize>,
    pub adjust: Adjust,
    pub hooks: Hooks,
}

/// Each is set when the engine makes the call of that name to its shell.
#[derive(Clone, Default)]
pub struct Hooks {
    pub after_events: Signal,
    pub after_error_completion: Signal,
    pub on_panic: Signal,
}

/// Changes what each endpoint is made of.
pub type Adjust = Box<dyn Fn(EndpointParts) -> EndpointParts + Send + Sync>;

/// What each of a process's endpoints is made of.
struct Parts {
    kernel: Arc<Kernel>,
    reporter: Reporter,
    stats_page: Arc<StatsPage>,
    socket: Arc<Mutex<Socket>>,
    addresses: Vec<NetAddress>,
    doorbell: Signal,
    cores: usize,
    adjust: Adjust,
    hooks: Hooks,
}

impl endpoints::Process for Parts {
    fn max_endpoints(&self) -> usize {
        if self.addresses.is_empty() { self.cores } else { 1 }
    }

    fn parts(&self, index: u8) -> io::Result<EndpointParts> {
        let network = Box::new(SocketHandle::new(self.socket.clone(), self.kernel.clock.clone()));
        Ok((self.adjust)(EndpointParts {
            platform: self.kernel.clone(),
            observer: Box::new(Reporter(self.reporter.0.clone())),
            counters: Counters::new(self.stats_page.clone(), slot_of(self.kernel.host), index),
            loopback: open_channel(&channel::create()?, End::Both, &self.doorbell),
            port: NetworkPort { network, addresses: self.addresses.clone() },
            reachability: None,
            tap: None,
            limits: Limits::default(),
            policies: Default::default(),
            mtu: Mtu::B4096,
            failing_requests: Vec::new(),
        }))
    }

    fn channel(&self) -> io::Result<[ChannelEnd; 2]> {
        let file = channel::create()?;
        Ok([End::First, End::Second].map(|end| open_channel(&file, end, &self.doorbell)))
    }

    fn wake_thread(&self) {
        self.doorbell.wake();
    }

    fn after_events(&self) {
        self.hooks.after_events.wake();
    }

    fn after_error_completion(&self) {
        self.hooks.after_error_completion.wake();
    }

    /// The panic goes on, and fails the run.
    fn on_panic(&self) {
        self.hooks.on_panic.wake();
    }
}

impl Process {
    pub fn new(world: &mut World, daemon: &Daemon, setup: Setup) -> Self {
        let Setup { host, clock, reporter, socket, is_on_network, cqs, cores, adjust, hooks } =
            setup;
        let (socket, events) = (Arc::new(Mutex::new(socket)), Signal::default());
        let address = NetAddress { ip: address(host), interface: 0 };
        let cpu = world.rng.u32(..2);
        let parts = Parts {
            kernel: Arc::new(Kernel { host, clock, cpu, daemon: daemon.connect() }),
            reporter,
            stats_page: daemon.stats_page().clone(),
            socket: socket.clone(),
            addresses: Vec::from_iter(is_on_network.then_some(address)),
            doorbell: daemon.doorbell(host),
            cores: world.rng.usize(cores),
            adjust,
            hooks,
        };
        let first = parts.parts(FIRST).unwrap();
        let endpoints = Endpoints::new(first, Box::new(parts), world.rng.u64(..));
        let made = endpoints.call(FIRST, |endpoint| {
            let context = endpoint.open_context(0, Arc::new(events.clone()))?;
            let (owner, pd) = (Owner { context, token: 0 }, endpoint.alloc_pd(context)?);
            let channel = Some(Arc::new(events.clone()) as _);
            let spec =
                CqSpec { owner, entries: 2000, channel, timestamps: false, ignore_overrun: false };
            let cqs = (0..cqs).map(|_| (endpoint.create_cq(spec.clone()).unwrap().0, 0));
            Ok((Objects { owner, pd }, cqs.collect()))
        });
        let (objects, cqs) = made.unwrap();
        Self {
            host,
            endpoints,
            turns: Turns::default(),
            objects,
            cqs,
            socket,
            doorbell: daemon.doorbell(host),
            events,
            thread: Thread::Running,
            next_turn: Some(world.scheduling_delay()),
            fresh: Vec::new(),
        }
    }

    pub fn objects(&self) -> Objects {
        self.objects
    }

    pub fn cqs(&self) -> Vec<CqId> {
        self.cqs.iter().map(|&(id, _)| id).collect()
    }

    pub fn endpoints(&self) -> &Endpoints {
        &self.endpoints
    }

    /// Shows `read` each endpoint. Unlike a call, this leaves their messages and deferred work alone.
    pub fn inspect(&self, mut read: impl FnMut(Snapshot<'_>)) {
        self.endpoints.locks().for_each(|lock| read(lock.lock().unwrap().snapshot()));
    }

    pub fn socket(&self) -> MutexGuard<'_, Socket> {
        self.socket.lock().unwrap()
    }

    /// Whether an event has come for the program since the last call.
    pub fn take_event(&self) -> bool {
        self.events.take()
    }

    /// Calls a verb that must succeed.
    pub fn call<T>(
        &self,
        target: impl Target,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> T {
        self.endpoints.call_on_data_path(target, call).unwrap()
    }

    pub fn call_all<T>(&self, call: impl FnOnce(&mut AllEndpoints<'_>) -> Result<T, Error>) -> T {
        self.endpoints.call_all(call).unwrap()
    }

    /// Polls the CQs in turn, until one has a completion.
    pub fn poll_cqs(&mut self) -> Option<Cqe> {
        self.cqs.rotate_left(1);
        self.cqs.iter_mut().find_map(|(cq, seen)| {
            let mut polled = None;
            let next = self.endpoints.poll_cq(*cq, 1, |_, it| polled = Some(*it)).unwrap().next;
            // No time passes within a call, so a spin gets one pass, and goes on after a later poll.
            if next == AfterPoll::SpinForReply {
                self.endpoints.spin_for_reply(*cq);
            }
            match seen {
                0 => self.fresh.extend(polled),
                _ => *seen -= 1,
            }
            polled
        })
    }

    /// The completions since the last call, whether or not the program has polled them.
    pub fn take_fresh_completions(&mut self) -> Vec<Cqe> {
        for endpoint in self.endpoints.locks().map(|lock| lock.lock().unwrap()) {
            for (id, seen) in &mut self.cqs {
                if let Some(cq) = endpoint.snapshot().resources.cqs().table().find(*id) {
                    self.fresh.extend(cq.entries().iter().skip(*seen));
                    *seen = cq.entries().len();
                }
            }
        }
        std::mem::take(&mut self.fresh)
    }

    /// When the progress thread takes its next turn, unless something wakes it sooner.
    pub fn next_turn(&mut self, world: &mut World, daemon: &mut Daemon) -> Option<Duration> {
        if let Thread::Asleep { network } = self.thread
            && (self.doorbell.is_set()
                || !daemon.notices(self.host).is_empty()
                || (network && self.socket().unread_since().is_some()))
        {
            let woken = world.now + world.scheduling_delay();
            (self.thread, self.next_turn) =
                (Thread::Woken, Some(self.next_turn.map_or(woken, |it| it.min(woken))));
        }
        self.next_turn
    }

    pub fn take_turn(&mut self, world: &mut World, daemon: &mut Daemon) {
        if let Some(end) = world.fault_model.pause(world.now, self.host) {
            self.next_turn = Some(end);
            return;
        }
        let mut rung = false;
        // While one endpoint keeps the thread awake, the doorbell may ring for another.
        if self.thread != Thread::Running || self.endpoints.are_several() {
            rung = self.doorbell.take();
            while let Some(notice) = daemon.notices(self.host).pop_front() {
                rung = true;
                match notice {
                    Notice::Linked(own, peer, end) => self.call(own, |it| {
                        it.on_linked(peer, end.map(|it| *it));
                        Ok(())
                    }),
                    Notice::Gone(peer) => {
                        self.endpoints.tell_all(|it| it.on_gone(slot_of(peer))).unwrap()
                    }
                }
            }
        }
        let step = self.endpoints.thread_turn(&mut self.turns, rung).unwrap();
        world.trace(format_args!("thread {}, rung {rung}: {step:?}", self.host));
        let (thread, timeout) = match step {
            NextStep::Again => (Thread::Running, Some(Duration::ZERO)),
            NextStep::Sleep { timeout, network } => (Thread::Asleep { network }, timeout),
        };
        (self.thread, self.next_turn) =
            (thread, timeout.map(|it| world.now + it + world.scheduling_delay()));
    }
}
