//! Whether an object costs more when there are many: the full number beside a tenth of it.

use std::path::Path;

use anyhow::Result;
use anyverbs_rig::{Cmd, Hosts, Link, Pair, perftest};

use super::footprint::{figure, read_figure};
use super::report::{Samples, Unit};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bench/scale.c");
const DEFAULT_BUFFERS_SOURCE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../cli/tests/programs/c/default_buffers.c");

/// What `scale.c` calls a kind of object, and the full number of them.
#[derive(Clone, Copy)]
pub struct Objects(&'static str, u32);

pub const QPS: Objects = Objects("qps", 10_000);
pub const MRS: Objects = Objects("mrs", 100_000);
pub const PROCESSES: Objects = Objects("processes", 128);

impl Objects {
    fn each(self, hosts: &Hosts, divisor: u32, name: &str) -> Result<f64> {
        figure(hosts, SOURCE, &[self.0, &self.1.div_ceil(divisor).to_string()], name)
    }

    pub fn seconds(self, hosts: &Hosts) -> Result<(f64, f64)> {
        Ok((self.each(hosts, 1, "seconds")?, self.each(hosts, 10, "seconds")?))
    }

    pub fn bytes(self, hosts: &Hosts) -> Result<(f64, f64)> {
        Ok((self.each(hosts, 1, "bytes")?, self.each(hosts, 10, "bytes")?))
    }
}

pub fn idle_qp_bytes(hosts: &Hosts) -> Result<f64> {
    QPS.each(hosts, 1, "bytes")
}

/// The seconds for each sender's 200 MiB, when eight send to one receiver and when one does.
pub fn incast(anyverbs: &Path, pairs: u32) -> Result<Samples> {
    let hosts = Hosts::new(anyverbs, Link::udp(9000))?;
    let default_buffers = Cmd::new(hosts.stage.compile(DEFAULT_BUFFERS_SOURCE)?);
    let program = Cmd::new(hosts.stage.compile(SOURCE)?).arg("incast").within(default_buffers);
    let seconds = |senders| {
        let server = hosts.server.on_device(program.clone().args([senders, "serve"]));
        let client =
            hosts.client.on_device(program.clone().args([senders, hosts.server.address()]));
        read_figure(&Pair::run(&server, perftest::PORT, &client)?.client, "seconds")
    };
    let pairs = (0..pairs).map(|_| Ok((seconds("8")?, seconds("1")?))).collect::<Result<_>>()?;
    Ok(Samples::Paired { unit: Unit::MILLISECONDS, peer: "one sender".into(), pairs })
}
