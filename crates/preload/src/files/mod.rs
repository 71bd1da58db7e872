//! libc's file functions, for the files that a kernel with an RDMA device would have.
//!
//! A call about anyone else's file takes no lock, allocates nothing, and goes straight on to libc.

mod descriptors;
mod emulated;
mod paths;
mod ports;
mod sysfs;

pub(crate) use emulated::Emulated;

/// The next definition of a C function, as a pointer of the given type.
macro_rules! next {
    ($name:ident: $type:ty) => {{
        static FOUND: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        std::mem::transmute::<usize, Option<$type>>($crate::files::find(
            &FOUND,
            concat!(stringify!($name), "\0"),
        ))
    }};
}
pub(crate) use next;

#[inline]
pub(crate) fn find(found: &std::sync::atomic::AtomicUsize, name: &str) -> usize {
    use std::sync::atomic::Ordering::Relaxed;
    if found.load(Relaxed) == 0 {
        // SAFETY: the name ends in a zero.
        found.store(
            unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) }.expose_provenance(),
            Relaxed,
        );
    }
    found.load(Relaxed)
}

/// What a hook returns if libc lacks the function that it stands before.
pub(crate) fn missing<T>(failure: T) -> T {
    crate::boundary::set_errno(libc::ENOSYS);
    failure
}
