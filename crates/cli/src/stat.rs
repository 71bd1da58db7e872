//! `anyverbs stat`: the counters of a fabric.

use std::io::Write;

use anyverbs_control::{Counter, FabricName};

pub fn print(fabric: &FabricName) -> anyhow::Result<()> {
    let (_daemon, board) = fabric.connect(None)?;
    let mut out = std::io::stdout().lock();
    for counter in Counter::all() {
        writeln!(out, "{:<26}{:>16}", counter.name(), counter.total(&board))?;
    }
    Ok(out.flush()?)
}
