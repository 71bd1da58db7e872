//! Runs anyverbs and a peer in turn. A shared machine's speed drifts by more than the two differ,
//! so only the ratio of neighbouring samples means anything.

use anyhow::{Result, bail};
use anyverbs_rig::{Cmd, Hosts, Link, Pair, perftest};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::report::Samples;
use super::tools::{Job, Quantity, Tool};

const SAMPLE_SECONDS: f64 = 0.5;

/// The run that finds out how many messages fill a sample ends at the first of these limits.
const TRIAL_MESSAGES: u64 = 25_000;
const TRIAL_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy)]
pub struct Race {
    pub link: Link,
    pub seating: Seating,
    pub quantity: Quantity,
    /// Bytes in a message.
    pub size: u64,
    pub ours: Tool,
    pub peer: Tool,
}

/// Who has which core.
#[derive(Clone, Copy)]
pub enum Seating {
    /// Each end has its own.
    Apart,
    /// Both ends have the same.
    OneCore,
    /// Each end shares its core with one end of another pair, which never sleeps.
    Crowded,
}

impl Race {
    pub fn run(&self, hosts: &Hosts, pairs: u32) -> Result<Samples> {
        give_tcp_cubic(hosts)?;
        let apart = two_cores()?;
        let (cores, _crowd) = match self.seating {
            Seating::Apart => (apart, None),
            Seating::OneCore => ([apart[0]; 2], None),
            Seating::Crowded => (apart, Some(crowd(hosts, apart)?)),
        };
        let job = |tool| sized_job(tool, hosts, cores, self.quantity, self.size);
        let (ours, peer) = (job(self.ours)?, job(self.peer)?);
        let pair = |_| Ok((self.ours.measure(&ours)?, self.peer.measure(&peer)?));
        Ok(Samples::Paired {
            unit: self.quantity.unit(),
            peer: self.peer.to_string(),
            pairs: (0..pairs).map(pair).collect::<Result<_>>()?,
        })
    }
}

/// A job that keeps `tool` busy for about [`SAMPLE_SECONDS`] on this machine.
pub fn sized_job(
    tool: Tool,
    hosts: &Hosts,
    cores: [usize; 2],
    quantity: Quantity,
    size: u64,
) -> Result<Job<'_>> {
    // perftest takes no fewer than five, asks for a completion every hundred small messages, and
    // posts whole lists.
    let rounded =
        |messages: u64| messages.max(5).next_multiple_of(if size <= 8192 { 800 } else { 1 });
    let messages = rounded(TRIAL_MESSAGES.min(TRIAL_BYTES / size));
    let job = Job { hosts, cores, quantity, size, messages };
    if tool.runs_by_the_clock() {
        return Ok(job);
    }
    let trial = |quantity| tool.measure(&Job { quantity, ..job });
    let per_second = match quantity {
        Quantity::Latency | Quantity::TailLatency => 0.5 / trial(Quantity::Latency)?,
        Quantity::MeanLatency => 0.5 / trial(quantity)?,
        Quantity::RoundTrip => 1.0 / trial(quantity)?,
        Quantity::Bandwidth | Quantity::Cost => trial(Quantity::Bandwidth)? / size as f64,
        Quantity::MessageRate => trial(quantity)?,
    };
    Ok(Job { messages: rounded((per_second * SAMPLE_SECONDS).ceil() as u64), ..job })
}

/// A ping-pong that lasts until it is dropped.
fn crowd(hosts: &Hosts, cores: [usize; 2]) -> Result<Pair> {
    const PORT: u16 = perftest::PORT + 1;
    let end = |core| Cmd::line(&format!("ib_send_lat -F -D 3600 -p {PORT}")).pinned(core);
    let client = hosts.client.on_device(end(cores[1]).arg(hosts.server.address()));
    Pair::start(&hosts.server.on_device(end(cores[0])), PORT, &client)
}

/// Makes connections cubic from their first packet. Where BBR is the default, one that changes
/// over later, as with `iperf3 -C`, often runs at a quarter of the speed and flatters anyverbs.
pub fn give_tcp_cubic(hosts: &Hosts) -> Result<()> {
    for (from, to) in [(&hosts.server, &hosts.client), (&hosts.client, &hosts.server)] {
        let route = match from.interface() {
            Some(interface) => format!("{} dev {interface}", to.address()),
            None => format!("local {} dev lo", to.address()),
        };
        from.namespace().ip(&format!("route replace {route} congctl cubic"))?;
    }
    Ok(())
}

pub fn two_cores() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    match cores[..] {
        // Far apart, because neighbours are often two threads of one core.
        [first, .., last] => Ok([first, last]),
        _ => bail!("each end needs a core, and this process may use only one"),
    }
}
