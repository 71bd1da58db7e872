//! The boundary to C: errors become errno, and no panic crosses it.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyverbs_device::{Error, logging};
use anyverbs_sys::checkers::RaceSuppression;

pub type Result<T> = std::result::Result<T, Error>;

#[inline(always)]
pub fn errno() -> c_int {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(errno: c_int) {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *libc::__errno_location() = errno };
}

/// What a hook returns when it refuses a call.
pub fn fail<T: From<i8>>(errno: c_int) -> T {
    set_errno(errno);
    T::from(-1)
}

/// Runs the library's bookkeeping inside a hook, without changing the program's errno.
pub fn preserve_errno<T>(work: impl FnOnce() -> T) -> T {
    let before = errno();
    let _hidden = RaceSuppression::begin();
    let result = work();
    set_errno(before);
    result
}

/// An error that carries only an errno.
pub fn os(errno: c_int) -> Error {
    std::io::Error::from_raw_os_error(errno).into()
}

/// Refuses a mask with bits that we do not know.
pub fn check_mask<T: Into<u64>>(mask: T, known: T, what: &'static str) -> Result<()> {
    if mask.into() & !known.into() == 0 { Ok(()) } else { Err(Error::Unsupported(what)) }
}

/// Reads a member of the program's structure if it `is_set`; otherwise it may be uninitialised. The read is
/// volatile, or the compiler could test the member before its mask, which a memory checker reports.
#[inline(always)]
pub fn read_if_set<T: Copy>(is_set: bool, member: &T) -> Option<T> {
    // SAFETY: it is a reference.
    is_set.then(|| unsafe { std::ptr::read_volatile(member) })
}

/// Returns an error's errno. The error is also logged under `--explain`, or if only the user can fix it.
#[cold]
pub fn report_error(call: impl FnOnce() -> Option<String>, error: Error) -> c_int {
    // ENODATA answers a program that goes through a table, such as the GIDs, at each empty entry.
    if error.errno() != libc::ENODATA {
        logging::refused(call, &error);
    }
    error.errno()
}

/// The name of the function that encloses the closure with this type name, for the log. `None` for a libc
/// hook: that is not a verb, so its errors are not explained.
#[cold]
fn enclosing_call(closure: &str) -> Option<String> {
    let mut path = closure.split("::").skip(1);
    let call = match path.next()? {
        "verbs" => path
            .nth(1)?
            .trim_start_matches('_')
            .trim_start_matches("ibv_")
            .trim_end_matches("_iova2"),
        "ucma" => "a call of librdmacm",
        "umad" => "a call of libibumad",
        _ => return None,
    };
    Some(call.into())
}

/// [`attempt`], with the log's name for the call from `call`. It tells no race detector of the call.
#[inline(always)]
pub fn attempt_unannotated<T>(
    call: impl FnOnce() -> Option<String>,
    verb: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, c_int> {
    // SAFETY: the location is this thread's and always valid, and a `Cell` lets libc change it too.
    let errno = unsafe { &*libc::__errno_location().cast::<Cell<c_int>>() };
    let before = errno.get();
    // The error becomes a number inside, or every call would copy a large `Result` out.
    let outcome = catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || verb().map_err(|error| report_error(call, error)),
    ));
    match outcome {
        Ok(Ok(value)) => {
            errno.set(before);
            Ok(value)
        }
        failed => {
            anyverbs_wire::cold_path();
            failed.unwrap_or(Err(libc::EIO)).inspect_err(|&it| errno.set(it))
        }
    }
}

#[inline(always)]
fn attempt_as<T>(
    call: impl FnOnce() -> Option<String>,
    verb: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, c_int> {
    let _hidden = RaceSuppression::begin_call();
    attempt_unannotated(call, verb)
}

/// Runs a verb. A failure's errno is both set and returned. A success leaves errno as it was, since
/// librdmacm cleans up with verbs before it returns an error.
#[inline(always)]
pub fn attempt<T, F: FnOnce() -> Result<T>>(verb: F) -> std::result::Result<T, c_int> {
    attempt_as(|| enclosing_call(std::any::type_name::<F>()), verb)
}

/// [`attempt`], but the log names the call that encloses the closure `F`.
pub fn attempt_for<F, T>(verb: impl FnOnce() -> Result<T>) -> std::result::Result<T, c_int> {
    attempt_as(|| enclosing_call(std::any::type_name::<F>()), verb)
}

/// For verbs that return 0 or an errno.
#[inline(always)]
pub fn status(verb: impl FnOnce() -> Result<()>) -> c_int {
    attempt(verb).err().unwrap_or(0)
}

/// [`status`], but the log has the text from `call`, which can name more than the verb.
#[inline(always)]
pub fn status_of(call: impl FnOnce() -> String, verb: impl FnOnce() -> Result<()>) -> c_int {
    attempt_as(|| Some(call()), verb).err().unwrap_or(0)
}

/// For verbs that return 0 or -1.
pub fn or_minus_one(verb: impl FnOnce() -> Result<()>) -> c_int {
    attempt(verb).map_or(-1, |()| 0)
}

/// For verbs that return an object or null.
pub fn or_null<T: Default>(verb: impl FnOnce() -> Result<T>) -> T {
    attempt(verb).unwrap_or_default()
}

/// A C array as a slice.
///
/// # Safety
/// Unless `count` is 0, `items` must point to that many, which outlive the slice.
#[inline(always)]
pub unsafe fn array<'a, T>(items: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(items, count) } }
}

/// A structure from the start of `bytes`. An older library's is shorter, and the rest is zeros.
pub fn read_sized<T: Copy + Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    // SAFETY: only structures of plain numbers are read, and no more than their size.
    unsafe {
        (&raw mut value)
            .cast::<u8>()
            .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(size_of::<T>()))
    };
    value
}

/// Fills the caller's structure of `size` bytes, which may be of an older or a newer release.
///
/// # Safety
/// `out` must be valid for `size` bytes.
pub unsafe fn write_sized<T: Copy>(out: *mut T, size: usize, value: &T) {
    // SAFETY: the caller's promise.
    unsafe {
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>()
            .copy_from_nonoverlapping(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
}

/// Text as a C array, padded with zeros.
pub const fn c_text<const N: usize>(text: &str) -> [u8; N] {
    let mut array = [0; N];
    array.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    array
}
