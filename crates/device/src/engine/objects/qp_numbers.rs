//! Giving out a process's QP numbers, and publishing them in the statistics page.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{Counters, Slot};
use anyverbs_transport::Route;
use anyverbs_wire::Qpn;

use crate::engine::objects::table::{Id, QpId};
use crate::error::Error;

/// The numbers that a process has given out so far, by their low 16 bits.
#[derive(Clone, Copy)]
struct GivenOut {
    first: u16,
    count: u32,
}

impl GivenOut {
    fn publish(self, Counters { stats_page, slot, .. }: &Counters) {
        let word = u64::from(self.count) << 16 | u64::from(self.first);
        stats_page.qp_numbers(slot.0).store(word, Relaxed);
    }

    #[inline]
    fn offset(self, index: u16) -> u32 {
        index.wrapping_sub(self.first).into()
    }
}

pub(crate) struct QpNumbers {
    given_out: GivenOut,
    /// A bit for each number that a QP has.
    used: Box<[u64]>,
    live: usize,
    /// Numbers are taken in turn from a random start, so that they are not soon used again.
    cursor: u16,
}

impl QpNumbers {
    pub fn new(counters: &Counters, first: u16) -> Self {
        let given_out = GivenOut { first, count: 0 };
        given_out.publish(counters);
        Self { given_out, used: vec![0; (1 << 16) / 64].into(), live: 0, cursor: first }
    }

    /// Whether `route` stays within this fabric, and no process here has given out the number `qp`.
    /// Numbers start at random, so another fabric's or host's is seldom one of ours.
    #[inline]
    pub fn is_foreign(stats_page: &StatsPage, route: &Route, qp: Qpn) -> bool {
        let slot = Slot::of(qp);
        let word = stats_page.qp_numbers(slot.0).load(Relaxed);
        let given_out = GivenOut { first: word as u16, count: (word >> 16) as u32 };
        (route.local || route.dest == route.source)
            && slot != Slot::DAEMON
            && qp != Qpn::MULTICAST
            && given_out.offset(qp.get() as u16) >= given_out.count
    }

    pub fn check_room(&self, max_qp: u32) -> Result<(), Error> {
        Error::check_room(QpId::NOUN, self.live, max_qp.min(QpId::LIMIT))
    }

    /// The next free number, for a QP of the endpoint that has these `counters`.
    pub fn allocate(&mut self, counters: &Counters) -> Qpn {
        // The limit on QPs is below 2^16, so there is a free number.
        while self.used[usize::from(self.cursor / 64)] >> (self.cursor % 64) & 1 != 0 {
            self.cursor = self.cursor.wrapping_add(1);
        }
        let index = self.cursor;
        self.used[usize::from(index / 64)] |= 1 << (index % 64);
        (self.live, self.cursor) = (self.live + 1, index.wrapping_add(1));
        self.given_out.count = self.given_out.count.max(self.given_out.offset(index) + 1);
        self.given_out.publish(counters);
        let number = counters.slot.qp(index);
        counters.stats_page.qp_endpoint(number.get()).store(counters.endpoint.index(), Relaxed);
        number
    }

    pub fn release(&mut self, number: Qpn) {
        let index = number.get() as u16;
        self.used[usize::from(index / 64)] &= !(1 << (index % 64));
        self.live -= 1;
    }
}
