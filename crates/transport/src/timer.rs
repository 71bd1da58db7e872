//! The requester's one timer: for an acknowledgement, or for the end of an RNR delay.
//!
//! Starting the timer reads no clock. Its deadline is set at the next sweep, so it never fires early,
//! and the data path stays free of clock calls.

use std::time::Duration;

use crate::{Attributes, Lag, limits};

/// The soonest that the first resend on a lossy link comes. It doubles for a peer that is slower.
const MIN_RTO: Duration = Duration::from_micros(125);
const INITIAL_BACKOFF: u32 = 3;
const MAX_BACKOFF: u32 = 8;
/// No packet is taken to wait longer than this in the queues of a path.
const MAX_QUEUEING: Duration = Duration::from_millis(128);
/// A timer that fires later than this was held up by our own process, and not by the peer.
const MAX_LATENESS: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Wait {
    #[default]
    Idle,
    Ack,
    /// The peer has sent an RNR NAK with this timer code.
    Rnr(u8),
}

#[derive(Debug)]
pub(crate) struct Timer {
    pub wait: Wait,
    pub deadline: Option<Duration>,
    pub lag: Lag,
    /// Timeouts since the last progress.
    pub timeouts: u32,
    /// See [`PathLimits::drops_under_load`](crate::PathLimits::drops_under_load).
    pub fails_by_time: bool,
    /// The length of the wait that `deadline` ends.
    length: Duration,
    /// The time that the `timeouts` have taken, if there are any.
    silence: Duration,
    /// Doublings of [`MIN_RTO`].
    backoff: u32,
    /// The last timeout has been taken for a loss.
    presumed_loss: bool,
}

impl Default for Timer {
    fn default() -> Self {
        let (wait, deadline, lag, timeouts, presumed_loss) = Default::default();
        let (fails_by_time, length, silence) = Default::default();
        let backoff = INITIAL_BACKOFF;
        Self {
            wait,
            deadline,
            lag,
            timeouts,
            fails_by_time,
            length,
            silence,
            backoff,
            presumed_loss,
        }
    }
}

impl Timer {
    #[inline]
    pub fn start(&mut self, wait: Wait) {
        (self.wait, self.deadline, self.lag) = (wait, None, Lag::Unknown);
    }

    /// [`start`](Self::start) for an ACK, of a timer that is idle and so has no deadline and no lag.
    #[inline]
    pub fn start_from_idle(&mut self) {
        debug_assert!((self.wait, self.deadline, self.lag) == (Wait::Idle, None, Lag::Unknown));
        self.wait = Wait::Ack;
    }

    /// The deadline. A timer that has started since the last call counts from `now`.
    pub fn arm(&mut self, now: Duration, attributes: &Attributes, lossy: bool) -> Option<Duration> {
        if self.deadline.is_none() {
            self.length = self.next_length(attributes, lossy)?;
            self.deadline = Some(now + self.length);
        }
        self.deadline
    }

    pub fn on_timeout(&mut self, now: Duration) {
        let lateness = self.deadline.map_or(Duration::ZERO, |due| now.saturating_sub(due));
        self.silence = self.silence() + self.length + lateness.min(MAX_LATENESS);
        self.timeouts += 1;
    }

    fn silence(&self) -> Duration {
        if self.timeouts == 0 { Duration::ZERO } else { self.silence }
    }

    /// Whether what was sent is no longer on its way: a whole ACK timeout has passed, or there is none.
    pub fn presumes_path_empty(&self, attributes: &Attributes) -> bool {
        attributes.timeout == 0 || self.silence() >= period(attributes).min(MAX_QUEUEING)
    }

    /// Whether the peer has been silent for as long as the timeout and the retry count come to.
    pub fn has_run_out(&self, attributes: &Attributes) -> bool {
        self.silence() >= total_timeout(attributes)
    }

    /// A timeout has ended in progress. Unless the peer is known to be slow, or a duplicate response
    /// follows, something was lost.
    pub fn on_recovery(&mut self, is_slow: bool) {
        self.presumed_loss = !is_slow;
        self.backoff = if is_slow {
            (self.backoff + 1).min(MAX_BACKOFF)
        } else {
            self.backoff.saturating_sub(1)
        };
    }

    /// The peer has acknowledged a packet twice, so it was slow and nothing was lost.
    pub fn on_duplicate_response(&mut self) {
        if std::mem::take(&mut self.presumed_loss) {
            self.backoff = (self.backoff + 3).min(MAX_BACKOFF);
        }
    }

    /// How long the current wait lasts, or `None` if it has no end.
    ///
    /// Nothing reveals the loss of a flight's last packets but a timeout, and programs choose long
    /// ones. So on a lossy path resends come early, while the time at which the request fails stays
    /// what the attributes prescribe. Where retries are counted, only their first half can.
    fn next_length(&self, attributes: &Attributes, lossy: bool) -> Option<Duration> {
        let period = period(attributes);
        let early = |nth: u32| MIN_RTO * (1 << (self.backoff + 2 * nth.min(8)));
        match self.wait {
            Wait::Idle => None,
            Wait::Rnr(code) => Some(rnr_delay(code)),
            Wait::Ack if attributes.timeout == 0 => None,
            Wait::Ack if self.fails_by_time => {
                let left = total_timeout(attributes).saturating_sub(self.silence());
                Some(early(self.timeouts).min(period / 4).min(left))
            }
            Wait::Ack => {
                let early_ones = if lossy { u32::from(attributes.retry_cnt.min(7)) / 2 } else { 0 };
                let due = |nth: u32| match nth {
                    1.. if nth <= early_ones => (period * nth).min(early(nth - 1)),
                    _ => period * nth,
                };
                Some(due(self.timeouts + 1) - due(self.timeouts))
            }
        }
    }
}

/// The local ACK timeout.
fn period(attributes: &Attributes) -> Duration {
    Duration::from_nanos(4096 << attributes.timeout.max(limits::MIN_TIMEOUT))
}

fn total_timeout(attributes: &Attributes) -> Duration {
    period(attributes) * (u32::from(attributes.retry_cnt) + 1)
}

/// Codes 1, 2, 3, 4, 5 are 10, 20, 30, 40, 60 µs, doubling with every second one; 0 follows 31.
fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    Duration::from_micros(match code {
        1 => 10,
        _ => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_codes_are_the_specified_times() {
        let micros = [1, 2, 3, 4, 5, 12, 31, 0].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [10, 20, 30, 40, 60, 640, 491_520, 655_360]);
    }
}
