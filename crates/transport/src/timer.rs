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
    /// Doublings of [`MIN_RTO`].
    backoff: u32,
    /// The last timeout has been taken for a loss.
    presumed_loss: bool,
}

impl Default for Timer {
    fn default() -> Self {
        let (wait, deadline, lag, timeouts, presumed_loss) = Default::default();
        Self { wait, deadline, lag, timeouts, backoff: INITIAL_BACKOFF, presumed_loss }
    }
}

impl Timer {
    #[inline]
    pub fn start(&mut self, wait: Wait) {
        (self.wait, self.deadline, self.lag) = (wait, None, Lag::Unknown);
    }

    /// A timeout has ended in progress. Unless the peer is known to be slow, or a duplicate response
    /// follows, something was lost.
    pub fn on_recovery(&mut self, is_slow: bool) {
        self.presumed_loss = !is_slow;
        self.backoff = match is_slow {
            true => (self.backoff + 1).min(MAX_BACKOFF),
            false => self.backoff.saturating_sub(1),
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
    /// Nothing reveals the loss of a flight's last packets but a timeout, and programs choose
    /// long ones. So on a lossy link the first half of the retries come early. Their number, and
    /// the time at which the request fails, stay what the attributes prescribe.
    pub fn length(&self, attributes: &Attributes, lossy: bool) -> Option<Duration> {
        match self.wait {
            Wait::Idle => None,
            Wait::Rnr(code) => Some(rnr_delay(code)),
            Wait::Ack if attributes.timeout == 0 => None,
            Wait::Ack => {
                let period =
                    Duration::from_nanos(4096 << attributes.timeout.max(limits::MIN_TIMEOUT));
                let early = if lossy { u32::from(attributes.retry_cnt.min(7)) / 2 } else { 0 };
                let due = |nth: u32| match nth {
                    1.. if nth <= early => {
                        (period * nth).min(MIN_RTO * (1 << (self.backoff + 2 * (nth - 1))))
                    }
                    _ => period * nth,
                };
                Some(due(self.timeouts + 1) - due(self.timeouts))
            }
        }
    }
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
