//! What concerns one queue pair among those of a shared receive queue. No C verb does either.

use anyverbs_transport::{QpAttr, State};

use crate::{Device, Error, QpId};

impl Device {
    /// Lets a queue pair take receives from its shared queue until it has taken `total` in all.
    pub fn limit_shared_receives(&self, id: QpId, total: u64) -> Result<(), Error> {
        self.lock()?.qps.table.get(id)?.qp.limit_shared_receives(total);
        Ok(())
    }

    /// Stops a queue pair, and names the receives that it has taken and that nobody has polled.
    /// Destroying it forgets those, and nothing else would tell that their memory is free.
    pub fn reclaim_srq_receives(&self, id: QpId) -> Result<Vec<u64>, Error> {
        self.modify_qp(id, &QpAttr { state: Some(State::Error), ..QpAttr::default() })?;
        let mut engine = self.lock()?;
        let Some(cq) = engine.qps.table.get(id)?.bindings.receive_cq else { return Ok(Vec::new()) };
        let entries = engine.resources.cqs.get(cq)?.entries.iter();
        let taken = entries.filter(|entry| entry.qp == id && entry.completion.opcode.is_receive());
        Ok(taken.map(|entry| entry.completion.id).collect())
    }
}
