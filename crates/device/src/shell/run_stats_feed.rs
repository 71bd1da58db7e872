//! Adding a device's counters to the statistics of `anyverbs run`, and to its report.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyverbs_control::{Counter, Counters, report, run_stats};

/// The polls with completions after each of which the run's statistics are brought up to date, so that a
/// short run that ends by a signal does not look like one without traffic. Later only the thread does that.
const PROMPT_UPDATES: u32 = 1000;

pub(super) struct RunStatsFeed {
    counters: Counters,
    /// The position of the device in the list.
    device: u8,
    /// The counters as they were at the last update.
    reported: Vec<AtomicU64>,
    prompt_updates: AtomicU32,
}

impl RunStatsFeed {
    pub fn new(counters: Counters, device: u8) -> Self {
        let prompt_updates = if run_stats::is_enabled() { PROMPT_UPDATES } else { 0 }.into();
        let reported = counters.values().into_iter().map(AtomicU64::new).collect();
        Self { reported, counters, device, prompt_updates }
    }

    /// Whether [`on_completions`](Self::on_completions) has anything to do.
    #[inline(always)]
    pub fn is_prompt(&self) -> bool {
        self.prompt_updates.load(Relaxed) > 0
    }

    pub fn on_completions(&self) {
        if let left @ 1.. = self.prompt_updates.load(Relaxed) {
            self.prompt_updates.store(left - 1, Relaxed);
            self.update();
        }
    }

    #[cold]
    pub fn update(&self) {
        for (counter, reported) in
            Counter::all().zip(&self.reported).filter(|_| run_stats::is_enabled())
        {
            let count = counter.of(&self.counters.stats_page, self.counters.slot.0);
            run_stats::add(
                (self.device, counter),
                count.saturating_sub(reported.fetch_max(count, Relaxed)),
            );
        }
        report::update_if_due();
    }
}

/// The process may go on to `exec`, or be killed long after it has closed the device.
impl Drop for RunStatsFeed {
    fn drop(&mut self) {
        report::flush();
    }
}
