//! Descriptors that emulate a kernel file, and whose calls this library carries out.
//!
//! Each is backed by a Unix socket, whose [`Label`] identifies it. A set of candidate fds spares all other
//! descriptors the system call that reads the label. The hooks that duplicate, receive or close a
//! descriptor keep that set up to date, and release a file with its last descriptor.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyverbs_device::logging;
use anyverbs_sys::fd_set::FdSet;
use anyverbs_sys::fork::{Generation, is_vfork_child};
use anyverbs_sys::label::Label;
use rustix::io::FdFlags;

use crate::boundary::{Result, os};
use crate::loader::{missing, next};
use crate::locks::ProcessMutex;
use crate::rds;

/// The fds that may be emulated. A stale one is removed when it is next used.
static CANDIDATES: FdSet = FdSet::new();
/// If set, every fd is treated as a candidate.
static CHECKS_ALL: AtomicBool = AtomicBool::new(false);
/// The files that this process has opened, by id. Sockets work in any process, and are not here.
static FILES: ProcessMutex<BTreeMap<u64, OpenFile>> = ProcessMutex::new();

struct OpenFile {
    /// `None` while its last descriptor is being closed.
    file: Option<Arc<dyn Any + Send + Sync>>,
    /// The file's descriptors in this process.
    fds: Vec<c_int>,
    /// The descriptors that have been sent with `SCM_RIGHTS`, less those that have been received.
    in_flight: i64,
}

/// The kind of file that a descriptor emulates. The value is the letter in its label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum FdKind {
    CmChannel = b'c',
    MadFile = b'm',
    /// A completion channel, or a context's `async_fd`.
    Events = anyverbs_sys::event_socket::LABEL,
    Netlink = b'n',
    Rds = anyverbs_rds::internal::LABEL,
}

impl FdKind {
    const ALL: &[Self] = &[Self::CmChannel, Self::MadFile, Self::Events, Self::Netlink, Self::Rds];

    /// The kind's name in the log, and the errno for a process that uses such a file without having opened
    /// it.
    fn foreign_use_error(self) -> (&'static str, c_int) {
        match self {
            Self::CmChannel => ("rdma_cm event channel", libc::EACCES),
            Self::MadFile => ("umad file", libc::EACCES),
            Self::Events => ("completion channel or async_fd", libc::EIO),
            Self::Netlink | Self::Rds => ("socket", libc::EBADF),
        }
    }
}

/// A descriptor that is known to be emulated. It has nothing to drop, so that a thread can be cancelled
/// while it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub fd: c_int,
    pub kind: FdKind,
    /// The same for all descriptors of one file.
    pub id: u64,
}

impl OpenFile {
    /// Forgets the descriptors that have been closed, and says whether the file is still open.
    fn prune_closed(&mut self, id: u64) -> bool {
        self.fds.retain(|&fd| Descriptor::identify(fd).is_some_and(|it| it.id == id));
        !self.fds.is_empty() || self.in_flight > 0
    }
}

/// Releases the files that `filter` selects and that have no descriptor left.
fn release_closed(filter: impl Fn(&OpenFile) -> bool) {
    let mut files = FILES.lock();
    let closed: Vec<u64> = files
        .iter_mut()
        .filter_map(|(&id, file)| (filter(file) && !file.prune_closed(id)).then_some(id))
        .collect();
    let released: Vec<_> = closed.iter().map(|id| files.remove(id)).collect();
    // Releasing a file closes descriptors, and the hook for that may take the lock.
    drop(files);
    drop(released);
}

/// Whether this process has ever had an emulated descriptor.
#[inline]
pub fn is_in_use() -> bool {
    CANDIDATES.was_used() || CHECKS_ALL.load(Relaxed)
}

/// False if this process has never had an RDS socket.
#[inline]
pub fn may_have_rds() -> bool {
    CHECKS_ALL.load(Relaxed)
}

/// The program has closed these descriptors, of which any may have been emulated.
pub fn on_range_closed(fds: std::ops::RangeInclusive<c_int>) {
    if is_in_use() && !is_vfork_child() {
        release_closed(|file| file.fds.iter().any(|fd| fds.contains(fd)));
        rds::on_range_closed();
    }
}

impl Descriptor {
    /// `None` if `fd` is not emulated. That case takes no lock, and leaves `errno` alone.
    #[inline]
    pub fn of(fd: c_int) -> Option<Self> {
        if CANDIDATES.contains(fd) || CHECKS_ALL.load(Relaxed) { Self::check(fd) } else { None }
    }

    fn check(fd: c_int) -> Option<Self> {
        let found = Self::identify(fd);
        if found.is_none() && CANDIDATES.contains(fd) && !is_vfork_child() {
            CANDIDATES.remove(fd);
            // Another thread may have just opened an emulated file with the same fd.
            Self::identify(fd).inspect(|it| it.add_candidate());
        }
        found
    }

    fn identify(fd: c_int) -> Option<Self> {
        // SAFETY: the descriptor is only looked at, and a closed one gives an error.
        let Label { kind, id } =
            Label::of((fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?)?;
        FdKind::ALL.iter().find(|&&it| it as u8 == kind).map(|&kind| Self { fd, kind, id })
    }

    /// Makes the hooks check this fd.
    fn add_candidate(self) {
        // This starts fork detection, without which a forked child would be taken for a `vfork` child.
        Generation::current();
        // An RDS datagram would be silently lost on a duplicate that a raw system call has made.
        if !CANDIDATES.insert(self.fd) || self.kind == FdKind::Rds {
            CHECKS_ALL.store(true, Relaxed);
        }
    }

    /// Hands a socket to the program, as the descriptor of `file` that `open` gives with these flags.
    pub fn open(
        kind: FdKind,
        file: Arc<impl Any + Send + Sync>,
        fd: OwnedFd,
        flags: c_int,
    ) -> Result<Self> {
        let Label { id, .. } = match Label::of(fd.as_fd()) {
            Some(label) => label,
            None => Label::attach(fd.as_fd(), kind as u8)?,
        };
        let on_exec =
            if flags & libc::O_CLOEXEC != 0 { FdFlags::CLOEXEC } else { FdFlags::empty() };
        rustix::io::fcntl_setfd(&fd, on_exec)
            .and_then(|()| rustix::io::ioctl_fionbio(&fd, flags & libc::O_NONBLOCK != 0))
            .map_err(std::io::Error::from)?;
        let opened = Self { fd: fd.into_raw_fd(), kind, id };
        // A raw system call may have closed the file that had this number.
        release_closed(|file| file.fds.contains(&opened.fd));
        FILES.lock().insert(id, OpenFile { file: Some(file), fds: vec![opened.fd], in_flight: 0 });
        opened.add_candidate();
        Ok(opened)
    }

    /// Starts tracking a new descriptor of this process, if it is emulated.
    pub fn track(fd: c_int) -> Option<Self> {
        let new = Self::identify(fd)?;
        new.add_candidate();
        new.update(|file| {
            if !file.fds.contains(&fd) {
                file.fds.push(fd);
            }
        });
        Some(new)
    }

    /// `change` is 1 when a descriptor has been sent with `SCM_RIGHTS`, and -1 when one has been received.
    pub fn count_in_flight(self, change: i64) {
        self.update(|file| file.in_flight += change);
    }

    /// Does nothing in a child of `vfork`, which shares this memory but has its own descriptors.
    fn update(self, change: impl FnOnce(&mut OpenFile)) {
        if !is_vfork_child() {
            FILES.lock().get_mut(&self.id).map(change);
        }
    }

    /// Releases the file if the program is about to close its last descriptor. That takes time, in which
    /// other threads run. They would not have on Linux, so they must still find the descriptor open, and
    /// wait on it.
    pub fn before_close(self) {
        let mut files = FILES.lock();
        if let Some(open) = files.get_mut(&self.id).filter(|_| !is_vfork_child())
            && open.prune_closed(self.id)
            && open.fds == [self.fd]
            && open.in_flight <= 0
        {
            open.fds.clear();
            let released = open.file.take();
            drop(files);
            drop(released);
        }
    }

    /// The program has closed the descriptor. If it was the file's last, the file is released on return.
    pub fn on_closed(self) {
        if is_vfork_child() {
            return;
        }
        if self.kind == FdKind::Rds {
            return rds::on_closed(self.id);
        }
        let mut files = FILES.lock();
        if files.get_mut(&self.id).is_some_and(|file| !file.prune_closed(self.id)) {
            let released = files.remove(&self.id);
            drop(files);
            drop(released);
        }
    }

    /// Whether the fd still refers to the same file.
    pub fn is_open(self) -> bool {
        Self::identify(self.fd) == Some(self)
    }

    /// Closes the descriptor, unless the program already has: the fd may be another file's by then.
    pub fn close(self) {
        if self.is_open() {
            // SAFETY: the descriptor is ours.
            unsafe { libc::close(self.fd) };
        }
    }

    /// Whether this process has opened the file, and not released it.
    pub fn is_opened_here(self) -> bool {
        FILES.lock().contains_key(&self.id)
    }

    /// An open fd of the file: this descriptor's if possible, or else a duplicate.
    pub(super) fn open_fd(self) -> Option<c_int> {
        let files = FILES.lock();
        let fds = &files.get(&self.id).filter(|open| open.file.is_some())?.fds;
        Some(fds.first().filter(|_| !fds.contains(&self.fd)).map_or(self.fd, |&other| other))
    }

    /// The emulated file, which only the process that has opened it can use.
    pub fn file<T: Any + Send + Sync>(self) -> Result<Arc<T>> {
        let file = FILES.lock().get(&self.id).map(|open| open.file.clone());
        match file {
            Some(Some(file)) => file.downcast().map_err(|_| os(libc::EINVAL)),
            None if self.is_open() => {
                let (what, errno) = self.kind.foreign_use_error();
                logging::warn(format_args!(
                    "this {what} came by fork, exec or SCM_RIGHTS, and works only in the process that opened it; open a new one"
                ));
                Err(os(errno))
            }
            _ => Err(os(libc::EBADF)),
        }
    }

    /// Waits for the backing socket to be readable, in a `recv` that consumes nothing.
    pub fn peek(self) -> isize {
        // SAFETY: the buffer has the length that is given.
        unsafe {
            next!(recv: unsafe extern "C-unwind" fn(c_int, *mut u8, usize, c_int) -> isize)
                .map_or_else(|| missing(-1), |recv| recv(self.fd, &mut 0, 1, libc::MSG_PEEK))
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the caller of the hook keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}
