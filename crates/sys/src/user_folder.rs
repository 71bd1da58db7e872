//! A temporary folder that only this user can write.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

/// Such folders, the best first. Each is made as it is reached.
pub fn candidates() -> impl Iterator<Item = PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let places = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()]
        .into_iter()
        .filter(|place| place.is_absolute());
    places.map(move |place| place.join(format!("anyverbs-{user}"))).filter(move |folder| {
        // If it exists already, the check decides.
        let _ = DirBuilder::new().mode(0o755).create(folder);
        fs::symlink_metadata(folder)
            .is_ok_and(|found| found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0)
    })
}
