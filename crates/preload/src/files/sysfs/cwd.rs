//! One of our directories as the working directory.
//!
//! The kernel is given a temporary directory that bears the node's [`Stamp`] and has been removed
//! already. So the working directory outlasts `fork` and `exec`, and nothing stays behind.

use std::ffi::{c_char, c_int};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use anyverbs_device::Error;
use anyverbs_sys::user_folder;
use libc::{AT_FDCWD, ENOENT};
use rustix::fs::{Mode, OFlags};

use super::handle::Stamp;
use super::lookup::{PATH_MAX, answer, dispatch, errno, kernel_status};
use super::paths::copy_path;
use super::{Outcome, Text, Word};
use crate::boundary::{attempt, set_errno};

const UNKNOWN: u8 = 0;
const REAL: u8 = 1;
/// This state is final: a child of `vfork` shares the variable but not the working directory.
const PERHAPS_OURS: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(UNKNOWN);

/// The stamp of the working directory, if that is one of ours.
#[inline]
pub fn stamp() -> Option<Stamp> {
    if STATE.load(Relaxed) == REAL {
        return None;
    }
    let stamp = kernel_status(AT_FDCWD, b"").as_ref().and_then(Stamp::in_status);
    STATE.fetch_max(if stamp.is_some() { PERHAPS_OURS } else { REAL }, Relaxed);
    stamp
}

/// A directory that the kernel can enter in place of a node.
pub fn stand_in(stamp: Stamp) -> Outcome<OwnedFd> {
    let make = |folder: &Path| {
        let path = folder.join(format!("cwd-{:016x}", anyverbs_sys::random()));
        rustix::fs::mkdir(&path, Mode::RWXU).ok()?;
        let directory = rustix::fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let stamped = directory.and_then(|directory| {
            rustix::fs::fchmod(&directory, Mode::from_raw_mode(0o555))?;
            stamp.write(&directory).map(|()| directory)
        });
        rustix::fs::rmdir(&path).ok()?;
        // Not every file system keeps nanoseconds.
        let is_kept =
            |it: &OwnedFd| rustix::fs::fstat(it).is_ok_and(|it| Stamp::in_status(&it).is_some());
        stamped.ok().filter(is_kept)
    };
    attempt(|| user_folder::candidates().find_map(|folder| make(&folder)).ok_or(Error::NoFolder))
}

fn enter(stamp: Stamp) -> Outcome<c_int> {
    let directory = stand_in(stamp)?;
    STATE.store(PERHAPS_OURS, Relaxed);
    rustix::process::fchdir(directory).map(|()| 0).map_err(|errno| errno.raw_os_error())
}

/// The kernel may have entered another process's stand-in, by way of `/proc`.
fn after_change(status: c_int) -> c_int {
    let _ = STATE.compare_exchange(REAL, UNKNOWN, Relaxed, Relaxed);
    status
}

/// libc finds no name for a stand-in, and then the node's is stored in `room` bytes at `out`.
///
/// # Safety
/// `out` must be null or have that room.
unsafe fn name(next: impl FnOnce() -> *mut c_char, out: *mut c_char, room: usize) -> *mut c_char {
    let before = errno();
    let found = next();
    let Some(stamp) = (found.is_null() && errno() == ENOENT).then(stamp).flatten() else {
        return found;
    };
    set_errno(before);
    // SAFETY: the caller's promise.
    answer(|| unsafe { copy_path(&stamp.node()?, out, room) })
}

hooks! {
    chdir: (path: Text) -> c_int = |next| dispatch(
        AT_FDCWD,
        path,
        |path| after_change(next(path)),
        |entry| enter(Stamp::of(&entry.directory()?)),
    );
    fchdir: (fd: c_int) -> c_int = |next| {
        let stamp = kernel_status(fd, b"").filter(|_| fd >= 0).as_ref().and_then(Stamp::in_status);
        match stamp.filter(|stamp| stamp.is_directory()) {
            Some(stamp) => answer(|| enter(stamp)),
            None => next(fd),
        }
    };

    getcwd: (out: *mut c_char, room: usize) -> *mut c_char = |next| name(|| next(out, room), out, room);
    __getcwd_chk: (out: *mut c_char, room: usize, size: Word) -> *mut c_char =
        |next| name(|| next(out, room, size), out, room);
    getwd: (out: *mut c_char) -> *mut c_char = |next| name(|| next(out), out, PATH_MAX);
    __getwd_chk: (out: *mut c_char, room: usize) -> *mut c_char = |next| name(|| next(out, room), out, room);
    get_current_dir_name: () -> *mut c_char = |next| name(|| next(), std::ptr::null_mut(), 0);
}
