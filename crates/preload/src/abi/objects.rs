//! The public structure of each verbs object, and the `init_attr` structure that it is created from.

use std::ffi::{c_int, c_void};

use anyverbs_device::SrqReport;
use anyverbs_transport::QpCap;
use libc::{pthread_cond_t, pthread_mutex_t};

use super::Op;
use crate::object::Handle;
use crate::verbs::{Channel, Cq, MaybeContext, Pd, Srq, Td, Xrcd};

c_structs! {
    struct ibv_pd { context: MaybeContext, handle: u32 }
    struct ibv_td { context: MaybeContext }
    struct ibv_xrcd { context: MaybeContext }
    struct ibv_ah { context: MaybeContext, pd: Handle<Pd>, handle: u32 }
    struct ibv_mr {
        context: MaybeContext, pd: Handle<Pd>, addr: *mut u8, length: usize,
        handle: u32, lkey: u32, rkey: u32,
    }
    struct ibv_mw { context: MaybeContext, pd: Handle<Pd>, rkey: u32, handle: u32, kind: u32 as "type" }
    struct ibv_dm {
        context: MaybeContext, memcpy_to_dm: Op, memcpy_from_dm: Op, comp_mask: u32, handle: u32,
    }
    struct ibv_comp_channel { context: MaybeContext, fd: c_int, refcnt: c_int }
    struct ibv_cq_ex {
        context: MaybeContext, channel: Handle<Channel>, cq_context: *mut c_void, handle: u32, cqe: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t,
        comp_events_completed: u32, async_events_completed: u32,
        comp_mask: u32, status: u32, wr_id: u64,
        start_poll: Op, next_poll: Op, end_poll: Op, read_opcode: Op, read_vendor_err: Op,
        read_byte_len: Op, read_imm_data: Op, read_qp_num: Op, read_src_qp: Op, read_wc_flags: Op,
        read_slid: Op, read_sl: Op, read_dlid_path_bits: Op, read_completion_ts: Op,
        read_cvlan: [Op; 3], read_completion_wallclock_ns: Op,
    }
    struct ibv_srq {
        context: MaybeContext, srq_context: *mut c_void, pd: Handle<Pd>, handle: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }
    struct ibv_qp {
        context: MaybeContext, qp_context: *mut c_void, pd: Handle<Pd>,
        send_cq: Handle<Cq>, recv_cq: Handle<Cq>, srq: Handle<Srq>,
        handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }
    struct ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32,
        wr_atomic_cmp_swp: Op, wr_atomic_fetch_add: Op, wr_bind_mw: Op, wr_local_inv: Op,
        wr_rdma_read: Op, wr_rdma_write: Op, wr_rdma_write_imm: Op,
        wr_send: Op, wr_send_imm: Op, wr_send_inv: Op, wr_send_tso: Op,
        wr_set_ud_addr: Op, wr_set_xrc_srqn: Op, wr_set_inline_data: Op, wr_set_inline_data_list: Op,
        wr_set_sge: Op, wr_set_sge_list: Op, wr_start: Op, wr_complete: Op, wr_abort: Op,
        wr_atomic_write: Op,
    }

    struct ibv_parent_domain_init_attr {
        pd: Handle<Pd>, td: Handle<Td>, comp_mask: u32, alloc: Op, free: Op, pd_context: *mut c_void,
    }
    struct ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: Handle<Channel>, comp_vector: u32,
        wc_flags: u64, comp_mask: u32, flags: u32, parent_domain: Handle<Pd>,
    }
    struct ibv_srq_init_attr { srq_context: *mut c_void, attr: SrqReport }
    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void, attr: SrqReport, comp_mask: u32, srq_type: u32,
        pd: Handle<Pd>, xrcd: Handle<Xrcd>, cq: Handle<Cq>, tm_cap: [u32; 2],
    }
    struct ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: Handle<Cq>, recv_cq: Handle<Cq>, srq: Handle<Srq>,
        cap: QpCap, qp_type: u32, sq_sig_all: c_int,
    }
    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: Handle<Cq>, recv_cq: Handle<Cq>, srq: Handle<Srq>,
        cap: QpCap, qp_type: u32, sq_sig_all: c_int, comp_mask: u32,
        pd: Handle<Pd>, xrcd: Handle<Xrcd>, create_flags: u32, max_tso_header: u16,
        rwq_ind_tbl: *mut c_void, rx_hash_conf: [u64; 3], source_qpn: u32, send_ops_flags: u64,
    }
    struct ibv_qp_open_attr {
        comp_mask: u32, qp_num: u32, xrcd: Handle<Xrcd>, qp_context: *mut c_void, qp_type: u32,
    }
}
