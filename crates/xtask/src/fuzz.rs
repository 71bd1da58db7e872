//! `cargo xtask fuzz`: libFuzzer on the parsers of `crates/fuzz`, one after the other.

use std::fs;

use anyhow::Result;

use crate::{cargo, packages, shell};

const PARSERS: [&str; 8] =
    ["packets", "mads", "rds", "ring", "daemon", "record", "topology", "specs"];

#[derive(clap::Args)]
pub struct Options {
    /// The parsers to fuzz
    #[arg(value_parser = PARSERS, default_values = PARSERS)]
    parsers: Vec<String>,
    /// How long to fuzz each
    #[arg(long, default_value_t = 10)]
    minutes: u32,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(&["g++"])?;
    if !shell::succeeds(cargo::command().args(["fuzz", "--version"]))? {
        eprintln!("xtask: installing cargo-fuzz");
        shell::run(cargo::command().args(["install", "--locked", "cargo-fuzz"]))?;
    }
    let folder = cargo::target_folder()?.join("fuzz");
    for parser in &options.parsers {
        let corpus = folder.join("corpus").join(parser);
        fs::create_dir_all(&corpus)?;
        let mut fuzz = cargo::command();
        // Sanitizers need a nightly compiler. Overflow checks and assertions are on.
        fuzz.args(["fuzz", "run", "--fuzz-dir=crates/fuzz", "--sanitizer=none"])
            .args(["--features=libfuzzer-sys/link_libfuzzer", "--target-dir"])
            .arg(&folder)
            .arg("parser")
            .arg(&corpus)
            .args(["--", "-timeout=30", &format!("-max_total_time={}", options.minutes * 60)]);
        fuzz.env("PARSER", parser).env("CORPUS", &corpus).env("CARGO_PROFILE_RELEASE_LTO", "off");
        shell::run(&mut fuzz)?;
    }
    Ok(())
}
