//! The extended interface to completion queues: `ibv_start_poll` and related verbs.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::time::SystemTime;

use anyverbs_device::{Capability, Device};
use anyverbs_sys::checkers;

use super::cq::{self, write_wc};
use super::{Cq, MaybeContext};
use crate::abi::*;
use crate::boundary::{attempt, check_mask, or_null, read_if_set};
use crate::object::Handle;

const STANDARD_FIELDS: u64 = 0x7F;
const TIMESTAMPS: u64 = 1 << 7 | 1 << 11;
const HAS_FLAGS: u32 = 1;
const HAS_PARENT_DOMAIN: u32 = 2;
const SINGLE_THREADED: u32 = 1;
const IGNORE_OVERRUN: u32 = 2;

macro_rules! reader {
    ($field:ident as $type:ty) => {{
        extern "C" fn read(cq: &Cq) -> $type {
            cq.current.with(|(wc, _)| wc.$field.into())
        }
        read as Op
    }};
}

pub extern "C" fn create_cq_ex(
    context: MaybeContext,
    attributes: &ibv_cq_init_attr_ex,
) -> Handle<Cq> {
    or_null(|| {
        let flags =
            read_if_set(attributes.comp_mask & HAS_FLAGS != 0, &attributes.flags).unwrap_or(0);
        check_mask(
            attributes.comp_mask,
            HAS_FLAGS | HAS_PARENT_DOMAIN,
            "this attribute of a completion queue",
        )?;
        check_mask(flags, SINGLE_THREADED | IGNORE_OVERRUN, "this flag of a completion queue")?;
        check_mask(
            attributes.wc_flags,
            STANDARD_FIELDS | TIMESTAMPS,
            "this field of a completion",
        )?;
        if attributes.wc_flags & TIMESTAMPS != 0 {
            context.get()?.require(Capability::Timestamps)?;
        }
        let public = ibv_cq_ex {
            context,
            channel: attributes.channel,
            cq_context: attributes.cq_context,
            cqe: attributes.cqe,
            start_poll: start_poll as Op,
            next_poll: next_poll as Op,
            end_poll: end_poll as Op,
            read_opcode: reader!(opcode as u32),
            read_vendor_err: reader!(vendor_err as u32),
            read_byte_len: reader!(byte_len as u32),
            read_imm_data: reader!(imm_data as u32),
            read_qp_num: reader!(qp_num as u32),
            read_src_qp: reader!(src_qp as u32),
            read_wc_flags: reader!(wc_flags as u32),
            read_slid: reader!(slid as u32),
            read_sl: reader!(sl as u8),
            read_dlid_path_bits: reader!(dlid_path_bits as u8),
            read_completion_ts: timestamp as Op,
            read_completion_wallclock_ns: wall_clock as Op,
            ..Default::default()
        };
        cq::create(
            public,
            attributes.comp_vector,
            attributes.wc_flags & TIMESTAMPS != 0,
            flags & IGNORE_OVERRUN != 0,
        )
    })
}

extern "C" fn start_poll(cq: &Cq, mask: Option<&u32>) -> c_int {
    if mask.is_some_and(|&mask| mask != 0) {
        return libc::EINVAL;
    }
    cq.current.lock();
    let status = next_poll(cq);
    // The program calls `ibv_end_poll` only after a successful `ibv_start_poll`.
    if status != 0 {
        cq.current.unlock();
    }
    status
}

extern "C" fn next_poll(cq: &Cq) -> c_int {
    let polled = attempt(|| {
        cq.device.poll_cq(cq.id, 1, |_, entry| {
            let mut wc = *write_wc(entry, &mut MaybeUninit::uninit());
            if let Some(junk) = &cq.junk {
                junk.fill(&mut wc);
            }
            cq.current.with(|current| *current = (wc, entry.timestamp()));
            cq.update_public(|c| (c.wr_id, c.status) = (wc.wr_id, wc.status));
        })
    });
    match polled {
        Ok(0) => libc::ENOENT,
        Ok(_) => {
            checkers::acquire();
            0
        }
        Err(errno) => errno,
    }
}

extern "C" fn end_poll(cq: &Cq) {
    cq.current.unlock();
}

fn nanoseconds(cq: &Cq) -> u64 {
    cq.current.with(|&mut (_, timestamp)| timestamp)
}

extern "C" fn timestamp(cq: &Cq) -> u64 {
    cq.public(|c| c.context).get().map_or(0, |it| it.port.profile().cycles(nanoseconds(cq)))
}

extern "C" fn wall_clock(cq: &Cq) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    now.saturating_sub(Device::clock().saturating_sub(nanoseconds(cq)))
}
