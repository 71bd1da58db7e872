//! `cargo xtask instructions`: what a signalled 8-byte SEND costs, as callgrind counts it. Unlike a time,
//! the count does not depend on the machine's load, so CI can hold it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use anyverbs_rig::{Cmd, Hosts, Link};

use crate::{cargo, packages, shell};

// The ceilings are 1 to 2% above the counts, for other compilers and libcs. Lower them with each gain.

/// The most instructions for a message that is posted and polled on its own.
const CEILING_SINGLY: f64 = 1600.0;
/// The most instructions for each message in batches of 32.
const CEILING_IN_BATCHES: f64 = 905.0;

pub const PACKAGES: &[&str] = &["valgrind"];

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/instructions/send.c");

#[derive(clap::Args)]
pub struct Options {
    /// Start the program and its daemon with this anyverbs binary instead of building one
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Measure this build of the preload library instead of building one
    #[arg(long)]
    library: Option<PathBuf>,
}

pub fn run(options: Options) -> Result<()> {
    packages::install(&[packages::RIG, PACKAGES].concat())?;
    // Only the library is measured, so the command need not be optimised.
    let anyverbs = options.binary.map_or_else(cargo::build_debug_anyverbs, Ok)?;
    let library = || cargo::build("anyverbs_preload", &["--package", "anyverbs-preload"]);
    let library = options.library.map_or_else(library, Ok)?;
    if !shell::is_root() {
        eprintln!("xtask: the count is taken in a network namespace, so it runs with sudo");
        let mut again = shell::as_root(env::current_exe()?);
        again.args(["instructions", "--binary"]).arg(anyverbs);
        return shell::run(again.arg("--library").arg(library));
    }

    let hosts = Hosts::new(anyverbs, Link::SharedMemory)?;
    let (library, mut within_ceilings) = (hosts.stage.copy(&library)?, true);
    println!("Instructions for a signalled 8-byte SEND, with its receive and both completions");
    for (batch, ceiling) in [(1, CEILING_SINGLY), (32, CEILING_IN_BATCHES)] {
        let count = per_send(&hosts, batch, Some(&library))?;
        println!("{batch:>2} at a time: {count:>5.0}, at most {ceiling}");
        within_ceilings &= count <= ceiling;
    }
    ensure!(within_ceilings, "a SEND takes more instructions than its ceiling");
    Ok(())
}

/// The instructions of the calling thread for each message, when `batch` are posted before any is polled.
/// `library` takes the place of the command's own.
pub fn per_send(hosts: &Hosts, batch: u32, library: Option<&Path>) -> Result<f64> {
    let profile = hosts.stage.scratch()?.join("callgrind.out");
    let callgrind = Cmd::new("env")
        .args(library.map(|library| format!("LD_PRELOAD={}", library.display())))
        .args(["valgrind", "--tool=callgrind", "--collect-atstart=no", "--toggle-collect=measured"])
        .arg(format!("--callgrind-out-file={}", profile.display()));
    let program = callgrind.arg(hosts.stage.compile(SOURCE)?).arg(batch.to_string());
    let output = hosts.client.on_device(program).run()?;
    let messages: f64 = output.word_after("messages")?.parse()?;
    let total = (fs::read_to_string(&profile)?.lines())
        .find_map(|line| line.strip_prefix("totals:")?.trim().parse::<f64>().ok())
        // A count of 0 means that callgrind did not find the function.
        .filter(|&total| total > 0.0)
        .with_context(|| format!("callgrind has counted nothing\n{output}"))?;
    Ok(total / messages)
}
