//! Keeps a descriptor readable or writable exactly while a condition holds.

use std::os::fd::BorrowedFd;

use rustix::io::ioctl_fionread;
use rustix::net::{self, RecvFlags, SendFlags};

/// More than a quarter of the smallest send buffer, which is where Linux stops calling it writable.
const FILLER_LEN: usize = 2048;

/// What `poll` and `epoll` report for a Unix socket, the *near* end, which we control through its
/// peer, the *far* end. The default is the state of a new socket.
///
/// The caller keeps the ends and this record of their state, which may be in different processes,
/// and makes one change at a time. A process that lacks the near end can only add readiness.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// A byte from the far end is queued in the near end.
    pub readable: bool,
    /// A filler that uses up the near end's send buffer is queued in the far end.
    pub unwritable: bool,
}

impl Readiness {
    /// Shrinks a near end's send buffer, without which it cannot be made unwritable.
    pub fn prepare(near: BorrowedFd<'_>) -> rustix::io::Result<()> {
        net::sockopt::set_socket_send_buffer_size(near, 0)
    }

    /// Asks the kernel. Without the near end, a byte that is still being sent counts as queued.
    pub fn query(near: Option<BorrowedFd<'_>>, far: BorrowedFd<'_>) -> Self {
        let queued = |end| ioctl_fionread(end).unwrap_or(0);
        let bytes = near.map_or_else(|| crate::output_queue_len(far).unwrap_or(0), queued);
        Self { readable: bytes > 0, unwritable: queued(far) > 0 }
    }

    /// Changes the socket's readiness to `new`. What stays the same costs no system call.
    #[inline]
    pub fn set(&mut self, new: Self, near: Option<BorrowedFd<'_>>, far: BorrowedFd<'_>) {
        let old = std::mem::replace(self, new);
        match (old.readable, new.readable, near) {
            (false, true, _) => enqueue(far, 1),
            (true, false, Some(near)) => dequeue(near, 1),
            _ => {}
        }
        match (old.unwritable, new.unwritable, near) {
            (false, true, Some(near)) => enqueue(near, FILLER_LEN),
            (true, false, _) => dequeue(far, FILLER_LEN),
            _ => {}
        }
    }

    /// Wakes the `EPOLLET` watchers of a socket that is readable already, which takes new data.
    /// Without the near end the old byte stays, until [`discard_edges`](Self::discard_edges).
    pub fn signal_edge(self, near: Option<BorrowedFd<'_>>, far: BorrowedFd<'_>) {
        if self.readable {
            // The new byte comes before the old one goes, so the socket stays readable.
            enqueue(far, 1);
            if let Some(near) = near {
                dequeue(near, 1);
            }
        }
    }

    /// Takes out the bytes of earlier edges, except the one that keeps the socket readable. A
    /// datagram socket does not tell how many it holds, so this is for the other types.
    pub fn discard_edges(self, near: BorrowedFd<'_>) {
        for _ in u64::from(self.readable)..ioctl_fionread(near).unwrap_or(0) {
            dequeue(near, 1);
        }
    }
}

// These two fail only if the socket is closed, or the program has used it with a raw system call.

fn enqueue(from: BorrowedFd<'_>, length: usize) {
    let _ = net::send(from, &[0; FILLER_LEN][..length], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

fn dequeue(at: BorrowedFd<'_>, length: usize) {
    let mut buffer = [std::mem::MaybeUninit::<u8>::uninit(); FILLER_LEN];
    let _ = net::recv(at, &mut buffer[..length], RecvFlags::DONTWAIT);
}
