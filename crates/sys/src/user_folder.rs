//! A temporary folder that only this user can write.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Such folders, the best first. Each is made as it is reached.
pub fn candidates() -> impl Iterator<Item = PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let places = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()]
        .into_iter()
        .filter(|place| place.is_absolute())
        .filter_map(|place| place.canonicalize().ok())
        .filter(move |place| is_guarded(place, user));
    places.map(move |place| place.join(format!("anyverbs-{user}"))).filter(move |folder| {
        // If it exists already, the check decides.
        let _ = DirBuilder::new().mode(0o755).create(folder);
        fs::symlink_metadata(folder)
            .is_ok_and(|found| found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0)
    })
}

/// Whether no other user can rename `place`, or a folder of ours in it, and put theirs there.
fn is_guarded(place: &Path, user: u32) -> bool {
    const STICKY: u32 = 0o1000;
    // In a user namespace, the machine's root has another number.
    let root = fs::metadata("/").map_or(0, |found| found.uid());
    place.ancestors().all(|folder| {
        fs::metadata(folder).is_ok_and(|found| {
            [0, root, user].contains(&found.uid())
                && (found.mode() & 0o022 == 0 || found.mode() & STICKY != 0)
        })
    })
}
