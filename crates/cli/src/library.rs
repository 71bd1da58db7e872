//! The embedded preload library, put where the loader can read it.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyverbs_sys::user_folder;
use rustix::fs::{MemfdFlags, StatVfsMountFlags};

pub const PRELOAD: &str = "LD_PRELOAD";
pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const NAME: &str = concat!("libanyverbs-", env!("PRELOAD_HASH"), ".so");

/// The path of the library, for this process and its children.
pub fn unpack() -> io::Result<PathBuf> {
    on_disk().map_or_else(in_memory, Ok)
}

/// Returns a path of the library that outlasts this process. The file is written once for each user and
/// version.
pub fn on_disk() -> Option<PathBuf> {
    user_folder::candidates().find_map(|folder| store(&folder).ok())
}

/// The libraries of an `LD_PRELOAD` list, less any version of ours.
pub fn others_in(list: &OsStr) -> Vec<&[u8]> {
    let paths = list.as_bytes().split(|byte| b": ".contains(byte));
    paths.filter(|path| !path.is_empty() && !is_ours(path)).collect()
}

fn is_ours(path: &[u8]) -> bool {
    let path = Path::new(OsStr::from_bytes(path));
    let file = fs::read_link(path).unwrap_or_else(|_| path.into());
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.trim_start_matches("memfd:").starts_with("libanyverbs-")
}

fn store(folder: &Path) -> io::Result<PathBuf> {
    // The loader splits LD_PRELOAD at colons and spaces, and expands `$`.
    let nameable = !folder.as_os_str().as_bytes().iter().any(|byte| b": $".contains(byte));
    if !nameable || rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let path = folder.join(NAME);
    if !is_intact(&path).unwrap_or(false) {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(BYTES)?;
        // The command may switch to another user.
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.persist(&path)?;
    }
    Ok(path)
}

/// Compares in pieces: the page faults of a buffer for the whole library would double the time of a start.
fn is_intact(path: &Path) -> io::Result<bool> {
    let (mut file, mut buffer) = (File::open(path)?, [0; 64 << 10]);
    for expected in BYTES.chunks(buffer.len()) {
        let stored = &mut buffer[..expected.len()];
        file.read_exact(stored)?;
        if stored != expected {
            return Ok(false);
        }
    }
    Ok(file.read(&mut buffer)? == 0)
}

/// Puts the library into a memfd that the command and its children inherit, and returns its path.
fn in_memory() -> io::Result<PathBuf> {
    let mut file = File::from(rustix::fs::memfd_create(NAME, MemfdFlags::empty())?);
    file.write_all(BYTES)?;
    // The path uses this process's id, which the command keeps, so that children may close their own
    // copies.
    Ok(format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()).into())
}
