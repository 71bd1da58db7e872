//! Calls on a descriptor, which may be a connection manager's channel, a file of MAD agents or an
//! RDS socket.

use std::ffi::{c_int, c_ulong};

use super::{missing, next};
use crate::boundary::array;
use crate::{rds, ucma, umad};

// glibc's other names, which need no lookup and so are safe in a signal handler. All are points
// at which a thread can be cancelled.
unsafe extern "C-unwind" {
    fn __read(fd: c_int, bytes: *mut u8, length: usize) -> isize;
    fn __write(fd: c_int, bytes: *const u8, length: usize) -> isize;
    fn __close(fd: c_int) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(fd: c_int, bytes: *const u8, length: usize) -> isize {
    // SAFETY: the contract is the same.
    unsafe {
        if ucma::CHANNELS.has(fd) {
            ucma::write(fd, array(bytes, length))
        } else if umad::FILES.has(fd) {
            umad::write(fd, array(bytes, length))
        } else if let Some(socket) = rds::Socket::of(fd) {
            socket.write()
        } else {
            __write(fd, bytes, length)
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn read(fd: c_int, bytes: *mut u8, length: usize) -> isize {
    // SAFETY: the contract is the same.
    unsafe {
        if umad::FILES.has(fd) && !bytes.is_null() {
            umad::read(fd, std::slice::from_raw_parts_mut(bytes, length))
        } else if let Some(socket) = rds::Socket::of(fd) {
            socket.read(bytes, length)
        } else {
            __read(fd, bytes, length)
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __read_chk(
    fd: c_int,
    bytes: *mut u8,
    length: usize,
    room: usize,
) -> isize {
    unsafe extern "C" {
        safe fn __chk_fail() -> !;
    }
    if length > room {
        __chk_fail();
    }
    // SAFETY: the contract is the same.
    unsafe { read(fd, bytes, length) }
}

/// The argument travels in the same register whether or not the function is variadic.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut u8) -> c_int {
    // SAFETY: the contract is the same, and the system call is all that libc's function makes.
    unsafe {
        let ours = umad::FILES.has(fd).then(|| umad::ioctl(fd, request as u32, argument)).flatten();
        let ours = ours.or_else(|| rds::ioctl(fd, request, argument));
        ours.unwrap_or_else(|| libc::syscall(libc::SYS_ioctl, fd, request, argument) as c_int)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    ucma::CHANNELS.release(fd);
    umad::FILES.release(fd);
    let socket = rds::Socket::of(fd);
    // SAFETY: the contract is the same.
    let status = unsafe { __close(fd) };
    ucma::CHANNELS.forget(fd);
    umad::FILES.forget(fd);
    socket.into_iter().for_each(rds::Socket::on_closed);
    status
}

/// librdmacm accepts only a character device, and on a machine with a real one only its number.
fn disguise(stat: &mut libc::stat) {
    stat.st_mode = libc::S_IFCHR | 0o666;
    stat.st_rdev = rustix::fs::stat(ucma::PATH).map_or(0, |real| real.st_rdev);
}

macro_rules! fstat_hooks {
    ($($name:ident($($version:ident)?);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($version: c_int,)? fd: c_int, out: *mut libc::stat) -> c_int {
            // SAFETY: the contract is the same, and a call that succeeds has filled `out`.
            unsafe {
                let Some(next) = next!($name: unsafe extern "C" fn($($version: c_int,)? c_int, *mut libc::stat) -> c_int) else {
                    return missing(-1);
                };
                let status = next($($version,)? fd, out);
                if status == 0 && (ucma::CHANNELS.has(fd) || umad::FILES.has(fd)) {
                    disguise(&mut *out);
                }
                status
            }
        }
    )*};
}

fstat_hooks! {
    fstat();
    fstat64();
    __fxstat(version);
    __fxstat64(version);
}
