//! Opening and closing the device.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyverbs_control::admin::NetworkPartition;
use anyverbs_control::run_stats::RunCounter;
use anyverbs_control::{
    Connection, Counter, Counters, Credential, FabricName, Identity, NetAddress, Refusal, Slot,
    ToClient, ToDaemon, run_stats,
};
use anyverbs_mad::subnet::PortView;
use anyverbs_sys::channel;
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::Generation;
use anyverbs_sys::lock::Lock;
use anyverbs_sys::spawn::Background;
use rustix::net::{Shutdown, shutdown};

use crate::diag::observer::Diagnostics;
use crate::engine::endpoint::{Endpoint, EndpointParts};
use crate::engine::links::tap::TapOptions;
use crate::engine::platform::NetworkPort;
use crate::error::Error;
use crate::logging;
use crate::settings::config::Config;
use crate::settings::faults::{Impairment, Verb};
use crate::shell::cm_connection::CmConnection;
use crate::shell::platform::{Linux, Sockets};
use crate::shell::port::Port;
use crate::shell::progress_thread::ProgressThread;
use crate::shell::recorder::Recorder;
use crate::shell::shared::{CallFaults, Locked, RunStatsFeed, Shared};
use crate::shell::{exit, node, platform};

/// How long a port may take to come free after the program that held it has ended.
const HANDOVER: Duration = Duration::from_millis(300);

/// One process's membership of a fabric, and all its objects.
pub struct Device {
    shared: Arc<Shared>,
    thread: Background,
    port: Port,
    counters: Counters,
    fabric: FabricName,
    cm: Arc<Mutex<CmConnection>>,
    recorder: Option<Arc<Recorder>>,
    made_in: Generation,
    _credential: Option<Arc<Credential>>,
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
        let seed = debug.seed.unwrap_or_else(|| debug.report_seed());
        let port = Port::new(config)?;
        let (daemon, stats_page) = config.fabric.connect(config.program.as_deref())?;
        let (daemon, doorbell, addresses) = (Arc::new(daemon), Doorbell::new()?, port.network());
        let reachability =
            config.node.as_deref().map(|name| node::attach(&daemon, name)).transpose()?;
        let _credential = config.fabric.credential(&daemon)?;
        let Joined { slot, sockets, partitions, is_visible } =
            join(&daemon, &addresses, &doorbell)?;

        let (counters, log) = (Counters { stats_page: Arc::new(stats_page), slot }, Arc::default());
        let (recorder, impairment) = (Recorder::open(&debug).map(Arc::new), debug.faults.packets);
        let capture = recorder.clone().map(|it| it as _);
        let is_tapped = capture.is_some() || impairment != Impairment::default();
        let own_doorbell = doorbell.as_fd().try_clone_to_owned()?.into();
        let network = Box::new(Sockets::new(&addresses, sockets)?);
        let mut endpoint = Endpoint::new(EndpointParts {
            platform: Arc::new(Linux(daemon.clone())),
            observer: Box::new(Diagnostics::new(
                &debug,
                Arc::clone(&log),
                exit::has_inherited_device(),
            )),
            counters: counters.clone(),
            loopback: platform::open_channel(
                channel::create()?.as_fd(),
                [slot; 2],
                own_doorbell,
                None,
            )?,
            port: NetworkPort { network, addresses, repeats: port.repeats() },
            reachability,
            tap: is_tapped.then_some(TapOptions { capture, impairment, seed }),
            limits: *port.limits(),
            mtu: port.mtu(),
            failing_requests: debug.faults.requests.clone(),
            seed: anyverbs_sys::random(),
        });
        endpoint.set_partitions(partitions);
        let (call_faults, run_stats) =
            (CallFaults::new(&debug.faults), RunStatsFeed::new(counters.clone()));
        let state = Lock::new(Locked { endpoint, call_faults, run_stats });
        let (closing, panicked) = Default::default();
        let shared = Arc::new(Shared { state, log, doorbell, daemon, closing, panicked });
        run_stats::add(RunCounter::DevicesOpened, 1);
        exit::register(&shared);

        let cm = Arc::<Mutex<CmConnection>>::default();
        let thread = ProgressThread {
            shared: shared.clone(),
            inherited: counters.values(),
            counters: counters.clone(),
            address: port.gids().first().map(|entry| entry.gid.ip()),
            daemon_is_foreign: !is_visible,
            trusts_peers: config.fabric.users().are_trusted(),
        };
        let (thread, fabric) = (start(thread, cm.clone())?, config.fabric.clone());
        let made_in = Generation::current();
        Ok(Self { shared, thread, port, counters, fabric, cm, recorder, made_in, _credential })
    }

    /// The one port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    pub(super) fn fabric(&self) -> &FabricName {
        &self.fabric
    }

    pub(super) fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline(always)]
    pub(super) fn shared(&self) -> &Shared {
        &self.shared
    }

    /// A counter of the whole fabric.
    pub fn counter(&self, counter: Counter) -> Result<u64, Error> {
        self.check_process().map(|()| counter.total(&self.counters.stats_page))
    }

    /// The clock of completion timestamps, in nanoseconds.
    pub fn clock() -> u64 {
        platform::monotonic_clock().as_nanos() as u64
    }

    /// Whether this process is a forked child of the one that opened the device, and cannot use it.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        !self.made_in.is_current()
    }

    /// Refuses an object of this device in a forked child.
    #[inline(always)]
    pub fn check_process(&self) -> Result<(), Error> {
        if self.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    /// Whether the daemon has ended or the device has panicked. Objects can then only be polled and
    /// destroyed.
    pub fn has_failed(&self) -> bool {
        self.call(|it| Ok(it.has_failed())).unwrap_or(false)
    }

    /// Whether `anyverbs fault` has taken the port down.
    pub fn is_port_down(&self) -> bool {
        self.call(|it| Ok(it.is_port_down())).unwrap_or(false)
    }

    /// The port as the subnet has it now, if it is an InfiniBand one.
    pub fn subnet_port(&self) -> Result<Option<PortView>, Error> {
        if !self.port.is_infiniband() {
            return Ok(None);
        }
        self.call(|it| it.check_working())?;
        node::port_of(&self.fabric, self.counters.slot).map(Some)
    }

    /// Counts a call that is carried out elsewhere, and fails if `--fault` has chosen it.
    pub fn admit(&self, verb: Verb) -> Result<(), Error> {
        self.verb(verb, |_| Ok(()))
    }

    /// Calls the endpoint.
    #[inline(always)]
    pub(super) fn call<T>(
        &self,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.check_process()?;
        self.shared.call(
            #[inline(always)]
            |state| call(&mut state.endpoint),
        )
    }

    /// [`call`](Self::call), for what cannot be refused.
    pub(super) fn tell(&self, call: impl FnOnce(&mut Endpoint)) -> Result<(), Error> {
        self.check_process().and_then(|()| self.shared.tell(call))
    }

    /// Calls the endpoint for a verb that `--fault` can make fail.
    #[inline(always)]
    pub(super) fn verb<T>(
        &self,
        verb: Verb,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.verb_on_state(
            verb,
            #[inline(always)]
            |state| call(&mut state.endpoint),
        )
    }

    #[inline(always)]
    pub(super) fn verb_on_state<T>(
        &self,
        verb: Verb,
        call: impl FnOnce(&mut Locked) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.check_process()?;
        self.shared.call(
            #[inline(always)]
            |state| {
                if let Some(faults) = &mut state.call_faults {
                    faults.on_call(verb)?;
                }
                call(state)
            },
        )
    }

    pub(super) fn cm_connection(&self) -> Result<MutexGuard<'_, CmConnection>, Error> {
        self.check_process()?;
        Ok(self.cm.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// A connection for the connection manager, whose MADs go into our capture.
    pub(super) fn connect_cm(&self) -> Result<Connection, Error> {
        let (connection, _) = self.fabric.connect(None)?;
        if let Some(recorder) = &self.recorder {
            connection.send(&ToDaemon::Capture, &[recorder.duplicate()?.as_fd()])?;
        }
        Ok(connection)
    }
}

fn start(thread: ProgressThread, cm: Arc<Mutex<CmConnection>>) -> io::Result<Background> {
    let to_stop = Arc::downgrade(&thread.shared);
    let run = move || {
        let Counters { stats_page, slot } = &thread.counters;
        stats_page.run_with_liveness(slot.0, || {
            if !thread.run() {
                // The daemon then tells the peers what it tells them when a process ends.
                let _ = shutdown(&*thread.shared.daemon, Shutdown::Both);
                cm.lock().unwrap_or_else(PoisonError::into_inner).close();
            }
        });
    };
    Background::start("anyverbs", run, move || {
        if let Some(shared) = to_stop.upgrade() {
            shared.closing.store(true, SeqCst);
            shared.doorbell.ring();
        }
    })
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.call(|_| Ok(())).is_err() {
            // The thread and the shared memory are the parent's, or the interrupted call's.
            std::mem::forget((self.shared.clone(), self.cm.clone(), self._credential.take()));
            return;
        }
        self.shared.leave();
        self.thread.stop();
    }
}
