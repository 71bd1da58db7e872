//! Making what is not in use cost nothing: a ring or a socket that no pass reads, and pages that go back.

use std::time::Duration;

/// The time between two looks for quiet rings.
pub(crate) const QUIET_PERIOD: Duration = Duration::from_millis(1);
/// The time between two looks for rings whose pages can be given back. Touching a ring's pages anew takes
/// some 200 µs, which is nothing after a rest of this length.
pub(crate) const RELEASE_PERIOD: Duration = Duration::from_millis(500);
/// For this long after its last packet, a socket is read in every pass.
const SOCKET_LINGER: Duration = Duration::from_millis(20);
/// Clock reads that are further apart show passes so rare that the system call does not matter.
const SELDOM: Duration = Duration::from_micros(100);

/// How far a ring is on its way out of the active set, which is those that every pass reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RingActivity {
    Active,
    /// No frame has passed either way since the last look.
    Quiet,
    /// The peer has been told to announce its frames, and may have missed that by an instant.
    Leaving,
    Inactive,
}

impl RingActivity {
    /// The state after a look that finds no frame waiting either way.
    pub fn after_quiet_period(self) -> Self {
        match self {
            Self::Active => Self::Quiet,
            Self::Quiet => Self::Leaving,
            Self::Leaving | Self::Inactive => Self::Inactive,
        }
    }

    /// Whether the peer must announce its frames.
    pub fn is_unwatched(self) -> bool {
        matches!(self, Self::Leaving | Self::Inactive)
    }
}

/// The counts are those of a ring's long payloads, in bytes.
#[derive(Debug, Default)]
pub(crate) struct RingPages {
    released_at: u32,
    checked_at: u32,
}

impl RingPages {
    /// Whether any have been touched since they were last given back.
    pub fn are_resident(&self, count: u32) -> bool {
        count != self.released_at
    }

    /// Calls `release`, which may refuse, if the pages have rested since the last look.
    pub fn look(&mut self, count: u32, release: impl FnOnce() -> bool) {
        let has_rested = std::mem::replace(&mut self.checked_at, count) == count;
        if has_rested && self.are_resident(count) && release() {
            self.released_at = count;
        }
    }
}

/// Reading a socket is a system call, which would slow every poll of a process whose traffic is all local.
/// So an idle socket is read only once after each [`on_clock`](Self::on_clock).
#[derive(Debug, Default)]
pub(crate) struct SocketActivity {
    is_used: bool,
    last_use: Option<Duration>,
    is_due: bool,
    last_clock: Duration,
    are_passes_rare: bool,
}

impl SocketActivity {
    pub fn on_packet(&mut self) {
        self.is_used = true;
    }

    pub fn on_clock(&mut self, now: Duration) {
        if std::mem::take(&mut self.is_used) {
            self.last_use = Some(now);
        }
        self.last_use.take_if(|last_use| now >= *last_use + SOCKET_LINGER);
        self.is_due = true;
        self.are_passes_rare = now > std::mem::replace(&mut self.last_clock, now) + SELDOM;
    }

    /// Whether this pass is to read the socket.
    pub fn take_turn(&mut self) -> bool {
        std::mem::take(&mut self.is_due)
            || self.is_used
            || self.last_use.is_some()
            || self.are_passes_rare
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_is_still_read_for_a_period_after_its_peer_was_told_to_announce() {
        let next = |activity: &RingActivity| Some(activity.after_quiet_period());
        let states = std::iter::successors(Some(RingActivity::Active), next).take(5);
        let seen: Vec<_> =
            states.map(|it| (it.is_unwatched(), it == RingActivity::Inactive)).collect();
        assert_eq!(
            seen,
            [(false, false), (false, false), (true, false), (true, true), (true, true)]
        );
    }

    #[test]
    fn pages_go_back_after_a_whole_period_of_rest_and_only_once() {
        let (mut pages, mut calls) = (RingPages::default(), Vec::new());
        let looks = [(0, true), (5, true), (9, true), (9, false), (9, true), (9, true)];
        for (look, (count, succeeds)) in looks.into_iter().enumerate() {
            pages.look(count, || (calls.push(look), succeeds).1);
            assert_eq!(pages.are_resident(count), (1..4).contains(&look));
        }
        assert_eq!(calls, [3, 4]);
    }

    #[test]
    fn a_socket_is_read_in_every_pass_only_while_it_is_in_use_or_passes_are_rare() {
        let mut socket = SocketActivity::default();
        let reads = |socket: &mut SocketActivity| (0..10).filter(|_| socket.take_turn()).count();
        assert_eq!(reads(&mut socket), 0);
        socket.on_packet();
        assert_eq!(reads(&mut socket), 10);
        for (halves, expected) in [(4, 10), (5, 10), (6, 1), (7, 1)] {
            socket.on_clock(SOCKET_LINGER / 2 * halves);
            assert_eq!(reads(&mut socket), 10);
            socket.on_clock(SOCKET_LINGER / 2 * halves + SELDOM);
            assert_eq!(reads(&mut socket), expected);
        }
    }
}
