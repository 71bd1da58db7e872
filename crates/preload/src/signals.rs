//! Keeps the guard on registered memory in place when the program handles or blocks faults.

use std::ffi::c_int;

use anyverbs_sys::faults;
use libc::{sighandler_t, sigset_t};

use crate::files::next;

// glibc's other names for the two functions below, which are not intercepted.
unsafe extern "C" {
    fn ssignal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { faults::sigaction(signal, new, old) }
}

/// # Safety
/// That of `signal`.
unsafe fn replace(signal: c_int, handler: sighandler_t, flags: c_int) -> sighandler_t {
    // SAFETY: zeros are an empty action, and the handler is the caller's to choose.
    unsafe {
        let mut action =
            libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..std::mem::zeroed() };
        faults::sigaction(signal, &raw const action, &raw mut action);
        action.sa_sigaction
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the contract is the same.
    unsafe {
        if faults::is_guarded(signal) {
            replace(signal, handler, libc::SA_RESTART)
        } else {
            ssignal(signal, handler)
        }
    }
}

/// What `signal` is in a program that is compiled as strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    let once = libc::SA_RESETHAND | libc::SA_NODEFER;
    // SAFETY: the contract is the same.
    unsafe {
        if faults::is_guarded(signal) {
            replace(signal, handler, once)
        } else {
            sysv_signal(signal, handler)
        }
    }
}

macro_rules! mask_hooks {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(how: c_int, new: Option<&sigset_t>, old: *mut sigset_t) -> c_int {
            let new = new.map(|&set| if how == libc::SIG_UNBLOCK { set } else { faults::blockable(set) });
            // SAFETY: the contract is the same.
            unsafe {
                next!($name: unsafe extern "C" fn(c_int, Option<&sigset_t>, *mut sigset_t) -> c_int)
                    .map_or(libc::ENOSYS, |next| next(how, new.as_ref(), old))
            }
        }
    )*};
}

mask_hooks!(sigprocmask, pthread_sigmask);
