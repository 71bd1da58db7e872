//! `cargo xtask bench`: anyverbs against its peers, and against its budgets.

mod footprint;
mod race;
mod rds;
mod report;
mod rows;
mod streams;
mod subnet;
mod tools;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use anyverbs_rig::{Hosts, Link};

use self::report::Samples;
use self::rows::{Method, ROWS, Row};
use crate::{cargo, packages, shell};

const PACKAGES: &[&str] = &["iperf3", "perftest", "qperf", "sockperf", "ucx-utils"];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the rows whose name contains this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// How many times to run anyverbs and its peer, in turn, for each row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// Measure this anyverbs binary instead of building one
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Measure the messenger with this build of its `streams` program instead of building one
    #[arg(long)]
    streams: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let chosen: Vec<_> = ROWS.iter().filter(|row| row.name.contains(&options.filter)).collect();
    let names = ROWS.iter().map(|row| row.name).collect::<Vec<_>>().join(", ");
    ensure!(!chosen.is_empty(), "no row has {:?} in its name; there are {names}", options.filter);

    packages::install(&[packages::RIG, subnet::PACKAGES, PACKAGES].concat())?;
    let anyverbs = options.binary.clone().map_or_else(cargo::build_anyverbs, Ok)?;
    let streams = (chosen.iter().any(|row| row.name.starts_with(streams::ROWS)))
        .then(|| options.streams.clone().map_or_else(streams::build, Ok))
        .transpose()?;
    if !shell::is_root() {
        eprintln!("xtask: the benchmarks make network namespaces, so they run with sudo");
        let mut again = shell::as_root(env::current_exe()?);
        again.args(["bench", "--pairs", &options.pairs.to_string(), "--binary"]).arg(anyverbs);
        again.args(streams.iter().flat_map(|program| [Path::new("--streams"), program]));
        return shell::run(again.args(["--", &options.filter]));
    }

    println!("{}", report::heading(options.pairs));
    // A row that cannot be measured does not cost the others their result.
    let mut failed = 0;
    for row in chosen {
        match measure(row, &anyverbs, streams.as_deref(), options.pairs).with_context(|| row.name) {
            Ok(samples) => println!("{}", report::line(row, &samples)),
            Err(error) => {
                eprintln!("{error:#}");
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of the rows could not be measured");
    Ok(())
}

fn measure(row: &Row, anyverbs: &Path, streams: Option<&Path>, count: u32) -> Result<Samples> {
    let hosts = |link| -> Result<Hosts> {
        let hosts = Hosts::new(anyverbs, link)?;
        streams.into_iter().try_for_each(|program| streams::stage(&hosts, program))?;
        Ok(hosts)
    };
    match row.method {
        Method::Race(race) => race.run(&hosts(race.link)?, count),
        Method::Versus { unit, peer, pair } => {
            let hosts = hosts(Link::SharedMemory)?;
            let pairs = (0..count).map(|_| pair(&hosts)).collect::<Result<_>>()?;
            Ok(Samples::Paired { unit, peer: peer.into(), pairs })
        }
        Method::Elsewhere(pairs) => pairs(anyverbs, count),
        Method::Budget { unit, sample } => {
            let hosts = hosts(Link::SharedMemory)?;
            let values = (0..count).map(|_| sample(&hosts)).collect::<Result<_>>()?;
            Ok(Samples::Alone { unit, values })
        }
    }
}
