//! Choosing how bulk data is copied to a local peer.
//!
//! Which is fastest, by up to ten times, depends on the processor and on whether the two cores share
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
/// A lap that takes this many times as long as another shows that the cores share no cache. Among the
/// strategies that suit one placement of the cores, the difference is less.
const COLLAPSE: u32 = 4;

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
    /// The strategy's fastest lap, from the last trial on. Before the first, any slow lap is a collapse.
    fastest: Duration,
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

    fn on_lap(&mut self, lap: Duration) {
        self.laps = self.laps.saturating_add(1);
        let time = lap.min(std::mem::replace(&mut self.previous, lap));
        match self.incumbent {
            // The laps of a hopeless trial are the dearest of all, so one is enough.
            Some((incumbent, its_time)) if self.laps == 1 && lap / COLLAPSE > its_time => {
                self.end_trial(incumbent, its_time);
            }
            _ if self.laps < 3 => {}
            Some((incumbent, its_time)) => {
                // The dearer strategy has to win clearly.
                let won = if self.strategy > incumbent {
                    time < its_time * 4 / 5
                } else {
                    time * 4 / 5 <= its_time
                };
                if won {
                    self.end_trial(self.strategy, time);
                } else {
                    self.end_trial(incumbent, its_time);
                }
            }
            None => {
                if let Some(other) = self.strategy_to_try(time) {
                    self.incumbent = Some((self.strategy, time));
                    (self.strategy, self.laps) = (other, 0);
                }
            }
        }
    }

    fn strategy_to_try(&mut self, time: Duration) -> Option<CopyStrategy> {
        self.fastest = self.fastest.min(time);
        let is_slow = SLOW.contains(&time);
        // Where the cores have ceased to share a cache, the rest of the pause could take half a second.
        if is_slow && time / COLLAPSE > self.fastest && self.strategy != CopyStrategy::NonTemporal {
            self.pause = 0;
            return Some(CopyStrategy::NonTemporal);
        }
        if self.laps <= self.pause || self.strategy == CopyStrategy::PrivateCache && !is_slow {
            return None;
        }
        self.trials += 1;
        Some(CopyStrategy::ALL[(self.strategy as usize + 1 + self.trials % 2) % 3])
    }

    fn end_trial(&mut self, winner: CopyStrategy, time: Duration) {
        let won = winner == self.strategy;
        self.pause = if won { 0 } else { (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE) };
        (self.strategy, self.fastest, self.laps, self.incumbent) = (winner, time, 0, None);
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

    /// Lap times on Zen 4, while the cores share a cache and while they do not.
    const SHARED: [u64; 3] = [350, 125, 205];
    const APART: [u64; 3] = [1900, 1700, 250];

    /// How long these many laps take, in ms.
    fn run(tuner: &mut CopyTuner, times: [u64; 3], laps: u32) -> u64 {
        let lap = |_| {
            let time = times[tuner.strategy as usize];
            tuner.on_lap(Duration::from_micros(time));
            time
        };
        (0..laps).map(lap).sum::<u64>() / 1000
    }

    #[test]
    fn a_stream_leaves_the_caches_within_milliseconds_whenever_the_cores_cease_to_share_one() {
        for laps_before in 1000..1600 {
            let mut tuner = CopyTuner::default();
            run(&mut tuner, SHARED, laps_before);
            // The best strategy alone would take 125 ms.
            let time = run(&mut tuner, APART, 500);
            assert!(time < 160, "{time} ms after {laps_before} laps");
        }
    }

    #[test]
    fn hopeless_trials_cost_a_twentieth_at_most() {
        let time = run(&mut CopyTuner::default(), APART, 20_000);
        assert!((5000..5250).contains(&time), "{time} ms");
    }

    #[test]
    fn a_stream_returns_to_the_caches_when_the_cores_share_one_again() {
        let mut tuner = CopyTuner::default();
        run(&mut tuner, APART, 2000);
        assert!(shares(&mut tuner, SHARED)[1] > 4300);
    }

    #[test]
    fn one_interrupted_lap_starts_no_trial() {
        let mut tuner = CopyTuner::default();
        run(&mut tuner, [100, 150, 380], 10);
        tuner.on_lap(Duration::from_millis(4));
        assert_eq!(shares(&mut tuner, [100, 150, 380]), [5000, 0, 0]);
    }

    #[test]
    fn a_trickle_stays_in_the_first_pages() {
        assert_eq!(shares(&mut CopyTuner::default(), [20_000; 3]), [5000, 0, 0]);
    }
}
