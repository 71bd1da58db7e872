//! The embedded preload library, put where the loader can read it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, StatVfsMountFlags};

const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const NAME: &str = concat!("libanyverbs-", env!("PRELOAD_HASH"), ".so");

/// The path of the library. It is written once for each user and version.
pub fn unpack() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = format!("anyverbs-{user}");
    let places = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()];
    places
        .iter()
        .find_map(|place| store(&place.join(&folder), user).ok())
        .map_or_else(in_memory, Ok)
}

fn store(folder: &Path, user: u32) -> io::Result<PathBuf> {
    // The loader splits its list at these.
    if folder.is_relative()
        || folder.as_os_str().as_bytes().iter().any(|byte| b": $".contains(byte))
    {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // If it exists already, the checks below decide.
    let _ = DirBuilder::new().mode(0o755).create(folder);
    let found = fs::symlink_metadata(folder)?;
    let ours_alone = found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0;
    if !ours_alone || rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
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
