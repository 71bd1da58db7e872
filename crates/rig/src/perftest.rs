//! Reads the result tables of perftest (`ib_write_bw` and the like).

/// The TCP port on which perftest, like the pingpongs, listens by default.
pub const PORT: u16 = 18515;

/// perftest's "MB".
const MIB: f64 = (1 << 20) as f64;

/// One line of a result table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    /// Bytes in a message.
    pub size: u64,
    /// Messages sent, over all QPs.
    pub iterations: u64,
    /// What was measured.
    pub figures: Figures,
}

/// The measurements in a [`Row`]. They are 0, infinite or NaN when perftest could not work out
/// the clock rate, as happens on a busy machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figures {
    /// From a `_bw` program: averages over the run.
    Bandwidth {
        /// Payload only.
        bytes_per_second: f64,
        /// Messages completed.
        messages_per_second: f64,
    },
    /// From a `_lat` program: one way for SEND and WRITE, a round trip for READ and atomics.
    Latency {
        /// The median.
        typical_seconds: f64,
        /// The mean.
        mean_seconds: f64,
        /// The 99th percentile.
        tail_seconds: f64,
    },
}

/// The result rows in what a perftest program printed.
pub fn rows(stdout: &str) -> Vec<Row> {
    stdout.lines().filter_map(row).collect()
}

fn row(line: &str) -> Option<Row> {
    let mut words = line.split_whitespace();
    let size = words.next()?.parse().ok()?;
    let iterations = words.next()?.parse().ok()?;
    let numbers: Vec<f64> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let figures = match numbers[..] {
        [_peak, average, mpps] => {
            Figures::Bandwidth { bytes_per_second: average * MIB, messages_per_second: mpps * 1e6 }
        }
        [_min, _max, typical, mean, _deviation, p99, _p999] => {
            let [typical_seconds, mean_seconds, tail_seconds] =
                [typical, mean, p99].map(|it| it / 1e6);
            Figures::Latency { typical_seconds, mean_seconds, tail_seconds }
        }
        _ => return None,
    };
    Some(Row { size, iterations, figures })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidth_is_the_average_in_binary_megabytes() {
        let table = " TX depth        : 10
 #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]
 65536      10               30.74              24.00  \t\t   0.500000
---------------------------------------------------------------------------------------";
        let figures =
            Figures::Bandwidth { bytes_per_second: 25_165_824.0, messages_per_second: 500_000.0 };
        assert_eq!(rows(table), [Row { size: 65536, iterations: 10, figures }]);
    }

    #[test]
    fn latency_has_its_median_mean_and_tail() {
        let table = " 8   1000   3042.10   7507.13   4000.00 \t 4500.00 \t461.01 \t6000.00 7507.13";
        let figures =
            Figures::Latency { typical_seconds: 0.004, mean_seconds: 0.0045, tail_seconds: 0.006 };
        assert_eq!(rows(table), [Row { size: 8, iterations: 1000, figures }]);
    }

    #[test]
    fn a_row_without_a_clock_rate_is_still_a_row() {
        assert_eq!(rows(" 2  20  inf  inf  inf  inf  -nan  inf  inf").len(), 1);
    }
}
