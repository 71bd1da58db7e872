//! Makes the program's descriptor readable and writable when the socket is.
//!
//! The descriptor is one end of a Unix socket pair, so `poll`, `select` and `epoll` need no help.
//! It is readable while a byte from the far end waits in it, and not writable while a plug that
//! fills its tiny send buffer waits at the far end. For `EPOLLET`, each further event
//! adds a byte, since only that wakes the watcher again.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{Block, Locker, Word};

const READABLE: u64 = 1;
const PLUGGED: u64 = 2;

/// More than a quarter of the smallest send buffer, which is where Linux stops calling it writable.
const PLUG: [u8; 2048] = [0; 2048];

fn lamps(readable: bool, plugged: bool) -> u64 {
    (READABLE * u64::from(readable)) | (PLUGGED * u64::from(plugged))
}

impl Block {
    /// Notes that something has been queued, for the next [`refresh`](Self::refresh) to tell.
    pub fn note_edge(&self) {
        if self.is(Word::EdgeTriggered) {
            self.set(Word::EdgeDue, true);
        }
    }

    /// Makes the descriptor follow the socket. Only a holder, who has the `near` end, can make it
    /// less ready; and only a holder's own calls make that necessary.
    pub fn refresh(&self, locker: Locker, near: Option<BorrowedFd<'_>>) {
        let wanted = || {
            let shown = self.get(Word::Lamps);
            let readable = self.is_readable() || (near.is_none() && shown & READABLE != 0);
            let plugged = (near.is_some() || shown & PLUGGED != 0) && !self.has_room();
            (shown, lamps(readable, plugged))
        };
        // Whoever holds the lock looks again after it, and can do all that a stranger could.
        let locker =
            if near.is_some() { locker } else { Locker { patience: Duration::ZERO, ..locker } };
        let is_shown = || {
            let waits = |end| rustix::io::ioctl_fionread(end).is_ok_and(|bytes| bytes > 0);
            near.is_some_and(|near| {
                lamps(waits(near), waits(self.far.as_fd())) == self.get(Word::Lamps)
            })
        };
        while let Some(mut held) = self.lock_or_take_over(Word::LampLock, locker, is_shown) {
            let edge = self.take(Word::EdgeDue) != 0;
            let (shown, lamps) = wanted();
            if let Some(near) = near.filter(|_| self.is(Word::EdgeTriggered)) {
                // The bytes of earlier edges go, but for the one that shows the socket readable.
                let bytes = rustix::io::ioctl_fionread(near).unwrap_or(0);
                for _ in u64::from(shown & READABLE != 0)..bytes {
                    let _ = recv(near, &mut [0], RecvFlags::DONTWAIT);
                }
            }
            if edge && shown & lamps & READABLE != 0 {
                let _ = send(&self.far, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            if shown != lamps {
                self.set(Word::Lamps, lamps);
                // Whoever a lamp wakes may get our core at once, and need the lock.
                held.offer();
            }
            for (lamp, content, from, to) in [
                (READABLE, &PLUG[..1], Some(self.far.as_fd()), near),
                (PLUGGED, &PLUG[..], near, Some(self.far.as_fd())),
            ] {
                // These fail only once the socket is closed.
                match (shown & lamp != 0, lamps & lamp != 0, from, to) {
                    (false, true, Some(from), _) => {
                        let _ = send(from, content, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
                    }
                    (true, false, _, Some(to)) => drop(recv(to, &mut [0], RecvFlags::DONTWAIT)),
                    _ => {}
                }
            }
            drop(held);
            let (shown, lamps) = wanted();
            if shown == lamps && !self.is(Word::EdgeDue) {
                break;
            }
        }
    }

    /// Finds out what the descriptor shows, after a process has died while it changed that.
    pub(super) fn recount_lamps(&self) {
        let readable = anyverbs_sys::untaken(self.far.as_fd()).is_ok_and(|bytes| bytes > 0);
        let plugged = rustix::io::ioctl_fionread(&self.far).is_ok_and(|bytes| bytes > 0);
        self.set(Word::Lamps, lamps(readable, plugged));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    const WAKER: Locker = Locker { process: 1, patience: Duration::ZERO };
    const READER: Locker = Locker { process: 2, patience: Duration::from_secs(1) };

    fn socket() -> (Block, UnixDatagram) {
        let (near, far) = UnixDatagram::pair().unwrap();
        (Block::open(1, Block::create().unwrap().as_fd(), far.into()).unwrap(), near)
    }

    #[test]
    fn a_reader_waits_for_a_stopped_waker_only_until_its_byte_has_come() {
        let (block, near) = socket();
        let mut stopped = block.lock(Word::LampLock, WAKER).unwrap();
        block.set(Word::Lamps, READABLE);
        stopped.offer();
        block.refresh(READER, Some(near.as_fd()));
        assert_eq!(block.get(Word::Lamps), READABLE);

        send(&block.far, &[0], SendFlags::empty()).unwrap();
        block.refresh(READER, Some(near.as_fd()));
        assert_eq!(block.get(Word::Lamps) & READABLE, 0);
        assert_eq!(rustix::io::ioctl_fionread(&near), Ok(0));

        let mut next = block.lock(Word::LampLock, WAKER).unwrap();
        next.offer();
        drop(stopped);
        assert!(block.lock(Word::LampLock, WAKER).is_none(), "it opened another thread's lock");
    }

    #[test]
    fn a_waker_that_dies_before_its_byte_leaves_no_lamp_lit_and_no_lock() {
        let (block, _near) = socket();
        let mut dead = block.lock(Word::LampLock, WAKER).unwrap();
        block.set(Word::Lamps, READABLE);
        dead.offer();
        block.release_locks(WAKER.process);
        assert_eq!([Word::Lamps, Word::LampLock].map(|word| block.get(word)), [0, 0]);
    }
}
