//! The rules about time: no work waits while everyone sleeps, and no QP gives up early.
//!
//! The watchdog only reads. A pass of its own would do the work whose wake-up was lost, and hide that.

use std::collections::BTreeMap;
use std::time::Duration;

use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{Counter, Traffic};
use anyverbs_device::engine::policy::thread::TICK;
use anyverbs_transport::{Attributes, Failure, Qp, State, Waiting};
use anyverbs_wire::{Psn, Qpn};

use super::platform::slot_of;
use super::process::Process;
use crate::world::World;

/// The longest that work may wait for a thread. Its program may have just stopped polling, which costs
/// two ticks, and after each the thread may have to wait for a core.
const MAX_WAKEUP_TIME: Duration = Duration::from_millis(10);
/// The longest RNR delay in a run: a responder that is out of its SRQ quota backs off up to code 24.
const MAX_RNR_DELAY: Duration = Duration::from_millis(41);
/// The longest local ACK timeout that they choose.
pub const MAX_TIMEOUT: u8 = 14;

/// A value, and since when it has stayed the same.
#[derive(Default)]
struct Steady<T>(Option<T>, Duration);

impl<T: PartialEq> Steady<T> {
    /// Takes a sample, and returns since when the value has been that. A change counts from `changed`.
    fn since(&mut self, value: T, changed: Duration) -> Duration {
        if self.0.as_ref() != Some(&value) {
            *self = Self(Some(value), changed);
        }
        self.1
    }
}

/// The packets of a QP's process, and the QP's state, requests and timer.
type Activity = (u64, State, usize, Option<Waiting>);

#[derive(Default)]
struct QpWatch {
    /// `None` while the QP has no work.
    activity: Steady<Option<Activity>>,
    unacknowledged: Steady<Option<Psn>>,
}

#[derive(Default)]
pub struct Watchdog {
    qps: BTreeMap<Qpn, QpWatch>,
    /// The packets that have been put into all rings and taken out.
    rings: Steady<[u64; 2]>,
    last_event: Duration,
    last_check: Duration,
    /// From then on a request may rightly wait for its timeout: on any link, or on the network.
    has_failures: bool,
    has_overflows: bool,
}

fn period(timeout: u8) -> Duration {
    Duration::from_nanos(4096 << timeout)
}

fn has_work(qp: &Qp) -> bool {
    (qp.state() == State::Rts && qp.outstanding().len() > 0)
        || qp.is_timed()
        || qp.has_pending_response()
}

impl Watchdog {
    /// A process has died, or has lost a channel.
    pub fn on_peer_gone(&mut self) {
        self.has_failures = true;
    }

    pub fn on_overflow(&mut self) {
        self.has_overflows = true;
    }

    pub fn has_overflows(&self) -> bool {
        self.has_overflows
    }

    /// Checks that a QP which gives up has had no ACK for as long as its timeout and retry count come to.
    /// The engine runs without `--fault`, so none of the loss that it meets is injected.
    pub fn on_failure(
        &mut self,
        now: Duration,
        number: Qpn,
        failure: Failure,
        attributes: &Attributes,
    ) {
        self.has_failures = true;
        if failure == Failure::NoAnswer {
            let since = self.qps.get(&number).map_or(self.last_check, |it| it.unacknowledged.1);
            let (waited, owed) =
                (now - since, period(attributes.timeout) * (u32::from(attributes.retry_cnt) + 1));
            assert!(waited >= owed, "QP {number} gives up after {waited:?}, and not {owed:?}");
        }
    }

    /// Checks that nothing has waited too long by `now`. The processes are as the last event left them.
    pub fn check(
        &mut self,
        world: &mut World,
        now: Duration,
        processes: &[Option<Process>],
        stats_page: &StatsPage,
    ) {
        let changed = std::mem::replace(&mut self.last_event, world.now);
        if now < self.last_check + TICK {
            return;
        }
        let last_check = std::mem::replace(&mut self.last_check, world.now);
        let count = |host, traffic| Counter::Traffic(traffic).of(stats_page, slot_of(host).0);
        let living =
            || processes.iter().enumerate().filter_map(|(host, it)| Some((host, it.as_ref()?)));
        let resumed = world.fault_model.end_of_pauses(world.now);
        let waited = |since: Duration| now.saturating_sub(since.max(resumed));
        // Until then, packets may be on their way out of a send buffer.
        let sent = living().map(|(_, it)| it.socket().busy_until()).max().unwrap_or_default();
        let has_losses = self.has_overflows || world.has_had_faults();

        for (host, process) in living() {
            let unread = process.socket().unread_since().map_or(Duration::ZERO, waited);
            assert!(
                unread <= MAX_WAKEUP_TIME,
                "host {host} leaves its socket unread for {unread:?}"
            );
            let packets = [
                Traffic::ShmPacketsSent,
                Traffic::ShmPacketsReceived,
                Traffic::UdpPacketsSent,
                Traffic::UdpPacketsReceived,
            ];
            let packets = packets.into_iter().map(|traffic| count(host, traffic)).sum();
            process.inspect(|endpoint| {
                for (_, qpc) in endpoint.qps.iter() {
                    let (qp, is_local) = (qpc.qp(), qpc.local_peer().is_some());
                    let (watch, waiting) = (self.qps.entry(qp.number()).or_default(), qp.waiting());
                    watch.unacknowledged.since(waiting.map(|it| it.psn), last_check);
                    if waiting.is_none() {
                        watch.unacknowledged.1 = world.now;
                    }
                    let activity = has_work(qp)
                        .then(|| (packets, qp.state(), qp.outstanding().len(), waiting));
                    let since = watch.activity.since(activity, changed);
                    if activity.is_none() {
                        continue;
                    }
                    if !is_local
                        && waiting.is_none()
                        && qp.qp_type().is_reliable()
                        && !qp.has_pending_response()
                    {
                        world.count("QPs seen waiting for their turn to send");
                    }
                    // A request waits for the peer's thread, and its ACK for ours.
                    let mut limit = 2 * MAX_WAKEUP_TIME;
                    if waiting.is_some_and(|it| it.rnr) {
                        limit += MAX_RNR_DELAY;
                    }
                    // A local peer that was behind is given two more periods.
                    if self.has_failures || (has_losses && !is_local) {
                        limit += 3 * period(MAX_TIMEOUT);
                    }
                    let idle = waited(if is_local { since } else { since.max(sent) });
                    assert!(
                        idle <= limit,
                        "QP {} has work, and host {host} does nothing for {idle:?}",
                        qp.number()
                    );
                }
            });
        }

        // No QP waits for a UC or UD frame. The ring to a process that is gone is never emptied.
        let rings @ [pushed, taken] = [Traffic::ShmPacketsSent, Traffic::ShmPacketsReceived]
            .map(|traffic| (0..processes.len()).map(|host| count(host, traffic)).sum());
        let unread = waited(self.rings.since(rings, changed));
        let is_late = pushed != taken && !self.has_failures && unread > MAX_WAKEUP_TIME;
        assert!(!is_late, "a ring is left unread for {unread:?}");
    }
}
