//! `ftw` and `nftw`, for trees that contain emulated files.

use std::ffi::{CStr, CString, c_int};

use libc::AT_FDCWD;
use rustix::fs::{AtFlags, Mode, OFlags};

use super::directories::{name_of, read_all};
use super::lookup::{checked, kernel_stat, libc_return, resolve};
use super::mounts::{Mount, is_same_file};
use super::{CStrPtr, ErrnoResult, cwd, status};

// The kinds of file, the options and the callback's answers, as `<ftw.h>` numbers them.
const FTW_F: c_int = 0;
const FTW_D: c_int = 1;
const FTW_DNR: c_int = 2;
const FTW_NS: c_int = 3;
const FTW_SL: c_int = 4;
const FTW_DP: c_int = 5;
const FTW_SLN: c_int = 6;
const FTW_PHYS: c_int = 1;
const FTW_MOUNT: c_int = 2;
const FTW_CHDIR: c_int = 4;
const FTW_DEPTH: c_int = 8;
const FTW_ACTIONRETVAL: c_int = 16;
const FTW_SKIP_SUBTREE: c_int = 2;
const FTW_SKIP_SIBLINGS: c_int = 3;

/// Whether a walk from `root` must be emulated: it starts at an emulated file, a [`Mount`] or `/sys`.
///
/// # Safety
/// `root` must be null or a C string.
pub unsafe fn reaches_emulated_files(root: CStrPtr) -> bool {
    let is_above = |status| {
        Mount::from_stat(&status).is_some()
            || rustix::fs::stat(c"/sys").is_ok_and(|sys| is_same_file(&sys, &status))
    };
    // SAFETY: the caller's promise.
    unsafe {
        resolve(AT_FDCWD, root).is_some()
            || !root.is_null()
                && kernel_stat(AT_FDCWD, CStr::from_ptr(root).to_bytes()).is_some_and(is_above)
    }
}

/// The path of an entry in a directory.
pub fn join(directory: &CStr, name: &[u8]) -> CString {
    let directory = directory.to_bytes();
    let directory = directory.strip_suffix(b"/").unwrap_or(directory);
    CString::new([directory, b"/", name].concat()).unwrap_or_default()
}

/// Where the last component of a path starts.
pub fn base(path: &CStr) -> usize {
    path.to_bytes().iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)
}

#[repr(C)]
pub(super) struct Ftw {
    base: c_int,
    level: c_int,
}

struct Walk<F> {
    visit: F,
    options: c_int,
    /// With `FTW_CHDIR`, the working directory from which a relative root starts.
    origin: Option<CString>,
    /// The device and inode of each directory so far. The first is the root.
    seen: Vec<(u64, u64)>,
}

impl<F: Fn(CStrPtr, &libc::stat, c_int, &mut Ftw) -> c_int> Walk<F> {
    fn has(&self, option: c_int) -> bool {
        self.options & option != 0
    }

    /// A path that leads to the same file wherever the working directory is now.
    fn anchored(&self, path: &[u8]) -> CString {
        match &self.origin {
            Some(origin) if !path.starts_with(b"/") => join(origin, path),
            _ => CString::new(path).unwrap_or_default(),
        }
    }

    fn report(
        &self,
        path: &CStr,
        status: &libc::stat,
        kind: c_int,
        level: c_int,
    ) -> ErrnoResult<c_int> {
        if self.has(FTW_CHDIR) {
            // glibc reports a directory's end from within it.
            let end = if kind == FTW_DP { path.count_bytes() } else { base(path) };
            let directory = self.anchored(&path.to_bytes()[..end]);
            // SAFETY: the path is a C string.
            checked(unsafe { cwd::chdir(directory.as_ptr()) })?;
        }
        Ok((self.visit)(path.as_ptr(), status, kind, &mut Ftw { base: base(path) as c_int, level }))
    }

    fn examine(&self, path: &CStr, level: c_int) -> ErrnoResult<(libc::stat, c_int)> {
        let link = || status::of_path(path, AtFlags::SYMLINK_NOFOLLOW);
        let found =
            if self.has(FTW_PHYS) { link() } else { status::of_path(path, AtFlags::empty()) };
        let is = |status: &libc::stat, format| status.st_mode & libc::S_IFMT == format;
        Ok(match found {
            Ok(status) if is(&status, libc::S_IFDIR) => (status, FTW_D),
            Ok(status) if is(&status, libc::S_IFLNK) => (status, FTW_SL),
            Ok(status) => (status, FTW_F),
            Err(errno) => match link() {
                Ok(status) if is(&status, libc::S_IFLNK) => (status, FTW_SLN),
                _ if level == 0 => return Err(errno),
                // SAFETY: the structure is plain numbers.
                _ => (unsafe { std::mem::zeroed() }, FTW_NS),
            },
        })
    }

    /// Visits a file and all below it. The result is the callback's.
    fn descend(&mut self, path: &CStr, level: c_int) -> ErrnoResult<c_int> {
        let anchored = self.anchored(path.to_bytes());
        let (status, kind) = self.examine(&anchored, level)?;
        let is_elsewhere = self.seen.first().is_some_and(|root| root.0 != status.st_dev);
        if self.has(FTW_MOUNT) && kind != FTW_NS && is_elsewhere {
            return Ok(0);
        } else if kind != FTW_D {
            return self.report(path, &status, kind, level);
        } else if !self.has(FTW_PHYS) && self.seen.contains(&(status.st_dev, status.st_ino)) {
            return Ok(0);
        }
        self.seen.push((status.st_dev, status.st_ino));
        let entries = match read_all(AT_FDCWD, &anchored) {
            Err(libc::EACCES) => return self.report(path, &status, FTW_DNR, level),
            entries => entries?,
        };
        if !self.has(FTW_DEPTH) {
            match self.report(path, &status, FTW_D, level)? {
                0 => {}
                result => return Ok(result),
            }
        }
        for name in entries.iter().map(name_of).filter(|name| name != b"." && name != b"..") {
            match self.descend(&join(path, &name), level + 1)? {
                0 => {}
                FTW_SKIP_SUBTREE if self.has(FTW_ACTIONRETVAL) => {}
                FTW_SKIP_SIBLINGS if self.has(FTW_ACTIONRETVAL) => break,
                result => return Ok(result),
            }
        }
        if self.has(FTW_DEPTH) { self.report(path, &status, FTW_DP, level) } else { Ok(0) }
    }
}

fn walk(
    root: &CStr,
    options: c_int,
    visit: impl Fn(CStrPtr, &libc::stat, c_int, &mut Ftw) -> c_int,
) -> ErrnoResult<c_int> {
    use std::os::unix::ffi::OsStringExt;
    let mut walk = Walk { visit, options, origin: None, seen: Vec::new() };
    let mut start = None;
    if walk.has(FTW_CHDIR) {
        let origin =
            std::env::current_dir().map_err(|it| it.raw_os_error().unwrap_or(libc::EIO))?;
        walk.origin = CString::new(origin.into_os_string().into_vec()).ok();
        start = rustix::fs::open(c".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
    }
    let mut root = root.to_bytes();
    while let [rest @ .., b'/'] = root
        && !rest.is_empty()
    {
        root = rest;
    }
    let result = walk.descend(&CString::new(root).unwrap_or_default(), 0);
    if let Some(start) = start {
        rustix::process::fchdir(start).map_err(|errno| errno.raw_os_error())?;
    }
    match result? {
        FTW_SKIP_SUBTREE | FTW_SKIP_SIBLINGS if walk.has(FTW_ACTIONRETVAL) => Ok(0),
        result => Ok(result),
    }
}

type Visit = unsafe extern "C-unwind" fn(CStrPtr, *const libc::stat, c_int) -> c_int;
type VisitAt = unsafe extern "C-unwind" fn(CStrPtr, *const libc::stat, c_int, *mut Ftw) -> c_int;

versioned_hooks! {
    nftw | nftw64: (root: CStrPtr, visit: VisitAt, descriptors: c_int, options: c_int) -> c_int = |next| {
        if !reaches_emulated_files(root) {
            return next(root, visit, descriptors, options);
        }
        libc_return(|| walk(CStr::from_ptr(root), options, |path, status, kind, at| visit(path, status, kind, at)))
    };
}

hooks! {
    ftw | ftw64: (root: CStrPtr, visit: Visit, descriptors: c_int) -> c_int = |next| {
        if !reaches_emulated_files(root) {
            return next(root, visit, descriptors);
        }
        let older = |kind| if kind == FTW_SLN { FTW_NS } else { kind };
        libc_return(|| walk(CStr::from_ptr(root), 0, |path, status, kind, _| visit(path, status, older(kind))))
    };
}
