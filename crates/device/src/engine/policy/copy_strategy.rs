//! Choosing how bulk data is copied to a local peer.
//!
//! Which is fastest, by up to four times, depends on the processor and on whether the two cores share
//! a cache. A virtual machine can neither see that nor keep it, so a stream is timed, and now and
//! then tried with another strategy.

use std::time::Duration;

use anyverbs_sys::ring;

/// A lap is as many bytes as the whole ring holds. Only laps that take between these times are worth
/// a trial. Faster ones cannot gain, and slower ones are held up by the program.
const SLOW: std::ops::Range<Duration> = Duration::from_micros(120)..Duration::from_millis(10);
/// Laps between trials; the pause doubles each time that a trial loses.
const MIN_PAUSE: u32 = 8;
const MAX_PAUSE: u32 = 256;

/// In the order of what they cost other programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CopyStrategy {
    /// From one core's cache into the other's. Most of the ring's pages are never touched.
    #[default]
    PrivateCache,
    /// Through the shared cache, since the whole ring is more than a core's own holds.
    SharedCache,
    /// Around the caches.
    NonTemporal,
}

impl CopyStrategy {
    const ALL: [Self; 3] = [Self::PrivateCache, Self::SharedCache, Self::NonTemporal];

    /// The bytes of the ring that the strategy uses.
    pub fn depth(self) -> usize {
        if self == Self::PrivateCache { ring::CAPACITY / 8 } else { ring::CAPACITY }
    }
}

#[derive(Debug, Default)]
pub(crate) struct CopyTuner {
    strategy: CopyStrategy,
    bytes: usize,
    lap_start: Option<Duration>,
    /// Laps since the last change of strategy. The first still finds the ring as the other strategy left it.
    laps: u32,
    /// The lap before counts if it was faster, since one may have been interrupted.
    previous: Duration,
    pause: u32,
    trials: usize,
    /// During a trial, the strategy to beat and its lap time.
    incumbent: Option<(CopyStrategy, Duration)>,
}

impl CopyTuner {
    pub fn strategy(&self) -> CopyStrategy {
        self.strategy
    }

    /// Counts a payload, and says whether that ends a lap.
    #[inline(always)]
    pub fn on_payload(&mut self, length: usize) -> bool {
        self.bytes += length;
        self.bytes >= ring::CAPACITY
    }

    /// The strategy may change.
    pub fn end_lap(&mut self, now: Duration) {
        if let Some(start) = self.lap_start.replace(now) {
            self.on_lap(now.saturating_sub(start));
        }
        self.bytes = 0;
    }

    fn on_lap(&mut self, time: Duration) {
        self.laps = self.laps.saturating_add(1);
        let time = time.min(std::mem::replace(&mut self.previous, time));
        if self.laps < 3 {
            return;
        }
        if let Some((incumbent, its_time)) = self.incumbent.take() {
            // The dearer strategy has to win clearly.
            let won = if self.strategy > incumbent {
                time < its_time * 4 / 5
            } else {
                time * 4 / 5 <= its_time
            };
            self.pause = if won { 0 } else { (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE) };
            (self.strategy, self.laps) = (if won { self.strategy } else { incumbent }, 0);
        } else if self.laps > self.pause
            && (self.strategy != CopyStrategy::PrivateCache || SLOW.contains(&time))
        {
            let other = CopyStrategy::ALL[(self.strategy as usize + 1 + self.trials % 2) % 3];
            self.trials += 1;
            (self.incumbent, self.strategy, self.laps) = (Some((self.strategy, time)), other, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 5,000 laps use each strategy, given each strategy's lap time in µs.
    fn shares(copy_strategy: &mut CopyTuner, times: [u64; 3]) -> [u32; 3] {
        let mut shares = [0; 3];
        for _ in 0..5000 {
            shares[copy_strategy.strategy as usize] += 1;
            copy_strategy.on_lap(Duration::from_micros(times[copy_strategy.strategy as usize]));
        }
        shares
    }

    #[test]
    fn the_fastest_strategy_is_used_and_followed_when_it_changes() {
        let mut copy_strategy = CopyTuner::default();
        assert_eq!(shares(&mut copy_strategy, [100, 150, 380]), [5000, 0, 0]);
        assert!(shares(&mut copy_strategy, [1200, 1200, 380])[2] > 4800);
        assert!(shares(&mut copy_strategy, [600, 150, 380])[1] > 4400);
        assert!(shares(&mut copy_strategy, [3000, 3000, 3000])[0] > 4400);
    }

    #[test]
    fn a_trickle_stays_in_the_first_pages() {
        assert_eq!(shares(&mut CopyTuner::default(), [20_000; 3]), [5000, 0, 0]);
    }
}
