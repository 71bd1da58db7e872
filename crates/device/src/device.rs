//! Opening and closing the device.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyverbs_control::{
    Connection, Counter, Counters, FabricName, Identity, NetAddress, Refusal, Slot, ToClient,
    ToDaemon,
};
use anyverbs_sys::board::Board;
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::Generation;
use anyverbs_sys::lock::{Guard, Lock};
use anyverbs_sys::spawn;

use crate::cm::SharedLine;
use crate::engine::Engine;
use crate::links::{Gate, Links, Shm, Udp};
use crate::{Config, Error, Port, exit, node, progress};

/// How long a port may take to come free after the program that held it has ended.
const HANDOVER: Duration = Duration::from_millis(300);

/// What the program's threads and the device's thread share.
pub(crate) struct Shared {
    pub engine: Lock<Engine>,
    pub doorbell: Doorbell,
    pub daemon: Arc<Connection>,
    pub closing: AtomicBool,
}

/// The engine, held by one of the program's calls.
pub(crate) struct Held<'a> {
    engine: Guard<'a, Engine>,
    doorbell: &'a Doorbell,
}

impl Deref for Held<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Held<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.engine.settle();
        if self.engine.attention.take_kick() {
            self.doorbell.ring();
        }
    }
}

/// One process's membership of a fabric, and all its objects.
pub struct Device {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    board: Arc<Board>,
    port: Port,
    pub(crate) fabric: FabricName,
    pub(crate) cm: SharedLine,
    made_in: Generation,
}

/// Asks the daemon for a slot, and for the port on each address.
fn join(
    daemon: &Connection,
    addresses: &[NetAddress],
    doorbell: &Doorbell,
) -> Result<(Slot, Vec<OwnedFd>), Error> {
    let request = ToDaemon::Join { identity: Identity::current(), addresses: addresses.to_vec() };
    let start = Instant::now();
    loop {
        daemon.send(&request, &[doorbell.as_fd()])?;
        match daemon.receive()? {
            (ToClient::Joined(slot), sockets) => return Ok((slot, sockets)),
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
        let port = Port::new(config)?;
        let (daemon, board) = config.fabric.connect(config.program.as_deref())?;
        let (daemon, board, doorbell) = (Arc::new(daemon), Arc::new(board), Doorbell::new()?);
        let chart = config.node.as_deref().map(|name| node::attach(&daemon, name)).transpose()?;
        let (slot, sockets) = join(&daemon, &port.network(), &doorbell)?;

        let counters = Counters { board: board.clone(), slot };
        let mut shm = Shm::new(daemon.clone(), counters.clone());
        shm.link_to_self(&doorbell)?;
        let gate = chart.map(|chart| Gate { chart, counters: counters.clone() });
        let links = Links::new(shm, Udp::new(&port, sockets, counters.clone())?, gate);
        let engine = Lock::new(Engine::new(links, counters));
        let shared = Arc::new(Shared { engine, doorbell, daemon, closing: AtomicBool::new(false) });
        exit::remember(&shared);
        let (for_thread, its_board) = (shared.clone(), board.clone());
        let thread = spawn::thread("anyverbs", move || {
            its_board.live(slot.0, || progress::run(&for_thread))
        })?;
        Ok(Self {
            shared,
            thread: Some(thread),
            board,
            port,
            fabric: config.fabric.clone(),
            cm: SharedLine::default(),
            made_in: Generation::current(),
        })
    }

    /// The one port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// A counter of the whole fabric.
    pub fn counter(&self, counter: Counter) -> Result<u64, Error> {
        if self.is_inherited() { Err(Error::Inherited) } else { Ok(counter.total(&self.board)) }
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

    /// Whether the daemon has ended. Objects can then only be polled and destroyed.
    pub fn has_failed(&self) -> bool {
        self.hold().is_ok_and(|engine| engine.failed)
    }

    #[inline(always)]
    pub(crate) fn hold(&self) -> Result<Held<'_>, Error> {
        if self.is_inherited() {
            return Err(Error::Inherited);
        }
        let engine = self.shared.engine.lock().map_err(|_| Error::Reentered)?;
        Ok(Held { engine, doorbell: &self.shared.doorbell })
    }

    /// The engine, for making or changing an object.
    pub(crate) fn hold_working(&self) -> Result<Held<'_>, Error> {
        self.hold().and_then(|engine| if engine.failed { Err(Error::Fatal) } else { Ok(engine) })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.hold().map(|mut engine| engine.pay_acks()).is_err() {
            // The thread and the shared memory are the parent's, or the interrupted call's.
            let _ = ManuallyDrop::new((self.shared.clone(), self.thread.take()));
            return;
        }
        self.shared.closing.store(true, SeqCst);
        self.shared.doorbell.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
