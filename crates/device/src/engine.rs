//! The engine: moves packets from the links to queue pairs and back, and runs their timers.

use std::time::{Duration, Instant};

use anyverbs_control::run_stats;
use anyverbs_control::{Counter, Counters, Slot, Traffic};
use anyverbs_sys::stats_page::ProcessFlag;
use anyverbs_transport::{Discard, Frame};
use anyverbs_wire::{Mtu, Qpn};

use crate::DebugOptions;
use crate::delivery::{deliver, deliver_by_call};
use crate::links::{DrainScope, Links, Origin, PASS_BYTES, RawLinks};
use crate::objects::{EventKind, QpContext, QpId, Qps, Resources};
use crate::pending_acks::PendingAcks;
use crate::policy::ProgressPolicy;
use crate::probe::Watchdog;
use crate::schedule::{List, Schedule};

/// The least time between two sweeps of the timers, and what each running timer adds to it.
const SWEEP: Duration = Duration::from_micros(10);
const SWEEP_PER_TIMER: Duration = Duration::from_nanos(500);

/// Queue pairs that one of the program's passes finds waiting for a full ring, before it moves on.
const MOST_REFUSED: u32 = 8;

/// Who runs a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProgressMode {
    /// The program, which may be about to post a reply that an ACK can travel with.
    Program,
    /// The device's thread, in a loop.
    Thread,
    /// The device's thread, on waking or before it sleeps. This pass must overlook nothing.
    Thorough,
}

/// Everything behind the device's lock.
pub(crate) struct Engine {
    pub qps: Qps,
    pub resources: Resources,
    pub schedule: Schedule,
    pub links: Links,
    pub policy: ProgressPolicy,
    pub counters: Counters,
    /// What the counters stood at when the slot became ours, and when they were last tallied.
    pub inherited: Vec<u64>,
    tallied: Vec<u64>,
    pub watchdog: Watchdog,
    /// The daemon has ended, or has been told to say so.
    pub failed: bool,
    epoch: Instant,
    next_sweep: Duration,
    /// The earliest deadline at the last sweep.
    pub deadline: Option<Duration>,
}

/// Lets a queue pair send, and puts it on the lists that it then needs.
#[inline(always)]
pub(crate) fn transmit(
    qpc: &mut QpContext,
    resources: &mut Resources,
    links: &mut Links,
    schedule: &mut Schedule,
) {
    if qpc.qp.has_output() {
        send_output(qpc, resources, links, schedule);
    }
    if qpc.qp.is_timed() && schedule.add(List::Timed, qpc) && !qpc.qp.attributes().route.local {
        links.udp.senders += 1;
    }
}

#[inline(never)]
fn send_output(
    qpc: &mut QpContext,
    resources: &mut Resources,
    links: &mut Links,
    schedule: &mut Schedule,
) {
    links.start_turn();
    let (qp, mut host) = qpc.split(resources);
    if qp.transmit(&mut host, links).is_err() {
        schedule.add(List::Blocked, qpc);
        resources.pending_acks.record_if_pending(qpc);
    }
}

impl Engine {
    pub fn new(
        links: Links,
        counters: Counters,
        pending_acks: PendingAcks,
        debug: &DebugOptions,
    ) -> Self {
        let inherited: Vec<_> =
            Counter::all().map(|it| it.of(&counters.stats_page, counters.slot.0)).collect();
        Self {
            qps: Qps::new(counters.clone()),
            resources: Resources::new(counters.clone(), pending_acks, debug),
            tallied: inherited.clone(),
            inherited,
            watchdog: Watchdog::default(),
            schedule: Schedule::default(),
            links,
            policy: ProgressPolicy::default(),
            counters,
            failed: false,
            epoch: Instant::now(),
            next_sweep: Duration::ZERO,
            deadline: None,
        }
    }

    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Takes in what has arrived and sends what can go. Says whether anything moved.
    #[inline(never)]
    pub fn progress(&mut self, driver: ProgressMode) -> bool {
        if self.links.tap.is_some() {
            return self.tapped_pass(driver);
        }
        let Self { qps, resources, schedule, links, .. } = self;
        let moved = links.raw.shm.receive(
            driver == ProgressMode::Thorough,
            PASS_BYTES,
            #[inline(always)]
            |packet, origin, wants_grant| {
                deliver((qps, resources, schedule), &mut None, packet, origin, wants_grant)
            },
        );
        self.finish_progress(driver, moved)
    }

    #[cold]
    fn tapped_pass(&mut self, driver: ProgressMode) -> bool {
        let Self { qps, resources, schedule, links, .. } = self;
        let mut moved = links.release(DrainScope::None);
        moved |= links.raw.shm.receive(
            driver == ProgressMode::Thorough,
            PASS_BYTES,
            |packet, origin, wants_grant| {
                deliver_by_call(
                    (qps, resources, schedule),
                    &mut links.tap,
                    packet,
                    origin,
                    wants_grant,
                )
            },
        );
        self.finish_progress(driver, moved)
    }

    /// What is left of a pass after the rings have been read.
    #[inline(always)]
    pub fn finish_progress(&mut self, driver: ProgressMode, mut moved: bool) -> bool {
        if self.links.udp.is_open() {
            moved |= self.receive_udp(driver);
        }
        if self.schedule.len(List::Blocked) > 0 {
            moved |= self.retry_blocked(driver == ProgressMode::Thorough);
        }
        if moved {
            while let Some(qpc) = self.schedule.take(List::Ready, |id| self.qps.table.find_mut(id))
            {
                if driver == ProgressMode::Program
                    && !qpc.qp.attributes().route.local
                    && qpc.qp.has_only_an_ack()
                    && self.resources.pending_acks.record_if_pending(qpc)
                {
                    self.schedule.add(List::AckPending, qpc);
                } else {
                    transmit(qpc, &mut self.resources, &mut self.links, &mut self.schedule);
                }
            }
            self.run_deferred();
        } else {
            self.links.shm.on_idle();
        }
        moved
    }

    #[inline(never)]
    fn receive_udp(&mut self, driver: ProgressMode) -> bool {
        self.send_delayed_acks();
        let thorough = driver == ProgressMode::Thorough || self.policy.is_leisurely();
        let Self { qps, resources, schedule, links, counters, .. } = self;
        let Links { raw: RawLinks { shm, udp, .. }, tap, .. } = links;
        udp.receive(thorough, |packet| {
            let slot = Slot::of(packet.header.dest);
            let Some(&grh) = packet
                .grh
                .filter(|_| slot != counters.slot && packet.header.dest != Qpn::MULTICAST)
            else {
                return deliver((qps, resources, schedule), tap, packet, Origin::Addressed, false)
                    .map(drop);
            };
            // It was coalesced behind a packet for us, or its own process has no socket.
            let frame = Frame {
                header: packet.header,
                route: &Default::default(),
                length: packet.payload.len(),
                mtu: Mtu::B4096,
            };
            if frame.length > frame.mtu.bytes() as usize
                || !counters.stats_page.has_flag(ProcessFlag::OnNetwork, slot.0)
            {
                return Err(Discard::UnknownQp);
            }
            let fill = |_, into: &mut [u8]| {
                into.copy_from_slice(packet.payload);
                Ok(())
            };
            shm.send_addressed(slot, frame, grh, fill).map_err(|_| Discard::Undeliverable)
        })
    }

    /// Sends the ACKs that have been held back.
    pub fn send_delayed_acks(&mut self) {
        while let Some(qpc) = self.schedule.take(List::AckPending, |id| self.qps.table.find_mut(id))
        {
            transmit(qpc, &mut self.resources, &mut self.links, &mut self.schedule);
        }
        self.send_batch();
    }

    /// Whether something that has been posted waits for its channel to be made.
    pub fn awaits_channel(&self) -> bool {
        let guard = self.links.tap.as_ref().is_some_and(|tap| tap.timeout().is_some());
        (guard || self.schedule.len(List::Blocked) > 0)
            && !self.failed
            && self.links.shm.awaits_channel()
    }

    /// Brings the tally of `anyverbs run` up to date.
    pub fn update_run_stats(&mut self) {
        for (counter, tallied) in
            Counter::all().zip(&mut self.tallied).filter(|_| run_stats::is_enabled())
        {
            let count = counter.of(&self.counters.stats_page, self.counters.slot.0);
            run_stats::add(counter, count.wrapping_sub(std::mem::replace(tallied, count)));
        }
    }

    /// Gives the blocked queue pairs a turn, and says whether any used it. Unless `all` must have
    /// one, the effort spent on full rings is bounded.
    #[inline(never)]
    pub fn retry_blocked(&mut self, all: bool) -> bool {
        let (before, mut refused) = (self.links.frames, 0);
        self.links.shm.retry_all(true);
        for _ in 0..self.schedule.len(List::Blocked) {
            let Some(qpc) = self.schedule.take(List::Blocked, |id| self.qps.table.find_mut(id))
            else {
                break;
            };
            let attributes = qpc.qp.attributes();
            if attributes.route.local && self.links.shm.is_full(Slot::of(attributes.dest)) {
                self.schedule.add(List::Blocked, qpc);
                // Turning the list a little at each pass still brings everyone to the front.
                refused += 1;
                if refused == MOST_REFUSED && !all {
                    break;
                }
            } else {
                transmit(qpc, &mut self.resources, &mut self.links, &mut self.schedule);
            }
        }
        if self.schedule.len(List::Blocked) == 0 {
            self.links.shm.retry_all(false);
        }
        self.links.frames != before || self.schedule.len(List::Blocked) == 0
    }

    /// Does what must be done before the lock is released.
    #[inline(always)]
    pub fn run_deferred(&mut self) {
        self.send_batch();
        if self.resources.has_deferred_work || self.resources.grants_stale {
            self.settle_trouble();
        }
    }

    #[cold]
    fn settle_trouble(&mut self) {
        self.run_xrc();
        while std::mem::take(&mut self.resources.overrun) {
            for lost in std::mem::take(&mut self.resources.lost) {
                self.resources.sanitize(|it, resources| it.on_polled(resources, &self.qps, &lost));
                self.qps.free_sends(&lost);
            }
            let overrun = |cq: Option<_>| {
                cq.and_then(|cq| self.resources.cqs.find(cq)).is_some_and(|cq| cq.overrun)
            };
            let running = |qpc: &QpContext| qpc.qp.state().receives();
            let victims = self.qps.table.ids_where(|it| {
                running(it)
                    && [it.bindings.send_cq, it.bindings.receives_complete_to()]
                        .into_iter()
                        .any(overrun)
            });
            self.move_to_error(victims, Some(EventKind::QpFatal));
        }
        self.explain_mishaps();
        self.resources.has_deferred_work = false;
        if std::mem::take(&mut self.resources.grants_stale) {
            self.links.shm.revoke_grants();
        }
    }

    pub fn move_to_error(&mut self, victims: Vec<QpId>, event: Option<EventKind>) {
        for id in victims {
            let Some(qpc) = self.qps.table.find_mut(id) else { continue };
            if let Some(kind) = event {
                self.resources.raise_on_qp(&qpc.bindings, kind);
            }
            let (qp, mut host) = qpc.split(&mut self.resources);
            qp.move_to_error(&mut host);
        }
    }

    /// Does what depends on the time. Unless `forced`, timers that were swept a moment ago wait.
    pub fn run_timers(&mut self, now: Duration, forced: bool) {
        self.links.shm.check_backlogs(now);
        if !forced && now < self.next_sweep {
            return;
        }
        let running = self.schedule.len(List::Timed);
        self.next_sweep = now + SWEEP + SWEEP_PER_TIMER * running as u32;
        self.deadline = self.look_for_stalls(now);
        let own = self.counters.slot;
        let mut senders = 0;
        for _ in 0..running {
            let Some(qpc) = self.schedule.take(List::Timed, |id| self.qps.table.find_mut(id))
            else {
                break;
            };
            let (local, slot) =
                (qpc.qp.attributes().route.local, Slot::of(qpc.qp.attributes().dest));
            let (qp, mut host) = qpc.split(&mut self.resources);
            let behind = |lag: &mut _| local && self.links.shm.is_behind(slot, lag);
            let expired = qp.tick(now, behind, &mut host);
            self.counters.add(Traffic::Retries, qp.take_resends().into());
            self.counters.add(Traffic::RnrNaks, qp.take_rnr_naks().into());
            if qp.is_timed() {
                self.schedule.add(List::Timed, qpc);
                senders += u32::from(!local);
            }
            if expired {
                transmit(qpc, &mut self.resources, &mut self.links, &mut self.schedule);
            }
            let loses = |slot: Slot| self.counters.stats_page.has_flag(ProcessFlag::Lossy, slot.0);
            let deadline = qpc.qp.deadline(now, !local || loses(slot) || loses(own));
            self.deadline = self.deadline.into_iter().chain(deadline).min();
        }
        self.links.udp.senders = senders;
        self.resources.has_deferred_work |= self.resources.xrc.timeout().is_some();
        self.run_deferred();
        let retry = self.resources.xrc.timeout().map(|timeout| now + timeout);
        self.deadline = self.deadline.into_iter().chain(retry).min();
    }
}
