//! Opening and closing the device.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyverbs_control::admin::NetworkPartition;
use anyverbs_control::run_stats::{self, RunCounter};
use anyverbs_control::{
    Connection, Counter, Counters, Credential, FabricName, Identity, NetAddress, Refusal, Slot,
    ToClient, ToDaemon,
};
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::Generation;
use anyverbs_sys::lock::{Guard, Lock};
use anyverbs_sys::spawn::Background;
use anyverbs_sys::stats_page::StatsPage;

use crate::cm::SharedCmConnection;
use crate::engine::Engine;
use crate::links::{Forwarding, Links, RawLinks, Shm, Tap, Udp};
use crate::pending_acks::PendingAcks;
use crate::{Config, DebugOptions, Error, Port, Verb, exit, logging, node, progress};

/// How long a port may take to come free after the program that held it has ended.
const HANDOVER: Duration = Duration::from_millis(300);

/// What the program's threads and the device's thread share.
pub(crate) struct Shared {
    pub engine: Lock<Engine>,
    pub doorbell: Doorbell,
    pub daemon: Arc<Connection>,
    pub closing: AtomicBool,
    pub port: Port,
    pub cm: Arc<SharedCmConnection>,
    /// The engine has been failed after a panic.
    pub panicked: AtomicBool,
    /// The daemon is in a pid namespace that can end before this process's does.
    pub daemon_is_foreign: bool,
    /// Whether a peer may name a process and an address for a direct WRITE.
    pub trusts_peers: bool,
    _credential: Option<Arc<Credential>>,
}

/// The engine, held by one of the program's calls.
pub(crate) struct EngineGuard<'a> {
    engine: Guard<'a, Engine>,
    shared: &'a Shared,
    /// A verb may be called from a destructor, while a panic of the program's own unwinds.
    was_panicking: bool,
}

impl Deref for EngineGuard<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for EngineGuard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Drop for EngineGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if std::thread::panicking() && !self.was_panicking {
            return self.shared.on_panic(&mut self.engine);
        }
        let on_unwind = FailsDevice(self);
        on_unwind.0.engine.run_deferred();
        std::mem::forget(on_unwind);
        if self.engine.policy.take_kick() {
            self.shared.doorbell.ring();
        }
    }
}

/// Fails the device if it is dropped, which only a panic does.
struct FailsDevice<'a, 'b>(&'a mut EngineGuard<'b>);

impl Drop for FailsDevice<'_, '_> {
    fn drop(&mut self) {
        self.0.shared.on_panic(&mut self.0.engine);
    }
}

/// One process's membership of a fabric, and all its objects.
pub struct Device {
    pub(crate) shared: Arc<Shared>,
    thread: Background,
    pub(crate) stats_page: Arc<StatsPage>,
    pub(crate) fabric: FabricName,
    pub(crate) cm: Arc<SharedCmConnection>,
    made_in: Generation,
}

/// What the daemon gives a process that joins.
struct Joined {
    slot: Slot,
    sockets: Vec<OwnedFd>,
    partitions: Vec<NetworkPartition>,
    is_visible: bool,
}

/// Asks the daemon for a slot, and for the port on each address.
fn join(
    daemon: &Connection,
    addresses: &[NetAddress],
    doorbell: &Doorbell,
) -> Result<Joined, Error> {
    let request = ToDaemon::Join { identity: Identity::current(), addresses: addresses.to_vec() };
    let start = Instant::now();
    loop {
        daemon.send(&request, &[doorbell.as_fd()])?;
        match daemon.receive()? {
            (ToClient::Partitions(partitions), _) => {
                let (ToClient::Joined { slot, is_visible }, sockets) = daemon.receive()? else {
                    return Err(Error::Fatal);
                };
                return Ok(Joined { slot, sockets, partitions, is_visible });
            }
            (ToClient::Refused(Refusal::OtherFabric(_) | Refusal::PortTaken(_)), _)
                if start.elapsed() < HANDOVER =>
            {
                std::thread::sleep(HANDOVER / 30);
            }
            (ToClient::Refused(refusal), _) => return Err(refusal.into()),
            _ => return Err(Error::Fatal),
        }
    }
}

impl Device {
    /// Joins a fabric.
    pub fn open(config: &Config) -> Result<Self, Error> {
        config.check()?;
        let mut debug = config.debug.clone();
        logging::init(&debug);
        if debug.seed.is_none() {
            debug.report_seed();
        }
        let port = Port::new(config)?;
        let (daemon, stats_page) = config.fabric.connect(config.program.as_deref())?;
        let (daemon, stats_page, doorbell) =
            (Arc::new(daemon), Arc::new(stats_page), Doorbell::new()?);
        let reachability =
            config.node.as_deref().map(|name| node::attach(&daemon, name)).transpose()?;
        let _credential = config.fabric.credential(&daemon)?;
        let Joined { slot, sockets, partitions, is_visible } =
            join(&daemon, &port.network(), &doorbell)?;

        let counters = Counters { stats_page: stats_page.clone(), slot };
        let mut shm = Shm::new(daemon.clone(), counters.clone());
        shm.link_to_self(&doorbell)?;
        let forwarding = reachability
            .map(|reachability| Forwarding { table: reachability, counters: counters.clone() });
        let raw = RawLinks { shm, udp: Udp::new(&port, sockets, counters.clone())?, forwarding };
        let DebugOptions { explain, check, pcap, faults, .. } = &debug;
        let tapped = *explain || *check || pcap.is_some() || faults.packets != Default::default();
        let links = Links::new(raw, tapped.then(|| Tap::new(counters.clone(), &debug)));
        let pending_acks = PendingAcks::new(counters.clone(), daemon.clone());
        let mut engine = Engine::new(links, counters, pending_acks, &debug);
        engine.on_partitions(partitions);
        let cm = Arc::<SharedCmConnection>::default();
        let shared = Arc::new(Shared {
            engine: Lock::new(engine),
            doorbell,
            daemon,
            closing: AtomicBool::new(false),
            port,
            cm: cm.clone(),
            panicked: AtomicBool::new(false),
            daemon_is_foreign: !is_visible,
            trusts_peers: config.fabric.users().are_trusted(),
            _credential,
        });
        run_stats::add(RunCounter::DevicesOpened, 1);
        exit::register(&shared);
        let (for_thread, its_board) = (shared.clone(), stats_page.clone());
        let to_stop = Arc::downgrade(&shared);
        let thread = Background::start(
            "anyverbs",
            move || its_board.run_with_liveness(slot.0, || progress::run(&for_thread)),
            move || {
                if let Some(shared) = to_stop.upgrade() {
                    shared.closing.store(true, SeqCst);
                    shared.doorbell.ring();
                }
            },
        )?;
        Ok(Self {
            shared,
            thread,
            stats_page,
            fabric: config.fabric.clone(),
            cm,
            made_in: Generation::current(),
        })
    }

    /// The one port.
    pub fn port(&self) -> &Port {
        &self.shared.port
    }

    /// A counter of the whole fabric.
    pub fn counter(&self, counter: Counter) -> Result<u64, Error> {
        self.check_process().map(|()| counter.total(&self.stats_page))
    }

    /// The clock of completion timestamps, in nanoseconds.
    pub fn clock() -> u64 {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }

    /// Whether this process is a forked child of the one that opened the device, and cannot use it.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        !self.made_in.is_current()
    }

    /// Refuses an object of this device in a forked child.
    pub fn check_process(&self) -> Result<(), Error> {
        if self.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    /// Whether the daemon has ended or the device has panicked. Objects can then only be polled and
    /// destroyed.
    pub fn has_failed(&self) -> bool {
        self.lock().is_ok_and(|engine| engine.failed)
    }

    /// Whether `anyverbs fault` has taken the port down.
    pub fn is_port_down(&self) -> bool {
        self.lock().is_ok_and(|engine| engine.is_port_down())
    }

    /// Counts a call that is carried out elsewhere, and fails if `--fault` has chosen it.
    pub fn admit(&self, verb: Verb) -> Result<(), Error> {
        self.enter_verb(verb).map(drop)
    }

    /// The engine, for a verb.
    #[inline(always)]
    pub(crate) fn enter_verb(&self, verb: Verb) -> Result<EngineGuard<'_>, Error> {
        let mut engine = self.lock()?;
        if let Some(probe) = &mut engine.resources.probe {
            probe.on_call(verb)?;
        }
        Ok(engine)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<EngineGuard<'_>, Error> {
        if self.is_inherited() {
            return Err(Error::Inherited);
        }
        let engine = self.shared.engine.lock().map_err(|_| Error::Reentered)?;
        Ok(EngineGuard { engine, shared: &self.shared, was_panicking: std::thread::panicking() })
    }

    /// The engine, for a verb that makes or changes an object.
    pub(crate) fn enter_verb_unfailed(&self, verb: Verb) -> Result<EngineGuard<'_>, Error> {
        self.enter_verb(verb).and_then(EngineGuard::working)
    }

    pub(crate) fn lock_unfailed(&self) -> Result<EngineGuard<'_>, Error> {
        self.lock().and_then(EngineGuard::working)
    }
}

impl EngineGuard<'_> {
    fn working(self) -> Result<Self, Error> {
        if self.failed { Err(Error::Fatal) } else { Ok(self) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.lock().is_err() {
            // The thread and the shared memory are the parent's, or the interrupted call's.
            let _ = ManuallyDrop::new(self.shared.clone());
            return;
        }
        self.shared.leave();
        self.thread.stop();
    }
}
