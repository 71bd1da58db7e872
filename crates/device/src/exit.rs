//! The last things that a device does for a process that ends without closing it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use anyverbs_sys::lock::{Guard, Lock};

use crate::device::Shared;

/// A lock's holder may have been stopped by a signal handler. So none is waited for longer.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// The longest wait for a channel.
const LINGER: Duration = Duration::from_secs(1);

/// Each device with its process. A child of `vfork` shares this memory, but not the descriptors.
static OPEN: Lock<Vec<(u32, Weak<Shared>)>> = Lock::new(Vec::new());

pub(crate) fn try_lock_for_a_while<T>(lock: &Lock<T>) -> Option<Guard<'_, T>> {
    let start = Instant::now();
    loop {
        match lock.try_lock() {
            None if !lock.is_held_here() && start.elapsed() < LOCK_TIMEOUT => {
                std::thread::yield_now()
            }
            guard => return guard,
        }
    }
}

pub(crate) fn register(shared: &Arc<Shared>) {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| anyverbs_sys::spawn::at_exit(before_exit));
    if let Some(mut open) = try_lock_for_a_while(&OPEN) {
        open.retain(|(_, shared)| shared.strong_count() > 0);
        open.push((std::process::id(), Arc::downgrade(shared)));
    }
}

/// Whether this process was forked from one that had a device open.
pub(crate) fn has_inherited_device() -> bool {
    try_lock_for_a_while(&OPEN)
        .is_some_and(|open| open.iter().any(|(pid, _)| *pid != std::process::id()))
}

impl Shared {
    /// Waits a moment for channels that are being made. A program that leaves, or destroys a QP,
    /// right after posting an unsignalled request expects it to have gone, as it would on hardware.
    pub fn linger(&self) {
        let start = Instant::now();
        while try_lock_for_a_while(&self.engine).is_some_and(|engine| engine.awaits_channel())
            && start.elapsed() < LINGER
        {
            std::thread::sleep(LINGER / 5000);
        }
    }

    /// Sends what peers are owed, and accounts for what the device has done.
    pub fn leave(&self) {
        self.linger();
        if let Some(mut engine) = try_lock_for_a_while(&self.engine) {
            // A panic here would abort a process that is ending in good order.
            let _ = catch_unwind(AssertUnwindSafe(|| {
                engine.quiesce(crate::links::DrainScope::All);
                engine.update_run_stats();
                engine.resources.warn_of_leaks("at exit", |_| true);
            }));
        }
    }
}

/// A program may leave right after its last receive. `exit` calls this by itself, and `_exit` does not.
pub extern "C" fn before_exit() {
    let _hidden = anyverbs_sys::checkers::RaceSuppression::begin();
    let Some(open) = try_lock_for_a_while(&OPEN) else { return };
    let ours = open.iter().filter(|(pid, _)| *pid == std::process::id());
    ours.filter_map(|(_, shared)| shared.upgrade()).for_each(|shared| shared.leave());
    crate::logging::conclude();
}
