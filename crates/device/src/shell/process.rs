//! The process that the endpoints are in, on Linux.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use anyverbs_control::{Counters, FabricName};
use anyverbs_sys::channel;
use anyverbs_sys::channel::End;
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_wire::Mtu;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::diag::observer::SharedDiagnostics;
use crate::engine::endpoint::EndpointParts;
use crate::engine::endpoints::Process;
use crate::engine::links::peer::ChannelEnd;
use crate::engine::platform::{NetworkPort, Platform};
use crate::logging::MessageQueue;
use crate::settings::config::Config;
use crate::settings::limits::Limits;
use crate::settings::policies::Policies;
use crate::shell::platform::Sockets;
use crate::shell::port::Port;
use crate::shell::{foreign_qp, lock};

/// What the endpoints and the shell around them both use.
pub(super) struct Signals {
    doorbell: Arc<Doorbell>,
    log: Arc<MessageQueue>,
    /// An endpoint has been failed after a panic.
    panicked: AtomicBool,
}

impl Signals {
    pub fn new(doorbell: Doorbell) -> Self {
        Self { doorbell: doorbell.into(), log: Arc::default(), panicked: false.into() }
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    pub fn log(&self) -> &Arc<MessageQueue> {
        &self.log
    }

    pub fn has_panicked(&self) -> bool {
        self.panicked.load(SeqCst)
    }
}

pub(super) struct ThisProcess {
    signals: Arc<Signals>,
    fabric: FabricName,
    is_infiniband: bool,
    platform: Arc<dyn Platform>,
    diagnostics: SharedDiagnostics,
    counters: Counters,
    limits: Limits,
    policies: Policies,
    mtu: Mtu,
    cores: Option<Cores>,
}

/// The cores that any thread has been seen to be allowed on. Programs often pin each thread to one.
pub(super) struct Cores(Mutex<CpuSet>);

impl Cores {
    /// Those of the calling thread, to begin with.
    pub fn new() -> Self {
        Self(Mutex::new(sched_getaffinity(None).unwrap_or_default()))
    }

    /// Adds those of the calling thread, and counts them.
    fn count(&self) -> usize {
        let mut seen = lock(&self.0);
        let own = sched_getaffinity(None).unwrap_or_default();
        (0..CpuSet::MAX_CPU).filter(|&core| own.is_set(core)).for_each(|core| seen.set(core));
        seen.count() as usize
    }
}

impl ThisProcess {
    /// Without `cores`, the device keeps to one endpoint.
    pub fn new(
        config: &Config,
        port: &Port,
        (signals, diagnostics): (Arc<Signals>, SharedDiagnostics),
        platform: Arc<dyn Platform>,
        counters: Counters,
        cores: Option<Cores>,
    ) -> Self {
        Self {
            signals,
            fabric: config.fabric.clone(),
            is_infiniband: port.is_infiniband(),
            platform,
            diagnostics,
            counters,
            limits: *port.limits(),
            policies: config.debug.policies.for_this_processor(),
            mtu: port.mtu(),
            cores,
        }
    }

    fn open(&self, file: &OwnedFd, end: End) -> io::Result<ChannelEnd> {
        let waker = self.signals.doorbell.clone();
        Ok(ChannelEnd { lanes: channel::open(file.as_fd(), end)?, waker, pid: None })
    }
}

impl Process for ThisProcess {
    fn max_endpoints(&self) -> usize {
        self.cores.as_ref().map_or(1, Cores::count)
    }

    fn parts(&self, index: u8) -> io::Result<EndpointParts> {
        let network = Box::new(Sockets::new(&[], Vec::new())?);
        Ok(EndpointParts {
            platform: self.platform.clone(),
            observer: Box::new(self.diagnostics.clone()),
            loopback: self.open(&channel::create()?, End::Both)?,
            counters: Counters::new(self.counters.stats_page.clone(), self.counters.slot, index),
            port: NetworkPort { network, addresses: Vec::new() },
            reachability: None,
            tap: None,
            limits: self.limits,
            policies: self.policies,
            mtu: self.mtu,
            failing_requests: Vec::new(),
        })
    }

    fn channel(&self) -> io::Result<[ChannelEnd; 2]> {
        let file = channel::create()?;
        Ok([self.open(&file, End::First)?, self.open(&file, End::Second)?])
    }

    fn wake_thread(&self) {
        self.signals.doorbell.ring();
    }

    fn after_error_completion(&self) {
        self.signals.log.write_all();
    }

    /// The thread writes the messages for which standard error has no room now.
    fn after_events(&self) {
        if self.signals.log.write_what_fits() {
            self.wake_thread();
        }
        if let Some(qp) = self.diagnostics.take_foreign_qp() {
            foreign_qp::report(&self.fabric, self.is_infiniband, qp);
        }
    }

    /// After a panic inside the device, which is a bug of ours, it fails as an adapter does. The progress
    /// thread then leaves the daemon.
    #[cold]
    fn on_panic(&self) {
        let Signals { doorbell, log, panicked } = &*self.signals;
        if !panicked.swap(true, SeqCst) {
            log.report(
                "the device has failed, by a bug in anyverbs; please report the panic above",
            );
            // The program may end at the first completion or event, and the panic's own text has just been
            // written under the endpoint's lock too.
            log.write_what_fits();
            doorbell.ring();
        }
    }
}
