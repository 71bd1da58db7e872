//! Watching the frames that a local peer has not taken.
//!
//! A peer that polls has its doorbell disarmed, and may stop polling at any moment. Its thread would notice
//! only after a tick or two, so a sender whose request lies untouched wakes that thread.

use std::time::Duration;

/// A peer that leaves a request untouched for this long has stopped polling.
const WAKEUP_DELAY: Duration = Duration::from_micros(15);
/// After this long the peer is not running at all, and UC and UD stop waiting for it.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    /// The position of the oldest frame, and when a check first found it there.
    oldest: Option<(u32, Duration)>,
    is_woken: bool,
    /// The frames include a request, and not just responses to the peer's own.
    has_request: bool,
    is_stalled: bool,
}

impl Backlog {
    #[inline(always)]
    pub fn on_frame(&mut self, is_request: bool) {
        self.has_request |= is_request;
    }

    /// Takes the position of the oldest frame, and says whether to wake the peer.
    pub fn check(&mut self, position: Option<u32>, now: Duration) -> bool {
        let Some(position) = position else {
            *self = Self::default();
            return false;
        };
        if self.oldest.take_if(|&mut (known, _)| known != position).is_some() {
            self.is_woken = false;
        }
        let waited = now.saturating_sub(self.oldest.get_or_insert((position, now)).1);
        self.is_stalled = waited > STALL_TIMEOUT;
        self.has_request && waited > WAKEUP_DELAY && !std::mem::replace(&mut self.is_woken, true)
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_woken_once_for_each_request_that_it_leaves_and_never_for_a_response() {
        let mut backlog = Backlog::default();
        let wakeups = |backlog: &mut Backlog, position, step| {
            (0..10).filter(|&n| backlog.check(Some(position + n * step), WAKEUP_DELAY * n)).count()
        };
        backlog.on_frame(true);
        assert_eq!(wakeups(&mut backlog, 100, 1), 0);
        assert_eq!([1, 2].map(|position| wakeups(&mut backlog, position, 0)), [1, 1]);
        assert!(!backlog.check(None, Duration::ZERO));
        backlog.on_frame(false);
        assert_eq!(wakeups(&mut backlog, 3, 0), 0);
    }

    #[test]
    fn a_peer_is_stalled_from_the_timeout_until_it_takes_a_frame() {
        let mut backlog = Backlog::default();
        let stalled = [(7, 1), (7, 2), (7, 3), (8, 4)].map(|(position, n)| {
            backlog.check(Some(position), STALL_TIMEOUT * n);
            backlog.is_stalled()
        });
        assert_eq!(stalled, [false, false, true, false]);
    }
}
