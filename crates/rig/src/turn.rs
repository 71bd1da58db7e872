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
/// Ends that spin without calling a verb need a scheduler tick for every message when they share
/// a core, so there is one turn for each core. The locks are files, so the limit also holds across
/// test processes.
#[derive(Debug)]
pub struct Turn {
    _lock: Arc<File>,
}

impl Turn {
    /// Waits for a turn. A thread that has one already shares it, and so cannot block itself.
    pub fn take() -> Result<Self> {
        crate::require_root()?;
        let lock = match HELD.with_borrow(Weak::upgrade) {
            Some(lock) => lock,
            None => Arc::new(lock_a_slot()?),
        };
        HELD.set(Arc::downgrade(&lock));
        Ok(Self { _lock: lock })
    }
}

fn lock_a_slot() -> Result<File> {
    let slots = thread::available_parallelism()?.get();
    for slot in 0..slots {
        let file = open(slot)?;
        if flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok() {
            return Ok(file);
        }
    }
    let file = open(fastrand::usize(..slots))?;
    retry_on_intr(|| flock(&file, FlockOperation::LockExclusive))?;
    Ok(file)
}

fn open(slot: usize) -> Result<File> {
    let path = format!("/run/anyverbs-rig-{slot}.lock");
    File::create(&path).with_context(|| format!("cannot open {path}"))
}
