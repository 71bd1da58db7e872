//! What the program's threads, the progress thread and the exit handler share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use anyverbs_control::Connection;

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoints::Endpoints;
use crate::logging::try_lock_for_a_while;
use crate::shell::port::Port;
use crate::shell::process::Signals;
use crate::shell::run_stats_feed::RunStatsFeed;

/// The longest wait for output that has not left yet.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    endpoints: Endpoints,
    signals: Arc<Signals>,
    run_stats: RunStatsFeed,
    daemon: Arc<Connection>,
    closing: AtomicBool,
    /// Only the progress thread changes it.
    port: RwLock<Arc<Port>>,
}

impl Shared {
    pub fn new(
        endpoints: Endpoints,
        signals: Arc<Signals>,
        run_stats: RunStatsFeed,
        daemon: Arc<Connection>,
        port: Arc<Port>,
    ) -> Self {
        Self { endpoints, signals, run_stats, daemon, closing: false.into(), port: port.into() }
    }

    #[inline(always)]
    pub fn endpoints(&self) -> &Endpoints {
        &self.endpoints
    }

    pub fn signals(&self) -> &Signals {
        &self.signals
    }

    #[inline(always)]
    pub fn run_stats(&self) -> &RunStatsFeed {
        &self.run_stats
    }

    pub fn daemon(&self) -> &Connection {
        &self.daemon
    }

    /// Tells the progress thread to end.
    pub fn close(&self) {
        self.closing.store(true, SeqCst);
        self.signals.doorbell().ring();
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    pub fn set_port(&self, port: Arc<Port>) {
        *self.port.write().unwrap_or_else(PoisonError::into_inner) = port;
    }

    pub fn port(&self) -> Arc<Port> {
        self.port.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Waits a moment for output that has not left. A program that leaves, or destroys a QP, right after
    /// posting an unsignalled request expects that to have gone, as it would have on hardware.
    pub fn linger(&self, has_output: impl Fn(&Endpoint) -> bool) {
        let start = Instant::now();
        for lock in self.endpoints.locks() {
            while try_lock_for_a_while(lock).is_some_and(|it| has_output(&it))
                && start.elapsed() < LINGER
            {
                std::thread::sleep(LINGER / 5000);
            }
        }
    }

    /// Sends the pending ACKs, and accounts for what the device has done.
    pub fn leave(&self) {
        if self.endpoints.check_not_in_call().is_ok() {
            self.linger(Endpoint::has_unsent_output);
            for mut endpoint in self.endpoints.locks().filter_map(try_lock_for_a_while) {
                // A panic here would abort a process that is ending in good order.
                let _ = catch_unwind(AssertUnwindSafe(|| endpoint.leave()));
            }
        }
        self.run_stats.update();
        self.signals.log().write_all();
    }
}
