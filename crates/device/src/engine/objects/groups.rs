//! The multicast groups that this process's queue pairs have joined.

use std::collections::BTreeMap;

use anyverbs_transport::limits;
use anyverbs_wire::Gid;

use crate::engine::objects::table::QpId;
use crate::error::Error;

/// How many QPs of the whole device are in each group.
#[derive(Default)]
pub(crate) struct GroupSizes(BTreeMap<Gid, u32>);

impl GroupSizes {
    /// Counts another member, unless that is past a limit.
    pub fn add(&mut self, group: Gid) -> Result<(), Error> {
        match self.0.get(&group) {
            None => Error::check_room("multicast group", self.0.len(), limits::GROUPS)?,
            Some(&size) => Error::check_room(
                "QP in one multicast group",
                size as usize,
                limits::GROUP_MEMBERS,
            )?,
        }
        *self.0.entry(group).or_default() += 1;
        Ok(())
    }

    pub fn remove(&mut self, group: Gid) {
        self.0.entry(group).and_modify(|size| *size -= 1);
        self.0.retain(|_, size| *size > 0);
    }
}

/// One endpoint's members of each group.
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

    pub fn add(&mut self, group: Gid, qp: QpId) {
        self.0.entry(group).or_default().push(qp);
    }

    pub fn remove(&mut self, group: Gid, qp: QpId) {
        self.0.entry(group).or_default().retain(|&member| member != qp);
        self.0.retain(|_, members| !members.is_empty());
    }
}
