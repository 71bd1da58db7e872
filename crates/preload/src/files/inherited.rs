//! Emulated descriptors that come from another process: across `exec`, or with `SCM_RIGHTS`.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use rustix::event::{FdSetElement, PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::process::{Resource, getrlimit};

use super::{Descriptor, descriptor_hooks, emulated};

/// Most processes have no higher descriptor, and one `poll` tells which of these are open.
const LOW_FDS: usize = 1024;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

/// Looks at every descriptor once, before the program can confine itself with seccomp.
extern "C" fn on_load() {
    anyverbs_sys::private::use_high_numbers();
    let track = |fd| _ = Descriptor::track(fd);
    if may_have_high_fds() || for_each_low_fd(track).is_err() {
        // Without /proc, only the low fds can be found.
        let _ = for_each_proc_fd(track).or_else(|_| for_each_low_fd(track));
    }
}

fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// `select` ignores an fd beyond the process's table, and refuses a closed one within it.
fn may_have_high_fds() -> bool {
    let (first, no_wait) = (LOW_FDS as c_int, Timespec::default());
    let mut set = [FdSetElement::default(); LOW_FDS / 64 + 1];
    rustix::event::fd_set_insert(&mut set, first);
    // SAFETY: the descriptor is only looked at, and a closed one gives an error.
    limit() > LOW_FDS as u64
        && unsafe {
            rustix::event::select(first + 1, None, None, Some(&mut set), Some(&no_wait)).is_err()
                || rustix::io::fcntl_getfd(BorrowedFd::borrow_raw(first)).is_ok()
        }
}

fn for_each_low_fd(visit: impl Fn(c_int)) -> rustix::io::Result<()> {
    let mut polled: [PollFd<'_>; LOW_FDS] = std::array::from_fn(|fd| {
        // SAFETY: the descriptor is only looked at, and a closed one is reported as that.
        PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd as c_int) }, PollFlags::empty())
    });
    rustix::event::poll(&mut polled, Some(&Timespec::default()))?;
    let open = (0..).zip(&polled).filter(|(_, it)| !it.revents().contains(PollFlags::NVAL));
    open.for_each(|(fd, _)| visit(fd));
    Ok(())
}

fn for_each_proc_fd(visit: impl Fn(c_int)) -> rustix::io::Result<()> {
    let limit = limit();
    let directory =
        rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(&directory, &mut buffer);
    while let Some(entry) = entries.next() {
        let number = entry?.file_name().to_str().ok().and_then(|name| name.parse::<u32>().ok());
        // valgrind keeps its own descriptors above the limit, and complains when they are touched.
        if let Some(fd) = number.filter(|&fd| u64::from(fd) < limit) {
            visit(fd as c_int);
        }
    }
    Ok(())
}

/// Passes each descriptor among a message's control messages to `visit`.
///
/// # Safety
/// The kernel must have just read or filled the message.
unsafe fn for_each_passed_fd(message: *const libc::msghdr, visit: impl Fn(c_int)) {
    const HEADER: usize = size_of::<libc::cmsghdr>();
    // SAFETY: the caller's promise. No more is read than the lengths cover.
    unsafe {
        let control = (*message).msg_control.cast::<u8>();
        let (end, mut at) = (if control.is_null() { 0 } else { (*message).msg_controllen }, 0);
        while at + HEADER <= end {
            let header = control.add(at).cast::<libc::cmsghdr>().read_unaligned();
            let length = header.cmsg_len.clamp(HEADER, end - at);
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let fds = control.add(at + HEADER).cast::<c_int>();
                let count = (length - HEADER) / size_of::<c_int>();
                (0..count).for_each(|index| visit(fds.add(index).read_unaligned()));
            }
            at += length.next_multiple_of(size_of::<usize>());
        }
    }
}

/// Counts the descriptors in a sent message: a file stays open while one of them is in flight.
///
/// # Safety
/// The kernel must have just sent the message.
pub unsafe fn on_sent(message: *const libc::msghdr) {
    if emulated::is_in_use() {
        // SAFETY: the caller's promise.
        unsafe {
            for_each_passed_fd(message, |fd| _ = Descriptor::of(fd).map(|it| it.count_in_flight(1)))
        };
    }
}

/// # Safety
/// The kernel must have just filled the message.
pub unsafe fn on_received(message: *const libc::msghdr) {
    // SAFETY: the caller's promise.
    unsafe {
        for_each_passed_fd(message, |fd| _ = Descriptor::track(fd).map(|it| it.count_in_flight(-1)))
    };
}

descriptor_hooks! {
    fn pidfd_getfd(process: c_int, fd: c_int, flags: c_uint) -> c_int = None, then |copy| _ = Descriptor::track(copy);
}
