//! The numbers of `<rdma/rdma_netlink.h>`.

/// The client of RDMA netlink that reports on devices. A message's type has it in its top six bits.
pub const RDMA_NL_NLDEV: u16 = 5;
pub const CLIENT_SHIFT: u16 = 10;

/// Declares modules of constants, each with the prefix that its names have in the header.
macro_rules! numbers {
    ($(mod $module:ident $prefix:literal { $($name:ident = $value:literal,)* })*) => {
        $(pub mod $module { $(pub const $name: u16 = $value;)* })*

        /// Each name of the header, with our value.
        #[cfg(test)]
        pub const ALL: &[(&str, u16)] = &[$($((concat!($prefix, stringify!($name)), $value),)*)*];
    };
}

numbers! {
    mod command "RDMA_NLDEV_CMD_" {
        GET = 1, SET = 2, NEWLINK = 3, DELLINK = 4, PORT_GET = 5, SYS_GET = 6, SYS_SET = 7,
        RES_GET = 9, RES_QP_GET = 10, RES_CM_ID_GET = 11, RES_CQ_GET = 12, RES_MR_GET = 13,
        RES_PD_GET = 14, GET_CHARDEV = 15, STAT_SET = 16, STAT_GET = 17, STAT_DEL = 18,
        RES_QP_GET_RAW = 19, RES_CQ_GET_RAW = 20, RES_MR_GET_RAW = 21, RES_CTX_GET = 22,
        RES_SRQ_GET = 23, STAT_GET_STATUS = 24,
    }
    mod attribute "RDMA_NLDEV_ATTR_" {
        DEV_INDEX = 1, DEV_NAME = 2, PORT_INDEX = 3, CAP_FLAGS = 4, FW_VERSION = 5, NODE_GUID = 6,
        SYS_IMAGE_GUID = 7, SUBNET_PREFIX = 8, LID = 9, SM_LID = 10, LMC = 11, PORT_STATE = 12,
        PORT_PHYS_STATE = 13, DEV_NODE_TYPE = 14, RES_SUMMARY = 15, RES_SUMMARY_ENTRY = 16,
        RES_SUMMARY_ENTRY_NAME = 17, RES_SUMMARY_ENTRY_CURR = 18, RES_QP = 19, RES_QP_ENTRY = 20,
        RES_LQPN = 21, RES_RQPN = 22, RES_RQ_PSN = 23, RES_SQ_PSN = 24, RES_PATH_MIG_STATE = 25,
        RES_TYPE = 26, RES_STATE = 27, RES_PID = 28, RES_CQ = 35, RES_CQ_ENTRY = 36, RES_CQE = 37,
        RES_USECNT = 38, RES_MR = 40, RES_MR_ENTRY = 41, RES_MRLEN = 45, RES_PD = 46,
        RES_PD_ENTRY = 47, NDEV_INDEX = 50, NDEV_NAME = 51, RES_PDN = 60, RES_CQN = 61,
        RES_MRN = 62, RES_CTXN = 64, DEV_PROTOCOL = 67, CHARDEV_TYPE = 69, CHARDEV_NAME = 70,
        CHARDEV_ABI = 71, CHARDEV = 72, UVERBS_DRIVER_ID = 73, STAT_RES = 75, STAT_HWCOUNTERS = 80,
        STAT_HWCOUNTER_ENTRY = 81, STAT_HWCOUNTER_ENTRY_NAME = 82, STAT_HWCOUNTER_ENTRY_VALUE = 83,
        RES_CTX = 86, RES_CTX_ENTRY = 87, RES_SRQ = 88, RES_SRQ_ENTRY = 89, RES_SRQN = 90,
    }
    mod system "RDMA_NLDEV_SYS_ATTR_" {
        NETNS_MODE = 66, COPY_ON_FORK = 93,
    }
}
