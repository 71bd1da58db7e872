//! What each of the device's heuristics buys: a program's figure with it, beside that without it.

use anyhow::{Context, Result};
use anyverbs_rig::{Cmd, Host, Hosts, Link, qperf};

use super::comparison::two_cores;
use super::footprint::read_figure;
use super::report::{Samples, Unit};

const HELP_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bench/help.c");
const VARIABLE: &str = "ANYVERBS_WITHOUT_POLICY";
pub const PEER: &str = "without it";

/// A test of qperf that polls, with and without a policy.
#[derive(Clone, Copy)]
pub struct Ablation {
    pub policy: &'static str,
    pub link: Link,
    pub placement: Placement,
    pub test: &'static str,
    /// Bytes in a message.
    pub size: u64,
}

/// Where the two ends run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    SeparateCores,
    OneCore,
    /// On separate cores of the link's first host, so that its socket is open and idle.
    OneHost,
}

impl Ablation {
    pub fn run(&self, hosts: &Hosts, pairs: u32) -> Result<Samples> {
        let is_latency = self.test.ends_with("_lat");
        let pair = |_| Ok((self.measure(hosts, "")?, self.measure(hosts, self.policy)?));
        Ok(Samples::Paired {
            unit: if is_latency { Unit::MICROSECONDS } else { Unit::GIGABYTES_PER_SECOND },
            peer: PEER.into(),
            pairs: (0..pairs).map(pair).collect::<Result<_>>()?,
        })
    }

    fn measure(&self, hosts: &Hosts, without: &str) -> Result<f64> {
        let [first, second] = two_cores()?;
        let on = |host: &Host, core, options: &str| {
            host.on_device(Cmd::line(&format!("env {VARIABLE}={without} qperf {options}")))
                .pinned(core)
        };
        let (host, core) = match self.placement {
            Placement::SeparateCores => (&hosts.client, second),
            Placement::OneCore => (&hosts.client, first),
            Placement::OneHost => (&hosts.server, second),
        };
        let _server = on(&hosts.server, first, "").serve(qperf::PORT)?;
        let options = format!("{} -cm1 -cp1 -m {}", hosts.server.address(), self.size);
        qperf::measure(&on(host, core, &options), self.test, 1).context(self.test)
    }
}

/// The seconds of a READ between two endpoints of one thread, with help and without.
pub fn help(hosts: &Hosts) -> Result<(f64, f64)> {
    let program = hosts.stage.compile(HELP_SOURCE)?;
    let seconds = |without| {
        let command = Cmd::line(&format!("env {VARIABLE}={without}")).arg(&program);
        read_figure(&hosts.client.on_device(command).run()?, "seconds")
    };
    Ok((seconds("")?, seconds("help")?))
}
