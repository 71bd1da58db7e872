//! Verbs that need a kernel or hardware. They fail with EOPNOTSUPP, whatever their arguments.

use std::ffi::{c_int, c_void};

use crate::boundary::set_errno;

macro_rules! unsupported {
    ($($name:ident)* -> $type:ty = $value:expr) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            set_errno(libc::EOPNOTSUPP);
            $value
        }
    )*};
}

unsupported!(ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm ibv_reg_dmabuf_mr -> *mut c_void = std::ptr::null_mut());
unsupported!(ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm -> () = ());
unsupported!(ibv_query_ece ibv_set_ece ibv_resolve_eth_l2_from_gid -> c_int = libc::EOPNOTSUPP);
unsupported!(ibv_alloc_dmah ibv_create_comp_cntr -> *mut c_void = std::ptr::null_mut());
unsupported!(ibv_dm_export_dmabuf_fd -> c_int = -1);
unsupported!(ibv_dealloc_dmah _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_qp_attach_comp_cntr -> c_int = libc::EOPNOTSUPP);
unsupported!(ibv_set_comp_cntr ibv_inc_comp_cntr ibv_read_comp_cntr -> c_int = libc::EOPNOTSUPP);
unsupported!(ibv_set_err_comp_cntr ibv_inc_err_comp_cntr ibv_read_err_comp_cntr -> c_int = libc::EOPNOTSUPP);
