//! Deciding whether a path leads to one of our files.
//!
//! A path gets there by one of our names in a [`Mount`], or from a directory of ours: the working
//! directory, or a descriptor. Such a descriptor is no directory to the kernel, so it is looked
//! for only after a call has failed with ENOTDIR. Any other path costs one scan of its bytes.

use std::ffi::{CStr, CString, c_int};
use std::os::fd::BorrowedFd;

use libc::AT_FDCWD;
use rustix::fs::{AtFlags, Stat};

use super::attributes::Sysfs;
use super::handle::Stamp;
use super::mounts::Mount;
use super::tree::{Destination, Entry};
use super::{Outcome, Text, cwd};
use crate::boundary::set_errno;

pub const PATH_MAX: usize = libc::PATH_MAX as usize;

/// What a function of libc returns.
pub trait Return: Copy + PartialEq {
    const FAILURE: Self;
}

impl Return for c_int {
    const FAILURE: Self = -1;
}

impl Return for isize {
    const FAILURE: Self = -1;
}

impl<T> Return for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}

impl Return for () {
    const FAILURE: Self = ();
}

pub fn errno() -> c_int {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *libc::__errno_location() }
}

/// The outcome of a call that returned `result`.
pub fn checked<T: Return>(result: T) -> Outcome<T> {
    if result == T::FAILURE { Err(errno()) } else { Ok(result) }
}

/// Answers in libc's way. A success leaves errno as it was.
pub fn answer<T: Return>(call: impl FnOnce() -> Outcome<T>) -> T {
    let before = errno();
    let outcome = call();
    set_errno(outcome.err().unwrap_or(before));
    outcome.unwrap_or(T::FAILURE)
}

/// Where a path that touches our files ends.
pub enum Target {
    Ours(Entry),
    /// It only passes through them, and this is the same without the detour.
    Real(CString),
}

/// Makes a call on a path: `ours` if it leads to one of our files, and else `next`.
///
/// # Safety
/// `path` must be null or a C string.
#[inline]
pub unsafe fn dispatch<T: Return>(
    directory: c_int,
    path: Text,
    next: impl Fn(Text) -> T,
    ours: impl FnOnce(Entry) -> Outcome<T>,
) -> T {
    if path.is_null() {
        return next(path);
    }
    // SAFETY: the caller's promise.
    let (bytes, before) = (unsafe { CStr::from_ptr(path) }.to_bytes(), errno());
    let target = match by_name(directory, bytes) {
        Some(target) => target,
        None => {
            let result = next(path);
            let suspect = result == T::FAILURE && errno() == libc::ENOTDIR;
            match suspect.then(|| by_descriptor(directory, bytes)).flatten() {
                Some(target) => target,
                None => return result,
            }
        }
    };
    set_errno(before);
    match target {
        Target::Ours(entry) => answer(|| ours(entry)),
        Target::Real(path) => next(path.as_ptr()),
    }
}

/// The same decision, for a call that cannot be tried first.
///
/// # Safety
/// `path` must be null or a C string.
pub unsafe fn resolve(directory: c_int, path: Text) -> Option<Target> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?.to_bytes();
    by_name(directory, path).or_else(|| {
        let has_descriptor = directory != AT_FDCWD && path.first()? != &b'/';
        let stamp = Stamp::in_status(&has_descriptor.then(|| kernel_status(directory, b""))??)?;
        stamp.is_directory().then(|| from_stamp(stamp, path))
    })
}

/// Each component of a path, and where it starts.
fn components(path: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    path.split(|&byte| byte == b'/')
        .scan(0, |next, name| Some((std::mem::replace(next, *next + name.len() + 1), name)))
}

fn by_name(directory: c_int, path: &[u8]) -> Option<Target> {
    if !(1..PATH_MAX).contains(&path.len()) {
        return None;
    }
    if directory == AT_FDCWD
        && path[0] != b'/'
        && let Some(stamp) = cwd::stamp()
    {
        return Some(from_stamp(stamp, path));
    }
    find_mount(directory, path).map(|(mount, rest)| follow(mount.path(), rest))
}

/// The first mount in which a path has one of our names, and the path from there on.
fn find_mount(directory: c_int, path: &[u8]) -> Option<(Mount, &[u8])> {
    let mut suspects = components(path).filter(|(_, name)| matches!(name, [b'i' | b'r', ..]));
    suspects.find_map(|(start, name)| {
        let (before, rest) = path.split_at(start);
        let mut mounts = Mount::ALL.into_iter().filter(|mount| mount.covers(name));
        mounts.clone().next()?;
        let mount = mounts.clone().find(|mount| mount.is_spelt(before)).or_else(|| {
            let status = kernel_status(directory, before)?;
            mounts.find(|mount| mount.is(&status))
        })?;
        Some((mount, rest))
    })
}

/// The descriptor is `directory`, or one that the path names by way of `/proc`.
#[cold]
fn by_descriptor(directory: c_int, path: &[u8]) -> Option<Target> {
    let ends = components(path).map(|(start, name)| start + name.len()).filter(|&end| end > 0);
    let start = path.first().filter(|&&first| first != b'/').map(|_| 0);
    for end in start.into_iter().chain(ends) {
        if let Some(stamp) = Stamp::in_status(&kernel_status(directory, &path[..end])?) {
            return stamp.is_directory().then(|| from_stamp(stamp, &path[end..]));
        }
    }
    None
}

fn from_stamp(stamp: Stamp, path: &[u8]) -> Target {
    stamp.node().map_or_else(|errno| Target::Ours(Entry(Err(errno))), |it| follow(&it.path, path))
}

#[cold]
fn follow(start: &str, path: &[u8]) -> Target {
    let sysfs = match Sysfs::get() {
        Ok(sysfs) => sysfs,
        Err(errno) => return Target::Ours(Entry(Err(errno))),
    };
    let mut destination = sysfs.tree.walk(start, path);
    loop {
        destination = match destination {
            Destination::Inside(entry) => return Target::Ours(entry),
            Destination::Outside(path) => match find_mount(AT_FDCWD, &path) {
                Some((mount, rest)) => sysfs.tree.walk(mount.path(), rest),
                None => return Target::Real(CString::new(path).unwrap_or_default()),
            },
        };
    }
}

/// What the kernel has at a path, or at `directory` if the path is empty. It allocates nothing.
#[inline(never)]
pub fn kernel_status(directory: c_int, path: &[u8]) -> Option<Stat> {
    let mut buffer = [0; PATH_MAX];
    buffer.get_mut(..path.len())?.copy_from_slice(path);
    let path = CStr::from_bytes_until_nul(&buffer).ok()?;
    let directory = match directory {
        0.. => {
            // SAFETY: the descriptor is only looked at, and a closed one gives an error.
            unsafe { BorrowedFd::borrow_raw(directory) }
        }
        _ if directory == AT_FDCWD || path.to_bytes().starts_with(b"/") => rustix::fs::CWD,
        _ => return None,
    };
    rustix::fs::statat(directory, path, AtFlags::EMPTY_PATH).ok()
}
