//! Descriptors that stand for a file of the kernel's, and whose calls we carry out.
//!
//! Each is a Unix socket with a [`Label`], which is what identifies it. A set of numbers spares all
//! other descriptors the system call that reads the label. The hooks that copy, receive or close a
//! descriptor keep that set up to date, and end a file with its last descriptor.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyverbs_device::voice;
use anyverbs_sys::fd_set::FdSet;
use anyverbs_sys::fork::{Generation, is_vfork_child};
use anyverbs_sys::label::Label;
use rustix::io::FdFlags;

use super::{missing, next};
use crate::boundary::{Result, os};
use crate::process::PerProcess;
use crate::rds;

/// The numbers that may be ours. One that no longer is leaves when it is next used.
static CANDIDATES: FdSet = FdSet::new();
/// Every number is a candidate.
static CHECKS_ALL: AtomicBool = AtomicBool::new(false);
/// The files that this process has opened, by id. Sockets work in any process, and are not here.
static FILES: PerProcess<BTreeMap<u64, OpenFile>> = PerProcess::new();

struct OpenFile {
    /// `None` while its last descriptor is being closed.
    file: Option<Arc<dyn Any + Send + Sync>>,
    /// Its descriptors in this process.
    fds: Vec<c_int>,
    /// How many more have been sent with `SCM_RIGHTS` than have come back.
    in_flight: i64,
}

/// What a descriptor stands for. The value is the letter in its label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    CmChannel = b'c',
    MadFile = b'm',
    /// A completion channel, or a context's `async_fd`.
    Events = anyverbs_sys::events::LABEL,
    Netlink = b'n',
    Rds = anyverbs_rds::internal::LABEL,
}

impl Kind {
    const ALL: &[Self] = &[Self::CmChannel, Self::MadFile, Self::Events, Self::Netlink, Self::Rds];

    /// What to call it, and the errno with which it refuses a process that has not opened it.
    fn foreign(self) -> (&'static str, c_int) {
        match self {
            Self::CmChannel => ("rdma_cm event channel", libc::EACCES),
            Self::MadFile => ("umad file", libc::EACCES),
            Self::Events => ("completion channel or async_fd", libc::EIO),
            Self::Netlink | Self::Rds => ("socket", libc::EBADF),
        }
    }
}

/// A descriptor that has turned out to be ours. It holds nothing, so that a thread can be
/// cancelled while it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub fd: c_int,
    pub kind: Kind,
    /// The same for all descriptors of one file.
    pub id: u64,
}

impl OpenFile {
    /// Forgets the descriptors that have been closed, and says whether the file is still open.
    fn recount(&mut self, id: u64) -> bool {
        self.fds.retain(|&fd| Descriptor::identify(fd).is_some_and(|it| it.id == id));
        !self.fds.is_empty() || self.in_flight > 0
    }
}

/// Ends those of the files that `suspect` picks which have no descriptor left.
fn release_closed(suspect: impl Fn(&OpenFile) -> bool) {
    let mut files = FILES.lock();
    let closed: Vec<u64> = files
        .iter_mut()
        .filter_map(|(&id, file)| (suspect(file) && !file.recount(id)).then_some(id))
        .collect();
    let released: Vec<_> = closed.iter().map(|id| files.remove(id)).collect();
    // Ending a file closes descriptors, and the hook for that may take the lock.
    drop(files);
    drop(released);
}

/// Whether this process has ever had a descriptor of ours.
#[inline]
pub fn is_in_use() -> bool {
    CANDIDATES.was_used() || CHECKS_ALL.load(Relaxed)
}

/// The program has closed these descriptors, of which any may have been ours.
pub fn on_range_closed(fds: std::ops::RangeInclusive<c_int>) {
    if is_in_use() && !is_vfork_child() {
        release_closed(|file| file.fds.iter().any(|fd| fds.contains(fd)));
        rds::on_range_closed();
    }
}

impl Descriptor {
    /// For someone else's descriptor this takes no lock, and leaves `errno` alone.
    #[inline]
    pub fn of(fd: c_int) -> Option<Self> {
        if CANDIDATES.contains(fd) || CHECKS_ALL.load(Relaxed) { Self::check(fd) } else { None }
    }

    fn check(fd: c_int) -> Option<Self> {
        let found = Self::identify(fd);
        if found.is_none() && CANDIDATES.contains(fd) && !is_vfork_child() {
            CANDIDATES.remove(fd);
            // Another thread may have opened a file of ours under the number just now.
            Self::identify(fd).inspect(|it| it.watch());
        }
        found
    }

    fn identify(fd: c_int) -> Option<Self> {
        // SAFETY: the descriptor is only looked at, and a closed one gives an error.
        let Label { kind, id } =
            Label::of((fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?)?;
        Kind::ALL.iter().find(|&&it| it as u8 == kind).map(|&kind| Self { fd, kind, id })
    }

    /// Has the hooks look at this number.
    fn watch(self) {
        // This starts the watch for forks, without which a child would pass for one of `vfork`.
        Generation::current();
        // A datagram would be lost in silence on a copy that a raw system call has made.
        if !CANDIDATES.insert(self.fd) || self.kind == Kind::Rds {
            CHECKS_ALL.store(true, Relaxed);
        }
    }

    /// Hands a socket to the program, as the descriptor of `file` that `open` gives with these flags.
    pub fn open(
        kind: Kind,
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
        opened.watch();
        Ok(opened)
    }

    /// Takes note of a new descriptor of this process, if it is ours.
    pub fn adopt(fd: c_int) -> Option<Self> {
        let new = Self::identify(fd)?;
        new.watch();
        new.update(|file| {
            if !file.fds.contains(&fd) {
                file.fds.push(fd);
            }
        });
        Some(new)
    }

    /// A copy has left with `SCM_RIGHTS`, which counts 1, or has arrived, which counts -1.
    pub fn count_in_flight(self, change: i64) {
        self.update(|file| file.in_flight += change);
    }

    /// A child of `vfork` shares this memory, but has its own descriptors.
    fn update(self, change: impl FnOnce(&mut OpenFile)) {
        if !is_vfork_child() {
            FILES.lock().get_mut(&self.id).map(change);
        }
    }

    /// The program is about to close it. Ending a file takes time, in which other threads run. They
    /// would not have on Linux, so they must still find the descriptor open, and wait on it.
    pub fn before_close(self) {
        let mut files = FILES.lock();
        if let Some(open) = files.get_mut(&self.id).filter(|_| !is_vfork_child())
            && open.recount(self.id)
            && open.fds == [self.fd]
            && open.in_flight <= 0
        {
            open.fds.clear();
            let released = open.file.take();
            drop(files);
            drop(released);
        }
    }

    /// The program has closed it. If it was its file's last, the file has ended when this returns.
    pub fn on_closed(self) {
        if is_vfork_child() {
            return;
        }
        if self.kind == Kind::Rds {
            return rds::on_closed(self.id);
        }
        let mut files = FILES.lock();
        if files.get_mut(&self.id).is_some_and(|file| !file.recount(self.id)) {
            let released = files.remove(&self.id);
            drop(files);
            drop(released);
        }
    }

    /// Whether its number still stands for its file.
    pub fn is_open(self) -> bool {
        Self::identify(self.fd) == Some(self)
    }

    /// Closes it, unless the program has. The number may be another file's by then.
    pub fn close(self) {
        if self.is_open() {
            // SAFETY: the descriptor is ours.
            unsafe { libc::close(self.fd) };
        }
    }

    /// Whether this process has opened its file, and not ended it.
    pub fn is_own(self) -> bool {
        FILES.lock().contains_key(&self.id)
    }

    /// Its own number if that is open, or another of its file's.
    pub(super) fn surviving_number(self) -> Option<c_int> {
        let files = FILES.lock();
        let fds = &files.get(&self.id).filter(|open| open.file.is_some())?.fds;
        Some(fds.first().filter(|_| !fds.contains(&self.fd)).map_or(self.fd, |&other| other))
    }

    /// Its file, which only the process that has opened it can use.
    pub fn file<T: Any + Send + Sync>(self) -> Result<Arc<T>> {
        let file = FILES.lock().get(&self.id).map(|open| open.file.clone());
        match file {
            Some(Some(file)) => file.downcast().map_err(|_| os(libc::EINVAL)),
            None if self.is_open() => {
                let (what, errno) = self.kind.foreign();
                voice::say(format_args!(
                    "this {what} came by fork, exec or SCM_RIGHTS, and works only in the process that opened it; open a new one"
                ));
                Err(os(errno))
            }
            _ => Err(os(libc::EBADF)),
        }
    }

    /// Waits in a `recv` on the socket that takes nothing.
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
