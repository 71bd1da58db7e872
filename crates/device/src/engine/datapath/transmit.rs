//! Giving the queue pairs on the schedule's lists their turns to send, and running their timers.

use std::time::Duration;

use anyverbs_control::stats_page::ProcessFlag;
use anyverbs_control::{Slot, Traffic};

use crate::engine::datapath::{Datapath, Queues};
use crate::engine::event::Event;
use crate::engine::objects::host::with_host;
use crate::engine::objects::table::QpId;
use crate::engine::schedule::List;

/// QPs that one pass of the program's finds waiting for a full ring, before it moves on.
const MAX_REFUSED: u32 = 8;

impl Datapath {
    /// Lets one QP send.
    pub fn transmit(&mut self, id: QpId) {
        let Queues { qps, resources, output, .. } = &mut self.queues;
        if let Some(qpc) = qps.find_mut(id) {
            output.transmit(qpc, resources, &mut self.links);
        }
    }

    /// Lets the QPs send that have received a packet. If `may_delay_acks` says so, a lone ACK for the network
    /// waits for the next pass, so that it can travel with the program's reply.
    #[inline(always)]
    pub fn transmit_ready(&mut self, may_delay_acks: impl Fn() -> bool) {
        if self.count(List::Ready) > 0 {
            self.give_ready_turns(may_delay_acks());
        }
    }

    #[inline(never)]
    fn give_ready_turns(&mut self, may_delay_acks: bool) {
        let Self { queues: Queues { qps, resources, output, .. }, links } = self;
        while let Some(qpc) = output.schedule.take(List::Ready, qps) {
            if qpc.local_peer().is_none()
                && qpc.qp().has_only_an_ack()
                && may_delay_acks
                && output.pending_acks.record_if_pending(qpc)
            {
                output.schedule.add(List::AckPending, qpc);
            } else {
                output.transmit(qpc, resources, links);
            }
        }
        self.serve_budgets();
    }

    pub fn send_delayed_acks(&mut self) {
        let Self { queues: Queues { qps, resources, output, .. }, links } = self;
        while let Some(qpc) = output.schedule.take(List::AckPending, qps) {
            output.transmit(qpc, resources, links);
        }
        self.serve_budgets();
        self.send_batch();
    }

    /// Lets the QPs send whose turn at a budget has come.
    #[inline(always)]
    pub(super) fn serve_budgets(&mut self) {
        if self.awaits_credit() {
            self.give_turns();
        }
    }

    #[inline(never)]
    fn give_turns(&mut self) {
        while let Some(id) = self.queues.output.budgets.next_turn() {
            self.take_turn(id);
        }
    }

    fn take_turn(&mut self, id: QpId) {
        let Queues { qps, resources, output, .. } = &mut self.queues;
        let Some(qpc) = qps.find_mut(id) else { return };
        qpc.charge().on_turn();
        output.transmit_within_budget(qpc, resources, &mut self.links, true);
        output.watch_timer(qpc);
    }

    /// Gives up waiting for silent receivers' budgets, and returns when to call this again.
    pub fn run_budget_timers(&mut self, now: Duration) -> Option<Duration> {
        if !self.awaits_credit() {
            return None;
        }
        let (silent, deadline) = self.queues.output.budgets.on_timer(now);
        silent.into_iter().for_each(|id| self.take_turn(id));
        deadline
    }

    /// Acts on the QPs' timers that have expired, and returns the earliest deadline.
    pub fn run_timers(&mut self, now: Duration) -> Option<Duration> {
        let mut earliest = self.sweep_timed(now);
        // A QP that times out gives its credit to others, whose timers then need their deadlines too.
        let sent = self.links.frames_sent();
        self.serve_budgets();
        if self.links.frames_sent() != sent {
            earliest = self.sweep_timed(now);
        }
        earliest
    }

    fn sweep_timed(&mut self, now: Duration) -> Option<Duration> {
        let mut earliest = None;
        for _ in 0..self.count(List::Timed) {
            earliest = earliest.into_iter().chain(self.tick_next(now)).min();
        }
        earliest
    }

    /// Acts on the timer of the first QP that has one, and returns its deadline.
    #[inline(never)]
    fn tick_next(&mut self, now: Duration) -> Option<Duration> {
        let Self { queues: Queues { qps, resources, output, .. }, links } = self;
        let qpc = output.schedule.take(List::Timed, qps)?;
        let (peer, number, dest) =
            (qpc.local_peer(), qpc.bindings().number, qpc.qp().attributes().dest);
        let mut recorded = Vec::new();
        let is_behind = |lag: &mut _| {
            let Some(peer) = peer else { return false };
            // The peer may have been stopped between executing the request and answering it. What is in
            // the ring comes first.
            if !links.shm().has_unread(peer) {
                recorded.extend(output.pending_acks.take_from_peer(peer, number));
            }
            !recorded.is_empty() || links.shm_mut().is_behind(dest, number, lag)
        };
        let (qp, mut host) = with_host(qpc, resources);
        let has_acted = qp.tick(now, is_behind, &mut host);
        for ack in &recorded {
            // The ACK is dropped as stale if the peer has sent it after all.
            let _ = qp.receive(&ack.packet(), &mut host);
        }
        if has_acted || (!qp.is_timed() && peer.is_none()) {
            output.transmit(qpc, resources, links);
        } else {
            output.watch_timer(qpc);
        }
        let (counters, qp) = (resources.counters(), qpc.qp_mut());
        counters.add(Traffic::Retries, qp.take_resends().into());
        counters.add(Traffic::RnrNaks, qp.take_rnr_naks().into());
        let loses = |slot: Slot| counters.stats_page.has_flag(ProcessFlag::Lossy, slot.0);
        qp.deadline(now, peer.is_none_or(|peer| loses(peer) || loses(counters.slot)))
    }

    /// Gives the blocked queue pairs a turn, and says whether any used it. Unless `all` must have
    /// one, the effort spent on full rings is bounded.
    #[inline(never)]
    pub fn retry_blocked(&mut self, all: bool) -> bool {
        let Self { queues: Queues { qps, resources, output, .. }, links } = self;
        let (before, mut refused) = (links.frames_sent(), 0);
        links.shm_mut().retry_all(true);
        for _ in 0..output.schedule.len(List::Blocked) {
            let Some(qpc) = output.schedule.take(List::Blocked, qps) else { break };
            if qpc.local_peer().is_some() && links.shm().is_full(qpc.qp().attributes().dest) {
                output.schedule.add(List::Blocked, qpc);
                // Rotating the list a little at each pass still brings every QP to the front.
                refused += 1;
                if refused == MAX_REFUSED && !all {
                    break;
                }
            } else {
                output.transmit(qpc, resources, links);
            }
        }
        let none_left = output.schedule.len(List::Blocked) == 0;
        if none_left {
            links.shm_mut().retry_all(false);
        }
        self.serve_budgets();
        self.links.frames_sent() != before || none_left
    }

    /// Sends the batch of UDP packets, and then erases the records of the ACKs that have left.
    #[inline(always)]
    pub fn send_batch(&mut self) {
        if !self.links.is_plain() {
            self.finish_output();
        } else if self.queues.output.pending_acks.any() {
            self.queues.output.pending_acks.erase_sent(&mut self.queues.qps);
        }
    }

    #[inline(never)]
    fn finish_output(&mut self) {
        let Self { queues: Queues { qps, resources, output, tracer, .. }, links } = self;
        if links.udp_mut().send_batch() && output.pending_acks.any() {
            output.pending_acks.erase_sent(qps);
        }
        links.take_sent(|header, length| tracer.emit(resources, Event::Sent(header, length)));
        while let Some(error) = links.take_error() {
            tracer.emit(resources, Event::LinkFailed(&error));
        }
    }
}
