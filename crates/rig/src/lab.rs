//! Linux's own Soft-RoCE as a peer, in a guest that `tests/kernel-peer` boots.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::cmd::Cmd;
use crate::hosts::Host;
use crate::location::Location;
use crate::namespace::Namespace;
use crate::permit::CpuPermit;
use crate::stage::Stage;

/// After this many seconds a guest stops by itself, in case its owner was killed.
const LIFETIME: &str = "900";

/// Longer than the script's own limit, so that a failed boot shows the guest's console.
const BOOT_LIMIT: Duration = Duration::from_secs(150);

/// Booted guests and the host beside them. Holds a [`CpuPermit`] for as long as it lives.
#[derive(Debug)]
pub struct Lab {
    /// Our end of the guest's network.
    pub host: Host,
    /// Holds the `anyverbs` binary. The guest can run programs from it too.
    pub stage: Stage,
    _permit: CpuPermit,
}

impl Lab {
    /// The script that builds, boots and stops guests.
    pub const SCRIPT: &str =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/kernel-peer/kernel-peer");

    /// The first guest's IPv4 address.
    pub const GUEST_ADDRESS: &str = "10.77.0.2";

    /// The index of that address in the guest's GID table.
    pub const GUEST_GID_INDEX: u8 = 1;

    /// Boots a guest, with the `anyverbs` binary at the given path for the host's side.
    pub fn boot(anyverbs: impl AsRef<Path>) -> Result<Self> {
        Self::boot_several(anyverbs, 1)
    }

    /// Boots this many guests, whose addresses follow each other.
    pub fn boot_several(anyverbs: impl AsRef<Path>, guests: u8) -> Result<Self> {
        let permit = CpuPermit::acquire()?;
        let stage = Stage::new()?;
        let host = Host {
            namespace: Arc::new(Namespace::new()?),
            interface: Some("kp0"),
            address: "10.77.0.1",
            anyverbs: stage.copy(anyverbs)?,
        };
        // Created before the boot, so that a partly booted lab is taken down too.
        let lab = Self { host, stage, _permit: permit };
        let up = lab.script().env("KP_LIFETIME", LIFETIME).args(["up", lab.name()]);
        let output = up.arg(guests.to_string()).spawn()?.wait_within(BOOT_LIMIT)?;
        ensure!(output.succeeded(), "no guest; `cargo xtask test` prepares one\n{output}");
        Ok(lab)
    }

    /// Makes `cmd` run in the first guest, as root, on Soft-RoCE.
    pub fn in_guest(&self, cmd: Cmd) -> Cmd {
        self.in_guest_number(1, cmd)
    }

    /// Makes `cmd` run in the given guest. Guests are numbered from 1.
    pub fn in_guest_number(&self, guest: u8, cmd: Cmd) -> Cmd {
        cmd.at(Location::Guest(self.name().to_owned(), guest))
    }

    fn name(&self) -> &str {
        self.host.namespace().name()
    }

    fn script(&self) -> Cmd {
        Cmd::new(Self::SCRIPT).env("KP_LAB", self.name())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if let Err(error) = self.script().arg("down").run() {
            eprintln!("lab {} is left behind: {error:#}", self.name());
        }
    }
}

/// The words that run a command in a guest of the lab called `name`.
pub(crate) fn launcher(name: &str, guest: u8) -> Vec<OsString> {
    ["env", &format!("KP_LAB={name}"), Lab::SCRIPT, "run", "-g", &guest.to_string()]
        .map(OsString::from)
        .into()
}
