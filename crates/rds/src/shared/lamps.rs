//! Makes the program's descriptor readable and writable when the socket is.
//!
//! The descriptor is one end of a Unix socket pair, so `poll`, `select` and `epoll` need no help.
//! It is readable while a byte from the far end waits in it, and not writable while a plug that
//! fills its tiny send buffer waits at the far end.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{Block, Locker, Word};

const READABLE: u64 = 1;
const PLUGGED: u64 = 2;

/// More than a quarter of the smallest send buffer, which is where Linux stops calling it writable.
const PLUG: [u8; 2048] = [0; 2048];

impl Block {
    /// Makes the descriptor follow the socket. Only a holder, who has the `near` end, can make it
    /// less ready; and only a holder's own calls make that necessary.
    pub fn refresh(&self, locker: Locker, near: Option<BorrowedFd<'_>>) {
        let wanted = || {
            let shown = self.get(Word::Lamps);
            let readable = self.is_readable() || (near.is_none() && shown & READABLE != 0);
            let plugged = (near.is_some() || shown & PLUGGED != 0) && !self.has_room();
            (shown, (READABLE * u64::from(readable)) | (PLUGGED * u64::from(plugged)))
        };
        // Whoever holds the lock looks again after it, and can do all that a stranger could.
        let locker =
            if near.is_some() { locker } else { Locker { patience: Duration::ZERO, ..locker } };
        while let Some(held) = self.lock(Word::LampLock, locker) {
            let (shown, lamps) = wanted();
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
            self.set(Word::Lamps, lamps);
            drop(held);
            let (shown, lamps) = wanted();
            if shown == lamps {
                break;
            }
        }
    }

    /// Finds out what the descriptor shows, after a process has died while it changed that.
    pub(super) fn recount_lamps(&self) {
        let readable = anyverbs_sys::untaken(self.far.as_fd()).is_ok_and(|bytes| bytes > 0);
        let plugged = rustix::io::ioctl_fionread(&self.far).is_ok_and(|bytes| bytes > 0);
        self.set(Word::Lamps, (READABLE * u64::from(readable)) | (PLUGGED * u64::from(plugged)));
    }
}
