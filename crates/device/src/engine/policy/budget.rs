//! Sharing a receiving socket between queue pairs.
//!
//! Each QP's window fits a socket's buffer, but the sum of many does not. So the bytes in flight have a
//! *budget* for each receiver: the process at the far end, or for READ responses our own. QPs wait for it in
//! the order of their coming, with their timers stopped. Other hosts may send to the same socket, so the
//! budget halves on a loss, down to a quarter, and grows by an eighth of what is acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyverbs_control::Slot;
use anyverbs_transport::Flight;
use anyverbs_wire::Gid;

use crate::engine::objects::table::QpId;

/// A receiver that has acknowledged nothing for this long is not running. Each QP that waits for it may then
/// send one frame, so that all their timers run at once and not one after another.
const SILENCE: Duration = Duration::from_millis(500);

/// Whose socket a QP's bytes in flight are bound for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Receiver {
    Own,
    Peer(Gid, Slot),
}

/// One QP's part in the budgets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Charge {
    receiver: Option<Receiver>,
    flight: Flight,
    waits_for: Option<Receiver>,
}

#[derive(Debug, Default)]
struct Budget {
    used: u32,
    /// How far losses have brought the budget below its maximum.
    cut: u32,
    waiters: VecDeque<QpId>,
    /// Since when there have been waiters and no acknowledgement, as far as the timer sweep has seen.
    quiet_since: Option<Duration>,
    is_silent: bool,
}

#[derive(Debug)]
pub(crate) struct Budgets {
    max: u32,
    budgets: BTreeMap<Receiver, Budget>,
    /// The budgets that have waiters.
    contended: Vec<Receiver>,
}

impl Budgets {
    /// `max` is what one socket can hold.
    pub fn new(max: u32) -> Self {
        Self { max: max.max(1), budgets: BTreeMap::new(), contended: Vec::new() }
    }

    /// Brings a QP's charge up to date with its `flight` to `peer`.
    pub fn update(&mut self, charge: &mut Charge, peer: (Gid, Slot), flight: Flight) {
        let before = std::mem::replace(&mut charge.flight, flight);
        if let Some(budget) = charge.receiver.and_then(|it| self.budgets.get_mut(&it)) {
            budget.used -= before.bytes;
            if flight.unacked != before.unacked {
                budget.cut =
                    budget.cut.saturating_sub(before.bytes.saturating_sub(flight.bytes) / 8);
                (budget.quiet_since, budget.is_silent) = (None, false);
            }
            // A QP that is alone has its congestion window for this.
            if flight.has_lost
                && !before.has_lost
                && (budget.used > 0 || !budget.waiters.is_empty())
            {
                budget.cut =
                    (budget.cut + (self.max - budget.cut) / 2).min(self.max - self.max / 4);
            }
        }
        let receiver = if flight.is_read { Receiver::Own } else { Receiver::Peer(peer.0, peer.1) };
        self.budgets.entry(receiver).or_default().used += flight.bytes;
        charge.receiver = Some(receiver);
    }

    /// The [credit](anyverbs_transport::PathLimits::credit) of a QP whose charge is up to date.
    pub fn credit(&self, charge: &Charge, is_its_turn: bool) -> Option<u32> {
        let (budget, own) = (self.budgets.get(&charge.receiver?)?, charge.flight.bytes);
        let probe = u32::from(budget.is_silent);
        if budget.waiters.is_empty() && budget.used == own {
            None
        } else if budget.waiters.is_empty() || is_its_turn {
            Some((own + self.max - budget.cut).saturating_sub(budget.used).max(probe))
        } else {
            Some(probe)
        }
    }

    /// Queues a QP that has run out of credit.
    pub fn wait(&mut self, id: QpId, charge: &mut Charge) {
        if let (None, Some(receiver)) = (charge.waits_for, charge.receiver) {
            let budget = self.budgets.entry(receiver).or_default();
            budget.waiters.push_back(id);
            charge.waits_for = Some(receiver);
            if !self.contended.contains(&receiver) {
                self.contended.push(receiver);
                budget.quiet_since = None;
            }
        }
    }

    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        !self.contended.is_empty()
    }

    /// Takes the next QP whose turn has come. The caller must call [`Charge::on_turn`] and let it send.
    pub fn next_turn(&mut self) -> Option<QpId> {
        let has_room = |receiver: &Receiver| {
            self.budgets.get(receiver).is_some_and(|it| it.used < self.max - it.cut)
        };
        let position = self.contended.iter().position(has_room)?;
        let waiters = &mut self.budgets.get_mut(&self.contended[position])?.waiters;
        if waiters.len() == 1 {
            self.contended.swap_remove(position);
        }
        waiters.pop_front()
    }

    /// Takes all QPs that wait for a receiver which has just been found silent, as
    /// [`next_turn`](Self::next_turn) does. Also returns when to call this again.
    pub fn on_timer(&mut self, now: Duration) -> (Vec<QpId>, Option<Duration>) {
        let (mut released, mut deadline) = (Vec::new(), None);
        self.contended.retain(|receiver| {
            let Some(budget) = self.budgets.get_mut(receiver) else { return false };
            let due = *budget.quiet_since.get_or_insert(now) + SILENCE;
            if now >= due {
                (budget.quiet_since, budget.is_silent) = (None, true);
                released.extend(budget.waiters.drain(..));
            } else {
                deadline = Some(due.min(deadline.unwrap_or(due)));
            }
            now < due
        });
        (released, deadline)
    }

    /// Takes a QP out of the budgets, when it can send no requests.
    pub fn forget(&mut self, id: QpId, charge: &mut Charge) {
        let Charge { receiver, flight, waits_for } = std::mem::take(charge);
        for receiver in [waits_for, receiver].into_iter().flatten() {
            let Some(budget) = self.budgets.get_mut(&receiver) else { continue };
            budget.waiters.retain(|&waiter| waiter != id);
            if budget.waiters.is_empty() {
                self.contended.retain(|&it| it != receiver);
            }
        }
        if let Some((receiver, budget)) =
            receiver.and_then(|it| Some((it, self.budgets.get_mut(&it)?)))
        {
            budget.used -= flight.bytes;
            if budget.used == 0 && budget.waiters.is_empty() {
                self.budgets.remove(&receiver);
            }
        }
    }
}

impl Charge {
    /// The QP has been taken off its budget's queue.
    pub fn on_turn(&mut self) {
        self.waits_for = None;
    }
}

#[cfg(test)]
mod tests {
    use anyverbs_wire::Psn;

    use super::*;

    const MAX: u32 = 1000;

    struct Qps(Budgets, [Charge; 3]);

    impl Qps {
        fn new() -> Self {
            Self(Budgets::new(MAX), Default::default())
        }

        /// Sets a QP's flight, and returns its credit out of turn.
        fn fly(&mut self, qp: usize, flight: Flight) -> Option<u32> {
            self.0.update(&mut self.1[qp], (Gid::default(), Slot(1)), flight);
            self.0.credit(&self.1[qp], false)
        }

        fn wait(&mut self, qp: usize) {
            self.0.wait(QpId(qp as u32), &mut self.1[qp]);
        }
    }

    fn flight(bytes: u32, unacked: u32) -> Flight {
        Flight { bytes, unacked: Psn::new(unacked), ..Flight::default() }
    }

    #[test]
    fn qps_share_one_budget_and_take_turns_in_the_order_of_their_coming() {
        let mut qps = Qps::new();
        assert_eq!(qps.fly(0, flight(700, 0)), None);
        assert_eq!(qps.fly(1, flight(400, 0)), Some(300));
        [1, 2, 1].into_iter().for_each(|qp| (qps.fly(2, flight(0, 0)), qps.wait(qp)).1);
        assert_eq!(qps.0.next_turn(), None);

        assert_eq!(qps.fly(0, flight(100, 6)), Some(0), "a QP must not pass those that wait");
        assert_eq!(qps.0.next_turn(), Some(QpId(1)));
        assert_eq!(qps.0.credit(&qps.1[1], true), Some(900));
        assert_eq!([qps.0.next_turn(), qps.0.next_turn()], [Some(QpId(2)), None]);
        assert!(!qps.0.has_waiters());
    }

    #[test]
    fn read_responses_have_a_budget_of_their_own() {
        let mut qps = Qps::new();
        qps.fly(0, flight(MAX, 0));
        assert_eq!(qps.fly(1, Flight { is_read: true, ..flight(600, 0) }), None);
        assert_eq!(qps.fly(2, Flight { is_read: true, ..flight(0, 0) }), Some(400));
    }

    #[test]
    fn a_loss_halves_a_shared_budget_and_acknowledgements_restore_it() {
        let mut qps = Qps::new();
        qps.fly(0, flight(100, 0));
        qps.fly(1, flight(400, 0));
        let lost = Flight { has_lost: true, ..flight(400, 0) };
        assert_eq!([qps.fly(1, lost), qps.fly(1, lost)], [Some(400); 2]);
        assert_eq!(qps.fly(1, flight(0, 4)), Some(450));
        for round in 1..20 {
            qps.fly(1, flight(400, 4 * round));
            qps.fly(1, flight(0, 4 * round + 4));
        }
        assert_eq!(qps.0.credit(&qps.1[1], false), Some(900));
    }

    #[test]
    fn losses_leave_a_quarter_of_the_budget_and_a_qp_that_is_alone_all_of_it() {
        let mut qps = Qps::new();
        let lose = |qps: &mut Qps| {
            qps.fly(0, Flight { has_lost: true, ..flight(100, 0) });
            qps.fly(0, flight(100, 0))
        };
        qps.fly(0, flight(100, 0));
        lose(&mut qps);
        assert_eq!(qps.fly(1, flight(50, 0)), Some(900));
        assert_eq!([(); 3].map(|()| lose(&mut qps)), [450, 200, 200].map(Some));

        // A budget that is used up exactly would give a turn without credit.
        qps.fly(1, flight(150, 0));
        qps.wait(1);
        assert_eq!(qps.0.next_turn(), None);
    }

    #[test]
    fn all_waiters_probe_a_receiver_that_stays_silent() {
        let mut qps = Qps::new();
        qps.fly(0, flight(2 * MAX, 0));
        [1, 2].into_iter().for_each(|qp| (qps.fly(qp, flight(0, 0)), qps.wait(qp)).1);
        assert_eq!(qps.0.on_timer(Duration::ZERO), (vec![], Some(SILENCE)));
        qps.fly(0, flight(MAX, 1));
        assert_eq!(qps.0.on_timer(SILENCE), (vec![], Some(2 * SILENCE)));
        assert_eq!(qps.0.on_timer(2 * SILENCE), (vec![QpId(1), QpId(2)], None));
        assert!(!qps.0.has_waiters());
        assert_eq!(qps.0.credit(&qps.1[1], true), Some(1));

        // A turn that gave no credit would come again at once, for ever.
        qps.fly(0, flight(100, 1));
        qps.fly(1, flight(100, 0));
        assert_eq!(qps.0.credit(&qps.1[1], true), Some(900));
    }

    #[test]
    fn the_last_waiter_for_one_receiver_leaves_those_for_another_their_turn() {
        let mut qps = Qps::new();
        qps.fly(0, Flight { is_read: true, ..flight(0, 0) });
        qps.fly(1, flight(0, 0));
        [0, 1].into_iter().for_each(|qp| qps.wait(qp));
        qps.0.forget(QpId(0), &mut qps.1[0]);
        assert_eq!(qps.0.next_turn(), Some(QpId(1)));
    }

    #[test]
    fn a_destroyed_qp_leaves_nothing_behind() {
        let mut qps = Qps::new();
        qps.fly(0, flight(MAX, 0));
        [1, 2].into_iter().for_each(|qp| (qps.fly(qp, flight(0, 0)), qps.wait(qp)).1);
        qps.0.forget(QpId(1), &mut qps.1[1]);
        qps.0.forget(QpId(0), &mut qps.1[0]);
        assert_eq!(qps.0.next_turn(), Some(QpId(2)));
        qps.0.forget(QpId(2), &mut qps.1[2]);
        assert!(qps.0.budgets.is_empty() && !qps.0.has_waiters());
    }
}
