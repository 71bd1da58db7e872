//! The messages and requests of `/dev/infiniband/umadN`, from `<rdma/ib_user_mad.h>`.

c_structs! {
    struct ib_user_mad_hdr {
        id: u32, status: i32, timeout_ms: u32, retries: u32, length: u32, qpn: u32, qkey: u32,
        lid: u16, sl: u8, path_bits: u8, grh_present: u8, gid_index: u8, hop_limit: u8,
        traffic_class: u8, gid: [u8; 16], flow_label: u32, pkey_index: u16, reserved: [u8; 6],
    }
    struct ib_user_mad_reg_req {
        id: u32, method_mask: [u8; 16], qpn: u8, mgmt_class: u8, mgmt_class_version: u8,
        oui: [u8; 3], rmpp_version: u8,
    }
    struct ib_user_mad_reg_req2 {
        id: u32, qpn: u32, mgmt_class: u8, mgmt_class_version: u8, res: u16, flags: u32,
        method_mask: [u64; 2], oui: u32, rmpp_version: u8,
    }
}
