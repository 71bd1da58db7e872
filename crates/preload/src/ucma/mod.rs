//! `/dev/infiniband/rdma_cm`, on which the installed librdmacm runs unchanged.
//!
//! A program's descriptor is the one that the daemon keeps readable while the channel has events.
//! What is written to it never gets there: it is a command, and is carried out here.

mod address;
mod commands;
mod events;
mod queries;

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyverbs_device::CmChannel;

use crate::boundary::{Result, attempt, await_event, os};
use crate::process::{self, PerProcess};

pub const PATH: &std::ffi::CStr = c"/dev/infiniband/rdma_cm";

/// For each descriptor that we handed out, its inode. Hooks read this on every call, with no lock.
static INODES: [AtomicU64; 1 << 20] = [const { AtomicU64::new(0) }; 1 << 20];
/// Each channel, with the process that opened it: a child of `vfork` shares this memory.
static CHANNELS: PerProcess<HashMap<c_int, (u32, Arc<CmChannel>)>> = PerProcess::new();

fn inode(fd: c_int) -> Option<u64> {
    // SAFETY: the descriptor is only looked at, and a closed one gives an error.
    rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok().map(|stat| stat.st_ino)
}

/// Whether a descriptor is a channel's. There are ways to close one that we do not see.
#[inline]
pub fn is_channel(fd: c_int) -> bool {
    let known = INODES.get(fd as usize).map_or(0, |inode| inode.load(SeqCst));
    known != 0 && inode(fd) == Some(known)
}

pub fn open(flags: c_int) -> c_int {
    let opened = attempt(|| {
        let (channel, fd) = CmChannel::open(process::device()?)?;
        rustix::io::ioctl_fionbio(&fd, flags & libc::O_NONBLOCK != 0)
            .map_err(std::io::Error::from)?;
        let mark =
            INODES.get(std::os::fd::AsRawFd::as_raw_fd(&fd) as usize).ok_or(os(libc::EMFILE))?;
        let fd = fd.into_raw_fd();
        mark.store(inode(fd).unwrap_or(0), SeqCst);
        let closed_unseen = CHANNELS.lock().insert(fd, (std::process::id(), Arc::new(channel)));
        drop(closed_unseen);
        Ok(fd)
    });
    opened.unwrap_or(-1)
}

/// As with the kernel's, only the process that opened a channel may use it.
fn channel(fd: c_int) -> Result<Arc<CmChannel>> {
    let known = CHANNELS.lock().get(&fd).cloned();
    known
        .filter(|&(opener, _)| opener == std::process::id())
        .map(|(_, channel)| channel)
        .ok_or(os(libc::EACCES))
}

/// The program is about to close a channel's descriptor.
pub fn release(fd: c_int) {
    if channel(fd).is_ok() {
        INODES[fd as usize].store(0, SeqCst);
        let released = CHANNELS.lock().remove(&fd);
        drop(released);
    }
}

/// Carries out a command, as `write` would.
///
/// # Safety
/// The pointers in the command must be valid.
pub unsafe fn write(fd: c_int, command: &[u8]) -> isize {
    loop {
        if commands::waits(command) && !await_event(fd) {
            // Closing the kernel's descriptor does not end a wait on it, and programs rely on that.
            while !is_channel(fd) {
                crate::boundary::pause();
            }
            return -1;
        }
        // SAFETY: the caller's promise.
        match attempt(|| unsafe { commands::execute(&*channel(fd)?, command) }) {
            Ok(true) => return command.len() as isize,
            // Another thread took the event.
            Ok(false) => {}
            Err(_) => return -1,
        }
    }
}
