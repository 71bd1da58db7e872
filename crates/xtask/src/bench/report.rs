//! Turns samples into a line of the table, with its verdict.

use std::fmt;

use super::rows::Row;

/// A unit for display. Samples are always in seconds, bytes or plain numbers.
#[derive(Clone, Copy)]
pub struct Unit {
    symbol: &'static str,
    size: f64,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

pub enum Samples {
    /// Ours and the peer's, taken one after the other.
    Paired {
        unit: Unit,
        peer: String,
        pairs: Vec<(f64, f64)>,
    },
    Alone {
        unit: Unit,
        values: Vec<f64>,
    },
}

impl Unit {
    pub const MICROSECONDS: Self = Self { symbol: "µs", size: 1e-6 };
    pub const MILLISECONDS: Self = Self { symbol: "ms", size: 1e-3 };
    pub const GIGABYTES_PER_SECOND: Self = Self { symbol: "GB/s", size: 1e9 };
    pub const MEGABYTES_PER_SECOND: Self = Self { symbol: "MB/s", size: 1e6 };
    pub const EVENTS: Self = Self { symbol: "events", size: 1.0 };
    pub const MILLIONS_PER_SECOND: Self = Self { symbol: "M/s", size: 1e6 };
    pub const MEBIBYTES: Self = Self { symbol: "MiB", size: (1 << 20) as f64 };
    pub const BYTES: Self = Self { symbol: "B", size: 1.0 };
    pub const PERCENT: Self = Self { symbol: "%", size: 0.01 };

    fn show(self, value: f64) -> String {
        format!("{:.2} {}", value / self.size, self.symbol)
    }
}

impl Target {
    fn verdict(self, value: f64) -> &'static str {
        let met = match self {
            Self::AtLeast(limit) => value >= limit,
            Self::AtMost(limit) => value <= limit,
            Self::Under(limit) => value < limit,
        };
        if met { "met" } else { "short" }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(limit) => write!(f, ">= {limit}"),
            Self::AtMost(limit) => write!(f, "<= {limit}"),
            Self::Under(limit) => write!(f, "< {limit}"),
        }
    }
}

pub fn heading(pairs: u32) -> String {
    format!(
        "Medians of {pairs}. Spread is lowest to highest: of the ratio, or else of ours.\n\
         Latency is one way, and a GB is 10^9 bytes.\n\n{}",
        columns(["row", "ours", "peer", "", "ratio", "spread", "target", ""])
    )
}

pub fn line(row: &Row, samples: &Samples) -> String {
    match samples {
        Samples::Paired { unit, peer, pairs } => {
            let ratios: Vec<_> = pairs.iter().map(|(ours, peer)| ours / peer).collect();
            let ratio = median(ratios.iter().copied());
            columns([
                row.name,
                &unit.show(median(pairs.iter().map(|pair| pair.0))),
                &unit.show(median(pairs.iter().map(|pair| pair.1))),
                peer,
                &format!("{ratio:.2}"),
                &spread(&ratios),
                &row.target.to_string(),
                row.target.verdict(ratio),
            ])
        }
        Samples::Alone { unit, values } => {
            let value = median(values.iter().copied());
            columns([
                row.name,
                &unit.show(value),
                "",
                "",
                "",
                &spread(&values.iter().map(|value| value / unit.size).collect::<Vec<_>>()),
                &format!("{} {}", row.target, unit.symbol),
                row.target.verdict(value / unit.size),
            ])
        }
    }
}

fn columns([name, ours, theirs, peer, ratio, spread, target, verdict]: [&str; 8]) -> String {
    let figures = format!("{ours:>11} {theirs:>11} {peer:<12} {ratio:>6} {spread:>12}");
    format!("{name:<20} {figures}  {target:<9} {verdict}").trim_end().to_owned()
}

fn spread(values: &[f64]) -> String {
    let lowest = values.iter().copied().fold(f64::INFINITY, f64::min);
    let highest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    format!("{lowest:.2}-{highest:.2}")
}

/// The median of at least one value.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::rows::ROWS;

    fn words(target: Target, samples: &Samples) -> String {
        let row = Row { name: "name", method: ROWS[0].method, target };
        line(&row, samples).split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_verdict_is_on_the_median_of_ratios_not_the_ratio_of_medians() {
        let pairs = vec![(1e9, 1e9), (4e9, 2e9), (5e9, 5e9)];
        let samples = Samples::Paired { unit: Unit::GIGABYTES_PER_SECOND, peer: "x".into(), pairs };
        assert_eq!(
            words(Target::AtLeast(1.5), &samples),
            "name 4.00 GB/s 2.00 GB/s x 1.00 1.00-2.00 >= 1.5 short"
        );
    }

    #[test]
    fn a_budget_is_judged_in_the_unit_that_is_shown() {
        let samples = Samples::Alone { unit: Unit::MILLISECONDS, values: vec![0.013, 0.011] };
        assert_eq!(words(Target::Under(10.0), &samples), "name 12.00 ms 11.00-13.00 < 10 ms short");
        assert_eq!(words(Target::Under(15.0), &samples), "name 12.00 ms 11.00-13.00 < 15 ms met");
    }
}
