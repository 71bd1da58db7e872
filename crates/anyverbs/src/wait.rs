//! Waiting for an event queue's socket, so that each operation is written once for threads and for tokio.

use std::os::fd::BorrowedFd;
use std::task::{Context, Poll, Waker};

use rustix::event::{PollFd, PollFlags, poll};

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Blocking,
    #[cfg(feature = "tokio")]
    Tokio,
}

impl Mode {
    pub async fn readable(self, fd: BorrowedFd<'_>) -> Result<()> {
        let waited = match self {
            Self::Blocking => {
                let mut fds = [PollFd::new(&fd, PollFlags::IN)];
                rustix::io::retry_on_intr(|| poll(&mut fds, None))
                    .map(drop)
                    .map_err(std::io::Error::from)
            }
            #[cfg(feature = "tokio")]
            Self::Tokio => {
                // A copy, since several tasks may wait and the reactor takes each descriptor once.
                let register = || {
                    let socket = std::os::unix::net::UnixStream::from(fd.try_clone_to_owned()?);
                    socket.set_nonblocking(true)?;
                    tokio::net::UnixStream::from_std(socket)
                };
                async { register()?.readable().await }.await
            }
        };
        waited.map_err(Error::new)
    }
}

/// Runs an operation in [`Mode::Blocking`], in which it never has to be polled twice.
pub(crate) fn block_on<T>(operation: impl Future<Output = T>) -> T {
    match std::pin::pin!(operation).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a blocking wait returns when it is over"),
    }
}
