//! Joining and leaving multicast groups.

use anyverbs_control::Counters;
use anyverbs_sys::stats_page::ProcessFlag;
use anyverbs_transport::QpType;
use anyverbs_wire::Gid;

use crate::engine::datapath::Datapath;
use crate::engine::endpoint::Endpoint;
use crate::engine::objects::table::QpId;
use crate::error::Error;

impl Endpoint {
    pub fn attach(&mut self, id: QpId, group: Gid) -> Result<(), Error> {
        self.check_working()?;
        let Datapath { qps, groups, output, .. } = &mut self.path;
        if qps.get(id)?.qp.qp_type() != QpType::Ud || !group.ip().is_multicast() {
            return Err(Error::Invalid(
                "only a UD QP can be attached, and only to a multicast GID",
            ));
        }
        if groups.members(group).contains(&id) {
            return Ok(());
        }
        groups.check_room(group)?;
        if groups.members(group).is_empty() {
            output.links.udp.join(group)?;
            self.program.on_new_socket();
        }
        groups.add(group, id);
        self.publish_membership();
        Ok(())
    }

    pub fn detach(&mut self, id: QpId, group: Gid) -> Result<(), Error> {
        if !self.path.groups.members(group).contains(&id) {
            return Err(Error::Invalid("the QP is not attached to the group"));
        }
        self.leave_group(id, group);
        Ok(())
    }

    pub(super) fn leave_group(&mut self, id: QpId, group: Gid) {
        self.path.groups.remove(group, id);
        if self.path.groups.members(group).is_empty() {
            self.path.output.links.udp.leave(group);
            self.program.on_new_socket();
        }
        self.publish_membership();
    }

    fn publish_membership(&self) {
        let Counters { stats_page, slot } = &self.path.resources.counters;
        stats_page.set_flag(ProcessFlag::Multicast, slot.0, !self.path.groups.is_empty());
    }
}
