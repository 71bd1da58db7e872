//! The device's files in sysfs and `/dev`, and their contents.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyverbs_device::{Config, Port};

use super::mounts::Mount;
use super::tree::{NodeKind, Tree};
use super::{ErrnoResult, ports};
use crate::boundary::{Result, attempt};
use crate::process::PerProcess;
use crate::verbs::{PART, VENDOR};

/// Files as pairs of path and text. The text lacks its last newline.
pub(super) type Files = Vec<(String, String)>;

/// A character device in `/dev/infiniband`. Each kind counts from 0.
#[derive(Clone, Copy)]
pub enum DeviceNode {
    RdmaCm,
    Uverbs(u8),
    Umad(u8),
    Issm(u8),
}

impl DeviceNode {
    /// The `umad` and `issm` nodes of the device at this position in the list, each with its port number.
    pub fn of_ports(port: &Port, position: u8) -> Vec<(Self, u8)> {
        let Some(adapter) = port.adapter() else { return vec![(Self::Umad(position), 1)] };
        let indexes = (0..u8::MAX).take(adapter.ports.len());
        indexes.flat_map(|it| [(Self::Umad(it), it + 1), (Self::Issm(it), it + 1)]).collect()
    }

    pub fn name(self) -> String {
        match self {
            Self::RdmaCm => "rdma_cm".into(),
            Self::Uverbs(index) => format!("uverbs{index}"),
            Self::Umad(index) => format!("umad{index}"),
            Self::Issm(index) => format!("issm{index}"),
        }
    }

    /// Linux's numbers. Those that it chooses at run time are fixed here.
    fn major_and_minor(self) -> (u32, u32) {
        match self {
            Self::RdmaCm => (10, 58),
            Self::Uverbs(index) => (231, 192 + u32::from(index)),
            Self::Umad(index @ ..64) => (231, index.into()),
            Self::Issm(index @ ..64) => (231, 64 + u32::from(index)),
            Self::Umad(index) => (240, index.into()),
            Self::Issm(index) => (241, index.into()),
        }
    }

    /// The node's `dev_t`. For numbers this small, libc's encoding is also the kernel's.
    pub fn number(self) -> u32 {
        let (major, minor) = self.major_and_minor();
        major << 8 | minor
    }

    /// The version of the node's kernel ABI.
    pub fn abi_version(self) -> u32 {
        match self {
            Self::RdmaCm => 4,
            Self::Uverbs(_) => 1,
            Self::Umad(_) | Self::Issm(_) => 5,
        }
    }

    /// The node's files in sysfs. `owner` is the name of the RDMA device that it belongs to.
    fn files(self, owner: &str) -> Files {
        let (name, (major, minor)) = (self.name(), self.major_and_minor());
        let (owner, version) =
            (("ibdev", owner.into()), ("abi_version", self.abi_version().to_string()));
        let (class, mut files) = match self {
            Self::RdmaCm => ("misc", vec![version]),
            Self::Uverbs(_) => ("infiniband_verbs", vec![owner, version]),
            Self::Umad(_) | Self::Issm(_) => ("infiniband_mad", vec![owner]),
        };
        files.push(("dev", format!("{major}:{minor}")));
        files.push(("uevent", format!("MAJOR={major}\nMINOR={minor}\nDEVNAME=infiniband/{name}")));
        let path = |file| format!("/sys/class/{class}/{name}/{file}");
        files.into_iter().map(|(file, text)| (path(file), text)).collect()
    }
}

pub(super) fn colon_groups(bytes: &[u8]) -> String {
    bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect::<Vec<_>>()
        .join(":")
}

/// The files that never change, of the device at this position in the list.
fn files(port: &Port, position: u8, name: &str) -> Files {
    let device = format!("/sys/class/infiniband/{name}");
    let guid = colon_groups(&port.guid_of(position).to_be_bytes());
    let (description, system_guid) = match port.adapter() {
        Some(it) => (it.description.as_str(), colon_groups(&it.system_guid.to_be_bytes())),
        None => ("anyverbs", guid.clone()),
    };
    let (first, interface) = (format!("{device}/ports/1"), &port.gids()[0]);
    let (vendor, part, index) =
        (format!("{VENDOR:#06x}"), format!("{PART:#06x}"), interface.index.to_string());
    let common: [(&str, &[(&str, &str)]); 4] = [
        ("/sys/class/infiniband_verbs", &[("abi_version", "6")]),
        ("/sys/class/infiniband_mad", &[("abi_version", "5")]),
        (
            &device,
            &[
                ("uevent", &format!("NAME={name}")),
                ("node_type", "1: CA"),
                ("node_desc", description),
                ("hca_type", "anyverbs"),
                ("board_id", "anyverbs"),
                ("fw_ver", env!("CARGO_PKG_VERSION")),
            ],
        ),
        (
            &device,
            &[
                ("node_guid", &guid),
                ("sys_image_guid", &system_guid),
                ("device/vendor", &vendor),
                ("device/device", &part),
            ],
        ),
    ];
    let roce: [(&str, &[(&str, &str)]); 3] = [
        (
            &format!("{device}/device/net/{}", interface.interface),
            &[("ifindex", &index), ("dev_port", "0")],
        ),
        (
            &first,
            &[
                ("state", "4: ACTIVE"),
                ("phys_state", "5: LinkUp"),
                ("rate", "100 Gb/sec (4X EDR)"),
                ("link_layer", "Ethernet"),
            ],
        ),
        (
            &first,
            &[
                ("lid", "0x0"),
                ("sm_lid", "0x0"),
                ("sm_sl", "0"),
                ("lid_mask_count", "0"),
                ("cap_mask", "0x04010000"),
                ("pkeys/0", "0xffff"),
            ],
        ),
    ];
    let directories = common.iter().chain(roce.iter().filter(|_| !port.is_infiniband()));
    let fixed = directories.flat_map(|(directory, files)| {
        files.iter().map(move |(name, line)| (format!("{directory}/{name}"), line.to_string()))
    });
    if port.is_infiniband() {
        return fixed.collect();
    }
    let gids = port.gids().iter().enumerate().flat_map(|(index, entry)| {
        [
            ("gids", colon_groups(&entry.gid.0)),
            ("gid_attrs/types", "RoCE v2".into()),
            ("gid_attrs/ndevs", entry.interface.clone()),
        ]
        .map(|(directory, line)| (format!("{first}/{directory}/{index}"), line))
    });
    fixed.chain(gids).collect()
}

/// The files whose contents change.
fn dynamic_files(config: &Config) -> Result<Files> {
    if let Some(adapter) = config.adapter()? {
        return Ok(ports::of_adapter(config, &adapter));
    }
    let (counters, hardware) = (config.roce_counters(), ports::roce_hardware_counters(config));
    let of_device = |name: String| {
        [ports::counters(&name, 1, &counters), ports::hardware_counters(&name, &hardware)]
    };
    Ok(config.device_names().flat_map(of_device).flatten().collect())
}

/// All emulated files in sysfs and `/dev`.
pub(super) struct Sysfs {
    pub tree: Tree,
    config: Config,
    /// The text of the files that never change, by path.
    fixed: BTreeMap<String, String>,
}

impl Sysfs {
    pub fn get() -> ErrnoResult<Arc<Self>> {
        static SYSFS: PerProcess<Option<Arc<Sysfs>>> = PerProcess::new();
        if let Some(sysfs) = &*SYSFS.lock() {
            return Ok(sysfs.clone());
        }
        // Built outside the lock, since building makes calls whose hooks may come here again.
        attempt(Self::new).map(|sysfs| SYSFS.lock().get_or_insert(sysfs.into()).clone())
    }

    fn new() -> Result<Self> {
        let config = Config::from_env()?;
        let (port, dynamic) = (Port::new(&config)?, dynamic_files(&config)?);
        let (mut fixed, mut nodes) = (DeviceNode::RdmaCm.files(""), vec![DeviceNode::RdmaCm]);
        for (position, name) in (0..).zip(config.device_names()) {
            fixed.extend(files(&port, position, &name));
            fixed.extend(DeviceNode::Uverbs(position).files(&name));
            nodes.push(DeviceNode::Uverbs(position));
            for (node, number) in DeviceNode::of_ports(&port, position) {
                fixed.extend(node.files(&name));
                fixed.push((
                    format!("/sys/class/infiniband_mad/{}/port", node.name()),
                    number.to_string(),
                ));
                nodes.push(node);
            }
        }
        let attributes =
            fixed.iter().chain(&dynamic).map(|(path, _)| (path.clone(), NodeKind::Attribute));
        let devices = nodes
            .iter()
            .map(|it| (format!("/dev/infiniband/{}", it.name()), NodeKind::Device(it.number())));
        let is_mount = |path: &str| Mount::ALL.iter().any(|mount| mount.path() == path);
        let tree = Tree::new(attributes.chain(devices), is_mount);
        Ok(Self { tree, config, fixed: fixed.into_iter().collect() })
    }

    /// The contents of an attribute, as they are now.
    pub fn read(&self, path: &str) -> ErrnoResult<String> {
        if let Some(text) = self.fixed.get(path) {
            return Ok(format!("{text}\n"));
        }
        let files = attempt(|| dynamic_files(&self.config))?;
        let (_, text) = files.iter().find(|(known, _)| known == path).ok_or(libc::ENODEV)?;
        Ok(format!("{text}\n"))
    }
}
