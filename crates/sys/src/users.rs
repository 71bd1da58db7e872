//! User ids.

use std::ffi::CString;

use rustix::process::{geteuid, getuid};
use rustix::thread::{CapabilitySet, capabilities};

/// The id of the user with this name.
pub fn by_name(name: &str) -> Option<u32> {
    let (name, mut strings) = (CString::new(name).ok()?, vec![0; 16 << 10]);
    // SAFETY: the buffers have the sizes that are given, and zeros are a valid entry.
    unsafe {
        let (mut entry, mut found) = (std::mem::zeroed(), std::ptr::null_mut());
        libc::getpwnam_r(
            name.as_ptr(),
            &mut entry,
            strings.as_mut_ptr(),
            strings.len(),
            &mut found,
        );
        (!found.is_null()).then_some(entry.pw_uid)
    }
}

/// Whether this process could become another user.
pub fn may_change() -> bool {
    geteuid() != getuid()
        || capabilities(None).is_ok_and(|sets| sets.permitted.contains(CapabilitySet::SETUID))
}
