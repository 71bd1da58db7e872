//! The device, and a context with its tables of functions.

use std::ffi::{c_int, c_void};

use super::Op;

c_structs! {
    struct ibv_device {
        _ops: [Op; 2], node_type: c_int, transport_type: c_int,
        name: [u8; 64], dev_name: [u8; 64], dev_path: [u8; 256], ibdev_path: [u8; 256],
    }
    struct ibv_context_ops {
        _compat_query_device: Op, _compat_query_port: Op, _compat_alloc_pd: [Op; 5],
        alloc_mw: Op, bind_mw: Op, dealloc_mw: Op, _compat_create_cq: Op,
        poll_cq: Op, req_notify_cq: Op, _compat_cq_event: [Op; 7],
        post_srq_recv: Op, _compat_create_qp: [Op; 4],
        post_send: Op, post_recv: Op, _compat_create_ah: [Op; 5],
    }
    struct ibv_context {
        device: *const ibv_device, ops: ibv_context_ops,
        cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t, abi_compat: usize,
    }
    struct verbs_context {
        query_port: Op, advise_mr: Op, alloc_null_mr: [Op; 5],
        reg_dm_mr: Op, alloc_dm: Op, free_dm: Op, modify_flow_action_esp: [Op; 4],
        alloc_parent_domain: Op, dealloc_td: Op, alloc_td: Op, modify_cq: [Op; 7],
        query_rt_values: Op, create_cq_ex: Op, private: *mut c_void as "priv",
        query_device_ex: Op, ibv_destroy_flow: [Op; 4],
        open_qp: Op, create_qp_ex: Op, get_srq_num: Op, create_srq_ex: Op,
        open_xrcd: Op, close_xrcd: Op, placeholder: u64 as "_ABI_placeholder3",
        sz: usize, context: ibv_context,
    }
    struct ibv_async_event { element: u64, event_type: u32 }
    struct ibv_values_ex { comp_mask: u32, raw_clock: libc::timespec }
}
