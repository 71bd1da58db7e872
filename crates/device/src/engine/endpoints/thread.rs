//! The one progress thread's turns at all endpoints.

use std::time::Duration;

use anyverbs_sys::lock::{Guard, Lock};
use anyverbs_transport::limits;

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::thread::NextStep;
use crate::engine::endpoints::{Endpoints, FIRST};
use crate::engine::links::peer::PASS_FRAMES;
use crate::engine::objects::cq::Unsignalled;
use crate::engine::policy::spin::SpinBackoff;
use crate::error::Error;
use crate::settings::policies::Policy;

/// What the progress thread remembers of each endpoint's last turn.
pub struct Turns {
    /// When the next turn is due at the latest.
    due: [Option<Duration>; limits::ENDPOINTS],
    /// Some endpoint has asked for its next turn at once.
    is_busy: bool,
    watches_network: bool,
    has_timers: [bool; limits::ENDPOINTS],
    /// A program that a completion event wakes may take the thread's core at once, and then needs the endpoint.
    unsignalled: Unsignalled,
    /// A thread that has preempted a lock's holder spins in vain, at each tick.
    lock_spins: SpinBackoff,
}

impl Default for Turns {
    fn default() -> Self {
        let (due, is_busy, watches_network, has_timers, lock_spins) = Default::default();
        let unsignalled = Vec::with_capacity(PASS_FRAMES);
        Self { due, is_busy, watches_network, has_timers, unsignalled, lock_spins }
    }
}

impl Turns {
    /// Whether any QP was waiting for a response.
    pub fn has_timers(&self) -> bool {
        self.has_timers.contains(&true)
    }
}

impl Endpoints {
    fn lock_for_thread<'a>(
        &self,
        lock: &'a Lock<Endpoint>,
        spins: &mut SpinBackoff,
    ) -> Result<Guard<'a, Endpoint>, Error> {
        let mut guard = lock.try_lock();
        if guard.is_none() && self.policies.has(Policy::Spin) && spins.begin() {
            guard = lock.spin();
            spins.on_spin(guard.is_some());
        }
        guard.or_else(|| lock.lock_without_spinning().ok()).ok_or(Error::Reentered)
    }

    /// One turn of the progress thread. `rung` says that its doorbell or the daemon woke it.
    ///
    /// Every endpoint has its turn after a sleep, so that their ticks stay in step and cost one wake-up. While
    /// one keeps the thread awake, the others have theirs only when they are due.
    pub fn thread_turn(&self, turns: &mut Turns, rung: bool) -> Result<NextStep, Error> {
        let (is_for_all, mut now) = (rung || !turns.is_busy, Duration::ZERO);
        if !is_for_all && self.are_several() {
            now = self.platform.now();
        }
        turns.is_busy = false;
        for (index, lock) in self.locks().enumerate() {
            if !is_for_all && self.are_several() && turns.due[index].is_none_or(|due| now < due) {
                continue;
            }
            let endpoint = self.lock_for_thread(lock, &mut turns.lock_spins)?;
            let step = self.run_and_release(endpoint, |endpoint| {
                // A time from before the wait for the lock would make new timers fire early.
                now = self.platform.now();
                let step = endpoint.thread_turn(rung, now, &mut turns.unsignalled);
                turns.has_timers[index] = endpoint.has_timers();
                Ok(step)
            })?;
            turns.unsignalled.drain(..).for_each(|channel| channel.signal());
            turns.is_busy |= step == NextStep::Again;
            turns.due[index] = match step {
                NextStep::Again => Some(now),
                NextStep::Sleep { timeout, .. } => timeout.map(|timeout| now + timeout),
            };
            if index == usize::from(FIRST) {
                turns.watches_network = matches!(step, NextStep::Sleep { network: true, .. });
            }
        }
        let timeout = turns.due.into_iter().flatten().min().map(|due| due.saturating_sub(now));
        let sleep = NextStep::Sleep { timeout, network: turns.watches_network };
        Ok(if turns.is_busy { NextStep::Again } else { sleep })
    }
}
