//! Verbs that a program looks up by name, which a preloaded library does not otherwise replace.
//!
//! `dlopen` is left alone and loads the installed libibverbs. What is then found in it is swapped
//! for ours. Every other lookup is jumped to, since its answer depends on who asks.

mod original;

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;

use anyverbs_sys::jump_to_choice_of;
use libc::{RTLD_DEFAULT, RTLD_NEXT};

/// `dlvsym`, and `dlsym`, which ignores the version.
type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;

fn plain_lookup() -> Lookup {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    original::lookup(&FOUND, c"dlsym")
}

fn versioned_lookup() -> Lookup {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    original::lookup(&FOUND, c"dlvsym")
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(_: *mut c_void, _: *const c_char) -> *mut c_void {
    jump_to_choice_of!(choose_plain)
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlvsym(_: *mut c_void, _: *const c_char, _: *const c_char) -> *mut c_void {
    jump_to_choice_of!(choose_versioned)
}

unsafe extern "C" fn choose_plain(handle: *mut c_void, name: *const c_char) -> Lookup {
    // SAFETY: the name is a C string.
    let swap = is_library(handle) && unsafe { our_verb(name) }.is_some();
    if swap { swapping::<false> } else { plain_lookup() }
}

/// Our verbs have no version, so a search of the whole program for one would pass them by.
unsafe extern "C" fn choose_versioned(_: *mut c_void, name: *const c_char) -> Lookup {
    // SAFETY: the name is a C string.
    if unsafe { our_verb(name) }.is_some() { swapping::<true> } else { versioned_lookup() }
}

fn is_library(handle: *mut c_void) -> bool {
    handle != RTLD_DEFAULT && handle != RTLD_NEXT
}

/// A library of the program's own that has a verb's name, such as a mock, keeps its function.
unsafe extern "C" fn swapping<const VERSIONED: bool>(
    handle: *mut c_void,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    // SAFETY: the arguments are those of the lookup that is made.
    unsafe {
        let ours = our_verb(name).unwrap_or_default();
        if !is_library(handle) {
            return ours;
        }
        // It comes last, so that `dlerror` speaks of it.
        let found =
            if VERSIONED { versioned_lookup() } else { plain_lookup() }(handle, name, version);
        let is_stock = |path: &CStr| {
            let mut parts = path.to_bytes().rsplit(|&byte| byte == b'/');
            parts.next().is_some_and(|file| file.starts_with(b"libibverbs"))
        };
        if file_of(found).is_some_and(is_stock) { ours } else { found }
    }
}

/// This library's function of that name, if it is a verb.
///
/// # Safety
/// `name` must be a C string.
unsafe fn our_verb(name: *const c_char) -> Option<*mut c_void> {
    // SAFETY: the caller's promise. The handle is of a library that is never unloaded.
    unsafe {
        if !original::starts_with(name, b"ibv_") && !original::starts_with(name, b"_ibv_") {
            return None;
        }
        let path = file_of(our_verb as *const c_void)?;
        let this = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let found =
            if this.is_null() { this } else { plain_lookup()(this, name, std::ptr::null()) };
        (!found.is_null()).then_some(found)
    }
}

/// The path of the library that an address lies in.
///
/// # Safety
/// That library must stay loaded while the path is in use.
unsafe fn file_of<'a>(address: *const c_void) -> Option<&'a CStr> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: a call that succeeds has filled `info`.
    unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    }
}

/// AddressSanitizer refuses to run behind a preloaded library, in case that replaces `malloc`.
/// Ours does not. A program's own function of this name, and `ASAN_OPTIONS`, count for more.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
