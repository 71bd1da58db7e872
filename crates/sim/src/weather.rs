//! The faults of one run. All of them end at a known time.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

/// What befalls a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Loss,
    Burst,
    Partition,
    Corruption,
    Duplication,
    Reordering,
}

impl Harm {
    pub fn name(self) -> &'static str {
        match self {
            Self::Loss => "packets lost alone",
            Self::Burst => "packets lost in bursts",
            Self::Partition => "packets lost to partitions",
            Self::Corruption => "packets corrupted",
            Self::Duplication => "packets duplicated",
            Self::Reordering => "packets reordered",
        }
    }
}

#[derive(Debug, Default)]
pub struct Weather {
    /// Each harm that strikes at random, with its probability.
    odds: Vec<(Harm, f64)>,
    /// The packets that the current burst has yet to take.
    burst: u32,
    /// From which host to which, and when.
    cuts: Vec<([usize; 2], Range<Duration>)>,
    pauses: Vec<(usize, Range<Duration>)>,
    pub restarts: Vec<(Duration, usize)>,
    until: Duration,
}

impl Weather {
    /// Each kind of fault is left out of many runs, since one that is always there hides others.
    pub fn choose(rng: &mut Rng, hosts: usize, until: Duration) -> Self {
        let mut weather = Self { until, ..Self::default() };
        if rng.u8(..8) == 0 {
            return weather;
        }
        for (harm, most) in [
            (Harm::Loss, 0.3),
            (Harm::Burst, 0.02),
            (Harm::Corruption, 0.1),
            (Harm::Duplication, 0.3),
            (Harm::Reordering, 0.3),
        ] {
            if rng.bool() {
                weather.odds.push((harm, most * rng.f64().powi(2)));
            }
        }
        for _ in 0..rng.u8(..4) {
            let start = until.mul_f64(rng.f64());
            let time = start..start + (until - start).mul_f64(rng.f64().powi(2));
            let host = rng.usize(..hosts);
            let other = (host + rng.usize(1..hosts)) % hosts;
            match rng.u8(..6) {
                0 => weather.restarts.push((start, host)),
                1 => weather.cuts.push(([host, other], time)),
                2 | 3 => {
                    weather.cuts.extend([([host, other], time.clone()), ([other, host], time)])
                }
                _ => weather.pauses.push((host, time)),
            }
        }
        weather
    }

    /// Whether nothing at all goes wrong.
    pub fn is_fair(&self) -> bool {
        self.odds.len() + self.cuts.len() + self.pauses.len() + self.restarts.len() == 0
    }

    pub fn harm(&mut self, rng: &mut Rng, now: Duration, way: [usize; 2]) -> Option<Harm> {
        if now >= self.until {
            None
        } else if self.cuts.iter().any(|(cut, time)| *cut == way && time.contains(&now)) {
            Some(Harm::Partition)
        } else if self.burst > 0 {
            self.burst -= 1;
            Some(Harm::Burst)
        } else {
            let &(harm, _) = self.odds.iter().find(|(_, odds)| rng.f64() < *odds)?;
            self.burst = if harm == Harm::Burst { rng.u32(1..20) } else { 0 };
            Some(harm)
        }
    }

    /// When a host runs again, if it is paused now.
    pub fn pause(&self, now: Duration, host: usize) -> Option<Duration> {
        let pause =
            self.pauses.iter().find(|(paused, time)| *paused == host && time.contains(&now));
        pause.map(|(_, time)| time.end)
    }
}
