//! A progress pass takes in what has arrived and sends what can go. A sweep runs the timers.

use std::time::Duration;

use crate::engine::endpoint::Endpoint;
use crate::engine::links::fault_queue::DrainScope;
use crate::engine::schedule::List;
use crate::settings::policies::Policy;

/// The least time between two checks of the peers' backlogs and of idle sockets.
const LINK_CHECK: Duration = Duration::from_micros(2);
/// The least time between two sweeps of the timers, and what each running timer adds to it.
const SWEEP: Duration = Duration::from_micros(10);
const SWEEP_PER_TIMER: Duration = Duration::from_nanos(500);

/// Who runs a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    /// The program, which may be about to post a reply that an ACK can travel with.
    Program,
    /// The progress thread, in a loop.
    Thread,
    /// Anyone who may not run another soon. This pass must overlook nothing.
    Thorough,
}

impl Endpoint {
    /// Runs a pass, and says whether anything moved.
    #[inline(never)]
    pub(super) fn progress(&mut self, pass: Pass) -> bool {
        self.read_messages();
        if self.path.links().is_observed() {
            return self.progress_observed(pass);
        }
        let moved = self.path.receive_unobserved(&mut self.xrc, pass == Pass::Thorough);
        self.finish_pass(pass, moved)
    }

    #[cold]
    fn progress_observed(&mut self, pass: Pass) -> bool {
        self.path.resources_mut().end_delays();
        if let Some(chaos) = self.path.resources_mut().chaos() {
            chaos.on_pass();
        }
        let released = self.path.links_mut().release(DrainScope::None);
        let moved = self.path.receive_observed(&mut self.xrc, pass == Pass::Thorough);
        self.finish_pass(pass, moved || released)
    }

    /// What is left of a pass after the rings have been read.
    #[inline(always)]
    pub(super) fn finish_pass(&mut self, pass: Pass, mut moved: bool) -> bool {
        if self.path.links().udp().is_open() {
            moved |= self.receive_udp(pass);
        }
        self.transmit_after_pass(pass, moved)
    }

    #[inline(always)]
    fn transmit_after_pass(&mut self, pass: Pass, mut moved: bool) -> bool {
        if self.path.count(List::Blocked) > 0 {
            moved |= self.path.retry_blocked(pass == Pass::Thorough);
        }
        if moved {
            self.path
                .transmit_ready(|| pass == Pass::Program && self.policies.has(Policy::AckDelay));
            if self.path.has_deferred_work() {
                self.run_deferred();
            }
        } else {
            self.path.links_mut().shm_mut().on_idle();
        }
        moved
    }

    #[inline(never)]
    fn receive_udp(&mut self, pass: Pass) -> bool {
        self.path.send_delayed_acks();
        self.path.receive_udp(&mut self.xrc, pass == Pass::Thorough)
    }

    /// An adapter has judged every packet that came before a call which makes a QP ready for it. This device
    /// would do so only in its next pass, and so hide that the call came too late.
    #[inline(always)]
    pub(super) fn judge_earlier_packets(&mut self) {
        if self.path.resources().has_chaos() {
            anyverbs_wire::cold_path();
            self.progress(Pass::Thorough);
        }
    }

    /// A pass on behalf of the program. It is compiled once more for where rings are the only links.
    #[inline(never)]
    pub(super) fn program_pass(&mut self) {
        let moved = if self.path.links().is_plain() {
            self.read_messages();
            let moved = self.path.receive_unobserved(&mut self.xrc, false);
            self.transmit_after_pass(Pass::Program, moved)
        } else {
            anyverbs_wire::cold_path();
            self.progress(Pass::Program)
        };
        self.count_program_pass(moved);
    }

    /// A pass for a thread whose poll on another endpoint has found nothing. Says whether anything moved.
    pub(crate) fn help(&mut self) -> bool {
        let moved = self.progress(Pass::Program);
        self.count_program_pass(moved);
        self.path.links_mut().shm_mut().set_polling(self.program.on_poll(true));
        moved
    }

    /// For a call that needs no pass: runs one now and then all the same, so that a program which posts
    /// much and polls little need not leave its ACKs to the thread.
    #[inline(always)]
    pub(super) fn pass_now_and_then(&mut self) {
        if self.program.on_call_without_pass() {
            self.incidental_pass();
        }
    }

    #[cold]
    fn incidental_pass(&mut self) {
        let moved = self.progress(Pass::Program);
        if self.program.on_incidental_pass(moved) {
            self.count_program_pass(moved);
        }
    }

    #[inline(always)]
    pub(super) fn count_program_pass(&mut self, moved: bool) {
        if self.program.on_pass(moved) {
            self.read_clock();
        }
    }

    #[cold]
    #[inline(never)]
    fn read_clock(&mut self) {
        let now = self.platform.now();
        self.program.on_clock(now);
        self.sweep_if_due(now);
    }

    pub(super) fn sweep_if_due(&mut self, now: Duration) {
        if now >= self.next_sweep {
            self.sweep(now);
        } else if now >= self.next_link_check {
            self.check_links(now);
        }
    }

    fn check_links(&mut self, now: Duration) {
        self.next_link_check = now + LINK_CHECK;
        self.path.links_mut().shm_mut().check_backlogs(now);
        self.path.links_mut().udp_mut().on_clock(now);
    }

    /// Acts on the timers that have expired, and finds the next deadline.
    pub(super) fn sweep(&mut self, now: Duration) {
        self.check_links(now);
        let path = &mut self.path;
        let budgets = path.run_budget_timers(now);
        let running = path.count(List::Timed);
        self.next_sweep = now + SWEEP + SWEEP_PER_TIMER * running as u32;
        let timers = path.run_timers(now);
        let links = path.links_mut();
        let (rings, pacers) = (links.shm_mut().on_timer(now), links.udp_mut().on_timer(now));
        if self.xrc.timeout().is_some() {
            path.resources().deferred().request();
        }
        self.run_deferred();
        let xrc = self.xrc.timeout().map(|timeout| now + timeout);
        self.deadline = [budgets, timers, rings, pacers, xrc].into_iter().flatten().min();
    }
}
