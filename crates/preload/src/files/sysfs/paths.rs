//! Opening a file by its path, and asking for a path's other spellings.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::IntoRawFd;

use libc::{AT_FDCWD, FILE};

use super::attributes::Sysfs;
use super::handle::{self, Stamp};
use super::lookup::{PATH_MAX, Target, answer, checked, dispatch, kernel_status, resolve};
use super::mounts::Mount;
use super::tree::{Entry, Kind, Node};
use super::{Outcome, Text, Word};
use crate::boundary::array;
use crate::{ucma, umad};

/// `open`, with the errors that sysfs gives also to root.
pub fn open_entry(entry: Entry, flags: c_int) -> Outcome<c_int> {
    let has = |wanted: c_int| flags & wanted == wanted;
    let node = entry.0?.ok_or(if has(libc::O_CREAT) { libc::EACCES } else { libc::ENOENT })?;
    let writes = flags & (libc::O_ACCMODE | libc::O_TRUNC) != 0;
    let contents = match node.kind {
        Kind::Attribute | Kind::Device(_) if has(libc::O_DIRECTORY) => return Err(libc::ENOTDIR),
        _ if has(libc::O_PATH) => String::new(),
        _ if has(libc::O_CREAT | libc::O_EXCL) => return Err(libc::EEXIST),
        Kind::Directory if has(libc::O_TMPFILE) => return Err(libc::EOPNOTSUPP),
        Kind::Directory if writes || has(libc::O_CREAT) => return Err(libc::EISDIR),
        Kind::Directory => String::new(),
        Kind::Attribute if writes => return Err(libc::EACCES),
        Kind::Attribute => Sysfs::get()?.read(&node.path)?,
        Kind::Device(_) => match open_device(&node, flags) {
            Some(fd) => return checked(fd),
            None => String::new(),
        },
    };
    handle::create(&node, contents.as_bytes(), flags).map(IntoRawFd::into_raw_fd)
}

/// No command goes through `uverbsN`, which is the one that this does not open.
fn open_device(node: &Node, flags: c_int) -> Option<c_int> {
    let path = CString::new(&*node.path).ok()?;
    if *path == *ucma::PATH { Some(ucma::open(flags)) } else { umad::open(&path, flags) }
}

/// Opens an entry as a stream of this `mode` would, and hands the descriptor to `stream`.
///
/// # Safety
/// `mode` must be a C string.
unsafe fn open_stream(
    entry: Entry,
    mode: Text,
    stream: impl FnOnce(c_int, c_int) -> Outcome<*mut FILE>,
) -> Outcome<*mut FILE> {
    // SAFETY: the caller's promise.
    let letters = unsafe { CStr::from_ptr(mode) }.to_bytes().iter();
    let flags = letters.take_while(|&&it| it != b',').fold(0, |flags, letter| match letter {
        b'w' | b'a' => flags | libc::O_WRONLY | libc::O_CREAT,
        b'+' => flags & !libc::O_ACCMODE | libc::O_RDWR,
        b'x' => flags | libc::O_EXCL,
        b'e' => flags | libc::O_CLOEXEC,
        _ => flags,
    });
    let fd = open_entry(entry, flags)?;
    stream(fd, flags).inspect_err(|_| {
        // SAFETY: the descriptor is still ours.
        unsafe { libc::close(fd) };
    })
}

/// `freopen`. The stream is first opened on a real file, whose descriptor is then replaced.
///
/// # Safety
/// The arguments must be those of `freopen`, which `next` calls with another path.
unsafe fn reopen(path: Text, mode: Text, next: impl Fn(Text) -> *mut FILE) -> *mut FILE {
    // SAFETY: the caller's promise.
    unsafe {
        let entry = match resolve(AT_FDCWD, path) {
            None => return next(path),
            Some(Target::Real(path)) => return next(path.as_ptr()),
            Some(Target::Ours(entry)) => entry,
        };
        answer(|| {
            let stream = checked(next(c"/dev/null".as_ptr()))?;
            let replace = |fd, flags| {
                checked(libc::dup3(fd, libc::fileno(stream), flags & libc::O_CLOEXEC))?;
                libc::close(fd);
                Ok(stream)
            };
            // A failure closes the stream, and libc does that for a path that cannot be opened.
            open_stream(entry, mode, replace).inspect_err(|_| _ = next(c"".as_ptr()))
        })
    }
}

/// Stores a node's path in `room` bytes at `out`, or in a new block if that is null.
///
/// # Safety
/// `out` must be null or have that room.
pub unsafe fn copy_path(node: &Node, out: *mut c_char, room: usize) -> Outcome<*mut c_char> {
    let length = node.path.len();
    if room <= length && (room > 0 || !out.is_null()) {
        return Err(libc::ERANGE);
    }
    // SAFETY: either block has room for the path and a zero.
    unsafe {
        let out =
            if out.is_null() { checked(libc::malloc(room.max(length + 1)))?.cast() } else { out };
        out.copy_from_nonoverlapping(node.path.as_ptr().cast(), length);
        out.add(length).write(0);
        Ok(out)
    }
}

/// `readlink`. None of our files is a link, but those in `/proc` can lead to one's stand-in.
///
/// # Safety
/// The arguments must be those of `readlinkat`, which `next` calls with a path.
unsafe fn read_link(
    (directory, path): (c_int, Text),
    (out, room): (*mut u8, usize),
    next: impl Fn(Text) -> isize,
) -> isize {
    // SAFETY: the caller's promise. A call that succeeds has stored as many bytes as it says.
    unsafe {
        let length =
            dispatch(directory, path, next, |entry| entry.existing().and(Err(libc::EINVAL)));
        if length <= 0 || !array(out, length as usize).ends_with(b" (deleted)") {
            return length;
        }
        let status = kernel_status(directory, CStr::from_ptr(path).to_bytes());
        let Some(stamp) = status.as_ref().and_then(Stamp::in_status) else { return length };
        answer(|| {
            let path = stamp.node()?.path;
            out.copy_from_nonoverlapping(path.as_ptr(), path.len().min(room));
            Ok(path.len().min(room) as isize)
        })
    }
}

const CREATE: c_int = libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC;

path_hooks! {
    open | open64 | __open | __open64: (path: Text, flags: c_int, mode: Word) -> c_int =
        [AT_FDCWD, path] |entry| open_entry(entry, flags);
    __open_2 | __open64_2: (path: Text, flags: c_int) -> c_int =
        [AT_FDCWD, path] |entry| open_entry(entry, flags);
    openat | openat64: (directory: c_int, path: Text, flags: c_int, mode: Word) -> c_int =
        [directory, path] |entry| open_entry(entry, flags);
    __openat_2 | __openat64_2: (directory: c_int, path: Text, flags: c_int) -> c_int =
        [directory, path] |entry| open_entry(entry, flags);
    creat | creat64: (path: Text, mode: Word) -> c_int = [AT_FDCWD, path] |entry| open_entry(entry, CREATE);
    fopen | fopen64 | _IO_fopen | setmntent | __setmntent: (path: Text, mode: Text) -> *mut FILE =
        [AT_FDCWD, path] |entry| open_stream(entry, mode, |fd, _| checked(libc::fdopen(fd, mode)));

    __realpath_chk: (path: Text, out: *mut c_char, room: usize) -> *mut c_char =
        [AT_FDCWD, path] |entry| copy_path(&entry.existing()?, out, room);
    canonicalize_file_name: (path: Text) -> *mut c_char =
        [AT_FDCWD, path] |entry| copy_path(&entry.existing()?, std::ptr::null_mut(), 0);
    name_to_handle_at: (directory: c_int, path: Text, out: Word, mount: Word, flags: c_int) -> c_int =
        [directory, path] |entry| entry.existing().and(Err(libc::EOPNOTSUPP));
}

versioned_hooks! {
    realpath: (path: Text, out: *mut c_char) -> *mut c_char = |next| {
        let ours = |entry: Entry| copy_path(&entry.existing()?, out, PATH_MAX);
        dispatch(AT_FDCWD, path, |path| next(path, out), ours)
    };
}

hooks! {
    freopen | freopen64: (path: Text, mode: Text, stream: *mut FILE) -> *mut FILE =
        |next| reopen(path, mode, |path| next(path, mode, stream));

    readlink: (path: Text, out: *mut u8, room: usize) -> isize =
        |next| read_link((AT_FDCWD, path), (out, room), |path| next(path, out, room));
    __readlink_chk: (path: Text, out: *mut u8, room: usize, size: Word) -> isize =
        |next| read_link((AT_FDCWD, path), (out, room), |path| next(path, out, room, size));
    readlinkat: (directory: c_int, path: Text, out: *mut u8, room: usize) -> isize =
        |next| read_link((directory, path), (out, room), |path| next(directory, path, out, room));
    __readlinkat_chk: (directory: c_int, path: Text, out: *mut u8, room: usize, size: Word) -> isize =
        |next| read_link((directory, path), (out, room), |path| next(directory, path, out, room, size));

    // sysfs takes a watch and reports no change of a value. Its real directory does the same.
    inotify_add_watch: (fd: c_int, path: Text, mask: u32) -> c_int = |next| {
        let watch = |path| next(fd, path, mask);
        let quiet = Mount::Class.c_path().as_ptr();
        dispatch(AT_FDCWD, path, watch, |entry| entry.existing().and_then(|_| checked(watch(quiet))))
    };
}
