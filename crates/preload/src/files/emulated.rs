//! Descriptors that stand for a device file, and whose calls we carry out.

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::boundary::{Result, os};
use crate::process::PerProcess;

/// Set beside an inode while its descriptor is being closed. Another thread's write is then still
/// ours to answer: on the socket itself, whose peer has gone, it would raise SIGPIPE.
const CLOSING: u64 = 1 << 63;

/// The open files of one kind.
pub struct Emulated<T> {
    /// For each descriptor that we handed out, its inode. Hooks read this on every call, with no lock.
    inodes: [AtomicU64; 1 << 20],
    /// Each file, with the process that opened it: a child of `vfork` shares this memory.
    files: PerProcess<HashMap<c_int, (u32, Arc<T>)>>,
}

fn inode(fd: c_int) -> Option<u64> {
    // SAFETY: the descriptor is only looked at, and a closed one gives an error.
    rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok().map(|stat| stat.st_ino)
}

impl<T> Emulated<T> {
    pub const fn new() -> Self {
        Self { inodes: [const { AtomicU64::new(0) }; 1 << 20], files: PerProcess::new() }
    }

    /// Whether a descriptor is one of these. There are ways to close one that we do not see.
    #[inline]
    pub fn has(&self, fd: c_int) -> bool {
        let known = self.mark(fd) & !CLOSING;
        known != 0 && inode(fd) == Some(known)
    }

    /// Whether it is one of these, and nobody has begun to close it.
    pub fn is_open(&self, fd: c_int) -> bool {
        self.mark(fd) & CLOSING == 0 && self.has(fd)
    }

    #[inline]
    fn mark(&self, fd: c_int) -> u64 {
        self.inodes.get(fd as usize).map_or(0, |inode| inode.load(SeqCst))
    }

    /// Hands a socket to the program, as the descriptor that `open` gives with these flags.
    pub fn add(&self, file: T, fd: OwnedFd, flags: c_int) -> Result<c_int> {
        rustix::io::ioctl_fionbio(&fd, flags & libc::O_NONBLOCK != 0)
            .map_err(std::io::Error::from)?;
        let mark = self.inodes.get(fd.as_raw_fd() as usize).ok_or(os(libc::EMFILE))?;
        let fd = fd.into_raw_fd();
        mark.store(inode(fd).unwrap_or(0), SeqCst);
        let closed_unseen = self.files.lock().insert(fd, (std::process::id(), Arc::new(file)));
        drop(closed_unseen);
        Ok(fd)
    }

    /// A forked child cannot use its parent's files.
    pub fn get(&self, fd: c_int) -> Result<Arc<T>> {
        self.files.lock().get(&fd).map(|(_, file)| file.clone()).ok_or(os(libc::EACCES))
    }

    /// The program is about to close a descriptor, which may be one of these.
    #[inline]
    pub fn release(&self, fd: c_int) {
        let is_own = |&(opener, _): &(u32, _)| opener == std::process::id();
        if self.has(fd) && self.files.lock().get(&fd).is_some_and(is_own) {
            self.inodes[fd as usize].fetch_or(CLOSING, SeqCst);
            let released = self.files.lock().remove(&fd);
            drop(released);
        }
    }

    /// It has closed it. Another thread may have been given the number already.
    #[inline]
    pub fn forget(&self, fd: c_int) {
        let mark = self.mark(fd);
        if mark & CLOSING != 0 {
            let _ = self.inodes[fd as usize].compare_exchange(mark, 0, SeqCst, SeqCst);
        }
    }
}
