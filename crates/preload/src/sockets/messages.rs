//! Every way to send and receive, in terms of `sendmsg` and `recvmsg`.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use anyverbs_rds::{Error, Result};
use anyverbs_sys::memory::{Fault, Region};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{MAX_IOVECS, Pointer, Socket, guarded, refuse};

/// `msghdr`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    pub name: Pointer,
    pub name_length: u32,
    pub _after_name: u32,
    pub vectors: Pointer,
    pub count: usize,
    pub control: Pointer,
    pub control_length: usize,
    pub flags: i32,
    pub _after_flags: u32,
}

impl Message {
    /// A message with this single `iovec`.
    pub fn of(vector: &mut [u64; 2]) -> Self {
        Self { vectors: Pointer::to(vector), count: 1, ..Self::default() }
    }

    /// The address and the length of each buffer.
    pub fn buffers(&self) -> Result<impl Iterator<Item = Result<(Pointer, usize)>>> {
        if self.count > MAX_IOVECS {
            return refuse(Errno::MSGSIZE);
        }
        Ok((0..self.count).map(|index| match self.vectors.add(16 * index).read::<[u64; 2]>()? {
            [_, length] if length > isize::MAX as u64 => refuse(Errno::INVAL),
            [start, length] => Ok((Pointer(start), length as usize)),
        }))
    }

    /// Has `copy` move up to `max_length` bytes, buffer by buffer, and returns how many that was.
    pub fn copy(
        &self,
        max_length: usize,
        copy: impl Fn(usize, &Region) -> std::result::Result<(), Fault>,
    ) -> Result<usize> {
        self.buffers()?.try_fold(0, |done, buffer| {
            let (start, length) = buffer?;
            let length = length.min(max_length - done);
            copy(done, &start.region(length)?).map_or(Err(Error::FAULT), |()| Ok(done + length))
        })
    }
}

impl Socket {
    /// `sendmsg`.
    pub(super) fn send_at(self, message: Pointer, flags: c_int) -> isize {
        guarded(|| message.read()).map_or(-1, |message| self.send(&message, flags))
    }

    pub(super) fn send_to(
        self,
        mut vector: [u64; 2],
        flags: c_int,
        name: Pointer,
        name_length: u32,
    ) -> isize {
        self.send(&Message { name, name_length, ..Message::of(&mut vector) }, flags)
    }

    /// `recvmmsg`. As in the kernel, the timeout is checked only between two messages.
    pub(super) fn receive_mmsg(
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
        self.for_each_mmsghdr(messages, count, |message, first| {
            let dont_wait =
                if flags & libc::MSG_WAITFORONE != 0 && !first { libc::MSG_DONTWAIT } else { 0 };
            (first || start.elapsed() < limit).then(|| self.receive_at(message, flags | dont_wait))
        })
    }

    /// `recvmsg`.
    pub(super) fn receive_at(self, at: Pointer, flags: c_int) -> isize {
        // Write the header back first, so that a read-only one fails before a datagram is consumed.
        let Some(mut message) =
            guarded(|| at.read::<Message>().and_then(|it| at.write(&it).map(|()| it)))
        else {
            return -1;
        };
        let length = self.receive(&mut message, flags);
        if length < 0 { -1 } else { guarded(|| at.write(&message)).map_or(-1, |()| length) }
    }

    /// `recvfrom`.
    pub(super) fn receive_from(
        self,
        mut vector: [u64; 2],
        flags: c_int,
        name: Pointer,
        length: Pointer,
    ) -> isize {
        let mut message = Message { name, ..Message::of(&mut vector) };
        if name.is_null() {
            return self.receive(&mut message, flags);
        }
        let Some(capacity) =
            guarded(|| length.read_length().and_then(|it| length.write(&(it as u32)).map(|()| it)))
        else {
            return -1;
        };
        message.name_length = capacity as u32;
        let received = self.receive(&mut message, flags);
        if received < 0 {
            -1
        } else {
            guarded(|| length.write(&message.name_length)).map_or(-1, |()| received)
        }
    }

    /// `read`.
    pub fn read(self, buffer: *mut u8, length: usize) -> isize {
        let (vector, null) = ([Pointer::to(buffer).0, length as u64], Pointer::default());
        if length == 0 { 0 } else { self.receive_from(vector, 0, null, null) }
    }

    /// `readv`.
    pub fn read_vectored(self, vectors: *const libc::iovec, count: c_int) -> isize {
        let (vectors, count) = (Pointer::to(vectors.cast_mut()), count as usize);
        self.receive(&mut Message { vectors, count, ..Message::default() }, 0)
    }

    /// `write`.
    pub fn write(self, bytes: *const u8, length: usize) -> isize {
        let mut vector = [Pointer::to(bytes.cast_mut()).0, length as u64];
        self.write_vectored((&raw mut vector).cast(), 1)
    }

    /// `writev`. On a socket of sequenced packets it ends a record, which RDS refuses.
    pub fn write_vectored(self, vectors: *const libc::iovec, count: c_int) -> isize {
        let (vectors, count) = (Pointer::to(vectors.cast_mut()), count as usize);
        let flags = if matches!(self, Self::Rds(_)) { libc::MSG_EOR } else { 0 };
        self.send(&Message { vectors, count, ..Message::default() }, flags)
    }

    /// `sendmmsg` or `recvmmsg`. `one` is told whether its message is the first, and returns `None` once
    /// the timeout has expired.
    pub(super) fn for_each_mmsghdr(
        self,
        messages: Pointer,
        count: u32,
        one: impl Fn(Pointer, bool) -> Option<isize>,
    ) -> c_int {
        let count = count.min(MAX_IOVECS as u32) as c_int;
        for done in 0..count {
            let at = messages.add(done as usize * size_of::<libc::mmsghdr>());
            let length = one(at, done == 0).and_then(|length| u32::try_from(length).ok());
            if length
                .and_then(|length| guarded(|| at.add(size_of::<Message>()).write(&length)))
                .is_none()
            {
                return if done == 0 { -1 } else { done };
            }
        }
        count
    }
}
