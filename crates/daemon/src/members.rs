//! The processes that have a slot.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyverbs_control::{Identity, NetAddress, Slot};
use anyverbs_transport::limits;

pub(crate) struct Member {
    pub client: usize,
    pub identity: Identity,
    pub doorbell: Rc<OwnedFd>,
    pub addresses: Vec<NetAddress>,
    /// The members that it shares a channel with.
    pub linked: BTreeSet<Slot>,
    /// The members that it is to share a channel with, whichever of the two has asked.
    pub pending_links: BTreeSet<Slot>,
}

#[derive(Default)]
pub(crate) struct Members {
    pub by_slot: BTreeMap<Slot, Member>,
    last: u8,
}

impl Members {
    /// The next free slot. Slots are assigned round robin, so that a dead process's QP numbers are not
    /// reused at once.
    pub fn next_free_slot(&mut self) -> Option<Slot> {
        let mut turn = (self.last + 1..=limits::PROCESSES).chain(1..=self.last).map(Slot);
        let slot = turn.find(|slot| !self.by_slot.contains_key(slot))?;
        self.last = slot.0;
        Some(slot)
    }

    pub fn listen_on(&self, address: NetAddress) -> bool {
        self.by_slot.values().any(|member| member.addresses.contains(&address))
    }
}
