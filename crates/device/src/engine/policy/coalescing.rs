//! Wake-up coalescing: taking a stream in batches, where its sender shares a core with the receiver's thread.
//!
//! Each ring of the doorbell would take the core from the sender, for one frame. So the thread
//! sleeps for a tick at most, and the sender rings only when it has to wait.

/// The wake-ups in a row after which the thread coalesces them, at first and at most.
const MIN_WAKEUPS: u32 = 3;
const MAX_WAKEUPS: u32 = 4096;

/// How a sleep ended, as far as one peer had to do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wakeup {
    /// The peer rang from our core, for a request that was not its first since it last waited.
    SameCore,
    /// The peer has left frames, and has not rung for them.
    TimedOut,
    Other,
}

/// Whether to coalesce the wake-ups from one peer.
#[derive(Debug)]
pub(crate) struct WakeupCoalescing {
    wakeups: u32,
    /// A sender that never polls is held up for a tick by each such sleep, so that makes them rarer.
    needed: u32,
}

impl Default for WakeupCoalescing {
    fn default() -> Self {
        Self { wakeups: 0, needed: MIN_WAKEUPS }
    }
}

impl WakeupCoalescing {
    pub fn is_due(&self) -> bool {
        self.wakeups >= self.needed
    }

    pub fn on_wakeup(&mut self, wakeup: Wakeup) {
        self.needed = match wakeup {
            Wakeup::SameCore if self.is_due() => (self.needed * 7 / 8).max(MIN_WAKEUPS),
            Wakeup::TimedOut if self.is_due() => (self.needed * 4).min(MAX_WAKEUPS),
            _ => self.needed,
        };
        self.wakeups = if wakeup == Wakeup::SameCore { self.wakeups.saturating_add(1) } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 100,000 sleeps coalesce, if such a sleep and any other sleep end in these ways.
    fn coalesces(
        coalescing: &mut WakeupCoalescing,
        when_coalescing: Wakeup,
        armed: Wakeup,
    ) -> usize {
        let sleep = |_: &u32| {
            let due = coalescing.is_due();
            coalescing.on_wakeup(if due { when_coalescing } else { armed });
            due
        };
        (0..100_000).filter(sleep).count()
    }

    #[test]
    fn only_a_sender_that_streams_and_polls_is_left_to_ring_late() {
        let mut coalescing = WakeupCoalescing::default();
        assert_eq!(coalesces(&mut coalescing, Wakeup::Other, Wakeup::Other), 0);
        assert_eq!(coalesces(&mut coalescing, Wakeup::SameCore, Wakeup::SameCore), 99_997);
        assert!(coalesces(&mut coalescing, Wakeup::TimedOut, Wakeup::SameCore) < 40);
        assert!(coalesces(&mut coalescing, Wakeup::SameCore, Wakeup::SameCore) > 95_000);
    }
}
