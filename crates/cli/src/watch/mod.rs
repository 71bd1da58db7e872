//! Looking at a fabric: `anyverbs stat` once, and `anyverbs top` as it goes.

mod sample;
mod tables;
pub mod top;

use std::time::Duration;

use crate::Fabric;
use sample::Sample;

/// The time over which `stat` takes its rates.
const GLANCE: Duration = Duration::from_millis(100);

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
        let sample = Sample::take(&self.fabric.name, GLANCE)?;
        let text = match self.json {
            true => serde_json::to_string_pretty(&sample)? + "\n",
            false => tables::objects(&sample)? + &tables::counters(&sample)?,
        };
        crate::print(text.as_bytes())
    }
}
