//! What `poll` and `epoll` report for a socket whose readiness we control.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyverbs_sys::readiness::Readiness;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

const READABLE: Readiness = Readiness { readable: true, unwritable: false };
const UNWRITABLE: Readiness = Readiness { readable: false, unwritable: true };

/// The near and the far end of a stream socket and of a packet socket.
fn pairs() -> [(OwnedFd, OwnedFd); 2] {
    [SocketType::STREAM, SocketType::SEQPACKET].map(|kind| {
        let ends = net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None).unwrap();
        Readiness::prepare(ends.0.as_fd()).unwrap();
        ends
    })
}

fn polled(near: BorrowedFd<'_>) -> Readiness {
    let mut fds = [PollFd::new(&near, PollFlags::IN | PollFlags::OUT)];
    poll(&mut fds, Some(&Timespec::default())).unwrap();
    let has = |flag| fds[0].revents().contains(flag);
    Readiness { readable: has(PollFlags::IN), unwritable: !has(PollFlags::OUT) }
}

#[test]
fn poll_and_query_follow_every_change_of_state() {
    let both = Readiness { readable: true, unwritable: true };
    let states = [Readiness::default(), READABLE, UNWRITABLE, both];
    for (near, far) in pairs() {
        let (near, far, mut readiness) = (near.as_fd(), far.as_fd(), Readiness::default());
        for state in states.into_iter().flat_map(|from| states.map(|to| [from, to])).flatten() {
            readiness.set(state, Some(near), far);
            let queried = [Some(near), None].map(|near| Readiness::query(near, far));
            assert_eq!((readiness, polled(near), queried), (state, state, [state; 2]));
        }
    }
}

#[test]
fn the_far_end_alone_adds_readiness() {
    for (near, far) in pairs() {
        let (near, far, mut readiness) = (near.as_fd(), far.as_fd(), Readiness::default());
        readiness.set(UNWRITABLE, Some(near), far);
        readiness.set(READABLE, None, far);
        assert_eq!(polled(near), READABLE);
    }
}

#[test]
fn each_edge_is_reported_once_and_leaves_no_byte_behind() -> io::Result<()> {
    for (near, far) in pairs() {
        let (near, far, mut readiness) = (near.as_fd(), far.as_fd(), Readiness::default());
        let watcher = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&watcher, near, epoll::EventData::new_u64(0), flags)?;
        let edges = || {
            let mut events = [MaybeUninit::uninit(); 2];
            epoll::wait(&watcher, &mut events, Some(&Timespec::default())).unwrap().0.len()
        };
        readiness.signal_edge(None, far);
        assert_eq!(edges(), 0, "a socket that is not readable has no edge");
        readiness.set(READABLE, Some(near), far);
        assert_eq!([edges(), edges()], [1, 0]);
        for (near_if_held, bytes) in [(Some(near), 1), (None, 2), (None, 3)] {
            readiness.signal_edge(near_if_held, far);
            assert_eq!([edges(), edges()], [1, 0]);
            assert_eq!(rustix::io::ioctl_fionread(near)?, bytes);
        }
        readiness.discard_edges(near);
        assert_eq!(polled(near), READABLE);
        readiness.set(Readiness::default(), Some(near), far);
        assert_eq!(polled(near), Readiness::default());
    }
    Ok(())
}
