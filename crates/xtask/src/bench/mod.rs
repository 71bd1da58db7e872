//! `cargo xtask bench`: anyverbs against its peers, and against its budgets.

mod applications;
mod chart;
mod checks;
mod cluster;
mod comparison;
mod fault_events;
mod footprint;
mod guests;
mod loss;
mod peers;
mod policies;
mod rds;
mod report;
mod rows;
mod scale;
mod soak;
mod streams;
mod subnet;
mod threads;
mod tools;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use anyverbs_rig::{Hosts, Link};
use serde_json::json;

use self::report::{Samples, Summary};
use self::rows::{Method, ROWS, Row};
use crate::{cargo, instructions, packages, shell};

const PACKAGES: &[&str] =
    &["ibverbs-utils", "iperf3", "nftables", "perftest", "qperf", "sockperf", "ucx-utils"];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the rows whose name contains one of these; `soak` runs only by name
    #[arg(default_value = "", hide_default_value = true)]
    filters: Vec<String>,
    /// How many times to run anyverbs and its peer, in turn, for each row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// Measure this anyverbs binary instead of building one
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Measure the messenger with this build of its `streams` program instead of building one
    #[arg(long)]
    streams: Option<PathBuf>,
    /// Write bench.json and bench.svg here instead of in the target folder
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let wanted = |name: &str| {
        let names = |filter: &String| {
            if name == soak::NAME { name == filter } else { name.contains(filter) }
        };
        options.filters.iter().any(names)
    };
    let chosen: Vec<_> = ROWS.iter().filter(|row| wanted(row.name)).collect();
    let names = ROWS.iter().map(|row| row.name).collect::<Vec<_>>().join(", ");
    ensure!(!chosen.is_empty() || wanted(chart::NAME), "there is no such row; there are {names}");

    packages::install(
        &[packages::RIG, subnet::PACKAGES, instructions::PACKAGES, PACKAGES].concat(),
    )?;
    let anyverbs = options.binary.clone().map_or_else(cargo::build_anyverbs, Ok)?;
    let streams = (chosen.iter().any(|row| row.name.starts_with(streams::ROWS)))
        .then(|| options.streams.clone().map_or_else(streams::build, Ok))
        .transpose()?;
    let out = options.out.clone().map_or_else(cargo::target_folder, Ok)?;
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    if !shell::is_root() {
        eprintln!("xtask: the benchmarks make network namespaces, so they run with sudo");
        let mut again = shell::as_root(env::current_exe()?);
        again.args(["bench", "--pairs", &options.pairs.to_string(), "--binary"]).arg(anyverbs);
        again.args(streams.iter().flat_map(|program| [Path::new("--streams"), program]));
        return shell::run(again.arg("--out").arg(out).arg("--").args(&options.filters));
    }

    println!("{}", report::heading(options.pairs));
    // A row that cannot be measured does not stop the other rows.
    let (mut rows, mut failed) = (Vec::new(), 0);
    for row in chosen {
        if row.name == rows::COPY_STRATEGY && anyverbs_sys::memory::has_fast_strings() {
            println!("{} is left out: this processor does without that policy", row.name);
            continue;
        }
        match measure(row, &anyverbs, streams.as_deref(), options.pairs).with_context(|| row.name) {
            Ok(samples) => {
                let summary = Summary::new(row, samples);
                println!("{summary}");
                rows.push(summary.json());
            }
            Err(error) => {
                eprintln!("{error:#}");
                failed += 1;
            }
        }
    }
    let (picture, figures) = (out.join("bench.svg"), out.join("bench.json"));
    let chart = wanted(chart::NAME).then(|| chart::run(&anyverbs, options.pairs, &picture));
    let points = chart.as_ref().and_then(|chart| chart.as_ref().ok());
    fs::write(&figures, format!("{:#}\n", json!({ "rows": rows, "chart": points })))?;
    println!("\nThe figures are in {}", figures.display());
    if chart.transpose().context(chart::NAME)?.is_some() {
        println!("The chart is in {}", picture.display());
    }
    ensure!(failed == 0, "{failed} of the rows could not be measured");
    Ok(())
}

fn measure(row: &Row, anyverbs: &Path, streams: Option<&Path>, count: u32) -> Result<Samples> {
    let hosts = |link| -> Result<Hosts> {
        let hosts = Hosts::new(anyverbs, link)?;
        if let Some(program) = streams {
            streams::stage(&hosts, program)?;
        }
        Ok(hosts)
    };
    match row.method {
        Method::Comparison(comparison) => comparison.run(&hosts(comparison.link)?, count),
        Method::Ablation(ablation) => ablation.run(&hosts(ablation.link)?, count),
        Method::CustomPair { unit, peer, pair } => {
            let hosts = hosts(Link::SharedMemory)?;
            let pairs = (0..count).map(|_| pair(&hosts)).collect::<Result<_>>()?;
            Ok(Samples::Paired { unit, peer: peer.into(), pairs })
        }
        Method::CustomSetup(pairs) => pairs(anyverbs, count),
        Method::Budget { unit, sample } => {
            let hosts = hosts(Link::SharedMemory)?;
            let values = (0..count).map(|_| sample(&hosts)).collect::<Result<_>>()?;
            Ok(Samples::Alone { unit, values })
        }
    }
}
