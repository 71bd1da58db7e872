//! Changing and querying a queue pair.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use anyverbs_device::{Error, QpReport};
use anyverbs_transport::{Access, Changes, Field, ModifyError, State};
use anyverbs_wire::{Mtu, Psn, Qpn};

use super::address;
use super::qp::{Qp, call_on};
use crate::abi::*;
use crate::boundary::{Result, known_bits, status, status_of};
use crate::object::lock;

const STATE: u32 = 1;
/// With no alternate path there is one migration state, and setting it changes nothing.
const PATH_MIG_STATE: u32 = 1 << 18;

fn changes(qp: &Qp, given: &ibv_qp_attr, mask: u32) -> Result<Changes> {
    known_bits(
        mask,
        Field::all().bits() | STATE | PATH_MIG_STATE,
        "an alternate path, a rate limit or resizing a QP",
    )?;
    if mask & PATH_MIG_STATE != 0 && given.path_mig_state != 0 {
        return Err(Error::Unsupported("path migration"));
    }
    let has = |field: Field| mask & field.bits() != 0;
    let state = |code| State::from_repr(code).ok_or(Error::Unknown("QP state"));
    let mtu = || {
        let code = u8::try_from(given.path_mtu).ok();
        code.and_then(Mtu::from_code).ok_or(ModifyError::Value(Field::PATH_MTU))
    };
    Ok(Changes {
        state: (mask & STATE != 0).then(|| state(given.qp_state)).transpose()?,
        assumed_state: has(Field::CUR_STATE).then(|| state(given.cur_qp_state)).transpose()?,
        notify_drained: has(Field::EN_SQD_ASYNC_NOTIFY).then_some(given.en_sqd_async_notify != 0),
        access: has(Field::ACCESS_FLAGS).then_some(Access::from_bits_retain(given.qp_access_flags)),
        pkey_index: has(Field::PKEY_INDEX).then_some(given.pkey_index),
        port: has(Field::PORT).then_some(given.port_num),
        qkey: has(Field::QKEY).then_some(given.qkey),
        route: has(Field::AV)
            .then(|| address::route(qp.device.port(), &given.ah_attr))
            .transpose()?,
        mtu: has(Field::PATH_MTU).then(mtu).transpose()?,
        timeout: has(Field::TIMEOUT).then_some(given.timeout),
        retries: has(Field::RETRY_CNT).then_some(given.retry_cnt),
        rnr_retries: has(Field::RNR_RETRY).then_some(given.rnr_retry),
        receive_psn: has(Field::RQ_PSN).then_some(Psn::new(given.rq_psn)),
        reads_out: has(Field::MAX_QP_RD_ATOMIC).then_some(given.max_rd_atomic),
        rnr_timer: has(Field::MIN_RNR_TIMER).then_some(given.min_rnr_timer),
        send_psn: has(Field::SQ_PSN).then_some(Psn::new(given.sq_psn)),
        reads_in: has(Field::MAX_DEST_RD_ATOMIC).then_some(given.max_dest_rd_atomic),
        // Like a PSN, a QP number is cut to its 24 bits.
        dest: has(Field::DEST_QPN).then_some(Qpn::new(given.dest_qp_num)),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: &Qp, given: &ibv_qp_attr, mask: u32) -> c_int {
    let call = || {
        let from = qp.device.state_of(qp.id).unwrap_or_default();
        let to = State::from_repr(given.qp_state).filter(|_| mask & STATE != 0).unwrap_or(from);
        call_on(qp, format_args!("modify_qp {from}->{to}"))
    };
    status_of(call, || {
        let changes = changes(qp, given, mask)?;
        let state = qp.device.modify_qp(qp.id, &changes)?;
        qp.publish(|c| c.ex.qp_base.state = state as u32);
        if changes.route.is_some() || state == State::Reset {
            *lock(&qp.address) =
                if state == State::Reset { ibv_ah_attr::default() } else { given.ah_attr };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: &Qp,
    out: &mut MaybeUninit<ibv_qp_attr>,
    _mask: u32,
    made_with: Option<&mut MaybeUninit<ibv_qp_init_attr>>,
) -> c_int {
    status(|| {
        let QpReport { state, attributes, draining } = qp.device.query_qp(qp.id)?;
        let mut ah_attr = *lock(&qp.address);
        ah_attr.grh.hop_limit = attributes.route.hop_limit;
        out.write(ibv_qp_attr {
            qp_state: state as u32,
            cur_qp_state: state as u32,
            path_mtu: attributes.mtu.code().into(),
            qkey: attributes.qkey,
            rq_psn: attributes.receive_psn.get(),
            sq_psn: attributes.send_psn.get(),
            dest_qp_num: attributes.dest.get(),
            qp_access_flags: attributes.access.bits(),
            cap: qp.capacity,
            ah_attr,
            pkey_index: attributes.pkey_index,
            en_sqd_async_notify: attributes.notify_drained.into(),
            sq_draining: draining.into(),
            max_rd_atomic: attributes.reads_out,
            max_dest_rd_atomic: attributes.reads_in,
            min_rnr_timer: attributes.rnr_timer,
            port_num: attributes.port,
            timeout: attributes.timeout,
            retry_cnt: attributes.retries,
            rnr_retry: attributes.rnr_retries,
            ..Default::default()
        });
        qp.publish(|c| c.ex.qp_base.state = state as u32);
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = qp.public(|c| c.ex.qp_base);
        let (cap, sq_sig_all) = (qp.capacity, qp.signal_all.into());
        made_with.map(|out| {
            out.write(ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap,
                qp_type,
                sq_sig_all,
            })
        });
        Ok(())
    })
}
