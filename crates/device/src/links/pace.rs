//! Choosing whether bulk data goes to a peer through the caches or around them.
//!
//! Between cores that share a cache, going through it is three times as fast. Between chiplets or
//! sockets it is three times as slow. A virtual machine can neither see which it has nor keep it,
//! so a stream is timed, and now and then tried the other way.

use std::time::{Duration, Instant};

use anyverbs_sys::ring;

/// Laps of the ring that take between these times are worth trying around the caches. Faster ones
/// cannot gain, and slower ones are held up by the program.
const SLOW: std::ops::Range<Duration> = Duration::from_micros(450)..Duration::from_millis(10);
/// Laps between trials; the pause doubles each time that a trial loses.
const FIRST_PAUSE: u32 = 8;
const LAST_PAUSE: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// Whether to write around the caches.
    pub bypass: bool,
    bytes: usize,
    lap_start: Option<Instant>,
    /// Laps since the last change of way. The first still finds the ring as the other way left it.
    laps: u32,
    pause: u32,
    /// During a trial, the lap time to beat.
    rival: Option<Duration>,
}

impl Pace {
    #[inline(always)]
    pub fn on_payload(&mut self, length: usize) {
        self.bytes += length;
        if self.bytes >= ring::CAPACITY {
            let now = Instant::now();
            if let Some(start) = self.lap_start.replace(now) {
                self.on_lap(now - start);
            }
            self.bytes = 0;
        }
    }

    fn on_lap(&mut self, time: Duration) {
        self.laps = self.laps.saturating_add(1);
        if self.laps < 2 {
            return;
        }
        if let Some(rival) = self.rival.take() {
            // Going around the caches costs memory bandwidth, so it has to win clearly.
            let (around, through) = if self.bypass { (time, rival) } else { (rival, time) };
            let better = around < through * 4 / 5;
            let lost = better != self.bypass;
            self.pause =
                if lost { (self.pause * 2).clamp(FIRST_PAUSE, LAST_PAUSE) } else { FIRST_PAUSE };
            (self.bypass, self.laps) = (better, 0);
        } else if self.laps > self.pause && (self.bypass || SLOW.contains(&time)) {
            (self.bypass, self.laps, self.rival) = (!self.bypass, 0, Some(time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 1,000 laps that go around the caches, given each way's lap time in µs.
    fn share(pace: &mut Pace, through: u64, around: u64) -> usize {
        let mut lap = |_: &u32| {
            pace.on_lap(Duration::from_micros(if pace.bypass { around } else { through }));
            pace.bypass
        };
        (0..1000).filter(&mut lap).count()
    }

    #[test]
    fn the_faster_way_is_used_and_followed_when_it_changes() {
        let mut pace = Pace::default();
        assert_eq!(share(&mut pace, 150, 380), 0);
        assert!(share(&mut pace, 1200, 380) > 950);
        assert!(share(&mut pace, 150, 380) < 300);
        assert!(share(&mut pace, 3000, 3000) < 50);
    }
}
