//! `AF_RDS` sockets.
//!
//! A program's descriptor is a Unix socket whose name says which RDS socket it stands for, and which
//! is readable and writable when that is. So `poll`, `select`, `epoll`, `fcntl`, `dup` and `fork`
//! need no hook. Until a process has made one, no call of its is looked at.

mod control;
mod hooks;
mod info;
mod messages;
mod options;
mod user;

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyverbs_device::Config;
use anyverbs_rds::internal::{Handle, Line};
use anyverbs_rds::{Error, Result};
use rustix::io::{Errno, FdFlags};

pub use self::options::ioctl;
use crate::boundary::{attempt, os};
use crate::process::PerProcess;

static USED: AtomicBool = AtomicBool::new(false);
static SOCKETS: PerProcess<Sockets> = PerProcess::new();

#[derive(Default)]
struct Sockets {
    line: Option<Arc<Line>>,
    /// One that is missing, as after a `fork` or once a copy has been closed, is taken up again.
    handles: HashMap<u64, Arc<Handle>>,
}

impl Sockets {
    fn line(&mut self) -> Result<Arc<Line>> {
        if let Some(line) = self.line.as_ref().filter(|line| !line.has_ended()) {
            return Ok(line.clone());
        }
        let line = Line::open(&Config::from_env().map_err(anyverbs_rds::internal::of_device)?)?;
        anyverbs_sys::faults::install();
        Ok(self.line.insert(line).clone())
    }

    fn handle(&mut self, id: u64) -> Result<Arc<Handle>> {
        match self.handles.get(&id) {
            Some(handle) => Ok(handle.clone()),
            None => Handle::attach(self.line()?, id).map(|handle| self.keep(handle)),
        }
    }

    fn keep(&mut self, handle: Handle) -> Arc<Handle> {
        // There are ways to close a descriptor that we do not see.
        self.handles.retain(|_, it| !it.is_closed() || it.line().has_ended());
        self.handles.entry(handle.id()).or_insert(Arc::new(handle)).clone()
    }
}

/// Runs a call. A failure's errno is set.
fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Option<T> {
    let errno = |error: Error| {
        if error.concerns_the_user() {
            anyverbs_device::voice::say(&error);
        }
        os(error.errno())
    };
    attempt(|| call().map_err(errno)).ok()
}

/// A refusal that is no more than its errno.
fn refuse<T>(errno: Errno) -> Result<T> {
    Err(Error::new(errno, ""))
}

fn open(kind: c_int, protocol: c_int) -> c_int {
    let opened = guarded(|| {
        if kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) != libc::SOCK_SEQPACKET
            || protocol != 0
        {
            return refuse(Errno::SOCKTNOSUPPORT);
        }
        // The lock is not kept, because closing the descriptor after a failure takes it.
        let line = SOCKETS.lock().line()?;
        let (handle, fd) = Handle::create(line)?;
        let flags =
            if kind & libc::SOCK_CLOEXEC != 0 { FdFlags::CLOEXEC } else { FdFlags::empty() };
        rustix::io::fcntl_setfd(&fd, flags).or_else(refuse)?;
        rustix::io::ioctl_fionbio(&fd, kind & libc::SOCK_NONBLOCK != 0).or_else(refuse)?;
        SOCKETS.lock().keep(handle);
        USED.store(true, Relaxed);
        Ok(fd.into_raw_fd())
    });
    opened.unwrap_or(-1)
}

/// A descriptor that has turned out to be an RDS socket. It holds nothing, so that a thread can be
/// cancelled while it has one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Socket {
    fd: c_int,
    id: u64,
}

impl Socket {
    /// It takes no lock and leaves `errno` alone.
    #[inline]
    pub fn of(fd: c_int) -> Option<Self> {
        // SAFETY: the descriptor is only looked at, and a closed one gives an error.
        let borrowed =
            (USED.load(Relaxed) && fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        Handle::identify(borrowed?).map(|id| Self { fd, id })
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the caller of the hook keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    fn call<T>(self, call: impl FnOnce(&Handle) -> Result<T>) -> Option<T> {
        guarded(|| {
            let handle = SOCKETS.lock().handle(self.id)?;
            call(&handle)
        })
    }

    /// For calls that return 0 or -1.
    fn status(self, call: impl FnOnce(&Handle) -> Result<()>) -> c_int {
        self.call(call).map_or(-1, |()| 0)
    }

    /// The program has closed the descriptor.
    pub fn on_closed(self) {
        let sockets = &mut *SOCKETS.lock();
        sockets.handles.remove(&self.id);
        sockets.line.as_ref().inspect(|line| line.on_closed(self.id));
    }
}
