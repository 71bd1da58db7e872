//! Pacing UC and UD senders on UDP.
//!
//! These services have no ACKs. On a NIC, link-level flow control keeps a sender from overrunning its
//! receiver, and programs such as perftest count on that. Here the sender puts a *marker* among its packets
//! now and then, the receiving process echoes it as it reads it from its socket, and the sender stays within
//! a window of the last echo.

use std::time::Duration;

/// A sender that is held up repeats its marker this often, in case that or its echo was lost.
const RESEND: Duration = Duration::from_millis(2);
/// A receiver that has echoed nothing for this long is stopped, or is not anyverbs. It holds nobody up
/// until its next echo.
const TIMEOUT: Duration = Duration::from_millis(500);

/// The sender's state for one receiving process. The counts are of bytes, and wrap.
#[derive(Debug, Default)]
pub(crate) struct Pacer {
    sent: u32,
    marked: u32,
    echoed: u32,
    /// Since when the sender has been held up, and when it last repeated its marker.
    held: Option<(Duration, Duration)>,
    is_unresponsive: bool,
}

impl Pacer {
    pub fn may_send(&self, window: u32) -> bool {
        self.is_unresponsive || self.sent.wrapping_sub(self.echoed) < window
    }

    /// Counts what has been sent, and returns the marker that is to follow it, if one is due.
    pub fn on_sent(&mut self, bytes: u32, window: u32) -> Option<u32> {
        self.sent = self.sent.wrapping_add(bytes);
        let spacing = if self.is_unresponsive { 4 * window } else { window / 2 };
        (self.sent.wrapping_sub(self.marked) >= spacing || !self.may_send(window)).then(|| {
            self.marked = self.sent;
            self.marked
        })
    }

    pub fn on_echo(&mut self, marker: u32) {
        if marker.wrapping_sub(self.echoed) <= self.sent.wrapping_sub(self.echoed) {
            (self.echoed, self.held, self.is_unresponsive) = (marker, None, false);
        }
    }

    /// Returns a marker to send again, if one is due, and when to call this next.
    pub fn on_timer(&mut self, now: Duration, window: u32) -> (Option<u32>, Option<Duration>) {
        if self.may_send(window) {
            return (None, None);
        }
        let (since, last) = self.held.get_or_insert((now, now));
        self.is_unresponsive = now >= *since + TIMEOUT;
        let resends = now >= *last + RESEND;
        if resends {
            (*last, self.marked) = (now, self.sent);
        }
        (resends.then_some(self.marked), Some(*last + RESEND))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: u32 = 1000;

    /// Sends packets of 100 bytes until the pacer stops that, and returns the markers.
    fn fill(pacer: &mut Pacer) -> Vec<u32> {
        let packets =
            std::iter::from_fn(|| pacer.may_send(WINDOW).then(|| pacer.on_sent(100, WINDOW)));
        packets.take(100).flatten().collect()
    }

    #[test]
    fn a_sender_stays_within_a_window_of_the_last_echo() {
        let mut pacer = Pacer::default();
        assert_eq!(fill(&mut pacer), [500, 1000]);
        pacer.on_echo(500);
        assert_eq!(fill(&mut pacer), [1500]);
        [400, 1600].into_iter().for_each(|stale_or_forged| pacer.on_echo(stale_or_forged));
        assert!(!pacer.may_send(WINDOW));
    }

    #[test]
    fn a_lost_marker_is_repeated_and_a_silent_receiver_is_given_up_until_it_echoes() {
        let mut pacer = Pacer::default();
        fill(&mut pacer);
        assert_eq!(pacer.on_timer(Duration::ZERO, WINDOW), (None, Some(RESEND)));
        assert_eq!(pacer.on_timer(RESEND, WINDOW), (Some(1000), Some(2 * RESEND)));
        assert!(!pacer.may_send(WINDOW));
        pacer.on_timer(TIMEOUT, WINDOW);
        assert_eq!(fill(&mut pacer), [5000, 9000]);
        pacer.on_echo(9000);
        assert!(!pacer.may_send(WINDOW));
        pacer.on_timer(TIMEOUT, WINDOW);
        assert_eq!(pacer.on_timer(TIMEOUT + RESEND, WINDOW).0, Some(11_000));
        pacer.on_echo(11_000);
        assert!(pacer.may_send(WINDOW));
    }
}
