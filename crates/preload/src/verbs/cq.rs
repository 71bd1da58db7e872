//! Completion queues.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use anyverbs_device::{CompChannel, CqId, CqSpec, Cqe, Device, Error};
use anyverbs_transport::Sender;
use anyverbs_wire::{Trailer, cold_path};

use super::junk::{Junk, WITH_IMMEDIATE, WITH_INVALIDATE};
use super::{Channel, MaybeContext};
use crate::abi::*;
use crate::boundary::{Result, attempt_unannotated, or_null, status};
use crate::locks::SplitLock;
use crate::object::{Handle, Object, UnackedEvents};

pub const WITH_GRH: u32 = 1;

pub struct CqPrivate {
    pub device: Arc<Device>,
    pub id: CqId,
    pub unacked_events: UnackedEvents,
    /// The completion that the extended interface is looking at, and its timestamp.
    pub current: SplitLock<(ibv_wc, u64)>,
    pub junk: Option<Junk>,
    /// Keeps the completion channel from being destroyed.
    _channel: Option<Arc<()>>,
}

/// `ibv_cq_ex` begins with the members of `ibv_cq`, so one type serves both.
pub type Cq = Object<ibv_cq_ex, CqPrivate>;

/// Creates a CQ with the size, completion channel and context that `public` names.
pub fn create(
    public: ibv_cq_ex,
    vector: u32,
    timestamps: bool,
    ignore_overrun: bool,
) -> Result<Handle<Cq>> {
    if vector >= public.context.get()?.port.profile().num_comp_vectors {
        return Err(Error::Unknown("completion vector"));
    }
    if public.channel.find().is_some_and(|channel| !channel.generation.is_current()) {
        return Err(Error::Inherited);
    }
    if let Some(channel) = public.channel.find() {
        public.context.check_same("completion channel", channel.public(|c| c.context))?;
    }
    let local = public.context.local()?;
    let notifier = public.channel.find().map(|channel| Arc::<CompChannel>::clone(channel) as _);
    Cq::create(|token| {
        let spec = CqSpec {
            owner: local.owner(token),
            entries: public.cqe,
            channel: notifier,
            timestamps,
            ignore_overrun,
        };
        let (id, cqe) = local.device.create_cq(spec)?;
        let current = SplitLock::new(Default::default());
        let private = CqPrivate {
            junk: local.device.chaos_seed().map(Junk::new),
            device: local.device,
            id,
            unacked_events: UnackedEvents::default(),
            current,
            _channel: public.channel.find().map(|channel| channel.cqs.clone()),
        };
        Ok((ibv_cq_ex { cqe, handle: id.0, ..public }, private))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: MaybeContext,
    cqe: u32,
    cq_context: *mut c_void,
    channel: Handle<Channel>,
    vector: u32,
) -> Handle<Cq> {
    or_null(|| {
        create(
            ibv_cq_ex { context, channel, cq_context, cqe, ..Default::default() },
            vector,
            false,
            false,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: &Cq, entries: u32) -> c_int {
    status(|| cq.device.resize_cq(cq.id, entries).map(|size| cq.update_public(|c| c.cqe = size)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Handle<Cq>) -> c_int {
    let wait = |private: &Cq| private.unacked_events.wait(cq, "destroy_cq");
    status(|| cq.destroy(|cq| cq.device.destroy_cq(cq.id).map(|()| wait(cq))))
}

pub extern "C" fn req_notify_cq(cq: &Cq, solicited_only: c_int) -> c_int {
    status(|| cq.device.arm_cq(cq.id, solicited_only != 0))
}

#[inline(always)]
pub fn write_wc<'a>(entry: &Cqe, wc: &'a mut MaybeUninit<ibv_wc>) -> &'a ibv_wc {
    let completion = &entry.completion();
    let wc = wc.write(ibv_wc {
        wr_id: completion.id,
        opcode: completion.opcode as u32,
        byte_len: completion.length,
        qp_num: entry.number().get(),
        ..Default::default()
    });
    if entry.is_plain() {
        return wc;
    }
    cold_path();
    if let Some(failure) = completion.failure {
        wc.status = failure.status() as u32;
    }
    match completion.trailer {
        Trailer::None => {}
        Trailer::Immediate(data) => (wc.wc_flags, wc.imm_data) = (WITH_IMMEDIATE, data.to_be()),
        Trailer::Invalidate(key) => (wc.wc_flags, wc.imm_data) = (WITH_INVALIDATE, key.0),
    }
    if let Some(Sender { qp, ipv4, lid }) = completion.sender {
        wc.src_qp = qp.get();
        wc.wc_flags |= if lid.is_none_or(|path| path.global) { WITH_GRH } else { 0 };
        (wc.slid, wc.sl, wc.dlid_path_bits) = match lid {
            Some(path) => (path.lid, path.service_level, path.path_bits),
            // Adapters report the kind of routing header in the service level, and UCX relies on it.
            None => (0, if ipv4 { 2 } else { 1 }, 0),
        };
    }
    wc
}

pub unsafe extern "C" fn poll_cq(cq: &Cq, max_entries: c_int, out: *mut ibv_wc) -> c_int {
    let poll = move || {
        cq.device.poll_cq(
            cq.id,
            max_entries.max(0) as usize,
            // SAFETY: the caller passes room for `max_entries` completions.
            #[inline(always)]
            move |position, entry| _ = write_wc(entry, unsafe { &mut *out.add(position).cast() }),
        )
    };
    match attempt_unannotated(|| Some("poll_cq".into()), poll) {
        Ok(count) => {
            if let Some(junk) = cq.junk.as_ref().filter(|_| count > 0) {
                cold_path();
                // SAFETY: these completions have just been written.
                let polled = unsafe { std::slice::from_raw_parts_mut(out, count) };
                polled.iter_mut().for_each(|wc| junk.fill(wc));
            }
            count as c_int
        }
        Err(errno) => -errno,
    }
}
