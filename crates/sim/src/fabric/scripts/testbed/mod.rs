//! Processes that a script drives, with the fabric's daemon, sockets and clock.

mod os;
mod recorder;
mod verbs;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use anyverbs_control::reachability::ReachabilityTable;
use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{Counter, EndpointId, Traffic};
use anyverbs_device::engine::endpoint::{Endpoint, EndpointParts};
use anyverbs_device::engine::endpoints::{Endpoints, FIRST, Target};
use anyverbs_device::engine::event::Tracing;
use anyverbs_device::engine::links::peer::ChannelEnd;
use anyverbs_device::engine::links::tap::TapOptions;
use anyverbs_device::{AsyncEvent, ContextId, Error, EventKind, Limits};
use anyverbs_transport::{Discard, PdId, Route, Status};
use anyverbs_wire::Mtu;

use crate::fabric::daemon::{Daemon, Notice};
use crate::fabric::observer::Reporter;
use crate::fabric::platform::{Clock, Request, slot_of};
use crate::fabric::process::{Hooks, Process, Setup};
use crate::fabric::socket::Socket;
use crate::world::{Event, World, address};
use os::Os;
pub use recorder::Seen;
use recorder::{Recorder, RecordingObserver};
pub use verbs::{Buffer, Cq, QKEY, Qp, SEND, START, state};

/// Time enough for work that waits for no timeout.
pub const SOON: Duration = millis(10);
/// Time enough for a QP to run out of retries, and for a peer to count as stopped.
pub const LONG: Duration = millis(1500);

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Shm,
    Udp,
}

pub const LINKS: [Link; 2] = [Link::Shm, Link::Udp];

/// What a process opens its device with.
#[derive(Clone, Default)]
pub struct Options {
    /// Each makes room for one more endpoint.
    pub extra_cores: usize,
    pub has_large_socket: bool,
    pub limits: Limits,
    pub mtu: Option<Mtu>,
    pub tap: Option<TapOptions>,
    /// The file of an InfiniBand subnet's reachability table.
    pub subnet: Option<Arc<OwnedFd>>,
    pub tracing: Tracing,
    pub failing_requests: Vec<(u64, Status)>,
}

impl Options {
    /// `--chaos`, with this seed.
    pub fn chaos(seed: u64) -> Self {
        let tap = TapOptions { chaos: true, seed, ..TapOptions::default() };
        Self { tap: Some(tap), ..Self::default() }
    }
}

pub struct Host {
    process: Option<Process>,
    /// The progress thread gets no turn. Unless the script calls the process, it is as after SIGSTOP.
    pub is_stopped: bool,
    pub context: ContextId,
    pub pd: PdId,
    os: Arc<Mutex<Os>>,
    events: Recorder<AsyncEvent>,
    /// The completion channel of all its CQs.
    pub channel: Recorder<u64>,
    pub seen: Recorder<Seen>,
    pub hooks: Hooks,
}

pub struct Testbed {
    pub hosts: Vec<Host>,
    pub is_daemon_stopped: bool,
    /// No process can name another, and so none can write into another's memory.
    pub hides_pids: bool,
    /// The packets that full sockets have dropped.
    pub overflows: usize,
    link: Link,
    world: World,
    clock: Clock,
    daemon: Daemon,
    last_token: std::cell::Cell<u64>,
}

impl Host {
    fn new(
        world: &mut World,
        daemon: &Daemon,
        clock: &Clock,
        link: Link,
        host: usize,
        options: Options,
    ) -> Self {
        let (os, events, channel, seen, hooks) = Default::default();
        let (own_os, own_seen) = (Arc::clone(&os), Recorder::clone(&seen));
        let cores = options.extra_cores + 1..options.extra_cores + 2;
        let adjust = Box::new(move |parts| EndpointParts {
            observer: Box::new(RecordingObserver(options.tracing, own_seen.clone())),
            limits: options.limits,
            mtu: options.mtu.unwrap_or(Mtu::B4096),
            tap: options.tap.clone(),
            reachability: options
                .subnet
                .as_ref()
                .map(|it| ReachabilityTable::open(it.as_fd()).unwrap()),
            failing_requests: options.failing_requests.clone(),
            ..os::wrap(parts, &own_os)
        });
        let setup = Setup {
            host,
            clock: clock.clone(),
            // `adjust` replaces it with the recording observer.
            reporter: Reporter(mpsc::channel().0),
            socket: Socket::fast(world, host, options.has_large_socket),
            is_on_network: link == Link::Udp,
            cqs: 0,
            cores,
            adjust,
            hooks: Hooks::clone(&hooks),
        };
        let process = Process::new(world, daemon, setup);
        let (context, pd) = process.call(FIRST, |it| {
            let context = it.open_context(0, Arc::new(Recorder::clone(&events)))?;
            Ok((context, it.alloc_pd(context)?))
        });
        Self {
            process: Some(process),
            is_stopped: false,
            context,
            pd,
            os,
            events,
            channel,
            seen,
            hooks,
        }
    }
}

impl Testbed {
    /// Processes with the default options.
    pub fn new(link: Link, hosts: usize) -> Self {
        Self::with(link, vec![Options::default(); hosts])
    }

    /// Two processes, of which one has these options.
    pub fn pair_with(link: Link, host: usize, options: Options) -> Self {
        let mut both = vec![Options::default(); 2];
        both[host] = options;
        Self::with(link, both)
    }

    pub fn with(link: Link, options: Vec<Options>) -> Self {
        let (mut world, clock) = (World::steady(micros(5)), Clock::default());
        let mut daemon = Daemon::new(options.len());
        daemon.files = Some(Vec::new());
        let start = |(host, options)| Host::new(&mut world, &daemon, &clock, link, host, options);
        let hosts = options.into_iter().enumerate().map(start).collect();
        let (is_daemon_stopped, hides_pids, overflows, last_token) = Default::default();
        Self {
            hosts,
            is_daemon_stopped,
            hides_pids,
            overflows,
            link,
            world,
            clock,
            daemon,
            last_token,
        }
    }

    fn process(&self, host: usize) -> &Process {
        self.hosts[host].process.as_ref().expect("a dead program calls a verb")
    }

    pub fn endpoints(&self, host: usize) -> &Endpoints {
        self.process(host).endpoints()
    }

    pub fn call<T>(
        &self,
        host: usize,
        target: impl Target,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.endpoints(host).call(target, call)
    }

    /// A call on the first endpoint that cannot fail.
    pub fn with_first<T>(&self, host: usize, call: impl FnOnce(&mut Endpoint) -> T) -> T {
        self.call(host, FIRST, |it| Ok(call(it))).unwrap()
    }

    pub fn os(&self, host: usize) -> MutexGuard<'_, Os> {
        self.hosts[host].os.lock().unwrap()
    }

    pub fn stats_page(&self) -> &Arc<StatsPage> {
        self.daemon.stats_page()
    }

    pub fn traffic(&self, host: usize, traffic: Traffic) -> u64 {
        Counter::Traffic(traffic).of(self.stats_page(), slot_of(host).0)
    }

    pub fn dropped(&self, host: usize, reason: Discard) -> u64 {
        Counter::Dropped(reason).of(self.stats_page(), slot_of(host).0)
    }

    /// Takes a process's asynchronous events, each with its token.
    pub fn events(&self, host: usize) -> Vec<(EventKind, u64)> {
        self.hosts[host].events.take().iter().map(|it| (it.kind, it.token)).collect()
    }

    /// The QPs that a process has, with XRC proxies.
    pub fn qp_count(&self, host: usize) -> usize {
        let mut count = 0;
        self.process(host).inspect(|it| count += it.qps.iter().count());
        count
    }

    /// The memory that the channels between processes take.
    pub fn channel_bytes(&self) -> u64 {
        let blocks = |file| rustix::fs::fstat(file).unwrap().st_blocks as u64;
        self.daemon.files.iter().flatten().map(blocks).sum::<u64>() * 512
    }

    /// Takes back the ring of a doorbell, as if its sender had missed the arming by an instant.
    pub fn miss_doorbell(&self, host: usize) {
        assert!(self.daemon.doorbell(host).take());
    }

    pub fn now(&self) -> Duration {
        self.world.now
    }

    pub fn route(&self, [from, to]: [usize; 2]) -> Route {
        let (source, dest) = (address(from).into(), address(to).into());
        Route { source, dest, local: self.link == Link::Shm, ..Route::default() }
    }

    /// Fails a process's device, as the end of the daemon does.
    pub fn fail(&self, host: usize) {
        let failed = self.endpoints(host).call_all(|all| {
            all.fail();
            Ok(())
        });
        failed.unwrap();
    }

    /// Whether every thread sleeps with no timeout.
    pub fn is_at_rest(&mut self) -> bool {
        self.next_actor().is_none()
    }

    /// Stops a process, and gives the script its end of a new channel to `peer`.
    pub fn take_channel(&mut self, host: usize, peer: usize) -> ChannelEnd {
        let ends = [host, peer].map(|it| EndpointId::new(slot_of(it), FIRST));
        self.hosts[host].is_stopped = true;
        self.daemon.connect().send((host, Request::Link(ends))).unwrap();
        self.run(SOON);
        let Some(Notice::Linked(.., end)) = self.daemon.notices(host).pop_back() else {
            panic!("the two have a channel already")
        };
        *end.unwrap()
    }

    /// Ends a process between two calls, as SIGKILL would.
    pub fn kill(&mut self, host: usize) {
        self.hosts[host].process.take().unwrap().socket().transmit(&mut self.world);
        self.daemon.on_death(host);
    }

    /// Lets the threads, the daemon and the wire run for a time.
    pub fn run(&mut self, time: Duration) {
        let end = self.world.now + time;
        loop {
            let next = self.next_actor().filter(|&(due, _)| due <= end);
            let due = next.map_or(end, |(due, _)| due.max(self.world.now));
            let event = self.world.advance(Some(due));
            self.clock.set(self.world.now);
            match (event, next) {
                (Some(Event::Arrival(datagram)), _) => {
                    if let Some(process) = &self.hosts[datagram.path[1]].process {
                        let fits = process.socket().deliver(self.world.now, datagram);
                        self.overflows += usize::from(!fits);
                    }
                }
                (_, Some((_, Some(host)))) => {
                    let process = self.hosts[host].process.as_mut().unwrap();
                    process.take_turn(&mut self.world, &mut self.daemon);
                }
                (_, Some((_, None))) => self.run_daemon(),
                (_, None) => return,
            }
        }
    }

    /// Runs in steps of 5 µs until `is_done`, which must be [`SOON`]. Returns how long that has taken.
    #[track_caller]
    pub fn run_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) -> Duration {
        let start = self.now();
        while !is_done(self) {
            assert!(self.now() < start + SOON, "what the script waits for does not happen");
            self.run(micros(5));
        }
        self.now() - start
    }

    /// Sends what the sockets hold, and says when a host's thread, or else the daemon, runs next.
    fn next_actor(&mut self) -> Option<(Duration, Option<usize>)> {
        let Self { hosts, world, daemon, is_daemon_stopped, .. } = self;
        let mut next = daemon.deadline(world).filter(|_| !*is_daemon_stopped).map(|it| (it, None));
        for (host, Host { process, is_stopped, .. }) in hosts.iter_mut().enumerate() {
            let Some(process) = process else { continue };
            process.socket().transmit(world);
            let turn = process.next_turn(world, daemon).filter(|_| !*is_stopped);
            next = next.into_iter().chain(turn.map(|due| (due, Some(host)))).min();
        }
        next
    }

    fn run_daemon(&mut self) {
        self.daemon.serve(&mut self.world);
        for host in 0..self.hosts.len() {
            let cannot_map = self.os(host).cannot_map;
            for notice in self.daemon.notices(host) {
                match notice {
                    Notice::Linked(.., end) if cannot_map => {
                        *end = Err(std::io::ErrorKind::OutOfMemory.into())
                    }
                    // All hosts are in this process, so a direct WRITE goes there.
                    Notice::Linked(.., Ok(end)) if !self.hides_pids => {
                        end.pid = Some(std::process::id())
                    }
                    _ => {}
                }
            }
        }
    }
}
