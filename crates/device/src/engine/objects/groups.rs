//! The multicast groups that this process's queue pairs have joined.

use std::collections::BTreeMap;

use anyverbs_transport::limits;
use anyverbs_wire::Gid;

use crate::engine::objects::table::QpId;
use crate::error::Error;

#[derive(Default)]
pub(crate) struct Groups(BTreeMap<Gid, Vec<QpId>>);

impl Groups {
    pub fn members(&self, group: Gid) -> &[QpId] {
        self.0.get(&group).map_or(&[], Vec::as_slice)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The groups that a queue pair is in.
    pub fn of(&self, qp: QpId) -> Vec<Gid> {
        self.0
            .iter()
            .filter(|(_, members)| members.contains(&qp))
            .map(|(&group, _)| group)
            .collect()
    }

    /// Whether a group can take another member.
    pub fn check_room(&self, group: Gid) -> Result<(), Error> {
        match self.members(group).len() as u32 {
            0 if self.0.len() as u32 == limits::GROUPS => {
                Err(Error::Exhausted("multicast group", limits::GROUPS))
            }
            limits::GROUP_MEMBERS => {
                Err(Error::Exhausted("QP in one multicast group", limits::GROUP_MEMBERS))
            }
            _ => Ok(()),
        }
    }

    pub fn add(&mut self, group: Gid, qp: QpId) {
        self.0.entry(group).or_default().push(qp);
    }

    pub fn remove(&mut self, group: Gid, qp: QpId) {
        self.0.entry(group).or_default().retain(|&member| member != qp);
        self.0.retain(|_, members| !members.is_empty());
    }
}
