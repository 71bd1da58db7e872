//! What must happen before a queue pair stops, a peer is given up or the process leaves.
//!
//! An adapter handles a packet when it arrives, and this device in its next pass. So an ACK can still
//! be unread, or unsent, when a disconnect that followed it has come by another way.

use anyverbs_control::{Counters, PendingAck, Slot};

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::progress::Pass;
use crate::engine::event::Event;
use crate::engine::links::fault_queue::DrainScope;
use crate::engine::links::peer::RING_PASSES;
use crate::engine::objects::table::QpId;
use crate::engine::schedule::List;

impl Endpoint {
    /// Sends every pending ACK, and all else that can go. A request that `--chaos` holds back stays: nothing
    /// promises that it has left before its completion.
    pub(super) fn quiesce(&mut self, scope: DrainScope) {
        // What other processes have executed for our XRC receive QPs is acknowledged through us.
        for executor in self.xrc.executors() {
            self.drain(Some(executor));
        }
        if let Some(chaos) = self.path.resources_mut().chaos() {
            chaos.release_responses(None);
        }
        if self.path.count(List::Blocked) > 0 {
            self.path.retry_blocked(true);
        }
        self.path.send_delayed_acks();
        self.path.links_mut().release(scope);
        self.path.send_batch();
    }

    /// Takes in what has arrived for a QP, and then [quiesces](Self::quiesce).
    pub(super) fn quiesce_qp(&mut self, id: QpId) {
        let Some(qpc) = self.path.qps().find(id) else { return };
        let peer = qpc.qp().attributes().dest;
        if qpc.qp().state().receives() {
            self.drain(qpc.local_peer());
        }
        self.quiesce(DrainScope::ResponsesTo(peer));
    }

    /// Takes in what a process of this host has sent, or else the network. A stream that goes on
    /// meanwhile cannot keep the caller here.
    pub(super) fn drain(&mut self, from: Option<Slot>) {
        if let Some(slot) = from {
            self.path.links_mut().shm_mut().expect_frames(slot);
        }
        for _ in 0..RING_PASSES {
            let unread = from.is_none_or(|slot| self.path.links().shm().has_unread(slot));
            if !unread || !self.progress(Pass::Thorough) {
                break;
            }
            self.program.on_post();
        }
        if let Some(slot) = from {
            self.take_pending_acks(slot);
        }
    }

    /// Takes the ACKs that a local process had not sent yet when it died.
    fn take_pending_acks(&mut self, from: Slot) {
        let counters @ Counters { stats_page, .. } = self.path.resources().counters();
        if !stats_page.has_died(from.0) {
            return;
        }
        let is_ours = |it: &PendingAck| {
            it.grh.is_none() && counters.endpoint_of(it.header.dest) == counters.endpoint
        };
        let acks: Vec<_> = PendingAck::take(stats_page, from, is_ours).collect();
        for ack in &acks {
            // The ACK is dropped as stale if the process had sent it after all.
            let _ = self.path.deliver(&mut self.xrc, &ack.packet(), from);
        }
        self.finish_pass(Pass::Thorough, !acks.is_empty());
    }

    /// Whether something that has been posted still waits for its channel to be made, or for room in a
    /// socket. A caller that is about to destroy a QP or to leave should give that a moment.
    pub fn has_unsent_output(&self) -> bool {
        let links = self.path.links();
        let is_held = links.timeout().is_some() || self.path.count(List::Blocked) > 0;
        let awaits_room = links.udp().is_holding_back() || self.path.awaits_credit();
        !self.failed && (awaits_room || (is_held && links.shm().awaits_channel()))
    }

    /// [`has_unsent_output`](Self::has_unsent_output), unless that is clearly another QP's.
    pub fn has_unsent_output_of(&self, id: QpId) -> bool {
        let has_output = self.path.qps().find(id).is_some_and(|qpc| qpc.qp().has_output());
        (has_output || self.path.links().tap().is_some()) && self.has_unsent_output()
    }

    /// Sends the ACKs that wait for a reply to travel with.
    pub fn send_delayed_acks(&mut self) {
        self.path.send_delayed_acks();
    }

    /// The process is ending, or closing the device.
    pub fn leave(&mut self) {
        self.quiesce(DrainScope::All);
        if let Some(chaos) = self.path.resources_mut().chaos() {
            chaos.complete_stores();
        }
        self.path.emit(Event::Exiting);
    }
}
