//! Completion queues, which also hold the buffers of the work that will complete there.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyverbs_device::{CompChannel, CqId, CqSpec, QpId, SrqId};
use anyverbs_transport::Sge;
use slab::Slab;

use crate::domain::Registered;
use crate::{
    Buffer, Completion, Device, Endpoint, Error, PostError, ProtectionDomain, Result, lock,
};

/// How long a wait polls before it sleeps: about what the sleep would cost.
const SPIN: Duration = Duration::from_micros(50);

/// A posted work request. Its index in the slab is the `wr_id` that the device sees.
#[derive(Debug)]
pub(crate) struct Posted {
    pub id: u64,
    pub queue: Queue,
    pub buffer: Buffer,
    /// The MR of the loan that the request sends from.
    pub loan: Option<Arc<Registered>>,
    /// The endpoint of the queue pair. `None` for a receive on an SRQ.
    pub local: Option<Endpoint>,
}

/// Where work was posted.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Own(QpId),
    Shared(SrqId),
}

/// A completion queue. Clones share it, and any thread may poll or wait.
#[derive(Clone, Debug)]
pub struct CompletionQueue(pub(crate) Arc<Owned>);

#[derive(Debug)]
pub(crate) struct Owned {
    pub device: Device,
    pub id: CqId,
    pub notifier: Arc<CompChannel>,
    /// Held while the device is polled and while a queue pair is destroyed, so that an index is never
    /// reused between a CQE and its lookup.
    pub posted: Mutex<Slab<Posted>>,
    sleepers: AtomicUsize,
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.device.0.core.destroy_cq(self.id).is_err() {
            // A queue pair that could not be destroyed still refers to these buffers by key and address.
            // Leak them, so that neither is reused for other memory.
            std::mem::forget(std::mem::take(&mut *lock(&self.posted)));
        }
    }
}

/// A thread that may sleep on the CQ's one completion event. On drop it wakes the next sleeper.
struct Sleeper<'a>(&'a CompletionQueue);

impl Sleeper<'_> {
    /// Arms the CQ, and then polls for a completion that came before that.
    pub fn arm(&self) -> Result<Option<Completion>> {
        self.0.arm()?;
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
        let notifier = Arc::new(CompChannel::new().map_err(Error::new)?);
        let owner = device.0.new_owner();
        let spec = CqSpec {
            owner,
            entries,
            channel: Some(notifier.clone()),
            timestamps: false,
            ignore_overrun: false,
        };
        let (id, _) = device.0.core.create_cq(spec).map_err(Error::new)?;
        let (posted, sleepers) = Default::default();
        Ok(Self(Arc::new(Owned { device: device.clone(), id, notifier, posted, sleepers })))
    }

    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        if Arc::ptr_eq(&self.0.device.0, &device.0) {
            Ok(())
        } else {
            Err(Error::invalid("a completion queue is of another device"))
        }
    }

    /// Keeps `work` until its completion and calls `post`. If that fails, the error returns the buffer.
    pub(crate) fn post_tracked(
        &self,
        pd: &ProtectionDomain,
        work: Posted,
        whole: bool,
        post: impl FnOnce(u64, Sge) -> Result<()>,
    ) -> Result<(), PostError> {
        // Another device's key could name some other buffer here.
        let is_foreign = |memory: &Registered| !Arc::ptr_eq(&memory.pd.0, &pd.0);
        if is_foreign(&work.buffer.registered) {
            let error = Error::invalid("the buffer is of another protection domain");
            return Err(PostError { error, buffer: work.buffer });
        }
        if work.loan.as_deref().is_some_and(is_foreign) {
            let error = Error::invalid("the loan is of another protection domain");
            return Err(PostError { error, buffer: work.buffer });
        }
        let sge = work.buffer.sge(whole);
        let position = lock(&self.0.posted).insert(work);
        post(position as u64, sge).map_err(|error| PostError {
            error,
            buffer: lock(&self.0.posted).remove(position).buffer,
        })
    }

    fn take(&self, max_entries: usize, mut keep: impl FnMut(Completion)) -> Result<usize> {
        // Keys cannot be removed while the device is being polled.
        let mut ended_loans = Vec::new();
        let mut posted = lock(&self.0.posted);
        let taken = self.0.device.0.core.poll_cq(self.0.id, max_entries, |_, entry| {
            let mut work = posted.remove(entry.completion().id as usize);
            if let Some(last) = work.loan.take().and_then(Arc::into_inner) {
                ended_loans.push(last);
            }
            keep(Completion::new(entry, work));
        });
        taken.map_err(Error::new)
    }

    /// Takes a completion if there is one.
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut taken = None;
        self.take(1, |completion| taken = Some(completion))?;
        Ok(taken)
    }

    /// Appends up to `max_entries` completions to `into`, and returns how many.
    pub fn poll_into(&self, into: &mut Vec<Completion>, max_entries: usize) -> Result<usize> {
        self.take(max_entries, |completion| into.push(completion))
    }

    /// For a program with an event loop: clears the queue's descriptor, and has the next completion
    /// make it readable. Poll once more after this, for those that came before.
    pub fn arm(&self) -> Result<()> {
        while self.0.notifier.pop(drop).is_some() {}
        self.0.device.0.core.arm_cq(self.0.id, false).map_err(Error::new)
    }

    /// [`arm`](Self::arm), for an event loop beside threads that poll the queue. The descriptor becomes
    /// readable only when the queue holds a completion and they seem to have stopped, which the device
    /// notices within a few milliseconds. No poll is needed after this. Adapters have nothing like it.
    pub fn arm_when_unpolled(&self) -> Result<()> {
        while self.0.notifier.pop(drop).is_some() {}
        self.0.device.0.core.arm_cq_when_unpolled(self.0.id).map_err(Error::new)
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
                (None, left @ Some(_)) => _ = self.0.notifier.wait(left),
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
            crate::wait::Mode::Tokio.readable(self.as_fd()).await?;
        }
    }

    fn sleeper(&self) -> Sleeper<'_> {
        self.0.sleepers.fetch_add(1, SeqCst);
        Sleeper(self)
    }
}

/// The completion channel's descriptor: see [`arm`](CompletionQueue::arm).
impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.notifier.as_fd()
    }
}
