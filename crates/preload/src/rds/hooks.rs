//! libc's socket functions. `read`, `write`, `ioctl` and `close` are with the other files'.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::messages::Message;
use super::options::is_generic;
use super::user::Pointer;
use super::{Socket, guarded, refuse};
use crate::files::{missing, next};

/// Defines functions that go on to libc unless their expression is `Some`.
macro_rules! hooks {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $ours:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the contract is the same.
            $ours.unwrap_or_else(|| unsafe {
                next!($name: unsafe extern "C-unwind" fn($($type),*) -> $result)
                    .map_or_else(|| missing(-1), |next| next($($argument),*))
            })
        }
    )*};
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

hooks! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int =
        (family == libc::AF_RDS).then(|| super::open(kind, protocol));
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, fds: Pointer) -> c_int =
        (family == libc::AF_RDS).then(unsupported);
    fn listen(fd: c_int, backlog: c_int) -> c_int = Socket::of(fd).map(|_| unsupported());
    fn shutdown(fd: c_int, how: c_int) -> c_int = Socket::of(fd).map(|_| unsupported());
    fn accept(fd: c_int, name: Pointer, length: Pointer) -> c_int = Socket::of(fd).map(|_| unsupported());
    fn accept4(fd: c_int, name: Pointer, length: Pointer, flags: c_int) -> c_int =
        Socket::of(fd).map(|_| unsupported());

    fn bind(fd: c_int, name: Pointer, length: u32) -> c_int = Socket::of(fd)
        .map(|it| it.status(|handle| handle.bind(name.read_address(length, Errno::INVAL)?)));
    fn connect(fd: c_int, name: Pointer, length: u32) -> c_int = Socket::of(fd)
        .map(|it| it.status(|handle| handle.connect(name.read_address(length, Errno::AFNOSUPPORT)?)));
    fn getsockname(fd: c_int, name: Pointer, length: Pointer) -> c_int =
        Socket::of(fd).map(|it| it.name(false, name, length));
    fn getpeername(fd: c_int, name: Pointer, length: Pointer) -> c_int =
        Socket::of(fd).map(|it| it.name(true, name, length));
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: Pointer, length: u32) -> c_int =
        Socket::of(fd).filter(|_| !is_generic(level, name)).map(|it| it.set_option(level, name, value, length));
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: Pointer, length: Pointer) -> c_int =
        Socket::of(fd).filter(|_| !is_generic(level, name)).map(|it| it.get_option(level, name, value, length));

    fn send(fd: c_int, bytes: u64, size: u64, flags: c_int) -> isize =
        Socket::of(fd).map(|it| it.send_to([bytes, size], flags, NULL, 0));
    fn sendto(fd: c_int, bytes: u64, size: u64, flags: c_int, name: Pointer, length: u32) -> isize =
        Socket::of(fd).map(|it| it.send_to([bytes, size], flags, name, length));
    fn sendmsg(fd: c_int, message: Pointer, flags: c_int) -> isize =
        Socket::of(fd).map(|it| it.send_at(message, flags));
    fn sendmmsg(fd: c_int, messages: Pointer, count: u32, flags: c_int) -> c_int = Socket::of(fd)
        .map(|it| it.several(messages, count, |message, _| Some(it.send_at(message, flags))));
    fn writev(fd: c_int, vectors: Pointer, count: c_int) -> isize = Socket::of(fd).map(Socket::write);

    fn recv(fd: c_int, bytes: u64, size: u64, flags: c_int) -> isize =
        Socket::of(fd).map(|it| it.receive_from([bytes, size], flags, NULL, NULL));
    fn recvfrom(fd: c_int, bytes: u64, size: u64, flags: c_int, name: Pointer, length: Pointer) -> isize =
        Socket::of(fd).map(|it| it.receive_from([bytes, size], flags, name, length));
    fn recvmsg(fd: c_int, message: Pointer, flags: c_int) -> isize =
        Socket::of(fd).map(|it| it.receive_at(message, flags));
    fn recvmmsg(fd: c_int, messages: Pointer, count: u32, flags: c_int, timeout: Pointer) -> c_int =
        Socket::of(fd).map(|it| it.receive_several(messages, count, flags, timeout));
    fn readv(fd: c_int, vectors: Pointer, count: c_int) -> isize = Socket::of(fd)
        .map(|it| it.receive(&mut Message { vectors, count: count as usize, ..Message::default() }, 0));

    // libc ends the program if the buffer has less `room` than it is said to.
    fn __recv_chk(fd: c_int, bytes: u64, size: u64, room: u64, flags: c_int) -> isize =
        Socket::of(fd).filter(|_| size <= room).map(|it| it.receive_from([bytes, size], flags, NULL, NULL));
    fn __recvfrom_chk(fd: c_int, bytes: u64, size: u64, room: u64, flags: c_int, name: Pointer, length: Pointer) -> isize =
        Socket::of(fd).filter(|_| size <= room).map(|it| it.receive_from([bytes, size], flags, name, length));
}
