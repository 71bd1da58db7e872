//! The embedded preload library, put where the loader can read it.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyverbs_sys::user_folder;
use rustix::fs::{MemfdFlags, StatVfsMountFlags};

pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const NAME: &str = concat!("libanyverbs-", env!("PRELOAD_HASH"), ".so");

/// The path of the library, for this process and its children.
pub fn unpack() -> io::Result<PathBuf> {
    on_disk().map_or_else(in_memory, Ok)
}

/// A path that outlasts this process. It is written once for each user and version.
pub fn on_disk() -> Option<PathBuf> {
    user_folder::candidates().find_map(|folder| store(&folder).ok())
}

/// Whether a path is that of the library, in any version.
pub fn is_ours(path: &[u8]) -> bool {
    let path = Path::new(OsStr::from_bytes(path));
    let file = fs::read_link(path).unwrap_or_else(|_| path.into());
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.trim_start_matches("memfd:").starts_with("libanyverbs-")
}

fn store(folder: &Path) -> io::Result<PathBuf> {
    // The loader splits its list at the first two, and expands the third.
    let nameable = !folder.as_os_str().as_bytes().iter().any(|byte| b": $".contains(byte));
    if !nameable || rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let path = folder.join(NAME);
    if !fs::read(&path).is_ok_and(|stored| stored == BYTES) {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(BYTES)?;
        // A command may go on as another user.
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.persist(&path)?;
    }
    Ok(path)
}

/// A descriptor that the command and its children inherit.
fn in_memory() -> io::Result<PathBuf> {
    let mut file = File::from(rustix::fs::memfd_create(NAME, MemfdFlags::empty())?);
    file.write_all(BYTES)?;
    // By this process's id, which the command keeps, so that children may close their own copies.
    Ok(format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()).into())
}
