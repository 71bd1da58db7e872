//! One process: the shell around an endpoint. Its progress thread takes a turn only when the endpoint's
//! driving contract says so, so a wake-up that the engine forgets never comes.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyverbs_control::{Counters, NetAddress};
use anyverbs_device::engine::endpoint::thread::NextStep;
use anyverbs_device::engine::endpoint::{Endpoint, EndpointParts};
use anyverbs_device::engine::event::Snapshot;
use anyverbs_device::engine::platform::{NetworkPort, Waker};
use anyverbs_device::{CqId, CqSpec, Cqe, Limits, Owner};
use anyverbs_sys::channel;
use anyverbs_transport::PdId;
use anyverbs_wire::Mtu;

use super::daemon::{Daemon, Notice};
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
    pub cq: CqId,
}

pub struct Process {
    host: usize,
    endpoint: Endpoint,
    objects: Objects,
    socket: Arc<Mutex<Socket>>,
    doorbell: Signal,
    /// The completion channel and the asynchronous events, on which the program sleeps.
    events: Signal,
    thread: Thread,
    next_turn: Option<Duration>,
    /// The completions that the model has yet to see, and how many of the CQ's entries it has been given.
    fresh: Vec<Cqe>,
    seen: usize,
}

/// What a process starts with.
pub struct Setup {
    pub host: usize,
    pub clock: Clock,
    pub reporter: Reporter,
    pub socket: Socket,
    pub is_on_network: bool,
}

impl Process {
    pub fn new(world: &mut World, daemon: &Daemon, setup: Setup) -> Self {
        let Setup { host, clock, reporter, socket, is_on_network } = setup;
        let (socket, events) = (Arc::new(Mutex::new(socket)), Signal::default());
        let network = Box::new(SocketHandle::new(socket.clone(), clock.clone()));
        let addresses =
            Vec::from_iter(is_on_network.then(|| NetAddress { ip: address(host), interface: 0 }));
        let mut endpoint = Endpoint::new(EndpointParts {
            platform: Arc::new(Kernel {
                host,
                clock,
                cpu: world.rng.u32(..2),
                daemon: daemon.connect(),
            }),
            observer: Box::new(reporter),
            counters: Counters { stats_page: daemon.stats_page().clone(), slot: slot_of(host) },
            loopback: daemon.open_channel(&channel::create().unwrap(), [host; 2]),
            port: NetworkPort { network, addresses, repeats: 0 },
            reachability: None,
            tap: None,
            limits: Limits::default(),
            mtu: Mtu::B4096,
            failing_requests: Vec::new(),
            seed: world.rng.u64(..),
        });
        let context = endpoint.open_context(0, Arc::new(events.clone())).unwrap();
        let (owner, pd) = (Owner { context, token: 0 }, endpoint.alloc_pd(context).unwrap());
        let channel = Some(Arc::new(events.clone()) as _);
        let spec =
            CqSpec { owner, entries: 2000, channel, timestamps: false, ignore_overrun: false };
        Self {
            host,
            objects: Objects { owner, pd, cq: endpoint.create_cq(spec).unwrap().0 },
            endpoint,
            socket,
            doorbell: daemon.doorbell(host),
            events,
            thread: Thread::Running,
            next_turn: Some(world.scheduling_delay()),
            fresh: Vec::new(),
            seen: 0,
        }
    }

    pub fn objects(&self) -> Objects {
        self.objects
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        self.endpoint.snapshot()
    }

    pub fn socket(&self) -> MutexGuard<'_, Socket> {
        self.socket.lock().unwrap()
    }

    /// Whether an event has come for the program since the last call.
    pub fn take_event(&self) -> bool {
        self.events.take()
    }

    /// Calls a verb, or passes on a control event.
    pub fn call<T>(&mut self, call: impl FnOnce(&mut Endpoint) -> T) -> T {
        let result = call(&mut self.endpoint);
        if self.endpoint.finish_call() {
            self.doorbell.wake();
        }
        result
    }

    pub fn poll_cq(&mut self) -> Option<Cqe> {
        let (cq, mut polled) = (self.objects.cq, None);
        self.call(|it| it.poll_cq(cq, 1, |_, entry| polled = Some(*entry))).unwrap();
        match self.seen {
            0 => self.fresh.extend(polled),
            _ => self.seen -= 1,
        }
        polled
    }

    /// The completions since the last call, whether or not the program has polled them.
    pub fn take_fresh_completions(&mut self) -> Vec<Cqe> {
        let cq = self.endpoint.snapshot().resources.cqs.table().find(self.objects.cq).unwrap();
        self.fresh.extend(cq.entries().range(self.seen..));
        self.seen = cq.entries().len();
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
        if self.thread != Thread::Running {
            rung = self.doorbell.take();
            while let Some(notice) = daemon.notices(self.host).pop_front() {
                rung = true;
                self.call(|it| match notice {
                    Notice::Linked(peer, end) => it.on_linked(slot_of(peer), end.map(|it| *it)),
                    Notice::Gone(peer) => it.on_gone(slot_of(peer)),
                });
            }
        }
        let step = self.endpoint.thread_turn(rung);
        world.trace(format_args!("thread {}, rung {rung}: {step:?}", self.host));
        let (thread, timeout) = match step {
            NextStep::Again => (Thread::Running, Some(Duration::ZERO)),
            NextStep::Sleep { timeout, network } => (Thread::Asleep { network }, timeout),
        };
        (self.thread, self.next_turn) =
            (thread, timeout.map(|it| world.now + it + world.scheduling_delay()));
    }
}
