//! The program that measures the messenger.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use anyverbs_rig::{Cmd, Hosts, Pair};

use crate::cargo;

/// The prefix of the names of the rows that need this program.
pub const ROWS: &str = "messenger-";
pub const PORT: u16 = 18600;
const NAME: &str = "streams";

pub fn build() -> Result<PathBuf> {
    cargo::build(NAME, &["--package", "anyverbs-messenger", "--bench", NAME])
}

/// Puts the program where [`lines`] expects it.
pub fn stage(hosts: &Hosts, program: &Path) -> Result<()> {
    Ok(fs::rename(hosts.stage.copy(program)?, hosts.stage.path().join(NAME))?)
}

/// The command lines of the server and the client.
pub fn lines(hosts: &Hosts, quantity: &str, size: u64, count: u64) -> [String; 2] {
    let (program, address) = (hosts.stage.path().join(NAME), hosts.server.address());
    ["serve", "call"].map(|role| {
        format!("{} {role} {address}:{PORT} {quantity} {size} {count}", program.display())
    })
}

/// The resident bytes of the larger of two processes, between which 1,000 streams are open, full
/// in both directions and unread.
pub fn full_streams_bytes(hosts: &Hosts) -> Result<f64> {
    let [server, client] = lines(hosts, "memory", 1 << 20, 1000).map(|line| Cmd::line(&line));
    let outputs =
        Pair::run(&hosts.server.on_device(server), PORT, &hosts.client.on_device(client))?;
    let [server, client] = [&outputs.server, &outputs.client]
        .map(|end| end.stdout.trim().parse::<f64>().with_context(|| format!("no figure\n{end}")));
    Ok(server?.max(client?))
}
