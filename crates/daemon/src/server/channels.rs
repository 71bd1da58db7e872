//! The channels between members.
//!
//! The daemon keeps a channel's file open until it has sent it to both ends, and n processes can ask for
//! n²/2 channels at once. So a request is only noted at first. The channel is made when both ends can
//! take it, or when one can and the daemon can afford to keep it for the other, which may be stopped.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyverbs_control::{Slot, ToClient};
use anyverbs_sys::channel;
use rustix::process::{Resource, getrlimit};

use super::Daemon;
use crate::client::Client;
use crate::members::Link;

/// `Linked` carries the channel and the peer's doorbell.
const LINKED_FDS: usize = 2;

/// How many descriptors may wait in outboxes. The rest of `ulimit -n` is for clients and ports.
pub(super) fn max_queued_fds() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4)
}

impl Daemon {
    /// Notes that two endpoints are to have a channel, unless they have one. Returns false if they cannot.
    pub(super) fn request_link(&mut self, link: Link) -> bool {
        let other = self.members.by_slot.get(&link.peer.slot());
        let Some(other) = other.filter(|_| link.peer.slot() != link.own.slot()) else {
            return false;
        };
        if other.linked.contains(&link.reversed()) {
            return true;
        }
        for link in [link, link.reversed()] {
            if let Some(member) = self.members.by_slot.get_mut(&link.own.slot()) {
                member.pending_links.insert(link);
            }
        }
        true
    }

    /// Makes as many of a member's pending channels as it can take now.
    pub(super) fn make_pending_links(&mut self, slot: Slot) {
        while self.can_take_channel(slot)
            && let Some(link) = self.next_pending_link(slot)
        {
            match channel::create() {
                Ok(channel) => {
                    let channel = Rc::new(channel);
                    self.send_channel(link.reversed(), channel.clone());
                    self.send_channel(link, channel);
                }
                // Descriptors will be free again when the outboxes have drained.
                Err(_) if self.queued_fds() > 0 => return,
                Err(_) => {
                    self.unlink(slot, link.peer.slot());
                    self.unlink(link.peer.slot(), slot);
                }
            }
        }
    }

    fn next_pending_link(&self, slot: Slot) -> Option<Link> {
        let pending = &self.members.by_slot[&slot].pending_links;
        let may_queue = !pending.is_empty() && self.may_queue_fds();
        pending.iter().copied().find(|link| {
            let peer = link.peer.slot();
            self.can_take_channel(peer) || (may_queue && !self.client_of(peer).is_backlogged())
        })
    }

    fn client_of(&self, slot: Slot) -> &Client {
        &self.clients[self.members.by_slot[&slot].client]
    }

    fn can_take_channel(&self, slot: Slot) -> bool {
        self.client_of(slot).outbox.has_room_for(LINKED_FDS)
    }

    fn queued_fds(&self) -> usize {
        self.clients.iter().map(|(_, client)| client.outbox.queued_fds()).sum()
    }

    /// Whether the daemon can afford to keep more descriptors for a client that cannot take them yet.
    pub(super) fn may_queue_fds(&self) -> bool {
        self.queued_fds() < self.max_queued_fds
    }

    fn send_channel(&mut self, link: Link, channel: Rc<OwnedFd>) {
        let other = &self.members.by_slot[&link.peer.slot()];
        let message = ToClient::Linked(link.own.index(), link.peer, other.identity);
        let doorbell = other.doorbell.clone();
        if let Some(member) = self.members.by_slot.get_mut(&link.own.slot()) {
            member.pending_links.remove(&link);
            member.linked.insert(link);
            self.clients[member.client].send(message, vec![channel, doorbell]);
        }
    }

    /// Tells a member that its channels to `peer`, if it has any or waits for any, are gone.
    pub(super) fn unlink(&mut self, member: Slot, peer: Slot) {
        let Some(member) = self.members.by_slot.get_mut(&member) else { return };
        let before = member.linked.len() + member.pending_links.len();
        member.linked.retain(|link| link.peer.slot() != peer);
        member.pending_links.retain(|link| link.peer.slot() != peer);
        let client = &mut self.clients[member.client];
        // Peers that come and go must not fill the outbox of a process that is stopped.
        if member.linked.len() + member.pending_links.len() < before
            && !client.outbox.says_gone(peer)
        {
            client.send(ToClient::Gone(peer), Vec::new());
        }
    }
}
