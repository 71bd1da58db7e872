//! The files in `/sys` that are about management: `umadN`, a port's counters, and all that a
//! subnet manager sets on an InfiniBand port.

use anyverbs_device::Config;
use anyverbs_mad::PortCounters;
use anyverbs_mad::subnet::{NodeView, PortView, physical, state};

use super::sysfs::{Files, colon_groups};

fn within(folder: String, files: impl IntoIterator<Item = (String, String)>) -> Files {
    files.into_iter().map(|(name, line)| (format!("{folder}/{name}"), line)).collect()
}

/// What ties the file `umadN`, or `issmN`, to a port.
pub fn mad_file(file: &str, device: &str, port: usize) -> Files {
    let own =
        [(format!("{file}/ibdev"), device.into()), (format!("{file}/port"), port.to_string())];
    within(
        "sys/class/infiniband_mad".into(),
        own.into_iter().chain([("abi_version".into(), "5".into())]),
    )
}

pub fn counters(device: &str, port: usize, counters: &PortCounters) -> Files {
    let files = counters.all().map(|(name, value)| (name.into(), value.to_string()));
    within(format!("sys/class/infiniband/{device}/ports/{port}/counters"), files)
}

/// The files of an adapter's ports.
pub fn of_adapter(config: &Config, adapter: &NodeView) -> Files {
    let device = &config.device_name;
    let of_port = |(number, port): (usize, &PortView)| {
        let folder = format!("sys/class/infiniband/{device}/ports/{number}");
        [
            within(folder, settings(port, config.gid_index)),
            counters(device, number, &port.counters),
            mad_file(&format!("umad{}", number - 1), device, number),
            mad_file(&format!("issm{}", number - 1), device, number),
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
        ("rate", port.rate.in_words()),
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
