//! Makes the program's descriptor readable and writable when the socket is.
//!
//! The descriptor is one end of a Unix socket pair, so `poll`, `select` and `epoll` need no help. It is
//! readable while a byte from the far end is queued in it, and not writable while a filler message that
//! uses up its tiny send buffer is queued at the far end. For `EPOLLET`, each further event adds a
//! byte, since only new data wakes the watcher again.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{ControlBlock, Locker, Word};

const READABLE: u64 = 1;
const UNWRITABLE: u64 = 2;

/// More than a quarter of the smallest send buffer, which is where Linux stops calling it writable.
const FILLER: [u8; 2048] = [0; 2048];

fn readiness_bits(readable: bool, unwritable: bool) -> u64 {
    (READABLE * u64::from(readable)) | (UNWRITABLE * u64::from(unwritable))
}

impl ControlBlock {
    /// Records that something has been queued, so that the next
    /// [`update_readiness`](Self::update_readiness) signals an edge.
    pub fn set_edge_pending(&self) {
        if self.is(Word::EdgeTriggered) {
            self.set(Word::EdgePending, true);
        }
    }

    /// Brings the descriptor's readiness in line with the socket's state. Only a process with the
    /// `near` end can make the descriptor less ready, and only such a process's own calls make that
    /// necessary.
    pub fn update_readiness(&self, locker: Locker, near: Option<BorrowedFd<'_>>) {
        let wanted = || {
            let current = self.get(Word::Readiness);
            let readable = self.is_readable() || (near.is_none() && current & READABLE != 0);
            let unwritable = (near.is_some() || current & UNWRITABLE != 0) && !self.has_room();
            (current, readiness_bits(readable, unwritable))
        };
        // Without the near end there is no need to wait: the lock's holder checks again after
        // unlocking, and can make every change that we could.
        let locker =
            if near.is_some() { locker } else { Locker { timeout: Duration::ZERO, ..locker } };
        let is_signalled = || {
            let waits = |end| rustix::io::ioctl_fionread(end).is_ok_and(|bytes| bytes > 0);
            near.is_some_and(|near| {
                readiness_bits(waits(near), waits(self.far.as_fd())) == self.get(Word::Readiness)
            })
        };
        while let Some(mut guard) =
            self.lock_or_take_over(Word::ReadinessLock, locker, is_signalled)
        {
            let edge = self.take(Word::EdgePending) != 0;
            let (current, target) = wanted();
            if let Some(near) = near.filter(|_| self.is(Word::EdgeTriggered)) {
                // Discard the bytes of earlier edges, except the one that keeps the descriptor readable.
                let bytes = rustix::io::ioctl_fionread(near).unwrap_or(0);
                for _ in u64::from(current & READABLE != 0)..bytes {
                    let _ = recv(near, &mut [0], RecvFlags::DONTWAIT);
                }
            }
            if edge && current & target & READABLE != 0 {
                let _ = send(&self.far, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            if current != target {
                self.set(Word::Readiness, target);
                // The process that we are about to wake may preempt us at once, and need the lock.
                guard.offer();
            }
            for (bit, content, from, to) in [
                (READABLE, &FILLER[..1], Some(self.far.as_fd()), near),
                (UNWRITABLE, &FILLER[..], near, Some(self.far.as_fd())),
            ] {
                // The send and the receive fail only once the socket is closed.
                match (current & bit != 0, target & bit != 0, from, to) {
                    (false, true, Some(from), _) => {
                        let _ = send(from, content, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
                    }
                    (true, false, _, Some(to)) => drop(recv(to, &mut [0], RecvFlags::DONTWAIT)),
                    _ => {}
                }
            }
            drop(guard);
            let (current, target) = wanted();
            if current == target && !self.is(Word::EdgePending) {
                break;
            }
        }
    }

    /// Reads the readiness back from the descriptor, after a process has died while changing it.
    pub(super) fn resync_readiness(&self) {
        let readable =
            anyverbs_sys::output_queue_len(self.far.as_fd()).is_ok_and(|bytes| bytes > 0);
        let unwritable = rustix::io::ioctl_fionread(&self.far).is_ok_and(|bytes| bytes > 0);
        self.set(Word::Readiness, readiness_bits(readable, unwritable));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    const WAKER: Locker = Locker { process: 1, timeout: Duration::ZERO };
    const READER: Locker = Locker { process: 2, timeout: Duration::from_secs(1) };

    fn socket() -> (ControlBlock, UnixDatagram) {
        let (near, far) = UnixDatagram::pair().unwrap();
        (ControlBlock::open(1, ControlBlock::create().unwrap().as_fd(), far.into()).unwrap(), near)
    }

    #[test]
    fn a_reader_waits_for_a_stopped_waker_only_until_its_byte_has_come() {
        let (block, near) = socket();
        let mut stopped = block.lock(Word::ReadinessLock, WAKER).unwrap();
        block.set(Word::Readiness, READABLE);
        stopped.offer();
        block.update_readiness(READER, Some(near.as_fd()));
        assert_eq!(block.get(Word::Readiness), READABLE);

        send(&block.far, &[0], SendFlags::empty()).unwrap();
        block.update_readiness(READER, Some(near.as_fd()));
        assert_eq!(block.get(Word::Readiness) & READABLE, 0);
        assert_eq!(rustix::io::ioctl_fionread(&near), Ok(0));

        let mut next = block.lock(Word::ReadinessLock, WAKER).unwrap();
        next.offer();
        drop(stopped);
        assert!(
            block.lock(Word::ReadinessLock, WAKER).is_none(),
            "it opened another thread's lock"
        );
    }

    #[test]
    fn a_waker_that_dies_before_its_byte_leaves_no_readiness_bit_and_no_lock() {
        let (block, _near) = socket();
        let mut dead = block.lock(Word::ReadinessLock, WAKER).unwrap();
        block.set(Word::Readiness, READABLE);
        dead.offer();
        block.release_locks(WAKER.process);
        assert_eq!([Word::Readiness, Word::ReadinessLock].map(|word| block.get(word)), [0, 0]);
    }
}
