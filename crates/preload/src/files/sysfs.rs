//! The device's files in `/sys` and `/dev`.
//!
//! They are written to a folder of the user's when first asked for, and calls are sent there. So
//! every way to read or list them works. A file that changes, such as a counter, is written anew
//! when a call names it or a folder above it.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyverbs_device::{Config, Error, Port};
use anyverbs_sys::user_folder;

use super::ports;
use crate::boundary::{Result, attempt};
use crate::process::PerProcess;
use crate::verbs::{PART, VENDOR};

/// The path and the one line of each of some files.
pub(super) type Files = Vec<(String, String)>;

const PREFIXES: [&str; 3] = ["/sys/class/infiniband", "/sys/class/misc/rdma_cm", "/dev/infiniband"];

#[inline]
pub fn is_ours(path: &CStr) -> bool {
    PREFIXES.iter().any(|prefix| path.to_bytes().starts_with(prefix.as_bytes()))
}

/// Makes a call on the stand-in of one of our paths, or on the path itself if there can be none.
#[inline(never)]
pub fn with_stand_in<T>(path: &CStr, call: impl FnOnce(*const c_char) -> T) -> T {
    static TREE: PerProcess<Option<Tree>> = PerProcess::new();
    let stand_in = attempt(|| {
        let mut known = TREE.lock();
        let tree = match known.take().filter(|tree| tree.root.exists()) {
            Some(tree) => known.insert(tree),
            None => known.insert(Tree::write()?),
        };
        let wanted = Path::new(OsStr::from_bytes(&path.to_bytes()[1..]));
        tree.refresh(wanted)?;
        let joined = tree.root.join(wanted);
        Ok(CString::new(joined.into_os_string().into_vec()).map_err(io::Error::from)?)
    });
    call(stand_in.as_deref().unwrap_or(path).as_ptr())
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
    let device = format!("sys/class/infiniband/{name}");
    let guid = colon_groups(&port.guid_of(position).to_be_bytes());
    let (description, system_guid) = match port.adapter() {
        Some(it) => (it.description.as_str(), colon_groups(&it.system_guid.to_be_bytes())),
        None => ("anyverbs", guid.clone()),
    };
    let (first, interface) = (format!("{device}/ports/1"), &port.gids()[0]);
    let (vendor, part, index) =
        (format!("{VENDOR:#06x}"), format!("{PART:#06x}"), interface.index.to_string());
    let common: [(&str, &[(&str, &str)]); 5] = [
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
    let folders = common.iter().chain(roce.iter().filter(|_| !port.is_infiniband()));
    let fixed = folders.flat_map(|(folder, files)| {
        files.iter().map(move |(name, line)| (format!("{folder}/{name}"), line.to_string()))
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
        .map(|(folder, line)| (format!("{first}/{folder}/{index}"), line))
    });
    fixed.chain(gids).chain(ports::mad_file(&format!("umad{position}"), name, 1)).collect()
}

/// The files whose contents change.
fn changing_files(config: &Config) -> Result<Files> {
    if let Some(adapter) = config.adapter()? {
        return Ok(ports::of_adapter(config, &adapter));
    }
    let counters = config.roce_counters();
    Ok(config.device_names().flat_map(|name| ports::counters(&name, 1, &counters)).collect())
}

/// The stand-ins of all files.
struct Tree {
    root: PathBuf,
    config: Config,
    /// The paths of those that change.
    changing: Vec<String>,
}

impl Tree {
    fn write() -> Result<Self> {
        let config = Config::from_env()?;
        let (port, changing) = (Port::new(&config)?, changing_files(&config)?);
        let devices = (0..).zip(config.device_names());
        let fixed: Files =
            devices.flat_map(|(position, name)| files(&port, position, &name)).collect();
        let paths: Vec<_> = changing.iter().map(|(path, _)| path.clone()).collect();
        let namespace = fs::read_link("/proc/self/ns/net").ok();
        let identity = (&fixed, &paths, config.fabric.to_string(), namespace);
        let name =
            format!("files-{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(identity));

        let mut nodes = vec!["rdma_cm".to_owned()];
        nodes.extend((0..config.devices).map(|position| format!("uverbs{position}")));
        let mad_files = fixed.iter().chain(&changing).filter_map(|(path, _)| {
            path.strip_prefix("sys/class/infiniband_mad/")?.strip_suffix("/port")
        });
        nodes.extend(mad_files.map(String::from));
        let written = user_folder::candidates().find_map(|folder| {
            let tree =
                Self { root: folder.join(&name), config: config.clone(), changing: paths.clone() };
            let filled =
                tree.link(&nodes).and_then(|()| tree.update(fixed.iter().chain(&changing)));
            filled.ok().map(|()| tree)
        });
        written.ok_or(Error::NoFolder)
    }

    /// Cleaners of temporary folders take files one by one, so each is looked for.
    fn link(&self, nodes: &[String]) -> io::Result<()> {
        let paths = nodes.iter().map(|node| self.root.join("dev/infiniband").join(node));
        let mut missing = paths.filter(|path| !path.exists());
        missing.try_for_each(|path| self.place(&path, |at| symlink("/dev/null", at)))
    }

    /// Each file appears whole, so that processes can do this at the same time.
    fn place(&self, path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        let scratch = self.root.with_file_name(format!("scratch-{:016x}", anyverbs_sys::random()));
        fs::create_dir_all(path.parent().unwrap_or(&self.root))
            .and_then(|()| make(&scratch))
            .and_then(|()| fs::rename(&scratch, path))
            .inspect_err(|_| drop(fs::remove_file(&scratch)))
    }

    fn update<'a>(&self, files: impl Iterator<Item = &'a (String, String)>) -> io::Result<()> {
        for (path, line) in files {
            let (path, text) = (self.root.join(path), format!("{line}\n"));
            if !fs::read(&path).is_ok_and(|stored| stored == text.as_bytes()) {
                self.place(&path, |at| fs::write(at, &text))?;
            }
        }
        Ok(())
    }

    /// Brings the file at a path up to date, or all that are below it.
    fn refresh(&self, wanted: &Path) -> Result<()> {
        let concerned = |path: &String| Path::new(path).starts_with(wanted);
        if self.changing.iter().any(concerned) {
            self.update(changing_files(&self.config)?.iter().filter(|(path, _)| concerned(path)))?;
        }
        Ok(())
    }
}
