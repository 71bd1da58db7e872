//! The commands of `/dev/infiniband/rdma_cm`, from `<rdma/rdma_user_cm.h>`.

/// A `sockaddr_in6`, or a `sockaddr_in` at its start.
pub type ShortAddress = [u32; 7];
/// A `sockaddr_storage`.
pub type LongAddress = [u64; 16];

c_structs! {
    struct rdma_ucm_cmd_hdr { cmd: u32, input: u16 as "in", out: u16 }
    struct rdma_ucm_create_id { uid: u64, response: u64, ps: u16, qp_type: u8 }
    struct rdma_ucm_destroy_id { response: u64, id: u32 }
    struct rdma_ucm_bind_ip { response: u64, addr: ShortAddress, id: u32 }
    struct rdma_ucm_bind { id: u32, addr_size: u16, addr: LongAddress }
    struct rdma_ucm_resolve_ip { src_addr: ShortAddress, dst_addr: ShortAddress, id: u32, timeout_ms: u32 }
    struct rdma_ucm_resolve_addr {
        id: u32, timeout_ms: u32, src_size: u16, dst_size: u16, src_addr: LongAddress, dst_addr: LongAddress,
    }
    struct rdma_ucm_query { response: u64, id: u32, option: u32 }
    struct ib_user_path_rec {
        dgid: [u8; 16], sgid: [u8; 16], dlid: u16, slid: u16, raw_traffic: u32, flow_label: u32,
        reversible: u32, mtu: u32, pkey: u16, hop_limit: u8, traffic_class: u8, numb_path: u8, sl: u8,
        mtu_selector: u8, rate_selector: u8, rate: u8, packet_life_time_selector: u8,
        packet_life_time: u8, preference: u8,
    }
    struct rdma_ucm_query_route_resp {
        node_guid: u64, ib_route: [ib_user_path_rec; 2], src_addr: ShortAddress, dst_addr: ShortAddress,
        num_paths: u32, port_num: u8, ibdev_index: u32, reserved1: u32,
    }
    struct rdma_ucm_query_addr_resp {
        node_guid: u64, port_num: u8, pkey: u16, src_size: u16, dst_size: u16,
        src_addr: LongAddress, dst_addr: LongAddress, ibdev_index: u32, reserved1: u32,
    }
    struct rdma_ucm_conn_param {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    struct ib_uverbs_global_route {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, reserved: u8,
    }
    struct ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8, reserved: u8,
    }
    struct rdma_ucm_ud_param {
        qp_num: u32, qkey: u32, ah_attr: ib_uverbs_ah_attr, private_data: [u8; 256],
        private_data_len: u8, reserved: [u8; 7],
    }
    struct rdma_ucm_ece { vendor_id: u32, attr_mod: u32 }
    struct rdma_ucm_connect { conn_param: rdma_ucm_conn_param, id: u32, reserved: u32, ece: rdma_ucm_ece }
    struct rdma_ucm_listen { id: u32, backlog: u32 }
    struct rdma_ucm_accept { uid: u64, conn_param: rdma_ucm_conn_param, id: u32, reserved: u32, ece: rdma_ucm_ece }
    struct rdma_ucm_reject { id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256] }
    struct rdma_ucm_init_qp_attr { response: u64, id: u32, qp_state: u32 }
    struct rdma_ucm_notify { id: u32, event: u32 }
    struct rdma_ucm_join_ip_mcast { response: u64, uid: u64, addr: ShortAddress, id: u32 }
    struct rdma_ucm_join_mcast { response: u64, uid: u64, id: u32, addr_size: u16, join_flags: u16, addr: LongAddress }
    struct rdma_ucm_event_resp { uid: u64, id: u32, event: u32, status: i32, param: EventParam, reserved: u32, ece: rdma_ucm_ece }
    struct rdma_ucm_set_option { optval: u64, id: u32, level: u32, optname: u32, optlen: u32 }
    struct rdma_ucm_migrate_id { response: u64, id: u32, fd: u32 }
    struct ib_uverbs_qp_attr {
        qp_attr_mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: ib_uverbs_ah_attr, alt_ah_attr: ib_uverbs_ah_attr, max_send_wr: [u32; 5],
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, reserved: [u8; 5],
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union EventParam {
    pub conn: rdma_ucm_conn_param,
    pub ud: rdma_ucm_ud_param,
    pub arg32: [u32; 2],
}

/// The start of the command, which is newer than the header that the layouts are checked against.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct rdma_ucm_write_cm_event {
    pub id: u32,
    pub reserved: u32,
    pub event: u32,
    pub status: i32,
    pub arg: u64,
}
