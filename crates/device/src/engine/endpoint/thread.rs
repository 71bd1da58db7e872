//! The turns of the progress thread, and of a program's own event loop in its place.

use std::sync::Arc;
use std::time::Duration;

use anyverbs_sys::fork::PrivateFd;

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::progress::Pass;
use crate::engine::objects::cq::Unsignalled;
use crate::engine::policy::thread::TICK;
use crate::engine::schedule::List;
use crate::settings::policies::Policy;

/// How often blocked queue pairs are looked at when nothing else happens.
const BLOCKED_TICK: Duration = Duration::from_millis(50);

/// What the progress thread is to do after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextStep {
    Again,
    Sleep {
        timeout: Option<Duration>,
        /// Whether a readable socket is to end the sleep. The doorbell always does.
        network: bool,
    },
}

impl Endpoint {
    /// One turn of the progress thread. `rung` says that its doorbell or the daemon woke it. The caller is to signal
    /// the channels that are added to `unsignalled`, which does not grow, after it has released the endpoint.
    pub(crate) fn thread_turn(
        &mut self,
        rung: bool,
        now: Duration,
        unsignalled: &mut Unsignalled,
    ) -> NextStep {
        let had_reply = self.path.resources().arrivals().has_reply();
        self.path.resources_mut().cqs_mut().defer_signals(std::mem::take(unsignalled));
        let step = self.work_or_wait(rung, now);
        *unsignalled = self.path.resources_mut().cqs_mut().take_unsignalled();
        if !had_reply && self.path.resources().arrivals().has_reply() {
            let polls = self.path.resources_mut().arrivals_mut().take_message();
            if polls || self.program.is_external() || !self.policies.has(Policy::ReplySpin) {
                self.reply_spin.withdraw_allowance();
            } else {
                self.reply_spin.on_delivery_by_thread();
            }
        }
        step
    }

    fn work_or_wait(&mut self, rung: bool, now: Duration) -> NextStep {
        let (was_asleep, has_polled) = self.program.on_thread_turn();
        let woke = was_asleep || rung;
        let cqs = self.path.resources().cqs();
        let (notifications, any_armed) = (cqs.notifications(), cqs.any_armed());
        let links = self.path.links_mut();
        if woke {
            self.thread.on_wakeup(notifications);
            links.shm_mut().on_wakeup();
        }
        let standby = self.thread.stands_by(now, has_polled);
        let will_sleep = self.program.will_sleep(any_armed);
        if standby && !will_sleep && !self.program.is_external() {
            links.shm_mut().disarm();
            if rung {
                self.progress(Pass::Thorough);
            }
            self.path.send_delayed_acks();
            self.sweep_if_due(now);
            self.path.resources_mut().cqs_mut().arm_unpolled();
            self.thread.on_sleep();
            self.program.on_standby();
            return self.sleep(Some(TICK), false);
        }

        self.program.on_polling_stopped();
        self.path.resources_mut().siblings_mut().on_polling_stopped();
        self.path.resources_mut().cqs_mut().arm_deferred();
        let moved = self.progress(if woke { Pass::Thorough } else { Pass::Thread });
        self.sweep_if_due(now);
        if moved {
            self.program.on_thread_work();
            if self.thread.on_work(now) {
                self.path.links_mut().shm_mut().disarm();
            }
            NextStep::Again
        } else if self.thread.spins(now, self.path.resources().cqs().notifications()) {
            self.path.links_mut().shm_mut().set_polling(true);
            NextStep::Again
        } else {
            self.prepare_to_sleep(now)
        }
    }

    /// Tells the peers to ring the doorbell, and takes in what they have sent before they knew. Returns
    /// what [`Shm::arm`](crate::engine::links::shm::Shm::arm) does, and whether anything has moved.
    fn arm_doorbells(&mut self, may_coalesce: bool) -> (bool, bool) {
        let shm = self.path.links_mut().shm_mut();
        shm.set_polling(false);
        (shm.arm(may_coalesce), self.progress(Pass::Thorough))
    }

    /// A thread in standby watches its doorbell already. So where only rings lead here and nothing waits to
    /// be sent, it need not be woken just to tell the peers to ring that.
    pub(super) fn arm_in_threads_place(&mut self) {
        let links = self.path.links();
        if links.is_plain() && self.path.count(List::Blocked) == 0 && self.program.spare_wakeup() {
            self.path.resources_mut().siblings_mut().on_polling_stopped();
            self.arm_doorbells(false);
        }
    }

    fn prepare_to_sleep(&mut self, now: Duration) -> NextStep {
        // A program that waits for an event is to have it at once.
        let may_coalesce = !self.path.resources().cqs().any_armed() && !self.feeds_siblings;
        let (fresh_arming, moved) = self.arm_doorbells(may_coalesce);
        if moved {
            self.path.links_mut().shm_mut().disarm();
            self.thread.on_work(now);
            return NextStep::Again;
        }
        let was_congested = self.path.links().udp().is_congested();
        self.sweep(now);
        if was_congested && !self.path.links().udp().is_congested() {
            return NextStep::Again;
        }
        self.thread.on_sleep();
        let is_short = self.program.on_sleep(fresh_arming);
        let limits = [
            self.deadline.map(|deadline| deadline.saturating_sub(now)),
            self.chaos_deadline().map(|deadline| deadline.saturating_sub(now)),
            is_short.then_some(TICK),
            (self.path.count(List::Blocked) > 0).then_some(BLOCKED_TICK),
        ];
        // The program's event loop does not know the socket of an address that came after it took over.
        let is_watched = self.program.is_external() && self.path.links().udp().is_watched();
        self.sleep(limits.into_iter().flatten().min(), !is_watched)
    }

    fn sleep(&self, timeout: Option<Duration>, network: bool) -> NextStep {
        let timeout = timeout.into_iter().chain(self.path.links().timeout()).min();
        NextStep::Sleep { timeout, network }
    }

    /// Whether any QP waits for a response.
    pub(crate) fn has_timers(&self) -> bool {
        self.path.count(List::Timed) > 0
    }

    /// The sockets that packets arrive on.
    pub fn descriptors(&self) -> &[Arc<PrivateFd>] {
        self.path.links().udp().descriptors()
    }

    /// From now on the program watches the sockets and runs the timers, and the thread does not.
    pub fn take_over(&mut self) {
        self.program.set_external();
        self.path.on_take_over();
    }

    /// Takes in what has arrived on the socket at position `readable`, or on all, and sends what can go.
    pub fn drive(&mut self, readable: Option<usize>) {
        if let Some(position) = readable {
            self.path.links_mut().udp_mut().on_readable(position);
        }
        self.progress(if readable.is_some() { Pass::Program } else { Pass::Thorough });
    }

    /// Acts on the timers that have expired, and says how soon to [`drive`](Self::drive) in any case.
    pub fn poll_timeout(&mut self) -> Option<Duration> {
        let now = self.platform.now();
        self.path.send_delayed_acks();
        self.sweep(now);
        let links = self.path.links();
        let is_blocked = self.path.count(List::Blocked) > 0 && !links.udp().is_holding_back();
        let deadline = if is_blocked { Some(now) } else { self.deadline };
        deadline
            .into_iter()
            .chain(self.chaos_deadline())
            .map(|deadline| deadline.saturating_sub(now))
            .chain(links.timeout())
            .min()
    }
}
