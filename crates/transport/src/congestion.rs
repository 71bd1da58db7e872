//! The congestion window, for links that drop what they cannot hold.

/// Loss never shrinks the window below this many packets, so that a later packet can reveal a gap.
const MIN_PACKETS: u32 = 4;
/// Above any link's own window.
const MAX_PACKETS: u32 = 1 << 16;
/// Packets gained for each window that gets through.
const GAIN: u32 = 2;

/// How many packets may be in flight. The window starts fully open: the link's own window is small
/// enough for an idle receiver.
#[derive(Debug)]
pub(crate) struct CongestionWindow {
    size: u32,
    /// Below this the window doubles with each round trip.
    threshold: u32,
    credit: u32,
    /// The size and the threshold before the last timeout.
    before: (u32, u32),
}

impl Default for CongestionWindow {
    fn default() -> Self {
        Self {
            size: MAX_PACKETS,
            threshold: MAX_PACKETS,
            credit: 0,
            before: (MAX_PACKETS, MAX_PACKETS),
        }
    }
}

impl CongestionWindow {
    #[inline]
    pub fn size(&self) -> u32 {
        self.size
    }

    #[inline(always)]
    pub fn on_progress(&mut self, packets: u32) {
        if self.size < MAX_PACKETS {
            self.grow(packets);
        }
    }

    #[cold]
    fn grow(&mut self, packets: u32) {
        if self.size < self.threshold {
            self.size = (self.size + packets).min(self.threshold);
        } else {
            self.credit += packets * GAIN;
            let gained = self.credit / self.size;
            self.credit %= self.size;
            self.size += gained;
        }
    }

    pub fn on_loss(&mut self, in_flight: u32) {
        // A flight that the program left short says nothing about what the path can hold.
        let tried =
            if self.size >= MAX_PACKETS { in_flight.max(16 * MIN_PACKETS) } else { self.size };
        self.threshold = (tried * 2 / 3).max(MIN_PACKETS);
        self.size = self.threshold;
    }

    /// A CNP does what a loss does, but leaves a window alone that a timeout has closed.
    pub fn on_cnp(&mut self, in_flight: u32) {
        if self.size > MIN_PACKETS {
            self.on_loss(in_flight);
        }
    }

    /// A timeout may mean a slow peer rather than loss, so only one packet is resent, as a probe.
    pub fn on_timeout(&mut self, in_flight: u32) {
        if self.size > 1 {
            self.before = (self.size, self.threshold);
            self.on_loss(in_flight);
        }
        self.size = 1;
    }

    /// The peer turns out to have had all that was in flight.
    pub fn undo_timeout(&mut self) {
        (self.size, self.threshold) = self.before;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_takes_a_third_and_each_window_that_gets_through_gains_two_packets() {
        for (in_flight, left) in [(300, 200), (1, 42)] {
            let mut window = CongestionWindow::default();
            window.on_progress(MAX_PACKETS);
            assert_eq!(window.size(), MAX_PACKETS);
            window.on_loss(in_flight);
            assert_eq!(window.size(), left);
            (0..left + 1).for_each(|_| window.on_progress(1));
            assert_eq!(window.size(), left + 2);
            (0..20).for_each(|_| window.on_loss(in_flight));
            assert_eq!(window.size(), MIN_PACKETS);
        }
    }

    #[test]
    fn timeouts_leave_one_packet_which_doubles_up_to_two_thirds_of_what_was() {
        let mut window = CongestionWindow::default();
        window.on_loss(90);
        (0..3).for_each(|_| window.on_timeout(60));
        let sizes = [(); 7].map(|()| {
            window.on_progress(window.size());
            window.size()
        });
        assert_eq!(sizes, [2, 4, 8, 16, 32, 40, 42]);
        window.undo_timeout();
        assert_eq!(window.size(), 60);
    }
}
