//! Competition for the processor.

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::cmd::Cmd;
use crate::process::Process;

/// Cores on each of which a process spins, until this is dropped.
#[derive(Debug)]
pub struct BusyCores {
    cores: Vec<usize>,
    _spinners: Vec<Process>,
}

impl BusyCores {
    /// Takes up to `count` cores. They are chosen at random, so that parallel tests spread out.
    pub fn start(count: usize) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let allowed = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let cores = fastrand::choose_multiple(allowed, count);
        // A spinner also ends when its owner has been killed, and so could not drop it.
        let spin = Cmd::line("sh -c").arg("while kill -0 $PPID; do :; done");
        let spinners = cores.iter().map(|&core| spin.clone().pinned(core).spawn());
        Ok(Self { _spinners: spinners.collect::<Result<_>>()?, cores })
    }

    /// A wrapper for [`Cmd::within`], which keeps a program on these cores.
    pub fn taskset(&self) -> Cmd {
        let cores: Vec<_> = self.cores.iter().map(usize::to_string).collect();
        Cmd::line("taskset -c").arg(cores.join(","))
    }
}
