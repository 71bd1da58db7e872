//! Makes the program's descriptor readable and writable when the socket is.
//!
//! Every process that has the socket's control block may change its [`Readiness`], under a lock that
//! survives a holder who is stopped or dies.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyverbs_sys::readiness::Readiness;

use super::{ControlBlock, Locker, Word};

const READABLE: u64 = 1;
const UNWRITABLE: u64 = 2;

impl ControlBlock {
    fn readiness(&self) -> Readiness {
        let bits = self.get(Word::Readiness);
        Readiness { readable: bits & READABLE != 0, unwritable: bits & UNWRITABLE != 0 }
    }

    fn record_readiness(&self, Readiness { readable, unwritable }: Readiness) {
        let bits = (READABLE * u64::from(readable)) | (UNWRITABLE * u64::from(unwritable));
        self.set(Word::Readiness, bits);
    }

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
            let current = self.readiness();
            let readable = self.is_readable() || (near.is_none() && current.readable);
            let unwritable = (near.is_some() || current.unwritable) && !self.has_room();
            (current, Readiness { readable, unwritable })
        };
        // Without the near end there is no need to wait: the lock's holder checks again after
        // unlocking, and can make every change that we could.
        let locker =
            if near.is_some() { locker } else { Locker { timeout: Duration::ZERO, ..locker } };
        let is_signalled =
            || near.is_some() && Readiness::query(near, self.far.as_fd()) == self.readiness();
        while let Some(mut guard) =
            self.lock_or_take_over(Word::ReadinessLock, locker, is_signalled)
        {
            let edge = self.take(Word::EdgePending) != 0;
            let (mut current, target) = wanted();
            if let Some(near) = near.filter(|_| self.is(Word::EdgeTriggered)) {
                current.discard_edges(near);
            }
            if edge && target.readable {
                // The next update that has the near end discards this edge's byte.
                current.signal_edge(None, self.far.as_fd());
            }
            if current != target {
                self.record_readiness(target);
                // The process that we are about to wake may preempt us at once, and need the lock.
                guard.offer();
            }
            current.set(target, near, self.far.as_fd());
            drop(guard);
            let (current, target) = wanted();
            if current == target && !self.is(Word::EdgePending) {
                break;
            }
        }
    }

    /// Reads the readiness back from the descriptor, after a process has died while changing it.
    pub(super) fn resync_readiness(&self) {
        self.record_readiness(Readiness::query(None, self.far.as_fd()));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use rustix::net::{SendFlags, send};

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
