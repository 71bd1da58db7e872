//! Calls that would make, remove or change a file. All are refused, with the errors of sysfs.

use std::ffi::{c_char, c_int};

use libc::{AT_FDCWD, EACCES, EPERM, EXDEV, SYS_mknodat};

use super::lookup::{Return, Target, dispatch, libc_return, resolve};
use super::tree::Entry;
use super::{CStrPtr, ErrnoResult, Word};

/// Root passes the directory's permissions, and then finds that sysfs lacks the operation.
fn denied() -> ErrnoResult<c_int> {
    Err(if rustix::process::geteuid().is_root() { EPERM } else { EACCES })
}

fn create(entry: Entry) -> ErrnoResult<c_int> {
    if entry.0?.is_some() { Err(libc::EEXIST) } else { denied() }
}

fn delete(entry: Entry) -> ErrnoResult<c_int> {
    entry.existing().and(denied())
}

fn change(entry: Entry) -> ErrnoResult<c_int> {
    entry.existing().and(Err(EPERM))
}

/// `link` or `rename`, each of whose paths starts from a descriptor.
///
/// # Safety
/// Each path must be null or a C string.
unsafe fn relink(
    old: (c_int, CStrPtr),
    new: (c_int, CStrPtr),
    next: impl Fn(CStrPtr, CStrPtr) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let targets = unsafe { (resolve(old.0, old.1), resolve(new.0, new.1)) };
    let real = |target: &Option<Target>, given| match target {
        Some(Target::Real(path)) => path.as_ptr(),
        _ => given,
    };
    match targets {
        (Some(Target::Emulated(old)), Some(Target::Emulated(_))) => libc_return(|| delete(old)),
        (Some(Target::Emulated(old)), _) => libc_return(|| old.existing().and(Err(EXDEV))),
        (_, Some(Target::Emulated(new))) => libc_return(|| new.0.and(Err(EXDEV))),
        (from, to) => next(real(&from, old.1), real(&to, new.1)),
    }
}

/// `mkstemp` and its variants, which write into the path and so cannot be given a rewritten one.
///
/// # Safety
/// `template` must be a C string.
unsafe fn temporary<T: Return>(template: CStrPtr, next: impl FnOnce() -> T) -> T {
    // SAFETY: the caller's promise.
    match unsafe { resolve(AT_FDCWD, template) } {
        Some(Target::Emulated(entry)) => libc_return(|| entry.0.and(Err(EACCES))),
        _ => next(),
    }
}

hooks_or_system_calls! {
    mknod: (path: CStrPtr, mode: Word, device: Word) or (SYS_mknodat, AT_FDCWD, path, mode, device) =
        |next| dispatch(AT_FDCWD, path, |path| next(path, mode, device), create);
    mknodat: (directory: c_int, path: CStrPtr, mode: Word, device: Word)
        or (SYS_mknodat, directory, path, mode, device) =
        |next| dispatch(directory, path, |path| next(directory, path, mode, device), create);
    __xmknod: (version: c_int, path: CStrPtr, mode: Word, device: *const Word)
        or (SYS_mknodat, AT_FDCWD, path, mode, *device) =
        |next| dispatch(AT_FDCWD, path, |path| next(version, path, mode, device), create);
    __xmknodat: (version: c_int, directory: c_int, path: CStrPtr, mode: Word, device: *const Word)
        or (SYS_mknodat, directory, path, mode, *device) =
        |next| dispatch(directory, path, |path| next(version, directory, path, mode, device), create);
}

path_hooks! {
    mkdir | mkfifo: (path: CStrPtr, mode: Word) -> c_int = [AT_FDCWD, path] |it| create(it);
    mkdirat | mkfifoat: (directory: c_int, path: CStrPtr, mode: Word) -> c_int = [directory, path] |it| create(it);
    symlink: (target: CStrPtr, path: CStrPtr) -> c_int = [AT_FDCWD, path] |it| create(it);
    symlinkat: (target: CStrPtr, directory: c_int, path: CStrPtr) -> c_int = [directory, path] |it| create(it);

    unlink | rmdir | remove: (path: CStrPtr) -> c_int = [AT_FDCWD, path] |it| delete(it);
    unlinkat: (directory: c_int, path: CStrPtr, flags: c_int) -> c_int = [directory, path] |it| delete(it);

    truncate | truncate64: (path: CStrPtr, length: Word) -> c_int =
        [AT_FDCWD, path] |it| it.existing().and(Err(EACCES));
    chmod | lchmod | utime | utimes | lutimes | removexattr | lremovexattr: (path: CStrPtr, value: Word) -> c_int =
        [AT_FDCWD, path] |it| change(it);
    chown | lchown: (path: CStrPtr, user: Word, group: Word) -> c_int = [AT_FDCWD, path] |it| change(it);
    setxattr | lsetxattr: (path: CStrPtr, name: CStrPtr, value: Word, length: Word, flags: c_int) -> c_int =
        [AT_FDCWD, path] |it| change(it);
    futimesat: (directory: c_int, path: CStrPtr, times: Word) -> c_int = [directory, path] |it| change(it);
    fchmodat | utimensat: (directory: c_int, path: CStrPtr, value: Word, flags: c_int) -> c_int =
        [directory, path] |it| change(it);
    fchownat: (directory: c_int, path: CStrPtr, user: Word, group: Word, flags: c_int) -> c_int =
        [directory, path] |it| change(it);
}

hooks! {
    link | rename: (old: CStrPtr, new: CStrPtr) -> c_int =
        |next| relink((AT_FDCWD, old), (AT_FDCWD, new), |old, new| next(old, new));
    renameat: (from: c_int, old: CStrPtr, to: c_int, new: CStrPtr) -> c_int =
        |next| relink((from, old), (to, new), |old, new| next(from, old, to, new));
    linkat | renameat2: (from: c_int, old: CStrPtr, to: c_int, new: CStrPtr, flags: c_int) -> c_int =
        |next| relink((from, old), (to, new), |old, new| next(from, old, to, new, flags));

    mkdtemp: (template: CStrPtr) -> *mut c_char = |next| temporary(template, || next(template));
    mkstemp | mkstemp64: (template: CStrPtr) -> c_int = |next| temporary(template, || next(template));
    mkostemp | mkostemp64 | mkstemps | mkstemps64: (template: CStrPtr, second: c_int) -> c_int =
        |next| temporary(template, || next(template, second));
    mkostemps | mkostemps64: (template: CStrPtr, suffix: c_int, flags: c_int) -> c_int =
        |next| temporary(template, || next(template, suffix, flags));
}
