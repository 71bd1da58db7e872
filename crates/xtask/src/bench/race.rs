//! Runs anyverbs and a peer in turn. A shared machine's speed drifts by more than the two differ,
//! so only the ratio of neighbouring samples means anything.

use anyhow::{Result, bail};
use anyverbs_rig::{Hosts, Link};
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
    pub quantity: Quantity,
    /// Bytes in a message.
    pub size: u64,
    pub ours: Tool,
    pub peer: Tool,
}

impl Race {
    pub fn run(&self, hosts: &Hosts, pairs: u32) -> Result<Samples> {
        give_tcp_cubic(hosts)?;
        let ours = self.sized_job(self.ours, hosts)?;
        let peer = self.sized_job(self.peer, hosts)?;
        let pair = |_| Ok((self.ours.measure(&ours)?, self.peer.measure(&peer)?));
        Ok(Samples::Paired {
            unit: self.quantity.unit(),
            peer: self.peer.to_string(),
            pairs: (0..pairs).map(pair).collect::<Result<_>>()?,
        })
    }

    /// A job that keeps `tool` busy for about [`SAMPLE_SECONDS`] on this machine.
    fn sized_job<'a>(&self, tool: Tool, hosts: &'a Hosts) -> Result<Job<'a>> {
        let Self { quantity, size, .. } = *self;
        let messages = TRIAL_MESSAGES.min(TRIAL_BYTES / size);
        let trial = Job { hosts, cores: two_cores()?, quantity, size, messages };
        if tool.runs_by_the_clock() {
            return Ok(trial);
        }
        let figure = tool.measure(&trial)?;
        let per_second = match quantity {
            Quantity::Latency => 1.0 / (2.0 * figure),
            Quantity::Bandwidth => figure / size as f64,
            Quantity::MessageRate => figure,
        };
        // perftest asks for a completion every hundred small messages.
        let messages = ((per_second * SAMPLE_SECONDS).ceil() as u64).next_multiple_of(100);
        Ok(Job { messages, ..trial })
    }
}

/// Makes connections cubic from their first packet. Where BBR is the default, one that changes
/// over later, as with `iperf3 -C`, often runs at a quarter of the speed and flatters anyverbs.
fn give_tcp_cubic(hosts: &Hosts) -> Result<()> {
    for (from, to) in [(&hosts.server, &hosts.client), (&hosts.client, &hosts.server)] {
        let route = match from.interface() {
            Some(interface) => format!("{} dev {interface}", to.address()),
            None => format!("local {} dev lo", to.address()),
        };
        from.namespace().ip(&format!("route replace {route} congctl cubic"))?;
    }
    Ok(())
}

fn two_cores() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    match cores[..] {
        // Far apart, because neighbours are often two threads of one core.
        [first, .., last] => Ok([first, last]),
        _ => bail!("each end needs a core, and this process may use only one"),
    }
}
