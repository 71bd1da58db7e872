//! The files of a port that change: its counters, and all that a subnet manager sets.

use anyverbs_control::{Counter, Traffic};
use anyverbs_device::Config;
use anyverbs_mad::PortCounters;
use anyverbs_mad::subnet::{NodeView, PortView, physical, state};
use anyverbs_transport::Discard;

use super::attributes::{Files, colon_groups};

fn in_directory(directory: String, files: impl IntoIterator<Item = (String, String)>) -> Files {
    files.into_iter().map(|(name, line)| (format!("{directory}/{name}"), line)).collect()
}

pub fn counters(device: &str, port: usize, counters: &PortCounters) -> Files {
    let files = counters.all().map(|(name, value)| (name.into(), value.to_string()));
    in_directory(format!("/sys/class/infiniband/{device}/ports/{port}/counters"), files)
}

/// What the fabric has counted, under the names of Soft-RoCE's counters. All are 0 while the fabric
/// does not run.
pub fn roce_hardware_counters(config: &Config) -> Vec<(&'static str, u64)> {
    use Traffic::*;
    let stats_page = config.fabric.connect(None).ok().map(|(_, stats_page)| stats_page);
    let total =
        |counter: Counter| stats_page.as_ref().map_or(0, |stats_page| counter.total(stats_page));
    let traffic = |all: &[Traffic]| {
        all.iter().map(|&it| total(Counter::Traffic(it))).fold(0, u64::wrapping_add)
    };
    let dropped = |reason| total(Counter::Dropped(reason));
    vec![
        ("sent_pkts", traffic(&[ShmPacketsSent, UdpPacketsSent, DirectWrites])),
        ("rcvd_pkts", traffic(&[ShmPacketsReceived, UdpPacketsReceived, DirectWrites])),
        ("duplicate_request", dropped(Discard::Duplicate)),
        ("out_of_seq_request", dropped(Discard::OutOfSequence)),
        ("rcvd_rnr_err", traffic(&[RnrNaks])),
        ("send_rnr_err", dropped(Discard::NoReceive)),
        ("completer_retry_err", traffic(&[Retries]).saturating_sub(traffic(&[RnrNaks]))),
    ]
}

pub fn hardware_counters(device: &str, counters: &[(&str, u64)]) -> Files {
    // The milliseconds for which a value is cached.
    let files = counters.iter().chain(&[("lifespan", 0)]);
    let files = files.map(|&(name, value)| (name.into(), value.to_string()));
    in_directory(format!("/sys/class/infiniband/{device}/ports/1/hw_counters"), files)
}

/// The files of an adapter's ports.
pub fn of_adapter(config: &Config, adapter: &NodeView) -> Files {
    let device = &config.device_name;
    let of_port = |(number, port): (usize, &PortView)| {
        let directory = format!("/sys/class/infiniband/{device}/ports/{number}");
        [
            in_directory(directory, settings(port, config.gid_index)),
            counters(device, number, &port.counters),
        ]
    };
    (1..).zip(&adapter.ports).flat_map(of_port).flatten().collect()
}

fn settings(port: &PortView, last_gid: u8) -> impl Iterator<Item = (String, String)> {
    let logical = match port.state {
        state::INIT => "INIT",
        state::ARMED => "ARMED",
        state::ACTIVE => "ACTIVE",
        _ => "DOWN",
    };
    let physical = match port.physical {
        physical::DISABLED => "Disabled",
        physical::LINK_UP => "LinkUp",
        _ => "Polling",
    };
    let fixed = [
        ("state", format!("{}: {logical}", port.state)),
        ("phys_state", format!("{}: {physical}", port.physical)),
        ("rate", port.rate.to_sysfs_string()),
        ("link_layer", "InfiniBand".into()),
        ("lid", format!("{:#x}", port.lid)),
        ("lid_mask_count", port.lmc.to_string()),
        ("sm_lid", format!("{:#x}", port.sm_lid)),
        ("sm_sl", port.sm_service_level.to_string()),
        ("cap_mask", format!("{:#010x}", port.capabilities)),
        ("pkeys/0", format!("{:#06x}", port.pkey)),
    ];
    let gid = colon_groups(&port.gid().0);
    let gids = (0..=last_gid).flat_map(move |index| {
        [
            (format!("gids/{index}"), gid.clone()),
            (format!("gid_attrs/types/{index}"), "IB/RoCE v1".into()),
        ]
    });
    fixed.into_iter().map(|(name, line)| (name.into(), line)).chain(gids)
}
