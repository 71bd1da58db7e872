//! The device's files in `/sys` and `/dev`.
//!
//! They are written to a folder of the user's when first asked for, and calls are sent there. So
//! every way to read or list them works. The folder is named by its contents, which never change.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyverbs_device::{Config, Port};
use anyverbs_sys::user_folder;

use crate::boundary::{Result, attempt};
use crate::process::PerProcess;
use crate::verbs::{PART, VENDOR};

const PREFIXES: [&str; 3] = ["/sys/class/infiniband", "/sys/class/misc/rdma_cm", "/dev/infiniband"];

#[inline]
pub fn is_ours(path: &CStr) -> bool {
    PREFIXES.iter().any(|prefix| path.to_bytes().starts_with(prefix.as_bytes()))
}

/// Makes a call on the stand-in of one of our paths, or on the path itself if there can be none.
#[inline(never)]
pub fn with_stand_in<T>(path: &CStr, call: impl FnOnce(*const c_char) -> T) -> T {
    static ROOT: PerProcess<Option<PathBuf>> = PerProcess::new();
    let stand_in = attempt(|| {
        let mut known = ROOT.lock();
        let root = match known.take().filter(|root| root.exists()) {
            Some(root) => known.insert(root),
            None => known.insert(write_tree()?),
        };
        let joined = root.join(OsStr::from_bytes(&path.to_bytes()[1..]));
        Ok(CString::new(joined.into_os_string().into_vec()).map_err(io::Error::from)?)
    });
    call(stand_in.as_deref().unwrap_or(path).as_ptr())
}

fn colon_groups(bytes: &[u8]) -> String {
    bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect::<Vec<_>>()
        .join(":")
}

/// The path and the one line of each file of the device at this position in the list.
fn files(port: &Port, position: u8, name: &str) -> Vec<(String, String)> {
    let device = format!("sys/class/infiniband/{name}");
    let guid = colon_groups(&port.guid_of(position).to_be_bytes());
    let (first, interface) = (format!("{device}/ports/1"), &port.gids()[0]);
    let (vendor, part, index) =
        (format!("{VENDOR:#06x}"), format!("{PART:#06x}"), interface.index.to_string());
    let folders: [(&str, &[(&str, &str)]); 8] = [
        ("sys/class/misc/rdma_cm", &[("abi_version", "4")]),
        ("sys/class/infiniband_verbs", &[("abi_version", "6")]),
        (
            &format!("sys/class/infiniband_verbs/uverbs{position}"),
            &[("ibdev", name), ("abi_version", "1")],
        ),
        (
            &device,
            &[
                ("node_type", "1: CA"),
                ("node_desc", "anyverbs"),
                ("board_id", "anyverbs"),
                ("fw_ver", env!("CARGO_PKG_VERSION")),
            ],
        ),
        (
            &device,
            &[
                ("node_guid", &guid),
                ("sys_image_guid", &guid),
                ("device/vendor", &vendor),
                ("device/device", &part),
            ],
        ),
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
    let fixed = folders.iter().flat_map(|(folder, files)| {
        files.iter().map(move |(name, line)| (format!("{folder}/{name}"), line.to_string()))
    });
    let gids = port.gids().iter().enumerate().flat_map(|(index, entry)| {
        [
            ("gids", colon_groups(&entry.gid.0)),
            ("gid_attrs/types", "RoCE v2".into()),
            ("gid_attrs/ndevs", entry.interface.clone()),
        ]
        .map(|(folder, line)| (format!("{first}/{folder}/{index}"), line))
    });
    fixed.chain(gids).collect()
}

fn write_tree() -> Result<PathBuf> {
    let config = Config::from_env()?;
    let port = Port::new(&config)?;
    let devices = (0..).zip(config.device_names());
    let files: Vec<_> =
        devices.flat_map(|(position, name)| files(&port, position, &name)).collect();
    let name =
        format!("files-{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(&files));
    let folder =
        user_folder::candidates().next().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
    let root = folder.join(name);
    // Cleaners of temporary folders take files one by one.
    if files.iter().all(|(path, _)| root.join(path).exists()) {
        return Ok(root);
    }
    // Each file appears whole, so that processes can do this at the same time.
    let scratch = folder.join(format!("scratch-{:016x}", anyverbs_sys::random()));
    let place = |path: &Path, make: &dyn Fn(&Path) -> io::Result<()>| {
        fs::create_dir_all(path.parent().unwrap_or(&root))
            .and_then(|()| make(&scratch))
            .and_then(|()| fs::rename(&scratch, path))
    };
    let nodes = (0..config.devices).map(|position| format!("uverbs{position}"));
    for node in nodes.chain(["rdma_cm".into()]) {
        place(&root.join("dev/infiniband").join(node), &|at| symlink("/dev/null", at))?;
    }
    for (path, line) in &files {
        place(&root.join(path), &|at| fs::write(at, format!("{line}\n")))?;
    }
    Ok(root)
}
