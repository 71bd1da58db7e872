//! Opening and closing the device.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyverbs_control::admin::NetworkPartition;
use anyverbs_control::devices::{DeviceInfo, PortState};
use anyverbs_control::run_stats::RunCounter;
use anyverbs_control::{
    Connection, Counter, Counters, Credential, FabricName, Identity, NetAddress, Refusal, Slot,
    ToClient, ToDaemon, run_stats,
};
use anyverbs_mad::subnet::PortView;
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::fork::Generation;
use anyverbs_sys::spawn::Background;

use crate::diag::observer::SharedDiagnostics;
use crate::engine::endpoint::{Endpoint, EndpointParts};
use crate::engine::endpoints::{Endpoints, FIRST, Process, Target};
use crate::engine::links::tap::TapOptions;
use crate::engine::platform::NetworkPort;
use crate::error::Error;
use crate::logging;
use crate::settings::config::Config;
use crate::settings::faults::{Impairment, Verb};
use crate::shell::call_faults::CallFaults;
use crate::shell::cm_connection::CmConnection;
use crate::shell::device_memory::{DeviceMemory, DeviceMemoryPool};
use crate::shell::platform::{Linux, Sockets};
use crate::shell::port::Port;
use crate::shell::process::{Cores, Signals, ThisProcess};
use crate::shell::progress_thread::ProgressThread;
use crate::shell::recorder::Recorder;
use crate::shell::run_stats_feed::RunStatsFeed;
use crate::shell::shared::Shared;
use crate::shell::{exit, lock, node, platform};

/// How long a port may take to come free after the program that held it has ended.
const HANDOVER: Duration = Duration::from_millis(300);

/// One of the listed devices, with all that this process has made on it. It has a slot in its fabric.
pub struct Device {
    shared: Arc<Shared>,
    call_faults: Option<Box<CallFaults>>,
    device_memory: DeviceMemoryPool,
    thread: Background,
    position: u8,
    chaos_seed: Option<u64>,
    /// The port as it was at the start.
    first_port: Arc<Port>,
    counters: Counters,
    fabric: FabricName,
    cm: Arc<Mutex<CmConnection>>,
    recorder: Option<Arc<Recorder>>,
    made_in: Generation,
    /// The same, unless there are `call_faults`. So one test tells that a call needs no other.
    is_plain_in: Generation,
    _credential: Option<Arc<Credential>>,
}

/// What the daemon gives a process that joins.
struct Joined {
    slot: Slot,
    sockets: Vec<OwnedFd>,
    partitions: Vec<NetworkPartition>,
    is_visible: bool,
    state: PortState,
}

/// Asks the daemon for a slot, and for the port on each address.
fn join(
    daemon: &Connection,
    (device, addresses): (DeviceInfo, Vec<NetAddress>),
    doorbell: &Doorbell,
) -> Result<Joined, Error> {
    let request = ToDaemon::Join { identity: Identity::current(), device, addresses };
    let start = Instant::now();
    loop {
        daemon.send(&request, &[doorbell.as_fd()])?;
        match daemon.receive()? {
            (ToClient::Partitions(partitions), _) => {
                let (ToClient::Joined { slot, is_visible, port }, sockets) = daemon.receive()?
                else {
                    return Err(Error::Fatal);
                };
                return Ok(Joined { slot, sockets, partitions, is_visible, state: *port });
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
    /// Opens the device at this position in the list.
    pub fn open(config: &Config, position: u8) -> Result<Self, Error> {
        config.check()?;
        let mut debug = config.debug.clone();
        logging::init(&debug);
        let seed = debug.seed.unwrap_or_else(|| debug.report_seed()).wrapping_add(position.into());
        let port = Port::new(config, position)?;
        let (daemon, stats_page) = config.fabric.connect(config.program.as_deref())?;
        let (daemon, doorbell) = (Arc::new(daemon), Doorbell::new()?);
        let reachability =
            config.node(position).map(|name| node::attach(&daemon, name)).transpose()?;
        let _credential = config.fabric.credential(&daemon)?;
        let Joined { slot, sockets, partitions, is_visible, state } =
            join(&daemon, (port.device().clone(), port.network()), &doorbell)?;
        let port = Arc::new(port.with_state(state));
        port.check_interface().unwrap_or_else(logging::warn);
        let addresses = port.network();

        let counters = Counters::new(stats_page.into(), slot, FIRST);
        let signals = Arc::new(Signals::new(doorbell));
        let diagnostics =
            SharedDiagnostics::new(&debug, signals.log().clone(), exit::has_inherited_device());
        let (recorder, impairment) = (Recorder::open(&debug).map(Arc::new), debug.faults.packets);
        let capture = recorder.clone().map(|it| it as _);
        let is_tapped = capture.is_some() || impairment != Impairment::default() || debug.chaos;
        // The kernel steers packets to a process's one socket, an adapter's counters have one writer, and
        // the others follow all of a process's requests or packets in their order.
        let needs_one_endpoint = port.is_on_network()
            || reachability.is_some()
            || is_tapped
            || debug.check
            || !debug.faults.requests.is_empty();
        let process = ThisProcess::new(
            config,
            &port,
            (signals.clone(), diagnostics.clone()),
            Arc::new(Linux(daemon.clone())),
            counters.clone(),
            (!needs_one_endpoint).then(Cores::new),
        );
        let network = Box::new(Sockets::new(&addresses, sockets)?);
        let first = EndpointParts {
            port: NetworkPort { network, addresses },
            reachability,
            tap: is_tapped.then_some(TapOptions { capture, impairment, chaos: debug.chaos, seed }),
            failing_requests: debug.faults.requests.clone(),
            ..process.parts(FIRST)?
        };
        let endpoints = Endpoints::new(first, Box::new(process), anyverbs_sys::random());
        endpoints.tell_all(|it| it.set_partitions(partitions.clone()))?;
        endpoints.tell_all(|it| it.set_port_down(port.why_down()))?;
        let run_stats = RunStatsFeed::new(counters.clone(), position);
        let shared = Arc::new(Shared::new(endpoints, signals, run_stats, daemon, port.clone()));
        run_stats::add(RunCounter::DevicesOpened, 1);
        exit::register(&shared);

        let cm = Arc::new(Mutex::new(CmConnection::new(position, debug.injection(seed))));
        let thread = ProgressThread::new(
            shared.clone(),
            diagnostics,
            counters.clone(),
            &config.fabric,
            is_visible,
        );
        let (thread, fabric) = (thread.start(cm.clone())?, config.fabric.clone());
        let (made_in, call_faults) = (Generation::current(), CallFaults::new(&debug.faults));
        Ok(Self {
            shared,
            is_plain_in: if call_faults.is_none() { made_in } else { Generation::NONE },
            call_faults,
            device_memory: DeviceMemoryPool::default(),
            thread,
            position,
            chaos_seed: debug.chaos.then_some(seed),
            first_port: port,
            counters,
            fabric,
            cm,
            recorder,
            made_in,
            _credential,
        })
    }

    /// Its position in the list.
    pub fn position(&self) -> u8 {
        self.position
    }

    /// With `--chaos`, the seed of its choices.
    pub fn chaos_seed(&self) -> Option<u64> {
        self.chaos_seed
    }

    /// Its port, as that is now.
    pub fn port(&self) -> Arc<Port> {
        // In a forked child, the parent's progress thread may have left the lock held.
        if self.is_inherited() { self.first_port.clone() } else { self.shared.port() }
    }

    /// Refuses to use an object of `other`, which is a `noun`, with those of this device.
    #[inline(always)]
    pub fn check_same(&self, noun: &'static str, other: &Self) -> Result<(), Error> {
        if std::ptr::eq(self, other) { Ok(()) } else { Err(self.refuse_other(noun, other)) }
    }

    #[cold]
    fn refuse_other(&self, noun: &'static str, other: &Self) -> Error {
        let name = |device: &Self| device.first_port.device().name.clone();
        match (self.check_process().and(other.check_process()), self.position == other.position) {
            (Err(inherited), _) => inherited,
            // A device is opened anew only after it has failed.
            (Ok(()), true) => Error::Fatal,
            (Ok(()), false) => Error::OtherDevice(noun, name(other), name(self)),
        }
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

    /// A counter of this device, in all processes.
    pub fn own_counter(&self, counter: Counter) -> Result<u64, Error> {
        if self.counter(counter)? == 0 || self.has_failed() {
            return Ok(0);
        }
        let (daemon, _) = self.fabric.connect(None)?;
        Ok(daemon.describe_device(self.first_port.device().clone())?.1.get(counter))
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
        self.call(FIRST, |it| Ok(it.has_failed())).unwrap_or(false)
    }

    /// The port with this number as the subnet has it now, if the device is an InfiniBand adapter.
    pub fn subnet_port(&self, number: u8) -> Result<Option<PortView>, Error> {
        if !self.first_port.is_infiniband() {
            return Ok(None);
        }
        self.call(FIRST, |it| it.check_working())?;
        node::port_of(&self.fabric, self.counters.slot, number).map(Some)
    }

    /// Counts a call that is carried out elsewhere, and fails if `--fault` has chosen it.
    pub fn admit(&self, verb: Verb) -> Result<(), Error> {
        self.endpoints_for(Some(verb)).map(drop)
    }

    /// Begins a call, which is a `verb` that `--fault` can make fail, or none.
    #[inline(always)]
    pub(super) fn endpoints_for(&self, verb: Option<Verb>) -> Result<&Endpoints, Error> {
        if !self.is_plain_in.is_current() {
            self.check_call(verb)?;
        }
        Ok(self.shared.endpoints())
    }

    #[cold]
    #[inline(never)]
    fn check_call(&self, verb: Option<Verb>) -> Result<(), Error> {
        self.check_process()?;
        match (&self.call_faults, verb) {
            (Some(faults), Some(verb)) => faults.on_call(verb, self.shared.endpoints()),
            _ => Ok(()),
        }
    }

    /// Allocates device memory, at a multiple of 2 to the power of `log_alignment`.
    pub fn alloc_dm(&self, length: usize, log_alignment: u32) -> Result<DeviceMemory, Error> {
        self.device_memory.allocate(length, log_alignment)
    }

    /// Calls an endpoint.
    pub(super) fn call<T>(
        &self,
        target: impl Target,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.endpoints_for(None)?.call(target, call)
    }

    /// [`call`](Self::call) on the first endpoint, for what cannot be refused.
    pub(super) fn tell(&self, call: impl FnOnce(&mut Endpoint)) -> Result<(), Error> {
        self.endpoints_for(None)?.tell(FIRST, call)
    }

    /// [`call`](Self::call), for a verb that `--fault` can make fail.
    pub(super) fn verb<T>(
        &self,
        verb: Verb,
        target: impl Target,
        call: impl FnOnce(&mut Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.endpoints_for(Some(verb))?.call(target, call)
    }

    pub(super) fn cm_connection(&self) -> Result<MutexGuard<'_, CmConnection>, Error> {
        self.check_process()?;
        Ok(lock(&self.cm))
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

impl Drop for Device {
    fn drop(&mut self) {
        if self.tell(|_| {}).is_err() {
            // The thread and the shared memory are the parent's, or the interrupted call's.
            std::mem::forget((self.shared.clone(), self.cm.clone(), self._credential.take()));
            return;
        }
        self.shared.leave();
        self.thread.stop();
    }
}
