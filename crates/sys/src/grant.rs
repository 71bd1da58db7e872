//! Direct writes into a process that is not polling its ring.
//!
//! The target publishes ranges that its own checks have passed, and can revoke them. The writer keeps the
//! system call's remote `iovec` in the shared table. So even if the writer is stopped between its last
//! check and the call, the target can empty that `iovec` and be sure that nothing more is written.

use std::cell::Cell;
use std::ffi::CStr;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::channel::{self, LaneRef};
use crate::fork::Generation;
use crate::memory::Region;
use crate::pin::{self, Registration, Revoke};

const ENTRIES: usize = 61;
/// How long a revocation waits for a write. No real write takes this long, and a hostile peer must not
/// hang us.
const REVOKE_TIMEOUT: Duration = Duration::from_secs(1);

#[repr(C)]
struct Entry {
    /// 0 when the entry is empty.
    name: AtomicU64,
    /// The range as the writer addresses it, and where that is in the target.
    start: AtomicU64,
    length: AtomicU64,
    address: AtomicU64,
}

#[repr(C)]
pub(crate) struct Table {
    /// Changes between the emptying of an entry and any other change to it.
    version: AtomicU64,
    /// The target's liveness word in the statistics page when it made these grants.
    liveness: AtomicU32,
    /// The thread that is writing now, or 0.
    writer: AtomicU32,
    /// An `iovec`.
    remote_iov: [AtomicU64; 2],
    entries: [Entry; ENTRIES],
}

impl Table {
    fn entry(&self, name: u64) -> &Entry {
        &self.entries[(name % ENTRIES as u64) as usize]
    }
}

impl Revoke for Table {
    fn revoke(&self) -> bool {
        self.entries.iter().for_each(|entry| entry.name.store(0, SeqCst));
        self.version.fetch_add(1, SeqCst);
        self.remote_iov[1].store(0, SeqCst);
        let since = Instant::now();
        while may_be_writing(self.writer.load(SeqCst)) {
            if since.elapsed() > REVOKE_TIMEOUT {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }
}

/// The target's side.
pub struct Grantor {
    /// Declared before the lane, so that it is dropped first.
    registration: Option<Registration>,
    lane: LaneRef,
    any: bool,
    /// The regions under the grants that own their pages, which a write must find mapped.
    owned: Vec<Region>,
}

impl Grantor {
    pub(crate) fn new(lane: LaneRef) -> Self {
        Self { registration: None, lane, any: false, owned: Vec::new() }
    }

    /// Lets the peer write to `region`, which it addresses from `start`, under a name that is not
    /// 0. The caller must [`revoke`](Self::revoke) before the region's memory may no longer change.
    /// Grants are revoked by themselves before a pin's pages move.
    pub fn grant(&mut self, name: u64, start: u64, region: &Region, liveness: u32) {
        if region.pin().is_some() && self.registration.is_none() {
            // SAFETY: the lane is mapped until after the registration has been dropped.
            self.registration = unsafe { Registration::new(&raw const self.lane.grants.0) };
            if self.registration.is_none() {
                return;
            }
        }
        if region.is_owned() {
            if self.owned.len() == ENTRIES {
                self.revoke();
            }
            self.owned.reserve_exact(ENTRIES - self.owned.len());
            self.owned.push(region.clone());
        }
        let table = &self.lane.grants.0;
        self.any |= region.in_place(|| {
            let entry = table.entry(name);
            entry.name.store(0, SeqCst);
            table.version.fetch_add(1, SeqCst);
            table.liveness.store(liveness, SeqCst);
            entry.start.store(start, SeqCst);
            entry.length.store(region.length(), SeqCst);
            entry.address.store(region.address(), SeqCst);
            entry.name.store(name, SeqCst);
            true
        });
    }

    /// Ends every grant. When this returns, the peer writes no more. If a write that is under way
    /// does not end in time, the pages that it may be for stay mapped for good.
    pub fn revoke(&mut self) {
        if std::mem::take(&mut self.any) && !self.lane.grants.0.revoke() {
            self.owned.drain(..).for_each(std::mem::forget);
        }
        self.owned.clear();
    }
}

impl Drop for Grantor {
    fn drop(&mut self) {
        self.revoke();
    }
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
fn may_be_writing(thread: u32) -> bool {
    let Some(id) = i32::try_from(thread).ok().and_then(Pid::from_raw) else { return false };
    match state_of(thread) {
        Some(state) => !b"TtZX".contains(&state) && !lacks_channel(thread),
        None => rustix::process::test_kill_process(id) != Err(Errno::SRCH),
    }
}

/// Why nothing, or not all, was written.
#[derive(Debug)]
pub enum DirectWriteError {
    /// No grant covers the range, or the write failed in a way that the target can explain.
    NotGranted,
    /// The system does not let us write to that process, and will not next time.
    Forbidden,
}

/// The writer's side.
pub struct Grantee {
    lane: LaneRef,
    /// See [`pin::unless_moved`].
    epoch: u64,
}

impl Grantee {
    pub(crate) fn new(lane: LaneRef) -> Self {
        Self { lane, epoch: 0 }
    }

    /// Whether there is a grant by this name.
    #[inline]
    pub fn holds(&self, name: u64) -> bool {
        self.lane.grants.0.entry(name).name.load(SeqCst) == name
    }

    /// Writes `bytes` at `at` into process `pid`, the last eight last. `liveness` reads the target's
    /// liveness word from the statistics page. Only the kernel reads the bytes, and it fails if they are
    /// not mapped. Their address must have been [located](Region::locate) since the last call.
    pub fn write(
        &mut self,
        pid: u32,
        name: u64,
        at: u64,
        bytes: *const [u8],
        liveness: impl Fn() -> u32,
    ) -> Result<(), DirectWriteError> {
        let mut epoch = self.epoch;
        // Lock the pin table first: the thread that holds it may be waiting for this grant table's
        // writer.
        let written =
            pin::unless_moved(&mut epoch, || self.write_now(pid, name, at, bytes, liveness));
        self.epoch = epoch;
        written.unwrap_or(Err(DirectWriteError::NotGranted))
    }

    fn write_now(
        &self,
        pid: u32,
        name: u64,
        at: u64,
        bytes: *const [u8],
        liveness: impl Fn() -> u32,
    ) -> Result<(), DirectWriteError> {
        let table = &self.lane.grants.0;
        let (version, entry) = (table.version.load(SeqCst), table.entry(name));
        if !self.holds(name) {
            return Err(DirectWriteError::NotGranted);
        }
        let offset =
            at.checked_sub(entry.start.load(SeqCst)).ok_or(DirectWriteError::NotGranted)?;
        let end = offset.checked_add(bytes.len() as u64);
        end.filter(|&end| end <= entry.length.load(SeqCst)).ok_or(DirectWriteError::NotGranted)?;
        table.remote_iov[0].store(entry.address.load(SeqCst).wrapping_add(offset), SeqCst);
        table.remote_iov[1].store(bytes.len() as u64, SeqCst);
        table.writer.store(thread_id(), SeqCst);

        let liveness = liveness();
        let valid = table.version.load(SeqCst) == version
            && liveness != 0
            && liveness == table.liveness.load(SeqCst);
        let body = bytes.len().saturating_sub(8);
        let local = [(0, body), (body, bytes.len() - body)].map(|(offset, iov_len)| libc::iovec {
            iov_base: bytes.wrapping_byte_add(offset).cast_mut().cast(),
            iov_len,
        });
        // SAFETY: the vector is laid out as an `iovec`. Our own memory is only read.
        let written = valid.then(|| unsafe {
            crate::checked(libc::process_vm_writev(
                pid as i32,
                local.as_ptr(),
                2,
                table.remote_iov.as_ptr().cast(),
                1,
                0,
            ))
        });
        table.writer.store(0, SeqCst);
        match written {
            Some(Ok(count)) if count as usize == bytes.len() => Ok(()),
            Some(Err(error)) if error.raw_os_error() != Some(libc::EFAULT) => {
                Err(DirectWriteError::Forbidden)
            }
            _ => Err(DirectWriteError::NotGranted),
        }
    }
}

fn thread_id() -> u32 {
    thread_local!(static KNOWN: Cell<Option<(Generation, u32)>> = const { Cell::new(None) });
    if let Some((_, id)) = KNOWN.get().filter(|(generation, _)| generation.is_current()) {
        return id;
    }
    let id = rustix::thread::gettid().as_raw_nonzero().get() as u32;
    KNOWN.set(Some((Generation::current(), id)));
    id
}

/// Whether this process may make the system call that a grant is used with.
pub fn try_on_self() -> std::io::Result<()> {
    let mut bytes = [0u8; 2];
    let [from, to] = bytes
        .each_mut()
        .map(|byte| libc::iovec { iov_base: std::ptr::from_mut(byte).cast(), iov_len: 1 });
    // SAFETY: both ranges are this function's own.
    crate::checked(unsafe { libc::process_vm_writev(libc::getpid(), &from, 1, &to, 1, 0) })
        .map(drop)
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::os::fd::AsFd;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn pages_stay_mapped_if_a_write_does_not_end() -> io::Result<()> {
        let (_, mut inbound) = channel::open(channel::create()?.as_fd(), channel::End::Both)?;
        let region = Region::allocate(64)?;
        region.write(0, b"kept").unwrap();
        // SAFETY: there is no reference to the bytes.
        let alias = unsafe { Region::lent(region.raw().unwrap().0, 4) }.unwrap();
        inbound.grants.grant(1, 0, &region, 1);
        inbound.grants.lane.grants.0.writer.store(thread_id(), SeqCst);
        inbound.grants.revoke();
        drop((region, inbound));

        let mut bytes = [0; 4];
        assert_eq!(alias.populate(true).and_then(|()| alias.read(0, &mut bytes)), Ok(()));
        assert_eq!(&bytes, b"kept");
        Ok(())
    }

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
