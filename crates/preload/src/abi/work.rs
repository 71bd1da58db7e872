//! Work requests and completions.

use anyverbs_transport::Sge;

use crate::object::Handle;
use crate::verbs::{Mr, Mw};

c_structs! {
    struct ibv_mw_bind_info { mr: Handle<Mr>, addr: u64, length: u64, mw_access_flags: u32 }
    struct ibv_mw_bind { wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info }
    struct ibv_data_buf { addr: *const u8, length: usize }
    struct ibv_recv_wr { wr_id: u64, next: *const ibv_recv_wr, sg_list: *const Sge, num_sge: u32 }
    struct ibv_send_wr {
        wr_id: u64, next: *const ibv_send_wr, sg_list: *const Sge, num_sge: u32,
        opcode: u32, send_flags: u32, imm_data: u32, wr: Target,
        remote_srqn: u32 as "qp_type.xrc.remote_srqn",
        mw: Handle<Mw> as "bind_mw.mw", rkey: u32 as "bind_mw.rkey",
        bind_info: ibv_mw_bind_info as "bind_mw.bind_info",
    }
    struct ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8,
        dlid_path_bits: u8,
    }
}

/// The union `wr` of a send request.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    /// The address and the key.
    pub rdma: Fields<u64, u32, ()>,
    pub atomic: Atomic,
    /// The address handle, the QP and the Q_Key.
    pub ud: Fields<Handle<crate::verbs::Ah>, u32, u32>,
}

/// Fields in C's order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Fields<A, B, C>(pub A, pub B, pub C);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Atomic {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}
