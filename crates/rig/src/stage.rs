//! A folder from which any user can run programs.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::cmd::Cmd;

/// A world-readable temporary folder, since `nobody` may be unable to read the checkout.
#[derive(Debug)]
pub struct Stage {
    folder: TempDir,
}

impl Stage {
    /// An empty stage.
    pub fn new() -> Result<Self> {
        // Not TMPDIR, which may be private too.
        let folder = TempDir::with_prefix_in("anyverbs-stage-", "/tmp")?;
        open_to_all(folder.path())?;
        Ok(Self { folder })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// A folder within the stage that any user can write to.
    pub fn scratch(&self) -> Result<PathBuf> {
        let folder = self.path().join("scratch");
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
        Ok(folder)
    }

    /// Writes a file that any user can read, and returns its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        fs::write(&path, contents)?;
        open_to_all(&path).map(|()| path)
    }

    /// Copies a program in, and returns the path of the copy.
    pub fn copy(&self, program: impl AsRef<Path>) -> Result<PathBuf> {
        let program = program.as_ref();
        let copy = self.path().join(program.file_name().context("the program has no name")?);
        // Were this process to write the file, a child that another thread forks meanwhile would
        // hold it open, and running the copy would fail with ETXTBSY.
        Cmd::line("install -m 755").arg(program).arg(&copy).run()?;
        Ok(copy)
    }

    /// Compiles one C file against libibverbs and librdmacm, and returns the path of the program.
    pub fn compile(&self, source: impl AsRef<Path>) -> Result<PathBuf> {
        let source = source.as_ref();
        let program = self.path().join(source.file_stem().context("the source has no name")?);
        // Hundreds of tests use the same few programs, and compiling one takes longer than most.
        static COMPILED: Mutex<BTreeMap<PathBuf, Vec<u8>>> = Mutex::new(BTreeMap::new());
        let compiled = || COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
        let known = compiled().get(source).cloned();
        if let Some(bytes) = known {
            // Another process writes the program, to avoid the ETXTBSY that `copy` describes.
            let draft = self.file(&format!("draft-{:x}", fastrand::u64(..)), bytes)?;
            Cmd::line("install").arg(draft).arg(&program).run()?;
        } else {
            let cc = Cmd::line("cc -O2 -g -Wall -Wextra -Werror -pthread -o");
            cc.arg(&program)
                .arg(source)
                .args(["-libverbs", "-Wl,--as-needed", "-lrdmacm"])
                .run()?;
            compiled().insert(source.into(), fs::read(&program)?);
        }
        open_to_all(&program)?;
        Ok(program)
    }
}

fn open_to_all(path: &Path) -> Result<()> {
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}
