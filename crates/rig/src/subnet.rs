//! A virtual InfiniBand fabric on a host, and opensm to manage it.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::{Cmd, Host, Hosts, Process};

/// What opensm logs when it has configured every port.
pub const SUBNET_UP: &str = "SUBNET UP";

/// A topology that is up for as long as this lives.
#[derive(Debug)]
pub struct Subnet {
    host: Host,
    /// A copy of the topology that any user can read.
    pub file: PathBuf,
}

impl Host {
    /// Makes `cmd` run here as `nobody`, on the InfiniBand adapter of a node.
    pub fn on_node(&self, node: &str, cmd: Cmd) -> Cmd {
        self.on_device(cmd).node(node)
    }

    /// `anyverbs fabric`, as `nobody`, with `arguments` split at white space.
    pub fn fabric(&self, arguments: &str) -> Cmd {
        self.tool(&format!("fabric {arguments}"))
    }
}

impl Subnet {
    /// Loads a topology on the server's host.
    pub fn up(hosts: &Hosts, topology: impl AsRef<[u8]>) -> Result<Self> {
        let (host, file) = (hosts.server.clone(), hosts.stage.file("fabric.topo", topology)?);
        host.fabric("up").arg(&file).run()?;
        Ok(Self { host, file })
    }

    /// Starts opensm on a node, and returns when it has brought the subnet up.
    pub fn manage(hosts: &Hosts, node: &str, options: &str) -> Result<Process> {
        let mut opensm = hosts.server.on_node(node, Self::opensm(hosts, "", options)?).spawn()?;
        opensm.wait_for_text(SUBNET_UP)?;
        Ok(opensm)
    }

    /// The command for opensm, prefixed by `launcher`. It logs to standard output, and keeps no state
    /// from an earlier run.
    pub fn opensm(hosts: &Hosts, launcher: &str, options: &str) -> Result<Cmd> {
        fs::remove_dir_all(hosts.stage.scratch()?)?;
        let folder = hosts.stage.scratch()?;
        let line = format!("{launcher} opensm --config /dev/null -f stdout -d2 {options}");
        let cmd = Cmd::line("env -C").arg(&folder).args(line.split_whitespace());
        Ok(cmd.env("OSM_CACHE_DIR", &folder).env("OSM_TMP_DIR", &folder))
    }
}

impl Drop for Subnet {
    fn drop(&mut self) {
        // This fails if the test has taken the fabric down itself.
        let _ = self.host.fabric("down").output();
    }
}
