//! Tests of the objects that need no endpoint. The simulator's scripts have the others.

mod common;
mod keys;
mod qp_numbers;
mod schedule;

use std::os::fd::AsFd;

use anyverbs_control::stats_page::StatsPage;
use anyverbs_control::{Counters, Slot};

fn counters() -> Counters {
    Counters::new(StatsPage::open(StatsPage::create().unwrap().as_fd()).unwrap().into(), Slot(3), 0)
}
