//! Shared receive queues.

use std::sync::Arc;

use anyverbs_device::{SrqId, SrqSpec};

use crate::cq::{Posted, Queue};
use crate::{
    Buffer, CompletionQueue, Error, PostError, ProtectionDomain, QpOptions, QueuePair, Result, lock,
};

/// Receives that many RC queue pairs draw on. Clones share it, and its queue pairs keep it.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue(pub(crate) Arc<Owned>);

#[derive(Debug)]
pub(crate) struct Owned {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    pub id: SrqId,
}

impl Drop for Owned {
    fn drop(&mut self) {
        let mut posted = lock(&self.cq.0.posted);
        if self.pd.core().destroy_srq(self.id).is_ok() {
            posted.retain(|_, posted| posted.queue != Queue::Shared(self.id));
        }
    }
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, cq: &CompletionQueue, depth: u32) -> Result<Self> {
        cq.check_device(pd.device())?;
        let owner = pd.device().0.new_owner();
        let spec = SrqSpec { owner, pd: pd.0.id, depth, sges: 1, xrc: None };
        let id = pd.core().create_srq(&spec).map_err(Error::new)?;
        Ok(Self(Arc::new(Owned { pd: pd.clone(), cq: cq.clone(), id })))
    }

    /// Makes an RC queue pair that takes its receives from this queue. [`QpOptions::receives`] is ignored.
    pub fn create_qp(&self, sends: &CompletionQueue, options: &QpOptions) -> Result<QueuePair> {
        QueuePair::new(&self.0.pd, crate::QpType::Rc, [sends, &self.0.cq], Some(self), options)
    }

    /// Posts a receive. Its completion carries `id`, and the number of the queue pair that took it.
    pub fn post_receive(&self, id: u64, buffer: Buffer) -> Result<(), PostError> {
        let Owned { pd, cq, id: srq } = &*self.0;
        let posted = Posted { id, queue: Queue::Shared(*srq), buffer, loan: None, local: None };
        cq.post_tracked(pd, posted, true, |id, sge| {
            pd.core().post_srq_receives(*srq, [(id, &[sge][..])].into_iter()).map_err(Error::new)
        })
    }
}
