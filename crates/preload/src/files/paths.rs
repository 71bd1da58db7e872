//! Calls that take a path, which may be one of the device's.

use std::ffi::{CStr, c_char, c_int};

use super::{missing, next, sysfs};
use crate::{ucma, umad};

/// Every other argument is an integer or a pointer. Those travel in registers of one size, also to
/// a variadic function, and are passed on as they came.
type Word = usize;

/// Declares hooks by the arguments before and after the path. `open` names the flags of a call
/// that makes a descriptor.
macro_rules! hooks {
    ($failure:expr => $result:ty: $($($name:ident)+: $arguments:tt;)*) => {
        $($(hooks!(@one $name $arguments $failure, $result);)+)*
    };
    (@one $name:ident ($($before:ident,)* [path] $(, $after:ident)* $(; open $flags:ident)?) $failure:expr, $result:ty) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($before: Word,)* path: *const c_char $(, $after: Word)*) -> $result {
            // SAFETY: the contract is the same, and so a path that is not null is a C string.
            unsafe {
                let Some(next) = next!($name: unsafe extern "C-unwind" fn($($before: Word,)* *const c_char $(, $after: Word)*) -> $result) else {
                    return missing($failure);
                };
                let Some(given) = (!path.is_null()).then(|| CStr::from_ptr(path)).filter(|path| sysfs::is_ours(path)) else {
                    return next($($before,)* path $(, $after)*);
                };
                $(if given == ucma::PATH {
                    return ucma::open($flags as c_int);
                } else if let Some(fd) = umad::open(given, $flags as c_int) {
                    return fd;
                })?
                sysfs::with_stand_in(given, |path| next($($before,)* path $(, $after)*))
            }
        }
    };
}

hooks! { -1 => c_int:
    open open64: ([path], flags, mode; open flags);
    __open_2 __open64_2: ([path], flags; open flags);
    openat openat64: (folder, [path], flags, mode; open flags);
    __openat_2 __openat64_2: (folder, [path], flags; open flags);
    chdir: ([path]);
    stat stat64 lstat lstat64 access euidaccess: ([path], second);
    __xstat __xstat64 __lxstat __lxstat64: (version, [path], out);
    fstatat fstatat64 faccessat: (folder, [path], third, flags);
    statx: (folder, [path], flags, mask, out);
    scandir scandir64: ([path], out, filter, order);
}

hooks! { -1 => isize:
    readlink: ([path], out, room);
    getxattr lgetxattr: ([path], name, out, room);
}

hooks! { 0 => Word:
    opendir canonicalize_file_name: ([path]);
    fopen fopen64 realpath: ([path], second);
    __realpath_chk: ([path], out, room);
}
