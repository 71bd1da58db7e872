//! Taking a queue pair from INIT to RTS in one step.

use anyverbs_transport::{QpAttr, State};

use crate::{Device, Error, QpId};

impl Device {
    /// Makes the changes for RTR and for RTS, or refuses and makes neither. No state change leads
    /// back from RTR without discarding the receives. For `--fault` these are two calls.
    pub fn connect_qp(&self, id: QpId, rtr: &QpAttr, rts: &QpAttr) -> Result<(), Error> {
        drop(self.enter_to_modify(rtr)?);
        let mut guard = self.enter_to_modify(rts)?;
        let qp = &guard.qps.table.get(id)?.qp;
        self.check_route(rtr, qp.attributes().mtu)?;
        rts.check(qp.qp_type(), State::Rtr)?;
        guard.apply_changes(id, rtr)?;
        guard.apply_changes(id, rts)?;
        drop(guard);
        self.check_peer(rtr);
        Ok(())
    }
}
