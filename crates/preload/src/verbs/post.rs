//! Posting lists of work requests.

use std::cell::Cell;
use std::ffi::c_int;

use anyverbs_device::{Error, Poster};
use anyverbs_sys::checkers;
use anyverbs_transport::{
    Bind, Data, Destination, Operation, PostError, QpType, Remote, Request, SendFlags, Sge, limits,
};
use anyverbs_wire::{AtomicOp, Lkey, Qpn, Rkey, Trailer, cold_path};

use super::memory::{self, TYPE_1, TYPE_2};
use super::qp::{Qp, check_many_sges, describe_call};
use super::{Mw, Srq};
use crate::abi::*;
use crate::boundary::{Result, array, attempt_unannotated, status};

const INLINE: u32 = 1 << 3;
const IP_CSUM: u32 = 1 << 4;
const WRITE: u32 = 0;
const SEND: u32 = 2;
const READ: u32 = 4;

#[inline(always)]
pub fn flags(bits: u32) -> Result<SendFlags> {
    if bits & IP_CSUM != 0 {
        cold_path();
        return Err(Error::Unsupported("checksum offload"));
    }
    Ok(SendFlags::from_bits_truncate(bits as u8))
}

/// Binds a window of type `mw_type` under a key whose low byte is that of `key`.
pub fn bind(qp: &Qp, mw: &Mw, mw_type: u32, key: u32, to: &ibv_mw_bind_info) -> Result<Operation> {
    qp.device.check_same("memory window", mw)?;
    to.mr.find().map_or(Ok(()), |mr| qp.device.check_same("MR", &mr.device))?;
    if mw.public(|c| c.kind) != mw_type {
        return Err(Error::Invalid(
            "a type 1 window is bound by ibv_bind_mw, and a type 2 one by a work request",
        ));
    }
    Ok(Operation::Bind(Bind {
        key: Rkey(mw.public(|c| c.handle) & !0xFF | key & 0xFF),
        region: Lkey(to.mr.find().map_or(0, |mr| mr.key)),
        address: to.addr,
        length: to.length,
        access: memory::access(to.mw_access_flags)?,
    }))
}

/// # Safety
/// The fields that the opcode calls for must be valid. Programs built with old headers pass
/// shorter structures, so no others are read.
#[inline(always)]
unsafe fn operation(qp: &Qp, wr: *const ibv_send_wr, opcode: u32) -> Result<Operation> {
    // SAFETY: the caller's promise.
    unsafe {
        let remote = || Remote { address: (*wr).wr.rdma.0, key: Rkey((*wr).wr.rdma.1) };
        let immediate = || u32::from_be((*wr).imm_data);
        let atomic = |op| {
            Operation::Atomic(
                Remote { address: (*wr).wr.atomic.remote_addr, key: Rkey((*wr).wr.atomic.rkey) },
                op,
            )
        };
        Ok(match opcode {
            WRITE => Operation::Write(remote(), None),
            1 => Operation::Write(remote(), Some(immediate())),
            SEND => Operation::Send(Trailer::None),
            3 => Operation::Send(Trailer::Immediate(immediate())),
            READ => Operation::Read(remote()),
            5 => atomic(AtomicOp::CompareSwap {
                compare: (*wr).wr.atomic.compare_add,
                swap: (*wr).wr.atomic.swap,
            }),
            6 => atomic(AtomicOp::FetchAdd((*wr).wr.atomic.compare_add)),
            7 => Operation::Invalidate(Rkey((*wr).imm_data)),
            8 => bind(qp, (*wr).mw.get()?, TYPE_2, (*wr).rkey, &(*wr).bind_info)?,
            9 => Operation::Send(Trailer::Invalidate(Rkey((*wr).imm_data))),
            15 => Operation::AtomicWrite(remote()),
            _ => return Err(Error::Invalid("the opcode is unknown")),
        })
    }
}

/// The bytes of an inline entry, which needs no key.
///
/// # Safety
/// The entry must name memory that can be read.
#[inline(always)]
unsafe fn inline_bytes<'a>(sge: &Sge) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { array(std::ptr::with_exposed_provenance(sge.address as usize), sge.length as usize) }
}

/// # Safety
/// That of [`inline_bytes`], for each entry.
#[inline(never)]
unsafe fn gather<'a>(qp: &Qp, sges: &[Sge], buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    let mut length = 0;
    for sge in sges {
        let part = buffer
            .get_mut(length..length + sge.length as usize)
            .ok_or(PostError::InlineTooLong(qp.capacity.inline))?;
        // SAFETY: the caller's promise.
        part.copy_from_slice(unsafe { inline_bytes(sge) });
        length += part.len();
    }
    // A message may have padding that was never written.
    checkers::make_defined(&buffer[..length]);
    Ok(&buffer[..length])
}

/// # Safety
/// `wr` must be a valid request for this type of QP.
#[inline(always)]
unsafe fn post_one(qp: &Qp, poster: &mut Poster<'_>, wr: *const ibv_send_wr) -> Result<()> {
    // The commonest work requests get their own inlined copies, with the branches resolved at compile time.
    // SAFETY: the caller's promise.
    unsafe {
        match ((*wr).opcode, (*wr).num_sge, qp.qp_type) {
            (WRITE, 1, QpType::Rc) => post_as(qp, poster, wr, (WRITE, 1, QpType::Rc)),
            (SEND, 1, QpType::Rc) => post_as(qp, poster, wr, (SEND, 1, QpType::Rc)),
            shape => post_as(qp, poster, wr, shape),
        }
    }
}

/// # Safety
/// That of [`post_one`], and the shape must be the request's.
#[inline(always)]
unsafe fn post_as(
    qp: &Qp,
    poster: &mut Poster<'_>,
    wr: *const ibv_send_wr,
    (opcode, count, qp_type): (u32, u32, QpType),
) -> Result<()> {
    // SAFETY: the caller's promise. The count is bounded before the list is touched.
    unsafe {
        let operation = operation(qp, wr, opcode)?;
        qp.capabilities.check_operation(&operation)?;
        let has_data = !matches!(operation, Operation::Bind(_) | Operation::Invalidate(_));
        let count = if has_data { count } else { 0 };
        if count > qp.common_sges {
            check_many_sges(qp, count as usize, matches!(operation, Operation::Read(_)))?;
        }
        let sges = array((*wr).sg_list, count as usize);
        let destination = match qp_type {
            QpType::Ud if matches!(operation, Operation::Send(_)) => {
                let Fields(ah, number, qkey) = &(*wr).wr.ud;
                Destination::Datagram {
                    route: ah.get()?.route_for(qp)?,
                    qp: Qpn::new(*number),
                    qkey: *qkey,
                }
            }
            QpType::XrcSend => Destination::XrcSrq((*wr).remote_srqn),
            _ => Destination::Peer,
        };
        let request = Request {
            id: (*wr).wr_id,
            operation,
            data: Data::Registered(sges),
            destination,
            flags: flags((*wr).send_flags)?,
        };
        // The flag applies to SENDs and WRITEs only, and adapters ignore it elsewhere.
        if (*wr).send_flags & INLINE != 0
            && !matches!(operation, Operation::Read(_) | Operation::Atomic(..))
        {
            let mut buffer;
            let bytes = match sges {
                [only] if !checkers::tracks_all_accesses() => inline_bytes(only),
                _ => {
                    buffer = [0; limits::INLINE as usize];
                    gather(qp, sges, &mut buffer)?
                }
            };
            return Ok(poster.post(&Request { data: Data::Inline(bytes), ..request })?);
        }
        Ok(poster.post(&request)?)
    }
}

/// Runs `post`, which moves `current` along its list, and on failure stores that work request in `bad`.
/// `call` names the verb for the log, given a description of the request.
#[inline(always)]
fn with_bad_wr<W>(
    list: *const W,
    bad: *mut *const W,
    call: impl FnOnce(&str) -> String,
    post: impl FnOnce(&Cell<*const W>) -> Result<()>,
) -> c_int {
    let current = Cell::new(list);
    let request = || {
        // SAFETY: the list is valid, and both kinds of work request begin with `wr_id`.
        let id = unsafe { current.get().cast::<u64>().as_ref() };
        call(&id.map(|id| format!(" of wr_id {id}")).unwrap_or_default())
    };
    let Err(errno) = attempt_unannotated(|| Some(request()), || post(&current)) else { return 0 };
    if !bad.is_null() {
        // SAFETY: the caller of the verb passes room for a pointer.
        unsafe { bad.write(current.get()) };
    }
    errno
}

pub unsafe extern "C" fn post_send(
    qp: &Qp,
    list: *const ibv_send_wr,
    bad: *mut *const ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a valid list.
    unsafe {
        if !list.is_null()
            && (*list).next.is_null()
            && ((*list).num_sge, qp.qp_type) == (1, QpType::Rc)
        {
            match (*list).opcode {
                SEND => return post_send_alone::<SEND>(qp, list, bad),
                WRITE => return post_send_alone::<WRITE>(qp, list, bad),
                READ => return post_send_alone::<READ>(qp, list, bad),
                _ => {}
            }
        }
        post_send_list(qp, list, bad)
    }
}

/// [`post_send_list`], compiled without its loop for the commonest lists.
///
/// # Safety
/// The list must be one valid request of an RC QP, with this opcode and one SGE.
#[inline(never)]
unsafe extern "C" fn post_send_alone<const OPCODE: u32>(
    qp: &Qp,
    wr: *const ibv_send_wr,
    bad: *mut *const ibv_send_wr,
) -> c_int {
    let call = move |request: &str| describe_call(qp, format_args!("post_send{request}"));
    with_bad_wr(wr, bad, call, |_| {
        // SAFETY: the caller's promise.
        qp.device
            .post_sends(qp.id, |poster| unsafe { post_as(qp, poster, wr, (OPCODE, 1, QpType::Rc)) })
    })
}

/// # Safety
/// The list must be valid.
#[inline(never)]
unsafe extern "C" fn post_send_list(
    qp: &Qp,
    list: *const ibv_send_wr,
    bad: *mut *const ibv_send_wr,
) -> c_int {
    let call = |request: &str| describe_call(qp, format_args!("post_send{request}"));
    with_bad_wr(list, bad, call, |current| {
        qp.device.post_sends(qp.id, |poster| {
            while !current.get().is_null() {
                // SAFETY: the caller passes a valid list.
                unsafe {
                    post_one(qp, poster, current.get())?;
                    current.set((*current.get()).next);
                }
            }
            Ok(())
        })
    })
}

/// Walks a list of receives, and keeps `current` at the last one yielded.
///
/// # Safety
/// The list must be valid.
#[inline(always)]
unsafe fn receives(current: &Cell<*const ibv_recv_wr>) -> impl Iterator<Item = (u64, &[Sge])> {
    /// Stands in for an out-of-range `num_sge`: every queue refuses it, and the program's list is not read.
    static TOO_MANY: [Sge; limits::SGES as usize + 1] =
        [Sge { address: 0, length: 0, key: Lkey(0) }; _];
    let mut next = current.get();
    std::iter::from_fn(move || {
        // SAFETY: the caller's promise.
        let wr = unsafe { next.as_ref() }?;
        current.set(std::mem::replace(&mut next, wr.next));
        let sges = if wr.num_sge > limits::SGES {
            &TOO_MANY
        } else {
            // SAFETY: as above.
            unsafe { array(wr.sg_list, wr.num_sge as usize) }
        };
        Some((wr.wr_id, sges))
    })
}

pub unsafe extern "C" fn post_recv(
    qp: &Qp,
    list: *const ibv_recv_wr,
    bad: *mut *const ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a valid list.
    unsafe {
        match list.as_ref() {
            Some(wr) if wr.next.is_null() && wr.num_sge == 1 => {
                let receive = (wr.wr_id, std::slice::from_raw_parts(wr.sg_list, 1));
                let call =
                    move |request: &str| describe_call(qp, format_args!("post_recv{request}"));
                with_bad_wr(list, bad, call, |_| {
                    qp.device.post_receives(qp.id, std::iter::once(receive))
                })
            }
            _ => post_recv_list(qp, list, bad),
        }
    }
}

/// # Safety
/// The list must be valid.
#[inline(never)]
unsafe extern "C" fn post_recv_list(
    qp: &Qp,
    list: *const ibv_recv_wr,
    bad: *mut *const ibv_recv_wr,
) -> c_int {
    let call = |request: &str| describe_call(qp, format_args!("post_recv{request}"));
    with_bad_wr(list, bad, call, |current| {
        // SAFETY: the caller's promise.
        qp.device.post_receives(qp.id, unsafe { receives(current) })
    })
}

pub unsafe extern "C" fn post_srq_recv(
    srq: &Srq,
    list: *const ibv_recv_wr,
    bad: *mut *const ibv_recv_wr,
) -> c_int {
    let call = |request: &str| format!("post_srq_recv{request}");
    with_bad_wr(list, bad, call, |current| {
        // SAFETY: the caller passes a valid list.
        srq.device.post_srq_receives(srq.id, unsafe { receives(current) })
    })
}

pub extern "C" fn bind_mw(qp: &Qp, mw: &Mw, wanted: &ibv_mw_bind) -> c_int {
    status(|| {
        let old = mw.public(|c| c.rkey);
        let key = old & !0xFF | old.wrapping_add(1) & 0xFF;
        let request = Request {
            id: wanted.wr_id,
            operation: bind(qp, mw, TYPE_1, key, &wanted.bind_info)?,
            data: Data::Registered(&[]),
            destination: Destination::Peer,
            flags: flags(wanted.send_flags)?,
        };
        qp.device.post_sends(qp.id, |poster| Ok(poster.post(&request)?))?;
        mw.update_public(|c| c.rkey = key);
        Ok(())
    })
}
