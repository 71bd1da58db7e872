//! Joining and leaving multicast groups.

use std::sync::atomic::Ordering::SeqCst;

use anyverbs_control::Counters;
use anyverbs_transport::QpType;
use anyverbs_wire::Gid;

use crate::engine::endpoint::Endpoint;
use crate::engine::objects::table::QpId;
use crate::error::Error;

impl Endpoint {
    pub fn attach(&mut self, id: QpId, group: Gid) -> Result<(), Error> {
        self.check_working()?;
        if self.path.qps_mut().get(id)?.qp().qp_type() != QpType::Ud || !group.ip().is_multicast() {
            return Err(Error::Invalid(
                "only a UD QP can be attached, and only to a multicast GID",
            ));
        }
        if self.path.groups().members(group).contains(&id) {
            return Ok(());
        }
        self.common().group_sizes().add(group)?;
        if self.path.groups().members(group).is_empty() {
            let joined = self.path.links_mut().udp_mut().join(group);
            joined.inspect_err(|_| self.common().group_sizes().remove(group))?;
            self.program.on_new_socket();
        }
        self.path.groups_mut().add(group, id);
        self.publish_membership();
        Ok(())
    }

    pub fn detach(&mut self, id: QpId, group: Gid) -> Result<(), Error> {
        if !self.path.groups().members(group).contains(&id) {
            return Err(Error::Invalid("the QP is not attached to the group"));
        }
        self.leave_group(id, group);
        Ok(())
    }

    pub(super) fn leave_group(&mut self, id: QpId, group: Gid) {
        self.path.groups_mut().remove(group, id);
        self.common().group_sizes().remove(group);
        if self.path.groups().members(group).is_empty() {
            self.path.links_mut().udp_mut().leave(group);
            self.program.on_new_socket();
        }
        self.publish_membership();
    }

    fn publish_membership(&self) {
        let Counters { stats_page, slot, endpoint, .. } = self.path.resources().counters();
        let (members, own) = (stats_page.multicast_endpoints(slot.0), 1 << endpoint.index());
        if self.path.groups().is_empty() {
            members.fetch_and(!own, SeqCst);
        } else {
            members.fetch_or(own, SeqCst);
        }
    }
}
