//! Opening and closing the device.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyverbs_control::inquiry::Cut;
use anyverbs_control::tally::{self, Deed};
use anyverbs_control::{
    Connection, Counter, Counters, Credential, FabricName, Identity, NetAddress, Refusal, Slot,
    ToClient, ToDaemon,
};
use anyverbs_sys::board::Board;
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::Generation;
use anyverbs_sys::lock::{Guard, Lock};
use anyverbs_sys::spawn::Background;

use crate::cm::SharedCmConnection;
use crate::engine::Engine;
use crate::links::{Forwarding, Links, RawLinks, Shm, Tap, Udp};
use crate::owed_acks::PendingAcks;
use crate::{Config, Error, Port, Probes, Verb, exit, node, progress, voice};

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
    pub(crate) board: Arc<Board>,
    pub(crate) fabric: FabricName,
    pub(crate) cm: Arc<SharedCmConnection>,
    made_in: Generation,
}

/// What the daemon gives a process that joins.
struct Joined {
    slot: Slot,
    sockets: Vec<OwnedFd>,
    cuts: Vec<Cut>,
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
            (ToClient::Cuts(cuts), _) => {
                let (ToClient::Joined { slot, is_visible }, sockets) = daemon.receive()? else {
                    return Err(Error::Fatal);
                };
                return Ok(Joined { slot, sockets, cuts, is_visible });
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
        let mut probes = config.probes.clone();
        voice::tune(&probes);
        if probes.seed.is_none() {
            probes.tell_seed();
        }
        let port = Port::new(config)?;
        let (daemon, board) = config.fabric.connect(config.program.as_deref())?;
        let (daemon, board, doorbell) = (Arc::new(daemon), Arc::new(board), Doorbell::new()?);
        let chart = config.node.as_deref().map(|name| node::attach(&daemon, name)).transpose()?;
        let _credential = config.fabric.credential(&daemon)?;
        let Joined { slot, sockets, cuts, is_visible } = join(&daemon, &port.network(), &doorbell)?;

        let counters = Counters { board: board.clone(), slot };
        let mut shm = Shm::new(daemon.clone(), counters.clone());
        shm.link_to_self(&doorbell)?;
        let gate = chart.map(|chart| Forwarding { table: chart, counters: counters.clone() });
        let wires =
            RawLinks { shm, udp: Udp::new(&port, sockets, counters.clone())?, forwarding: gate };
        let Probes { explain, check, pcap, faults, .. } = &probes;
        let tapped = *explain || *check || pcap.is_some() || faults.packets != Default::default();
        let links = Links::new(wires, tapped.then(|| Tap::new(counters.clone(), &probes)));
        let owed_acks = PendingAcks::new(counters.clone(), daemon.clone());
        let mut engine = Engine::new(links, counters, owed_acks, &probes);
        engine.on_cuts(cuts);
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
        tally::add(Deed::DevicesOpened, 1);
        exit::register(&shared);
        let (for_thread, its_board) = (shared.clone(), board.clone());
        let to_stop = Arc::downgrade(&shared);
        let thread = Background::start(
            "anyverbs",
            move || its_board.live(slot.0, || progress::run(&for_thread)),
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
            board,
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
        self.check_process().map(|()| counter.total(&self.board))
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
