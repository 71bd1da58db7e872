//! The control messages of `sendmsg`, as `<linux/rds.h>` has them.

use anyverbs_rds::internal::{
    Action, BoolOption, Handle, MAX_MESSAGE, Operation, SendArgs, Vector,
};
use anyverbs_rds::{Atomic, Cookie, Error, Result};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sockets::{MAX_IOVECS, Pointer, refuse};

pub const SOL_RDS: i32 = 276;

const RDMA_ARGS: i32 = 1;
pub const RDMA_DEST: i32 = 2;
const RDMA_MAP: i32 = 3;
const ATOMIC_FADD: i32 = 6;
const ATOMIC_CSWP: i32 = 7;
const MASKED_ATOMIC_FADD: i32 = 8;
const MASKED_ATOMIC_CSWP: i32 = 9;
const ZCOPY_COOKIE: i32 = 12;

const READWRITE: u64 = 0x01;
const FENCE: u64 = 0x02;
const USE_ONCE: u64 = 0x08;
const NOTIFY_ME: u64 = 0x20;
const SILENT: u64 = 0x40;

/// `cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CmsgHeader {
    pub length: usize,
    pub level: i32,
    pub kind: i32,
}

/// `rds_get_mr_args`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct MapArgs {
    memory: Pointer,
    length: usize,
    cookie: Pointer,
    flags: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RdmaArgs {
    cookie: u64,
    offset: u64,
    remote_length: u64,
    vectors: Pointer,
    count: usize,
    flags: u64,
    token: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct AtomicArgs {
    cookie: u64,
    local: u64,
    offset: u64,
    operands: [u64; 4],
    flags: u64,
    token: u64,
}

impl MapArgs {
    pub fn register(self, handle: &Handle) -> Result<Cookie> {
        handle.check_rdma()?;
        let memory = self.memory.region(self.length).or_else(|_| refuse(Errno::INVAL))?;
        crate::memory::watch(&memory);
        let cookie = handle.register(&memory, self.flags & USE_ONCE != 0)?;
        if !self.cookie.is_null() {
            self.cookie.write(&cookie.0).inspect_err(|_| drop(handle.free(cookie)))?;
        }
        Ok(cookie)
    }
}

fn operation(
    action: Action,
    [cookie, offset, flags, token]: [u64; 4],
    local: &[Vector],
) -> Result<Operation> {
    for &[address, length] in local {
        let range = Pointer(address).region(length as usize)?;
        range.populate(action != Action::Write).map_err(|_| Error::FAULT)?;
    }
    let [notify, silent, fence] = [NOTIFY_ME, SILENT, FENCE].map(|flag| flags & flag != 0);
    let (length, vectors) =
        (local.iter().map(|[_, length]| length).sum::<u64>() as u32, local.len() as u16);
    Ok(Operation {
        action,
        cookie: Cookie(cookie),
        offset,
        length,
        vectors,
        token,
        notify,
        silent,
        fence,
    })
}

impl RdmaArgs {
    fn check(&self, buffer: &mut [Vector]) -> Result<Operation> {
        if self.count > MAX_IOVECS || self.remote_length > MAX_MESSAGE as u64 {
            return refuse(Errno::MSGSIZE);
        }
        let local = &mut buffer[..self.count];
        self.vectors.read_into(local.as_mut_bytes())?;
        let add = |sum: u64, &[address, length]: &Vector| {
            address.checked_add(length).filter(|_| length > 0).and(sum.checked_add(length))
        };
        if !local
            .iter()
            .try_fold(0, add)
            .is_some_and(|total| (1..=self.remote_length).contains(&total))
        {
            return refuse(Errno::INVAL);
        }
        let action = if self.flags & READWRITE != 0 { Action::Write } else { Action::Read };
        operation(action, [self.cookie, self.offset, self.flags, self.token], local)
    }
}

impl AtomicArgs {
    fn check(&self, kind: i32) -> Result<Operation> {
        let [first, second, compare_mask, swap_mask] = self.operands;
        let atomic = match kind {
            ATOMIC_FADD => Atomic::FetchAdd(first),
            ATOMIC_CSWP => Atomic::CompareSwap { compare: first, swap: second },
            MASKED_ATOMIC_FADD => Atomic::MaskedFetchAdd { add: first, no_carry: second },
            _ => {
                Atomic::MaskedCompareSwap { compare: first, swap: second, compare_mask, swap_mask }
            }
        };
        if !self.local.is_multiple_of(8) {
            return Err(Error::FAULT);
        }
        operation(
            Action::Atomic(atomic),
            [self.cookie, self.offset, self.flags, self.token],
            &[[self.local, 8]],
        )
    }
}

/// What a message's control messages ask for. Each kind can be there once.
#[derive(Default)]
struct ControlMessages {
    rdma: Option<RdmaArgs>,
    atomic: Option<(i32, AtomicArgs)>,
    cookie: Option<std::result::Result<u64, MapArgs>>,
    zerocopy: Option<u32>,
}

impl ControlMessages {
    fn read(control: Pointer, length: usize) -> Result<Self> {
        let (mut parsed, mut at) = (Self::default(), 0);
        while length.saturating_sub(at) >= size_of::<CmsgHeader>() {
            let header: CmsgHeader = control.add(at).read()?;
            if !(size_of::<CmsgHeader>()..=length - at).contains(&header.length) {
                return refuse(Errno::INVAL);
            }
            let (body, size) = (
                control.add(at + size_of::<CmsgHeader>()),
                header.length - size_of::<CmsgHeader>(),
            );
            let invalid = match header.kind {
                _ if header.level != SOL_RDS => false,
                RDMA_ARGS => parsed.rdma.replace(body.read_sized(size)?).is_some(),
                RDMA_DEST => parsed.cookie.replace(Ok(body.read_sized(size)?)).is_some(),
                RDMA_MAP => parsed.cookie.replace(Err(body.read_sized(size)?)).is_some(),
                ATOMIC_FADD..=MASKED_ATOMIC_CSWP => {
                    parsed.atomic.replace((header.kind, body.read_sized(size)?)).is_some()
                }
                ZCOPY_COOKIE => parsed.zerocopy.replace(body.read_sized(size)?).is_some(),
                _ => true,
            };
            let operates = parsed.rdma.is_some() || parsed.atomic.is_some();
            if invalid || (operates && (parsed.cookie.is_some() || parsed.zerocopy.is_some())) {
                return refuse(Errno::INVAL);
            }
            at += header.length.next_multiple_of(8);
        }
        Ok(parsed)
    }
}

/// Adds what the control messages ask for to a message, and has `send` send it.
#[inline(never)]
pub fn send_with(
    handle: &Handle,
    (control, length): (Pointer, usize),
    flags: i32,
    message: SendArgs<'_>,
    send: impl FnOnce(&SendArgs<'_>) -> Result<()>,
) -> Result<()> {
    handle.check_send(message.to, message.length)?;
    if length > i32::MAX as usize {
        return refuse(Errno::NOBUFS);
    }
    let ControlMessages { rdma, atomic, cookie, zerocopy } =
        ControlMessages::read(control, length)?;
    let is_zerocopy = flags & libc::MSG_ZEROCOPY != 0
        && handle.option(BoolOption::Zerocopy)?
        && message.length > 0;
    if is_zerocopy && handle.check_rdma().is_ok() {
        return refuse(Errno::OPNOTSUPP);
    }
    if zerocopy.is_some() && !is_zerocopy {
        return refuse(Errno::INVAL);
    }

    let mut vectors = [[0; 2]; MAX_IOVECS + 1];
    let rdma = rdma.map(|args| args.check(&mut vectors)).transpose()?;
    let count = rdma.map_or(0, |it| usize::from(it.vectors));
    vectors[count] = [atomic.as_ref().map_or(0, |(_, args)| args.local), 8];
    let atomic = atomic.map(|(kind, args)| args.check(kind)).transpose()?;
    let vectors = &mut vectors[..count + usize::from(atomic.is_some())];
    let message = SendArgs { operations: [rdma, atomic], zerocopy, ..message };
    if !vectors.is_empty() {
        let region = |&[address, length]: &Vector| Pointer(address).region(length as usize);
        let regions = vectors.iter().map(region).collect::<Result<Vec<_>>>()?;
        regions.iter().for_each(crate::memory::watch);
        return handle
            .with_loans(regions, vectors, |vectors| send(&SendArgs { vectors, ..message }));
    }
    let with = |cookie| send(&SendArgs { cookie, ..message });
    match cookie {
        None => with(None),
        Some(Ok(given)) => {
            handle.check_cookie(Cookie(given)).and_then(|()| with(Some(Cookie(given))))
        }
        Some(Err(args)) => {
            let made = args.register(handle)?;
            with(Some(made)).inspect_err(|_| drop(handle.free(made)))
        }
    }
}
