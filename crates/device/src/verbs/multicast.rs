//! Joining and leaving multicast groups.

use anyverbs_sys::stats_page::ProcessFlag;
use anyverbs_transport::QpType;
use anyverbs_wire::Gid;

use crate::engine::Engine;
use crate::{Device, Error, QpId, Verb};

impl Device {
    /// Lets a UD queue pair receive what is sent to a group. Joining again changes nothing.
    pub fn attach(&self, id: QpId, group: Gid) -> Result<(), Error> {
        let mut engine = self.enter_verb_unfailed(Verb::AttachMcast)?;
        if engine.qps.table.get(id)?.qp.qp_type() != QpType::Ud || !group.ip().is_multicast() {
            return Err(Error::Invalid(
                "only a UD QP can be attached, and only to a multicast GID",
            ));
        }
        let members = engine.qps.groups.members(group);
        if members.contains(&id) {
            return Ok(());
        }
        let first = members.is_empty();
        engine.qps.groups.check_room(group)?;
        if first {
            engine.links.udp.join(group)?;
            engine.policy.on_new_socket();
        }
        engine.qps.groups.add(group, id);
        engine.counters.stats_page.set_flag(ProcessFlag::Multicast, engine.counters.slot.0, true);
        Ok(())
    }

    /// Ends an attachment.
    pub fn detach(&self, id: QpId, group: Gid) -> Result<(), Error> {
        let mut engine = self.lock()?;
        if !engine.qps.groups.members(group).contains(&id) {
            return Err(Error::Invalid("the QP is not attached to the group"));
        }
        engine.leave(id, group);
        Ok(())
    }
}

impl Engine {
    pub(crate) fn leave(&mut self, id: QpId, group: Gid) {
        self.qps.groups.remove(group, id);
        if self.qps.groups.members(group).is_empty() {
            self.links.udp.leave(group);
            self.policy.on_new_socket();
        }
        self.counters.stats_page.set_flag(
            ProcessFlag::Multicast,
            self.counters.slot.0,
            !self.qps.groups.is_empty(),
        );
    }
}
