//! What must happen before a queue pair stops, a peer is given up or the process leaves.
//!
//! An adapter handles a packet when it arrives, and this device in its next pass. So an ACK can still
//! be unread, or unsent, when news that followed it has come by another way.

use anyverbs_control::Slot;

use crate::QpId;
use crate::engine::{Engine, ProgressMode};
use crate::links::{DrainScope, RING_PASSES};
use crate::schedule::List;

impl Engine {
    /// Sends all that can go and that peers are owed.
    pub fn quiesce(&mut self, scope: DrainScope) {
        // What other processes have executed for our XRC receive QPs is acknowledged through us.
        for executor in self.resources.xrc.executors() {
            self.drain(Some(executor));
        }
        if self.schedule.len(List::Blocked) > 0 {
            self.retry_blocked(true);
        }
        self.send_delayed_acks();
        self.links.release(scope);
        self.send_batch();
    }

    /// Takes in what has arrived for a QP, and then [`part`](Self::part)s.
    pub fn quiesce_qp(&mut self, id: QpId) {
        let Some(qpc) = self.qps.table.find(id) else { return };
        let (peer, route) = (qpc.qp.attributes().dest, qpc.qp.attributes().route);
        if qpc.qp.state().receives() {
            self.drain(route.local.then(|| Slot::of(peer)));
        }
        self.quiesce(DrainScope::ResponsesTo(peer));
    }

    /// Takes in what a process of this host has sent, or else the network. A stream that goes on
    /// meanwhile cannot keep it here.
    pub fn drain(&mut self, from: Option<Slot>) {
        for _ in 0..RING_PASSES {
            let unread = from.is_none_or(|slot| self.links.shm.has_unread(slot));
            if !unread || !self.progress(ProgressMode::Thorough) {
                break;
            }
            self.policy.on_post();
        }
        if let Some(slot) = from {
            self.take_owed_acks(slot);
        }
    }
}
