//! Polling and arming a CQ where there are several endpoints.
//!
//! One thread may well have queues on all of them, and poll only one CQ while it waits for a peer that needs
//! another endpoint to answer. So an empty poll *helps* the endpoints that no other thread polls, and arming
//! hands those back to the progress thread too.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyverbs_transport::limits;

use crate::engine::endpoints::{Endpoints, FIRST, LockedEndpoint, Target};
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::table::CqId;
use crate::error::Error;

/// How a poll has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Polled {
    pub count: usize,
    /// The caller is to offer its core to others, and then to call [`Endpoints::poll_again`].
    pub should_yield: bool,
}

impl Endpoints {
    /// Makes progress, and passes up to `max` completions to `take`, each with its position.
    #[inline(always)]
    pub fn poll_cq(
        &self,
        id: CqId,
        max: usize,
        mut take: impl FnMut(usize, &Cqe),
    ) -> Result<Polled, Error> {
        let mut should_yield = false;
        let count = self.call_on_data_path(
            id,
            #[inline(always)]
            |endpoint| {
                let count = endpoint.poll_cq(id, max, &mut take)?;
                should_yield = count == 0 && endpoint.should_yield();
                Ok(count)
            },
        )?;
        if self.are_several() && self.claim_and_help(id, count == 0) {
            return Ok(Polled {
                count: self.poll_again(id, max, None, take)?,
                should_yield: false,
            });
        }
        Ok(Polled { count, should_yield })
    }

    /// Help or a yield may take long, and an empty poll must mean that the CQ was empty at its return. So the
    /// CQ is polled again after those. `yielded` is how long the yield has taken.
    #[cold]
    pub fn poll_again(
        &self,
        id: CqId,
        max: usize,
        yielded: Option<Duration>,
        take: impl FnMut(usize, &Cqe),
    ) -> Result<usize, Error> {
        self.call_on_data_path(id, |endpoint| {
            if let Some(took) = yielded {
                endpoint.on_yield(took);
            }
            endpoint.poll_cq(id, max, take)
        })
    }

    /// Notes that this thread polls a CQ's endpoint. If the CQ `is_empty`, runs a pass on the next endpoint
    /// in turn, and says whether that has moved anything.
    #[inline(never)]
    fn claim_and_help(&self, id: CqId, is_empty: bool) -> bool {
        let own = id.endpoint(&self.directory);
        let Some(LockedEndpoint { helps, poller, .. }) = self.entry(own) else { return false };
        poller.set(anyverbs_sys::thread_id());
        if !is_empty {
            return false;
        }
        let after = |index: u8| {
            let next = index + 1;
            if usize::from(next) < limits::ENDPOINTS && self.entry(next).is_some() {
                next
            } else {
                FIRST
            }
        };
        let next = Some(after(helps.load(Relaxed))).filter(|&it| it != own).unwrap_or(after(own));
        helps.store(next, Relaxed);
        let sibling = self.entry(next).filter(|it| !it.poller.is_another_thread());
        let endpoint = sibling.and_then(|_| self.try_lock(next));
        endpoint.is_some_and(|it| self.run_and_release(it, |it| Ok(it.help())).unwrap_or(false))
    }

    /// Asks for one event: at the next completion, or at the next solicited or failed one.
    pub fn arm_cq(&self, id: CqId, solicited_only: bool) -> Result<(), Error> {
        let has_channel = self.call_on_data_path(id, |it| it.arm_cq(id, solicited_only))?;
        let own = id.endpoint(&self.directory);
        for (index, entry) in (0..).zip(self.entries()) {
            if has_channel && index != own && !entry.poller.is_another_thread() {
                // This fails only in a signal handler, and the thread then looks in after a tick.
                let _ = self.call_on_data_path(index, |it| {
                    it.on_sibling_armed();
                    Ok(())
                });
            }
        }
        Ok(())
    }
}
