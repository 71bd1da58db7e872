//! The options that choose a fabric, which nearly every subcommand has.

use anyverbs_control::{FabricName, Users};
use anyverbs_device::Config;
use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, Error, FromArgMatches};

#[derive(Args)]
struct Options {
    /// A private fabric: programs in different fabrics share no ports, QP numbers or peers
    #[arg(long = "fabric", value_name = "NAME", env = Config::FABRIC, default_value_t, global = true)]
    name: FabricName,

    /// Share the fabric with these users, by name or id; each of them must name the others too
    #[arg(long, value_name = "USER,...", env = Config::SHARE, global = true)]
    share: Option<Users>,
}

/// The fabric that the options choose together.
pub struct Fabric {
    pub name: FabricName,
}

impl FromArgMatches for Fabric {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let Options { name, share } = Options::from_arg_matches(matches)?;
        let name = name.shared_with(share.unwrap_or_default());
        Ok(Self { name: name.map_err(|error| Error::raw(ErrorKind::ValueValidation, error))? })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|fabric| *self = fabric)
    }
}

impl Args for Fabric {
    fn augment_args(command: Command) -> Command {
        Options::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Options::augment_args_for_update(command)
    }
}

impl Fabric {
    /// The library would look for the daemon's program in PATH, where this one need not be.
    pub fn open_device(&self, net: Option<&str>) -> anyhow::Result<anyverbs::Device> {
        let _daemon = self.name.connect(Some(&crate::program()?))?;
        let options = anyverbs::Device::options().fabric(&self.name.to_string());
        let mut options = options.share(&self.name.users().to_string());
        if let Some(interface) = net.filter(|name| !name.is_empty()) {
            options = options.net(interface);
        }
        Ok(options.open()?)
    }
}
