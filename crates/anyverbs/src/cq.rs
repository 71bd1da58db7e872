//! Completion queues, which also hold the buffers of the work that will complete there.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyverbs_device::{CqId, CqSpec, Notifier, QpId};
use slab::Slab;

use crate::{Buffer, Completion, Device, Endpoint, Error, Result, lock};

/// How long a wait polls before it sleeps: about what the sleep would cost.
const SPIN: Duration = Duration::from_micros(50);

/// Work that the device has. Its position in the slab is its id there.
#[derive(Debug)]
pub(crate) struct Posted {
    pub id: u64,
    pub qp: QpId,
    pub buffer: Buffer,
    pub local: Endpoint,
}

/// A completion queue. Clones share it, and any thread may poll or wait.
#[derive(Clone, Debug)]
pub struct CompletionQueue(pub(crate) Arc<Owned>);

#[derive(Debug)]
pub(crate) struct Owned {
    pub device: Device,
    pub id: CqId,
    pub notifier: Arc<Notifier>,
    /// Held while the device is polled and while a queue pair is destroyed, so that a position
    /// never changes hands between a completion and its lookup.
    pub posted: Mutex<Slab<Posted>>,
    sleepers: AtomicUsize,
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.device.0.core.destroy_cq(self.id);
    }
}

/// A thread that may sleep on the queue's one event. As it leaves, it passes that event on.
struct Sleeper<'a>(&'a CompletionQueue);

impl Sleeper<'_> {
    /// Asks to be woken, and then takes a completion that came before that.
    pub fn arm(&self) -> Result<Option<Completion>> {
        let owned = &self.0.0;
        while owned.notifier.pop(drop).is_some() {}
        owned.device.0.core.arm_cq(owned.id, false).map_err(Error::new)?;
        self.0.poll()
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        if self.0.0.sleepers.fetch_sub(1, SeqCst) > 1 {
            self.0.0.notifier.push(0);
        }
    }
}

impl CompletionQueue {
    pub(crate) fn new(device: &Device, entries: u32) -> Result<Self> {
        let notifier = Arc::new(Notifier::new().map_err(Error::new)?);
        let owner = device.0.new_owner();
        let spec = CqSpec {
            owner,
            entries,
            notifier: Some(notifier.clone()),
            timestamps: false,
            ignore_overrun: false,
        };
        let (id, _) = device.0.core.create_cq(spec).map_err(Error::new)?;
        let (posted, sleepers) = Default::default();
        Ok(Self(Arc::new(Owned { device: device.clone(), id, notifier, posted, sleepers })))
    }

    /// Takes a completion if there is one.
    pub fn poll(&self) -> Result<Option<Completion>> {
        let (mut posted, mut entry) = (lock(&self.0.posted), None);
        self.0
            .device
            .0
            .core
            .poll_cq(self.0.id, 1, |_, found| entry = Some(*found))
            .map_err(Error::new)?;
        Ok(entry.map(|entry| Completion::new(&entry, posted.remove(entry.completion.id as usize))))
    }

    /// Waits for a completion.
    pub fn wait(&self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait_timeout(Duration::MAX)? {
                return Ok(completion);
            }
        }
    }

    /// Waits for a completion, or returns `None` if there is none within `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Completion>> {
        let start = Instant::now();
        while start.elapsed() < SPIN.min(timeout) {
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
        }
        let sleeper = self.sleeper();
        loop {
            match (sleeper.arm()?, timeout.checked_sub(start.elapsed())) {
                (None, left @ Some(_)) => self.0.notifier.wait(left),
                (completion, _) => return Ok(completion),
            }
        }
    }

    /// [`wait`](Self::wait), on tokio.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self) -> Result<Completion> {
        if let Some(completion) = self.poll()? {
            return Ok(completion);
        }
        let sleeper = self.sleeper();
        loop {
            if let Some(completion) = sleeper.arm()? {
                return Ok(completion);
            }
            crate::wait::Mode::Tokio.readable(std::os::fd::AsFd::as_fd(&*self.0.notifier)).await?;
        }
    }

    fn sleeper(&self) -> Sleeper<'_> {
        self.0.sleepers.fetch_add(1, SeqCst);
        Sleeper(self)
    }
}
