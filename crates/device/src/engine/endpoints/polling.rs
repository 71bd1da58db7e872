//! Polling and arming a CQ where there are several endpoints.
//!
//! One thread may well have queues on all of them, and poll only one CQ while it waits for a peer that needs
//! another endpoint to answer. So an empty poll *helps* the endpoints that no other thread polls, and arming
//! hands those back to the progress thread too.

use std::time::Duration;

use anyverbs_sys::lock::Lock;
use anyverbs_wire::cold_path;

use crate::engine::endpoint::Endpoint;
use crate::engine::endpoints::{Endpoints, Target};
use crate::engine::objects::cq::Cqe;
use crate::engine::objects::table::CqId;
use crate::error::Error;

/// How a poll has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Polled {
    pub count: usize,
    pub next: AfterPoll,
}

/// What the caller of a poll is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterPoll {
    Return,
    /// Offer its core to others, and then call [`Endpoints::poll_again`].
    Yield,
    /// Call [`Endpoints::spin_for_reply`] until that returns false, and then [`Endpoints::take_waiting`].
    SpinForReply,
}

impl Polled {
    #[inline(always)]
    fn new(count: usize, endpoint: &Endpoint, cq: CqId) -> Self {
        let spins = count > 0 && endpoint.expects_reply(cq);
        Self { count, next: if spins { AfterPoll::SpinForReply } else { AfterPoll::Return } }
    }
}

/// What is left to do after [`Endpoints::try_poll`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    Done,
    /// The endpoint could not be locked at once, and nothing has been done.
    Locked,
    /// The CQ was empty, and there is a sibling to help or the core to offer.
    Empty {
        to_help: Option<u8>,
        should_yield: bool,
    },
    ExpectsReply,
}

impl Attempt {
    #[inline(always)]
    fn after(count: usize, endpoint: &mut Endpoint, cq: CqId) -> (usize, Self) {
        if count > 0 {
            return (
                count,
                if endpoint.expects_reply(cq) { Self::ExpectsReply } else { Self::Done },
            );
        }
        match endpoint.on_empty_poll() {
            (None, false) => (0, Self::Done),
            (to_help, should_yield) => (0, Self::Empty { to_help, should_yield }),
        }
    }
}

/// The endpoints on which a thread runs passes while it waits for a completion event, a bit for each.
#[derive(Debug)]
pub struct EventSpin(u8);

impl EventSpin {
    fn endpoints(&self) -> impl Iterator<Item = u8> {
        (0..u8::BITS as u8).filter(|index| self.0 >> index & 1 != 0)
    }
}

impl Endpoints {
    /// Makes progress, and passes up to `max` completions to `take`, each with its position.
    pub fn poll_cq(
        &self,
        id: CqId,
        max: usize,
        mut take: impl FnMut(usize, &Cqe),
    ) -> Result<Polled, Error> {
        let attempt = self.try_poll(id, max, &mut take)?;
        self.finish_poll(id, max, attempt, take)
    }

    /// The usual part of [`poll_cq`](Self::poll_cq), which is all of it after [`Attempt::Done`]. Returns how many
    /// completions it has taken.
    #[inline(always)]
    pub fn try_poll(
        &self,
        id: CqId,
        max: usize,
        take: impl FnMut(usize, &Cqe),
    ) -> Result<(usize, Attempt), Error> {
        let Some(mut endpoint) = self.try_lock(id) else {
            cold_path();
            return Ok((0, Attempt::Locked));
        };
        let outcome = self.run(
            &mut endpoint,
            #[inline(always)]
            |endpoint| Ok(Attempt::after(endpoint.poll_cq(id, max, take)?, endpoint, id)),
        );
        // The usual outcome has its own release, so that it need not be kept across that.
        if let Ok((count, Attempt::Done)) = outcome {
            self.release(endpoint);
            return Ok((count, Attempt::Done));
        }
        cold_path();
        self.run_and_release(endpoint, |_| outcome)
    }

    /// The rest of [`poll_cq`](Self::poll_cq).
    pub fn finish_poll(
        &self,
        id: CqId,
        max: usize,
        mut tried: (usize, Attempt),
        mut take: impl FnMut(usize, &Cqe),
    ) -> Result<Polled, Error> {
        if tried.1 == Attempt::Locked {
            let endpoint = self.lock_slowly(id, Lock::wait).ok_or(Error::Reentered)?;
            tried = self.run_and_release(endpoint, |it| {
                Ok(Attempt::after(it.poll_cq(id, max, &mut take)?, it, id))
            })?;
        }
        let next = match tried.1 {
            Attempt::Empty { to_help: Some(sibling), .. } if self.help(sibling) => {
                return self.poll_again(id, max, None, take);
            }
            Attempt::Empty { should_yield: true, .. } => AfterPoll::Yield,
            Attempt::ExpectsReply => AfterPoll::SpinForReply,
            _ => AfterPoll::Return,
        };
        Ok(Polled { count: tried.0, next })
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
    ) -> Result<Polled, Error> {
        self.call_on_data_path(id, |endpoint| {
            if let Some(took) = yielded {
                endpoint.on_yield(took);
            }
            Ok(Polled::new(endpoint.poll_cq(id, max, take)?, endpoint, id))
        })
    }

    /// Runs one pass while a WRITE is awaited after a poll of this CQ, and says whether another is due.
    #[cold]
    pub fn spin_for_reply(&self, id: CqId) -> bool {
        self.call_on_data_path(id, |it| Ok(it.spin_for_reply(id))).unwrap_or(false)
    }

    /// Takes the completions that a spin has added, since a short count must mean that the CQ is drained. An empty
    /// CQ gets no pass, which would send a delayed ACK ahead of the program's next request.
    #[cold]
    pub fn take_waiting(&self, id: CqId, max: usize, take: impl FnMut(usize, &Cqe)) -> usize {
        let poll = |it: &mut Endpoint| {
            if it.is_cq_empty(id)? { Ok(0) } else { it.poll_cq(id, max, take) }
        };
        // The completions that the poll has taken already must not be lost to an error, which the next one gives.
        self.call_on_data_path(id, poll).unwrap_or(0)
    }

    /// Runs a pass on an endpoint unless that is busy, and says whether anything has moved.
    #[inline(never)]
    fn help(&self, index: u8) -> bool {
        let endpoint = self.try_lock(index);
        endpoint.is_some_and(|it| self.run_and_release(it, |it| Ok(it.help())).unwrap_or(false))
    }

    /// A thread is about to sleep on a completion channel. If this gives it a spin, it is first to
    /// [run that](Self::run_event_spin) until it has its event or the time is over, and then to
    /// [end it](Self::end_event_spin). The event then takes no wake-up, of that thread or of the progress thread.
    pub fn begin_event_spin(&self) -> Option<EventSpin> {
        let begins = |&index: &u8| {
            !self.directory.has_other_poller(index)
                && self.call_on_data_path(index, |it| Ok(it.begin_event_spin())).unwrap_or(false)
        };
        let all = 0..self.locks().count() as u8;
        Some(EventSpin(all.filter(begins).map(|index| 1 << index).sum())).filter(|it| it.0 != 0)
    }

    /// Runs one pass on each endpoint of a spin.
    pub fn run_event_spin(&self, spin: &EventSpin) {
        spin.endpoints().for_each(|index| _ = self.help(index));
    }

    /// Ends a spin. Unless it `has_paid`, the progress thread takes over at once.
    pub fn end_event_spin(&self, spin: EventSpin, has_paid: bool) {
        for index in spin.endpoints() {
            let _ = self.call_on_data_path(index, |it| {
                it.end_event_spin(has_paid);
                Ok(())
            });
        }
    }

    /// A thread can lose its core just before it arms a CQ. A completion that comes then raises no event.
    #[cold]
    fn arm_late(&self, id: CqId, solicited_only: bool, delay: Duration) -> Result<bool, Error> {
        const LOOKS: u32 = 16;
        for _ in 0..LOOKS {
            if !self.call(id, |it| it.stays_empty(id))? {
                break;
            }
            self.platform.sleep(delay / LOOKS);
        }
        self.call(id, |it| it.arm_cq(id, solicited_only))
    }

    /// Asks for one event: at the next completion, or at the next solicited or failed one.
    pub fn arm_cq(&self, id: CqId, solicited_only: bool) -> Result<(), Error> {
        let armed = self.call_on_data_path(id, |it| match it.arming_delay() {
            Some(delay) => Ok(Err(delay)),
            None => it.arm_cq(id, solicited_only).map(Ok),
        })?;
        let has_channel = armed.or_else(|delay| self.arm_late(id, solicited_only, delay))?;
        let own = id.endpoint(&self.directory);
        for index in 0..self.locks().count() as u8 {
            if has_channel && index != own && !self.directory.has_other_poller(index) {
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
