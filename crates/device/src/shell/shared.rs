//! The endpoint behind its lock, and what the program's threads and the progress thread do around a call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyverbs_control::{Connection, Counter, Counters, run_stats};
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::lock::Lock;
use strum::VariantArray;

use crate::engine::endpoint::Endpoint;
use crate::error::Error;
use crate::logging::{MessageQueue, try_lock_for_a_while};
use crate::settings::faults::{Faults, Verb};

/// The polls with completions after each of which the run's statistics are brought up to date, so that a
/// short run that ends by a signal does not look like one without traffic. Later only the thread does that.
const PROMPT_UPDATES: u32 = 1000;

/// The longest wait for output that has not left yet.
const LINGER: Duration = Duration::from_secs(1);

/// All that the lock guards.
pub(super) struct Locked {
    pub endpoint: Endpoint,
    pub call_faults: Option<Box<CallFaults>>,
    pub run_stats: RunStatsFeed,
}

/// The calls that `--fault` has chosen to fail.
pub(super) struct CallFaults {
    calls: [u64; Verb::VARIANTS.len()],
    chosen: Vec<(Verb, u64, Option<i32>)>,
}

impl CallFaults {
    pub fn new(faults: &Faults) -> Option<Box<Self>> {
        (!faults.calls.is_empty())
            .then(|| Box::new(Self { calls: [0; _], chosen: faults.calls.clone() }))
    }

    /// Counts a call, and fails it if it is one of those chosen.
    #[cold]
    pub fn on_call(&mut self, verb: Verb) -> Result<(), Error> {
        let count = &mut self.calls[verb as usize];
        *count += 1;
        match self.chosen.iter().find(|&&(which, nth, _)| (which, nth) == (verb, *count)) {
            Some(&(_, nth, Some(errno))) => Err(Error::Injected(verb, nth, errno)),
            Some((_, nth, None)) => panic!("--fault has chosen call {nth} of {verb:?} to panic"),
            None => Ok(()),
        }
    }
}

/// Adds this process's counters to the statistics of `anyverbs run`.
pub(super) struct RunStatsFeed {
    counters: Counters,
    /// The counters as they were at the last update.
    reported: Vec<u64>,
    prompt_updates: u32,
}

impl RunStatsFeed {
    pub fn new(counters: Counters) -> Self {
        let prompt_updates = if run_stats::is_enabled() { PROMPT_UPDATES } else { 0 };
        Self { reported: counters.values(), counters, prompt_updates }
    }

    #[inline(always)]
    pub fn on_completions(&mut self) {
        if self.prompt_updates > 0 {
            self.prompt_updates -= 1;
            self.update();
        }
    }

    #[inline(never)]
    pub fn update(&mut self) {
        for (counter, reported) in
            Counter::all().zip(&mut self.reported).filter(|_| run_stats::is_enabled())
        {
            let count = counter.of(&self.counters.stats_page, self.counters.slot.0);
            run_stats::add(counter, count.wrapping_sub(std::mem::replace(reported, count)));
        }
    }
}

pub(super) struct Shared {
    pub state: Lock<Locked>,
    pub log: Arc<MessageQueue>,
    pub doorbell: Doorbell,
    pub daemon: Arc<Connection>,
    pub closing: AtomicBool,
    /// The endpoint has been failed after a panic.
    pub panicked: AtomicBool,
}

/// Fails the endpoint if it is dropped, which only a panic does.
struct OnUnwind<'a>(&'a Shared, &'a mut Locked);

impl Drop for OnUnwind<'_> {
    fn drop(&mut self) {
        self.0.on_panic(self.1);
    }
}

impl Shared {
    /// Runs `call` under the lock. Whatever can block, or wakes a thread that wants the lock, comes after.
    #[inline(always)]
    pub fn call<T>(&self, call: impl FnOnce(&mut Locked) -> Result<T, Error>) -> Result<T, Error> {
        let Ok(mut state) = self.state.lock() else { return Err(Error::Reentered) };
        let on_unwind = OnUnwind(self, &mut state);
        // An error is large, and would be copied even where there is none.
        let mut error = None;
        let value = call(on_unwind.1).map_err(|it| error = Some(it));
        let wake_thread = on_unwind.1.endpoint.finish_call();
        std::mem::forget(on_unwind);
        drop(state);
        if wake_thread || self.log.is_pending() {
            self.after_call(wake_thread);
        }
        value.map_err(|()| error.unwrap_or(Error::Fatal))
    }

    /// [`call`](Self::call), for what cannot be refused.
    pub fn tell(&self, call: impl FnOnce(&mut Endpoint)) -> Result<(), Error> {
        self.call(|state| {
            call(&mut state.endpoint);
            Ok(())
        })
    }

    #[cold]
    fn after_call(&self, wake_thread: bool) {
        // The thread writes the messages for which standard error has no room now.
        if self.log.write_what_fits() || wake_thread {
            self.doorbell.ring();
        }
    }

    /// After a panic inside the device, which is a bug of ours, it fails as an adapter does. The progress
    /// thread then leaves the daemon.
    #[cold]
    pub fn on_panic(&self, state: &mut Locked) {
        if !self.panicked.swap(true, SeqCst) {
            self.log.report(
                "the device has failed, by a bug in anyverbs; please report the panic above",
            );
            // The program may end at the first completion or event, and the panic's own text has just been
            // written under this lock too.
            self.log.write_what_fits();
            state.endpoint.fail_after_panic();
            self.doorbell.ring();
        }
    }

    /// Waits a moment for output that has not left. A program that leaves, or destroys a QP, right after
    /// posting an unsignalled request expects that to have gone, as it would have on hardware.
    pub fn linger(&self, has_output: impl Fn(&Endpoint) -> bool) {
        let start = Instant::now();
        while try_lock_for_a_while(&self.state).is_some_and(|it| has_output(&it.endpoint))
            && start.elapsed() < LINGER
        {
            std::thread::sleep(LINGER / 5000);
        }
    }

    /// Sends the pending ACKs, and accounts for what the device has done.
    pub fn leave(&self) {
        self.linger(Endpoint::has_unsent_output);
        if let Some(mut state) = try_lock_for_a_while(&self.state) {
            // A panic here would abort a process that is ending in good order.
            let _ = catch_unwind(AssertUnwindSafe(|| {
                state.endpoint.leave();
                state.run_stats.update();
            }));
        }
        self.log.write_all();
    }
}
