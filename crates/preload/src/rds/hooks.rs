//! libc's socket functions. `read`, `write`, `ioctl` and `close` are with the other files'.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyverbs_rds::internal::Switch;
use rustix::io::Errno;

use super::messages::Message;
use super::options::is_generic;
use super::user::Pointer;
use super::{Socket, guarded, refuse};
use crate::files::{self, Descriptor, Kind, descriptor_hooks, fail};

/// Carries out a call on a descriptor, if that is ours.
#[inline]
fn on_socket<T: From<i8>>(fd: c_int, call: impl FnOnce(Socket) -> T) -> Option<T> {
    Descriptor::of(fd).map(|it| match it.kind {
        Kind::Rds => call(Socket(it)),
        Kind::CmChannel | Kind::MadFile | Kind::Events => fail(libc::ENOTSOCK),
    })
}

/// The headers of the first `count` of these `mmsghdr`.
fn headers(messages: Pointer, count: c_int) -> impl Iterator<Item = *const libc::msghdr> {
    (0..count as usize).map(move |index| messages.add(index * size_of::<libc::mmsghdr>()).raw())
}

fn unsupported() -> c_int {
    guarded(|| refuse(Errno::OPNOTSUPP)).unwrap_or(-1)
}

impl Socket {
    /// `getsockname` or `getpeername`.
    fn name(self, peer: bool, name: Pointer, length: Pointer) -> c_int {
        self.status(|handle| {
            let unspecified = |like: SocketAddr| {
                SocketAddr::new(
                    if like.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) },
                    0,
                )
            };
            let address = match handle.addresses()? {
                [_, None] if peer => return refuse(Errno::NOTCONN),
                [_, connected] if peer => connected,
                [bound, connected] => bound.or(connected.map(unspecified)),
            };
            length.write(&name.write_address(length.read_length()?, address)?)
        })
    }

    fn send_to(self, mut vector: [u64; 2], flags: c_int, name: Pointer, name_length: u32) -> isize {
        self.send(&Message { name, name_length, ..Message::of(&mut vector) }, flags)
    }

    /// An edge for every datagram costs a system call for each, so it is given only once an epoll
    /// instance is to watch for edges. A bad `event` is left for `epoll_ctl` to refuse.
    fn on_watched(self, event: Pointer) {
        files::keeping_errno(|| {
            self.call(|handle| match event.read::<c_int>()? & libc::EPOLLET {
                0 => Ok(()),
                _ => handle.set_switch(Switch::EdgeTriggered, true),
            })
        });
    }

    /// As in the kernel, the time is looked at only between two messages.
    fn receive_several(
        self,
        messages: Pointer,
        count: u32,
        flags: c_int,
        timeout: Pointer,
    ) -> c_int {
        let limit = || {
            timeout.read().map(|[seconds, nanoseconds]: [u64; 2]| {
                Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds))
            })
        };
        let Some(limit) = (if timeout.is_null() { Some(Duration::MAX) } else { guarded(limit) })
        else {
            return -1;
        };
        let start = Instant::now();
        self.several(messages, count, |message, first| {
            let hurried =
                if flags & libc::MSG_WAITFORONE != 0 && !first { libc::MSG_DONTWAIT } else { 0 };
            (first || start.elapsed() < limit).then(|| self.receive_at(message, flags | hurried))
        })
    }
}

const NULL: Pointer = Pointer(0);

descriptor_hooks! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int =
        (family == libc::AF_RDS).then(|| super::open(kind, protocol));
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, fds: Pointer) -> c_int =
        (family == libc::AF_RDS).then(unsupported);
    fn listen(fd: c_int, backlog: c_int) -> c_int = on_socket(fd, |_| unsupported());
    fn shutdown(fd: c_int, how: c_int) -> c_int = on_socket(fd, |_| unsupported());
    fn accept(fd: c_int, name: Pointer, length: Pointer) -> c_int = on_socket(fd, |_| unsupported());
    fn accept4(fd: c_int, name: Pointer, length: Pointer, flags: c_int) -> c_int =
        on_socket(fd, |_| unsupported());

    fn bind(fd: c_int, name: Pointer, length: u32) -> c_int =
        on_socket(fd, |it| it.status(|handle| handle.bind(name.read_address(length, Errno::INVAL)?)));
    fn connect(fd: c_int, name: Pointer, length: u32) -> c_int =
        on_socket(fd, |it| it.status(|handle| handle.connect(name.read_address(length, Errno::AFNOSUPPORT)?)));
    fn getsockname(fd: c_int, name: Pointer, length: Pointer) -> c_int =
        on_socket(fd, |it| it.name(false, name, length));
    fn getpeername(fd: c_int, name: Pointer, length: Pointer) -> c_int =
        on_socket(fd, |it| it.name(true, name, length));
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: Pointer, length: u32) -> c_int =
        Socket::of(fd).filter(|_| !is_generic(level, name)).map(|it| it.set_option(level, name, value, length));
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: Pointer, length: Pointer) -> c_int =
        Socket::of(fd).filter(|_| !is_generic(level, name)).map(|it| it.get_option(level, name, value, length));
    fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: Pointer) -> c_int = {
        if let Some(socket) = Socket::of(fd).filter(|_| operation != libc::EPOLL_CTL_DEL) {
            socket.on_watched(event);
        }
        None
    };

    fn send(fd: c_int, bytes: u64, size: u64, flags: c_int) -> isize =
        on_socket(fd, |it| it.send_to([bytes, size], flags, NULL, 0));
    fn sendto(fd: c_int, bytes: u64, size: u64, flags: c_int, name: Pointer, length: u32) -> isize =
        on_socket(fd, |it| it.send_to([bytes, size], flags, name, length));
    fn sendmsg(fd: c_int, message: Pointer, flags: c_int) -> isize =
        on_socket(fd, |it| it.send_at(message, flags)), then |_| files::on_sent(message.raw());
    fn sendmmsg(fd: c_int, messages: Pointer, count: u32, flags: c_int) -> c_int =
        on_socket(fd, |it| it.several(messages, count, |message, _| Some(it.send_at(message, flags)))),
        then |sent| headers(messages, sent).for_each(|it| files::on_sent(it));

    fn recv(fd: c_int, bytes: u64, size: u64, flags: c_int) -> isize =
        on_socket(fd, |it| it.receive_from([bytes, size], flags, NULL, NULL));
    fn recvfrom(fd: c_int, bytes: u64, size: u64, flags: c_int, name: Pointer, length: Pointer) -> isize =
        on_socket(fd, |it| it.receive_from([bytes, size], flags, name, length));
    fn recvmsg(fd: c_int, message: Pointer, flags: c_int) -> isize =
        on_socket(fd, |it| it.receive_at(message, flags)), then |_| files::on_received(message.raw());
    fn recvmmsg(fd: c_int, messages: Pointer, count: u32, flags: c_int, timeout: Pointer) -> c_int =
        on_socket(fd, |it| it.receive_several(messages, count, flags, timeout)),
        then |received| headers(messages, received).for_each(|it| files::on_received(it));

    // libc ends the program if the buffer has less `room` than it is said to.
    fn __recv_chk(fd: c_int, bytes: u64, size: u64, room: u64, flags: c_int) -> isize =
        Socket::of(fd).filter(|_| size <= room).map(|it| it.receive_from([bytes, size], flags, NULL, NULL));
    fn __recvfrom_chk(fd: c_int, bytes: u64, size: u64, room: u64, flags: c_int, name: Pointer, length: Pointer) -> isize =
        Socket::of(fd).filter(|_| size <= room).map(|it| it.receive_from([bytes, size], flags, name, length));
}
