//! The last things that a device does for a process that ends without closing it.

use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use anyverbs_sys::lock::{Guard, Lock};

use crate::device::Shared;

/// A signal handler may be leaving, on a thread that holds a lock. So none is waited for longer.
const PATIENCE: Duration = Duration::from_millis(100);

/// Each device with its process. A child of `vfork` shares this memory, but not the descriptors.
static OPEN: Lock<Vec<(u32, Weak<Shared>)>> = Lock::new(Vec::new());

fn briefly<T>(lock: &Lock<T>) -> Option<Guard<'_, T>> {
    let start = Instant::now();
    loop {
        match lock.try_lock() {
            None if start.elapsed() < PATIENCE => std::thread::yield_now(),
            guard => return guard,
        }
    }
}

pub(crate) fn remember(shared: &Arc<Shared>) {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| anyverbs_sys::spawn::at_exit(before_exit));
    if let Some(mut open) = briefly(&OPEN) {
        open.retain(|(_, shared)| shared.strong_count() > 0);
        open.push((std::process::id(), Arc::downgrade(shared)));
    }
}

/// Sends the ACKs that are owed: a program may leave right after its last receive. `exit` calls
/// this by itself, and `_exit` does not.
pub extern "C" fn before_exit() {
    let Some(open) = briefly(&OPEN) else { return };
    let ours = open.iter().filter(|(pid, _)| *pid == std::process::id());
    for shared in ours.filter_map(|(_, shared)| shared.upgrade()) {
        if let Some(mut engine) = briefly(&shared.engine) {
            engine.pay_acks();
        }
    }
}
