//! Commands that talk to the user's terminal, as root where need be.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// `program`, through sudo unless this process is root.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

/// Runs `command`, and tells whether its status was 0.
pub fn succeeds(command: &mut Command) -> Result<bool> {
    let status = command.status().with_context(|| format!("cannot start `{}`", line(command)))?;
    Ok(status.success())
}

/// Runs `command`, and fails unless its status is 0.
pub fn run(command: &mut Command) -> Result<()> {
    ensure!(succeeds(command)?, "`{}` failed", line(command));
    Ok(())
}

fn line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
