//! What a device is opened with, and how `anyverbs run` passes that to its command.

use std::env;
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::str::FromStr;

use anyverbs_control::{FabricName, NameError};

use crate::error::Error;
use crate::settings::faults::Faults;
use crate::settings::limits::Limits;
use crate::settings::policies::Policies;
use crate::settings::spec::SpecError;

/// The choices that are for finding faults, and not about where the device is.
#[derive(Clone, Debug, Default)]
pub struct DebugOptions {
    /// Whether refusals, error completions and stalls are explained.
    pub explain: bool,
    /// Whether misuse is looked for.
    pub check: bool,
    /// The file that traffic is recorded in.
    pub pcap: Option<PathBuf>,
    /// What is to go wrong.
    pub faults: Faults,
    /// What chooses the packets that it happens to.
    pub seed: Option<u64>,
    /// How strict the device is.
    pub limits: Limits,
    /// The heuristics that are in use.
    pub policies: Policies,
}

impl DebugOptions {
    /// The seed, which is chosen now unless it has been, and told if it matters.
    pub fn report_seed(&mut self) -> u64 {
        let seed = *self.seed.get_or_insert_with(|| anyverbs_sys::random() % 1_000_000);
        if self.faults != Faults::default() {
            anyverbs_sys::report(format_args!("faults are chosen with --seed {seed}"));
        }
        seed
    }
}

/// The choices that hold for the whole of a process.
#[derive(Clone, Debug)]
pub struct Config {
    /// The fabric to join.
    pub fabric: FabricName,
    /// The interface on which other hosts are reached.
    pub net: Option<String>,
    /// The description or GUID of the InfiniBand adapter to be. Without one the port is RoCE.
    pub node: Option<String>,
    /// The `anyverbs` command, to start as the daemon if there is none.
    pub program: Option<PathBuf>,
    /// The name of the first device.
    pub device_name: String,
    /// How many devices are listed. They are all one engine, with one port.
    pub devices: u8,
    /// The GID table repeats its first address up to this index.
    pub gid_index: u8,
    /// Whether peers on this host are reached over UDP too.
    pub wire: bool,
    /// The one address of a host of its own, on loopback.
    pub address: Option<Ipv4Addr>,
    /// The means of finding faults.
    pub debug: DebugOptions,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            fabric: FabricName::default(),
            net: None,
            node: None,
            program: None,
            device_name: "anyverbs0".into(),
            devices: 1,
            gid_index: 0,
            wire: false,
            address: None,
            debug: DebugOptions::default(),
        }
    }
}

impl Config {
    /// The variable that holds [`fabric`](Self::fabric).
    pub const FABRIC: &str = "ANYVERBS_FABRIC";
    /// The variable that holds the users with whom the fabric is shared.
    pub const SHARE: &str = "ANYVERBS_SHARE";
    /// The variable that holds [`net`](Self::net).
    pub const NET: &str = "ANYVERBS_NET";
    /// The variable that holds [`node`](Self::node).
    pub const NODE: &str = "ANYVERBS_NODE";
    /// The variable that holds [`program`](Self::program).
    pub const PROGRAM: &str = "ANYVERBS_PROGRAM";
    /// The variable that holds [`device_name`](Self::device_name).
    pub const DEVICE_NAME: &str = "ANYVERBS_DEVICE_NAME";
    /// The variable that holds [`devices`](Self::devices).
    pub const DEVICES: &str = "ANYVERBS_DEVICES";
    /// The variable that holds [`gid_index`](Self::gid_index).
    pub const GID_INDEX: &str = "ANYVERBS_GID_INDEX";
    /// The variable that holds [`wire`](Self::wire).
    pub const WIRE: &str = "ANYVERBS_WIRE";
    /// The variable that holds [`Self::address`].
    pub const ADDRESS: &str = "ANYVERBS_ADDRESS";
    /// The variable that holds [`DebugOptions::explain`].
    pub const EXPLAIN: &str = "ANYVERBS_EXPLAIN";
    /// The variable that holds [`DebugOptions::check`].
    pub const CHECK: &str = "ANYVERBS_CHECK";
    /// The variable that holds [`DebugOptions::pcap`].
    pub const PCAP: &str = "ANYVERBS_PCAP";
    /// The variable that holds [`DebugOptions::faults`].
    pub const FAULT: &str = "ANYVERBS_FAULT";
    /// The variable that holds [`DebugOptions::seed`].
    pub const SEED: &str = "ANYVERBS_SEED";
    /// The variable that holds [`DebugOptions::limits`].
    pub const LIMIT: &str = "ANYVERBS_LIMIT";
    /// The variable by which the benchmark turns one of [`DebugOptions::policies`] off.
    const WITHOUT_POLICY: &str = "ANYVERBS_WITHOUT_POLICY";

    /// The limit on [`devices`](Self::devices).
    pub const MAX_DEVICES: u8 = 16;

    /// Reads the process's variables.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(|name| env::var_os(name))
    }

    /// Reads the variables that `lookup` gives. An empty one counts as unset.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let (given, usual) = (Variables(&lookup), Self::default());
        let fabric = given.get(Self::FABRIC).map(|name| name.to_str().ok_or(NameError)?.parse());
        let users = given.get(Self::SHARE).unwrap_or_default().to_string_lossy().parse()?;
        let config = Self {
            fabric: fabric.transpose()?.unwrap_or(usual.fabric).shared_with(users)?,
            net: given.get(Self::NET).map(|name| name.to_string_lossy().into_owned()),
            node: given.parse(Self::NODE, "a description or a GUID", |text| {
                (text.len() <= 256).then(|| text.into())
            })?,
            program: given.get(Self::PROGRAM).map(PathBuf::from),
            device_name: given
                .parse(Self::DEVICE_NAME, "up to 48 letters, digits, `_` and `-`", device_name)?
                .unwrap_or(usual.device_name),
            devices: given
                .parse(Self::DEVICES, "a number from 1 to 16", number(1, Self::MAX_DEVICES))?
                .unwrap_or(usual.devices),
            gid_index: given
                .parse(Self::GID_INDEX, "a number from 0 to 31", number(0, 31))?
                .unwrap_or(usual.gid_index),
            wire: given.switch(Self::WIRE)?,
            address: given.parse(Self::ADDRESS, Self::ADDRESSES, |text| text.parse().ok())?,
            debug: DebugOptions {
                explain: given.switch(Self::EXPLAIN)?,
                check: given.switch(Self::CHECK)?,
                pcap: given.get(Self::PCAP).map(PathBuf::from),
                faults: given.spec(Self::FAULT)?,
                seed: given.parse(Self::SEED, "a whole number", |text| text.parse().ok())?,
                limits: given.spec(Self::LIMIT)?,
                policies: given
                    .parse(Self::WITHOUT_POLICY, "the name of a policy", Policies::all_but)?
                    .unwrap_or_default(),
            },
        };
        config.check().map(|()| config)
    }

    const ADDRESSES: &str = "a loopback address, such as 127.0.0.2";

    /// Refuses choices that do not go together.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if let Some(address) = self.address.filter(|address| !address.is_loopback()) {
            let value = address.to_string().into();
            return Err(Error::Setting { name: Self::ADDRESS, takes: Self::ADDRESSES, value });
        }
        let roce_only = [
            (Self::NET, self.net.is_some()),
            (Self::WIRE, self.wire),
            (Self::ADDRESS, self.address.is_some()),
            (Self::DEVICES, self.devices > 1),
        ];
        match roce_only.into_iter().find(|&(_, chosen)| chosen) {
            Some((name, _)) if self.node.is_some() => Err(Error::NotOnNode(name)),
            Some((name @ (Self::NET | Self::WIRE), _)) if self.address.is_some() => {
                Err(Error::NotWithAddress(name))
            }
            _ => Ok(()),
        }
    }

    /// Names the `anyverbs` command that is on the `PATH`, unless there is a program already.
    #[must_use]
    pub fn or_installed_program(self) -> Self {
        let installed = || {
            env::split_paths(&env::var_os("PATH")?)
                .map(|folder| folder.join("anyverbs"))
                .find(|path| path.is_file())
        };
        Self { program: self.program.or_else(installed), ..self }
    }

    /// The name of each device. The number at the end of the first one's counts up.
    pub fn device_names(&self) -> impl Iterator<Item = String> {
        let stem = self.device_name.trim_end_matches(|it: char| it.is_ascii_digit());
        let digits = &self.device_name[stem.len()..];
        let (stem, first, width) = match digits.parse::<u32>() {
            Ok(first) => (stem, u64::from(first), digits.len()),
            Err(_) => (self.device_name.as_str(), 0, 0),
        };
        let later =
            (1..u64::from(self.devices)).map(move |n| format!("{stem}{:0width$}", first + n));
        std::iter::once(self.device_name.clone()).chain(later)
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<OsString> {
        self.0(name).filter(|value| !value.is_empty())
    }

    /// `takes` tells the user what `parse` accepts.
    fn parse<T>(
        &self,
        name: &'static str,
        takes: &'static str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let parsed = |value: OsString| {
            value.to_str().and_then(&parse).ok_or(Error::Setting { name, takes, value })
        };
        self.get(name).map(parsed).transpose()
    }

    fn spec<T: FromStr<Err = SpecError>>(&self, name: &str) -> Result<T, Error> {
        Ok(self.get(name).unwrap_or_default().to_string_lossy().parse()?)
    }

    fn switch(&self, name: &'static str) -> Result<bool, Error> {
        let on = self.parse(name, "1, true, 0 or false", |text| match text {
            "1" | "true" => Some(true),
            "0" | "false" => Some(false),
            _ => None,
        })?;
        Ok(on.unwrap_or(false))
    }
}

fn number(least: u8, most: u8) -> impl Fn(&str) -> Option<u8> {
    move |text| text.parse().ok().filter(|number| (least..=most).contains(number))
}

/// It becomes a folder's name, and programs put it in lists with `,` and `:`.
fn device_name(text: &str) -> Option<String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    (plain && text.len() <= 48).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn further_devices_count_up_from_the_first() {
        for (first, second) in
            [("mlx5_0", "mlx5_1"), ("rxe9", "rxe10"), ("hca", "hca1"), ("ib007", "ib008")]
        {
            let config = Config { device_name: first.into(), devices: 2, ..Config::default() };
            assert_eq!(config.device_names().collect::<Vec<_>>(), [first, second]);
        }
    }
}
