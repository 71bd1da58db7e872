//! Socket options and `ioctl`.

use std::ffi::{c_int, c_ulong};

use anyverbs_rds::internal::{BoolOption, Handle, Limit, Timestamps, Transport};
use anyverbs_rds::{Cookie, Error, Result};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::control::{MapArgs, SOL_RDS};
use super::{Socket, info};
use crate::sockets::{Pointer, refuse};

const CANCEL_SENT_TO: c_int = 1;
const GET_MR: c_int = 2;
const FREE_MR: c_int = 3;
const RECVERR: c_int = 5;
const CONG_MONITOR: c_int = 6;
const GET_MR_FOR_DEST: c_int = 7;
const TRANSPORT: c_int = 8;
const MSG_RXPATH_LATENCY: c_int = 10;

const SET_TOS: c_ulong = 0x89E0;
const GET_TOS: c_ulong = 0x89E1;

pub const TIMESTAMP_OLD: c_int = 29;
const TIMESTAMPNS_OLD: c_int = 35;
pub const TIMESTAMP_NEW: c_int = 63;
const TIMESTAMPNS_NEW: c_int = 64;

/// A filter would see the bytes that make the descriptor readable, and no datagram.
const FILTERS: [c_int; 2] = [libc::SO_ATTACH_FILTER, libc::SO_ATTACH_BPF];

/// Whether an option can be left to the backing Unix socket: either it is a timeout, or Linux's RDS does no
/// more than store it.
fn is_generic(level: c_int, name: c_int) -> bool {
    let own = [libc::SO_DOMAIN, libc::SO_ZEROCOPY, libc::SO_PEEK_OFF];
    level == libc::SOL_SOCKET
        && limit(name).is_none()
        && timestamps(name).is_none()
        && !own.contains(&name)
        && !FILTERS.contains(&name)
}

/// What an option of the `SO_TIMESTAMP` family turns on.
fn timestamps(name: c_int) -> Option<Timestamps> {
    let variant = match name {
        TIMESTAMP_OLD => Timestamps::empty(),
        TIMESTAMP_NEW => Timestamps::NEW,
        TIMESTAMPNS_OLD => Timestamps::NANOSECONDS,
        TIMESTAMPNS_NEW => Timestamps::NANOSECONDS | Timestamps::NEW,
        _ => return None,
    };
    Some(Timestamps::ON | variant)
}

fn set_socket(
    socket: Socket,
    handle: &Handle,
    name: c_int,
    value: Pointer,
    length: usize,
) -> Result<()> {
    if let Some(limit) = limit(name) {
        return handle.set_limit(socket.fd(), limit, value.read_sized(length)?);
    }
    match (name, value.read_sized::<c_int>(length)?, timestamps(name)) {
        (_, 0, Some(_)) => handle.set_timestamps(handle.timestamps()? & Timestamps::NEW),
        (.., Some(wanted)) => handle.set_timestamps(wanted),
        (libc::SO_ZEROCOPY, on @ (0 | 1), _) => handle.set_option(BoolOption::Zerocopy, on == 1),
        (libc::SO_ZEROCOPY, ..) => refuse(Errno::INVAL),
        (libc::SO_PEEK_OFF, ..) => refuse(Errno::OPNOTSUPP),
        _ if FILTERS.contains(&name) => Err(Error::advice(
            Errno::NOPROTOOPT,
            "an RDS socket runs no socket filter, so none can be attached",
        )),
        _ => refuse(Errno::NOPROTOOPT),
    }
}

fn get_socket(handle: &Handle, name: c_int) -> Result<c_int> {
    if let Some(limit) = limit(name) {
        return Ok(2 * handle.limit(limit)? as c_int);
    }
    Ok(match (name, timestamps(name)) {
        (TIMESTAMP_NEW, Some(asked)) => handle.timestamps()?.contains(asked).into(),
        (_, Some(asked)) => (handle.timestamps()? == asked).into(),
        (libc::SO_DOMAIN, _) => libc::AF_RDS,
        (libc::SO_ZEROCOPY, _) => handle.option(BoolOption::Zerocopy)?.into(),
        (libc::SO_PEEK_OFF, _) => return refuse(Errno::OPNOTSUPP),
        _ => return refuse(Errno::NOPROTOOPT),
    })
}

fn limit(name: c_int) -> Option<Limit> {
    match name {
        libc::SO_SNDBUF | libc::SO_SNDBUFFORCE => Some(Limit::Send),
        libc::SO_RCVBUF | libc::SO_RCVBUFFORCE => Some(Limit::Receive),
        _ => None,
    }
}

fn exactly<T: FromBytes + IntoBytes>(value: Pointer, length: usize) -> Result<T> {
    if length == size_of::<T>() { value.read() } else { refuse(Errno::INVAL) }
}

fn set_rds(handle: &Handle, name: c_int, value: Pointer, length: usize) -> Result<()> {
    let switch = |switch| handle.set_option(switch, value.read_sized::<c_int>(length)? != 0);
    match name {
        CANCEL_SENT_TO if handle.addresses()?[0].is_none() => refuse(Errno::NOTCONN),
        CANCEL_SENT_TO => handle.cancel(value.read_address(length as u32, Errno::INVAL)?),
        GET_MR => exactly::<MapArgs>(value, length)?.register(handle).map(drop),
        GET_MR_FOR_DEST => {
            let skipped = size_of::<libc::sockaddr_storage>();
            exactly::<MapArgs>(value.add(skipped), length.wrapping_sub(skipped))?
                .register(handle)
                .map(drop)
        }
        FREE_MR => match exactly::<[u64; 2]>(value, length)? {
            // Freed keys are revoked at once, so there is never anything to flush.
            [0, _] if handle.transport()? == Some(Transport::Ib) => Ok(()),
            [cookie, _] => handle.free(Cookie(cookie)),
        },
        RECVERR => switch(BoolOption::ReportErrors),
        CONG_MONITOR => switch(BoolOption::MonitorCongestion),
        TRANSPORT if handle.transport()?.is_some() => refuse(Errno::OPNOTSUPP),
        TRANSPORT => match exactly::<c_int>(value, length)? {
            0 => handle.set_transport(Transport::Ib),
            1 => refuse(Errno::NOPROTOOPT),
            2 => handle.set_transport(Transport::Tcp),
            _ => refuse(Errno::INVAL),
        },
        TIMESTAMP_OLD | TIMESTAMP_NEW => {
            let on = exactly::<c_int>(value, length).map_err(|_| Error::FAULT)? != 0;
            // At this level Linux never takes back the choice of the new format.
            let mut wanted = handle.timestamps()?;
            wanted.set(Timestamps::ON, on);
            if name == TIMESTAMP_NEW {
                wanted |= Timestamps::NEW;
            }
            handle.set_timestamps(wanted)
        }
        MSG_RXPATH_LATENCY => match exactly::<[u8; 4]>(value, length) {
            Ok([0, ..]) => handle.set_traces(0),
            Ok(traces @ [count @ ..=3, ..])
                if traces[1..=count.into()].iter().all(|&stage| stage < 3) =>
            {
                handle.set_traces(u32::from_ne_bytes(traces))
            }
            _ => Err(Error::FAULT),
        },
        _ => refuse(Errno::NOPROTOOPT),
    }
}

impl Socket {
    /// Returns `None` for a request that the Unix socket behind the descriptor answers as well.
    pub fn ioctl(self, request: c_ulong, argument: *mut u8) -> Option<c_int> {
        let argument = Pointer::to(argument);
        match request {
            SET_TOS => Some(self.status(|handle| handle.set_tos(argument.read()?))),
            GET_TOS => Some(self.status(|handle| argument.write(&handle.tos()?))),
            _ => None,
        }
    }

    pub fn set_option(
        self,
        level: c_int,
        name: c_int,
        value: Pointer,
        length: u32,
    ) -> Option<c_int> {
        (!is_generic(level, name)).then(|| self.set(level, name, value, length))
    }

    pub fn get_option(
        self,
        level: c_int,
        name: c_int,
        value: Pointer,
        length: Pointer,
    ) -> Option<c_int> {
        (!is_generic(level, name)).then(|| self.get(level, name, value, length))
    }

    fn set(self, level: c_int, name: c_int, value: Pointer, length: u32) -> c_int {
        self.status(|handle| {
            let length = c_int::try_from(length).or_else(|_| refuse(Errno::INVAL))? as usize;
            match level {
                SOL_RDS => set_rds(handle, name, value, length),
                libc::SOL_SOCKET => set_socket(self, handle, name, value, length),
                _ => refuse(Errno::NOPROTOOPT),
            }
        })
    }

    fn get(self, level: c_int, name: c_int, value: Pointer, length: Pointer) -> c_int {
        let got = self.call(|handle| {
            let capacity = length.read_length()?;
            let number: c_int = match (level, name) {
                (libc::SOL_SOCKET, _) => get_socket(handle, name)?,
                (SOL_RDS, RECVERR | TRANSPORT) if capacity < size_of::<c_int>() => {
                    return refuse(Errno::INVAL);
                }
                (SOL_RDS, RECVERR) => handle.option(BoolOption::ReportErrors)?.into(),
                (SOL_RDS, TRANSPORT) => handle.transport()?.map_or(-1, |it| it as c_int),
                (SOL_RDS, _) => {
                    let (size, records) = info::records(handle.service(), name)?;
                    length.write(&(records.len() as u32))?;
                    return if records.len() > capacity {
                        refuse(Errno::NOSPC)
                    } else {
                        value.write(&records[..]).map(|()| size)
                    };
                }
                _ => return refuse(Errno::NOPROTOOPT),
            };
            let bytes = &number.as_bytes()[..capacity.min(size_of::<c_int>())];
            value.write(bytes).and_then(|()| length.write(&(bytes.len() as u32))).map(|()| 0)
        });
        got.unwrap_or(-1)
    }
}
