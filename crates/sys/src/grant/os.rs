//! What the grant table needs of the machine: atomics, the system call, and the state of the
//! writer's thread. `tests/loom.rs` has a model of this module.

use std::cell::Cell;
use std::ffi::CStr;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
pub use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::channel;
use crate::fork::Generation;

/// How long a revocation waits for a write. No real write takes this long, and a hostile peer must not
/// hang us.
const REVOKE_TIMEOUT: Duration = Duration::from_secs(1);

/// Writes `bytes` into process `pid`, the last eight last. The kernel reads the remote `iovec` only
/// once the call has begun.
pub fn write_remote(
    pid: u32,
    bytes: *const [u8],
    remote_iov: &[AtomicU64; 2],
) -> io::Result<usize> {
    let body = bytes.len().saturating_sub(8);
    let local = [(0, body), (body, bytes.len() - body)].map(|(offset, iov_len)| libc::iovec {
        iov_base: bytes.wrapping_byte_add(offset).cast_mut().cast(),
        iov_len,
    });
    // SAFETY: the remote vector is laid out as an `iovec`. Our own memory is only read.
    let written = unsafe {
        libc::process_vm_writev(pid as i32, local.as_ptr(), 2, remote_iov.as_ptr().cast(), 1, 0)
    };
    crate::checked(written).map(|count| count as usize)
}

/// Whether this process may make the system call that a grant is used with.
pub fn try_on_self() -> io::Result<()> {
    let mut bytes = [0u8; 2];
    let [from, to] = bytes
        .each_mut()
        .map(|byte| libc::iovec { iov_base: std::ptr::from_mut(byte).cast(), iov_len: 1 });
    // SAFETY: both ranges are this function's own.
    crate::checked(unsafe { libc::process_vm_writev(libc::getpid(), &from, 1, &to, 1, 0) })
        .map(drop)
}

/// Waits for a write to end. Returns false after [`REVOKE_TIMEOUT`].
pub fn wait_while(is_writing: impl Fn() -> bool) -> bool {
    let since = Instant::now();
    while is_writing() {
        if since.elapsed() > REVOKE_TIMEOUT {
            return false;
        }
        std::thread::yield_now();
    }
    true
}

/// This thread's id, which costs a system call only the first time.
pub fn thread_id() -> u32 {
    thread_local!(static KNOWN: Cell<Option<(Generation, u32)>> = const { Cell::new(None) });
    if let Some((_, id)) = KNOWN.get().filter(|(generation, _)| generation.is_current()) {
        return id;
    }
    let id = rustix::thread::gettid().as_raw_nonzero().get() as u32;
    KNOWN.set(Some((Generation::current(), id)));
    id
}

/// Opens a file in a thread's folder of `/proc`, without allocating.
fn open_of(thread: u32, name: &str) -> rustix::io::Result<OwnedFd> {
    let mut path = [0; 32];
    let _ = write!(&mut path[..], "/proc/{thread}/{name}");
    let path = CStr::from_bytes_until_nul(&path).map_err(|_| Errno::NAMETOOLONG)?;
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// The letter of a thread's state, if `/proc` shows it.
fn state_of(thread: u32) -> Option<u8> {
    let mut stat = [0; 64];
    let length = rustix::io::read(open_of(thread, "stat").ok()?, &mut stat).ok()?;
    stat[..length].get(stat[..length].iter().rposition(|&byte| byte == b')')? + 2).copied()
}

/// Whether `/proc` shows that a thread's process has no channel.
fn lacks_channel(thread: u32) -> bool {
    let (Ok(maps), name) = (open_of(thread, "maps"), channel::NAME.as_bytes()) else {
        return false;
    };
    // Each read gives whole lines, unless one is longer than the buffer. A channel's is short.
    let mut lines = [0; 4096];
    loop {
        match rustix::io::read(&maps, &mut lines) {
            Ok(0) => return true,
            Ok(length) if !lines[..length].windows(name.len()).any(|it| it == name) => {}
            _ => return false,
        }
    }
}

/// A thread is stopped only between system calls, and a dead one makes none. One that has called
/// `exec` in a signal handler keeps its id, but not its channels.
pub fn may_be_writing(thread: u32) -> bool {
    let Some(id) = i32::try_from(thread).ok().and_then(Pid::from_raw) else { return false };
    match state_of(thread) {
        Some(state) => !b"TtZX".contains(&state) && !lacks_channel(thread),
        None => rustix::process::test_kill_process(id) != Err(Errno::SRCH),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_thread_that_runs_another_program_is_not_waited_for() -> io::Result<()> {
        let _ends = channel::open(channel::create()?.as_fd(), channel::End::Both)?;
        assert!(may_be_writing(thread_id()));
        let mut other = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // Its echo shows that the `exec` is over.
        io::Write::write_all(other.stdin.as_mut().unwrap(), b"x")?;
        io::Read::read_exact(other.stdout.as_mut().unwrap(), &mut [0])?;
        assert!(!may_be_writing(other.id()));
        other.wait().map(drop)
    }
}
