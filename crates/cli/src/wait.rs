//! `anyverbs wait`: for scripts that start a server and then its client.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use anyverbs_control::cm::{Answer, Request};
use anyverbs_control::{ConnectError, FabricName, FabricPort, ToClient, ToDaemon};

use crate::Fabric;

/// The server may not have started the fabric yet, so there is nothing to block on.
const INTERVAL: Duration = Duration::from_millis(5);

#[derive(clap::Args)]
pub struct Wait {
    /// The port, of any port space of the connection manager
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,

    /// Give up, with status 1, after this many seconds
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = crate::seconds)]
    timeout: Duration,

    #[command(flatten)]
    fabric: Fabric,
}

impl Wait {
    pub fn run(self) -> anyhow::Result<c_int> {
        let start = Instant::now();
        while !listens(&self.fabric.name, self.port)? {
            if start.elapsed() >= self.timeout {
                anyverbs_device::report(format_args!(
                    "nothing listens on connection manager port {} of fabric \"{}\" after {:?}",
                    self.port, self.fabric.name, self.timeout
                ));
                if let Some(other) = self.fabric.name.other_with(FabricPort::Cm(self.port)) {
                    let advice = other.remedy();
                    anyverbs_device::report(format_args!("something does in {other}; {advice}"));
                }
                return Ok(1);
            }
            std::thread::sleep(INTERVAL);
        }
        Ok(0)
    }
}

fn listens(fabric: &FabricName, port: u16) -> anyhow::Result<bool> {
    let daemon = match fabric.connect(None) {
        Err(ConnectError::NotRunning(_)) => return Ok(false),
        connected => connected?.0,
    };
    daemon.send(&ToDaemon::Cm(Request::Listeners(port)), &[])?;
    let (reply, _) = daemon.receive()?;
    Ok(matches!(reply, ToClient::Cm(reply) if matches!(reply.outcome, Ok(Answer::Number(1..)))))
}
