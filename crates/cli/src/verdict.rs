//! What `anyverbs run` says and decides when its command has ended.

use anyverbs_control::tally::{Deed, Tally};
use anyverbs_control::{Counter, Traffic};
use anyverbs_device::report;
use bytesize::ByteSize;
use clap::ArgAction;
use clap::builder::BoolishValueParser;

use crate::settings::FINDING;

#[derive(clap::Args)]
#[command(next_help_heading = FINDING)]
pub struct Demands {
    /// At the end, print what the command and its children did on the device
    #[arg(long, value_name = "BOOL", env = "ANYVERBS_SUMMARY", action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    summary: Option<bool>,

    /// Fail the run if they sent and received nothing on it
    #[arg(long, value_name = "BOOL", env = "ANYVERBS_REQUIRE_TRAFFIC", action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    require_traffic: Option<bool>,
}

impl Demands {
    pub fn any(&self) -> bool {
        self.summary == Some(true) || self.require_traffic == Some(true)
    }

    /// Says what there is to say, and returns whether the run has passed.
    pub fn judge(&self, tally: &Tally) -> bool {
        let moved = moved(tally);
        if self.summary == Some(true) {
            report(summary(tally, &moved));
        }
        let idle = self.require_traffic == Some(true) && moved.is_empty();
        if idle {
            let how_far = match (tally.get(Deed::DevicesOpened), tally.get(Deed::QpsMade)) {
                (0, _) => "never opened the device",
                (_, 0) => "opened the device, and made no QP",
                _ => "made QPs, and sent and received nothing on them",
            };
            report(format_args!(
                "--require-traffic: no RDMA traffic: the command {how_far}; it may have fallen back to TCP"
            ));
        }
        let findings = tally.get(Deed::Findings);
        if findings > 0 {
            report(format_args!("--check fails the run; findings: {findings}"));
        }
        !idle && findings == 0
    }
}

/// A line for each kind of traffic that there has been.
fn moved(tally: &Tally) -> Vec<String> {
    use Traffic::*;
    let count = |traffic| tally.get(Counter::Traffic(traffic));
    let kinds = [
        ("packets sent by shared memory", count(ShmPacketsSent), Some(count(ShmBytesSent))),
        (
            "packets received by shared memory",
            count(ShmPacketsReceived),
            Some(count(ShmBytesReceived)),
        ),
        ("WRITEs stored straight into the peer", count(DirectWrites), Some(count(DirectBytes))),
        ("packets sent by UDP", count(UdpPacketsSent), Some(count(UdpBytesSent))),
        ("packets received by UDP", count(UdpPacketsReceived), Some(count(UdpBytesReceived))),
        ("RDS messages", tally.get(Deed::RdsMessages), Some(tally.get(Deed::RdsBytes))),
        ("management datagrams", tally.get(Deed::Mads), None),
    ];
    let line = |(name, count, bytes): (_, _, Option<u64>)| match bytes {
        Some(bytes) => format!("{name}: {count}, with {bytes} bytes ({})", ByteSize(bytes)),
        None => format!("{name}: {count}"),
    };
    kinds.into_iter().filter(|&(_, count, _)| count > 0).map(line).collect()
}

fn summary(tally: &Tally, moved: &[String]) -> String {
    let [opened, qps, regions, errors] =
        [Deed::DevicesOpened, Deed::QpsMade, Deed::RegionsRegistered, Deed::ErrorCompletions]
            .map(|deed| tally.get(deed));
    let mut lines = vec![format!(
        "summary: devices opened: {opened}; QPs: {qps}; MRs: {regions}; error completions: {errors}"
    )];
    lines.extend(moved.iter().cloned().chain(moved.is_empty().then(|| "no traffic".into())));
    let troubles = Counter::all().filter(|&it| it.is_trouble() && tally.get(it) > 0);
    lines.extend(troubles.map(|counter| format!("{}: {}", counter.name(), tally.get(counter))));
    lines.join("\n  ")
}
