//! The limit on how many pairs run at once.

use std::cell::RefCell;
use std::fs::File;
use std::sync::{Arc, Weak};
use std::thread;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;

thread_local! {
    static HELD: RefCell<Weak<File>> = const { RefCell::new(Weak::new()) };
}

/// The right to run a pair of programs, until dropped.
///
/// Ends that spin without calling a verb need a scheduler tick for every message when they share a
/// core, so there is one permit for each core. The permits are file locks, so the limit also holds
/// across test processes.
#[derive(Debug)]
pub struct CpuPermit {
    _lock: Arc<File>,
}

impl CpuPermit {
    /// Waits for a permit. A thread that has one already shares it, and so cannot block itself.
    pub fn acquire() -> Result<Self> {
        crate::require_root()?;
        let lock = match HELD.with_borrow(Weak::upgrade) {
            Some(lock) => lock,
            None => Arc::new(lock_any_permit()?),
        };
        HELD.set(Arc::downgrade(&lock));
        Ok(Self { _lock: lock })
    }
}

fn lock_any_permit() -> Result<File> {
    let permits = thread::available_parallelism()?.get();
    for index in 0..permits {
        let file = open(index)?;
        if flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok() {
            return Ok(file);
        }
    }
    let file = open(fastrand::usize(..permits))?;
    retry_on_intr(|| flock(&file, FlockOperation::LockExclusive))?;
    Ok(file)
}

fn open(index: usize) -> Result<File> {
    let path = format!("/run/anyverbs-rig-{index}.lock");
    File::create(&path).with_context(|| format!("cannot open {path}"))
}
