//! Runs many seeds, or replays one.

use std::process::ExitCode;

use anyverbs_sim::{Report, Subject};
use clap::{Parser, ValueEnum};

/// Runs the engine and the protocol cores of anyverbs through seeded work and faults
#[derive(Parser)]
struct Arguments {
    /// What to run [default: all]
    subjects: Vec<Subject>,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run, of each subject
    #[arg(long, default_value_t = 1)]
    count: usize,
    /// Print each packet, fault and completion
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let Arguments { subjects, seed, count, trace } = Arguments::parse();
    let mut status = ExitCode::SUCCESS;
    for subject in if subjects.is_empty() { Subject::value_variants() } else { &subjects } {
        let (mut total, mut failed) = (Report::default(), 0);
        for seed in (seed..=u64::MAX).take(count) {
            match subject.run(seed, trace) {
                Ok(report) => total.add(report),
                Err(failure) => {
                    eprintln!("{failure:?}");
                    (failed, status) = (failed + 1, ExitCode::FAILURE);
                }
            }
        }
        println!("{subject}: {failed} of {count} seeds failed, digest {:016x}", total.digest);
        total.counts.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    }
    status
}
