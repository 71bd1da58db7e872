//! Calls on a descriptor, which may be a connection manager's channel.

use std::ffi::c_int;

use super::{missing, next};
use crate::boundary::array;
use crate::ucma;

// glibc's other names, which need no lookup and so are safe in a signal handler. Both are points
// at which a thread can be cancelled.
unsafe extern "C-unwind" {
    fn __write(fd: c_int, bytes: *const u8, length: usize) -> isize;
    fn __close(fd: c_int) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(fd: c_int, bytes: *const u8, length: usize) -> isize {
    // SAFETY: the contract is the same.
    unsafe {
        if ucma::is_channel(fd) {
            ucma::write(fd, array(bytes, length))
        } else {
            __write(fd, bytes, length)
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    if ucma::is_channel(fd) {
        ucma::release(fd);
    }
    // SAFETY: the contract is the same.
    unsafe { __close(fd) }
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
                if status == 0 && ucma::is_channel(fd) {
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
