//! Monitoring a fabric: `anyverbs stat` samples it once, and `anyverbs top` continuously.

mod sample;
mod tables;
pub mod top;

use std::time::Duration;

use crate::Fabric;
use sample::Sample;

/// The time over which `stat` takes its rates.
const RATE_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Stat {
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    fabric: Fabric,
}

impl Stat {
    pub fn run(self) -> anyhow::Result<()> {
        let sample = Sample::take(&self.fabric.name, RATE_PERIOD)?;
        let text = if self.json {
            serde_json::to_string_pretty(&sample)? + "\n"
        } else {
            tables::objects(&sample)? + &tables::counters(&sample)?
        };
        crate::print(text.as_bytes())
    }
}
