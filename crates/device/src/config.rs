//! What a device is opened with, and how `anyverbs run` passes that to its command.

use std::env;
use std::path::PathBuf;

use anyverbs_control::{FabricName, NameError};

use crate::Error;

/// The choices that hold for the whole of a process.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The fabric to join.
    pub fabric: FabricName,
    /// The interface on which other hosts are reached.
    pub net: Option<String>,
    /// The `anyverbs` command, to start as the daemon if there is none.
    pub program: Option<PathBuf>,
}

impl Config {
    /// The variable that holds [`fabric`](Self::fabric).
    pub const FABRIC: &str = "ANYVERBS_FABRIC";
    /// The variable that holds [`net`](Self::net).
    pub const NET: &str = "ANYVERBS_NET";
    /// The variable that holds [`program`](Self::program).
    pub const PROGRAM: &str = "ANYVERBS_PROGRAM";

    /// Reads the variables. An empty one counts as unset.
    pub fn from_env() -> Result<Self, Error> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let fabric = variable(Self::FABRIC).map(|name| name.to_str().ok_or(NameError)?.parse());
        Ok(Self {
            fabric: fabric.transpose()?.unwrap_or_default(),
            net: variable(Self::NET).map(|name| name.to_string_lossy().into_owned()),
            program: variable(Self::PROGRAM).map(PathBuf::from),
        })
    }
}
