//! Packages of conda-forge, for versions that the distribution does not have.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};

/// Tests run programs from it as `nobody`, and only root can have made it.
const CACHE: &str = "/var/cache/anyverbs-rig";

/// The prefix of an environment with these packages, such as `rdma-core=65`. Any user can read it.
/// It is made by the first call on a machine, which needs `micromamba`.
pub fn environment(packages: &[&str]) -> Result<PathBuf> {
    crate::require_root()?;
    fs::create_dir_all(CACHE)?;
    ensure!(fs::metadata(CACHE)?.mode() & 0o7 == 0o5, "{CACHE} must be readable by all users");
    let name = packages.join("+").replace(|it: char| !it.is_alphanumeric() && it != '.', "-");
    let (prefix, done) = (Path::new(CACHE).join(&name), Path::new(CACHE).join(name + ".done"));
    if done.exists() {
        return Ok(prefix);
    }
    let lock = File::open(CACHE)?;
    flock(&lock, FlockOperation::LockExclusive)?;
    if !done.exists() {
        // An interrupted installation has left half an environment.
        let _ = fs::remove_dir_all(&prefix);
        let output = Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--always-copy"])
            .args(["--override-channels", "--channel=conda-forge", "--prefix"])
            .arg(&prefix)
            .args(packages)
            .output()
            .context("the tests on conda-forge's packages need micromamba in PATH")?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "cannot install {packages:?}: {message}");
        File::create(done)?;
    }
    Ok(prefix)
}
