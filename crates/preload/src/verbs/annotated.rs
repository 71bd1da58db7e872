//! Posting and polling under ThreadSanitizer or valgrind. A context gets these functions in the place of the plain
//! ones, which thus need not ask at each call whether there is a checker to tell.

use std::ffi::c_int;

use anyverbs_sys::checkers::{self, RaceSuppression};

use super::cq::{self, Cq};
use super::qp::Qp;
use super::{Srq, post};
use crate::abi::*;

macro_rules! annotated_post {
    ($verb:ident, $queue:ty, $wr:ty) => {{
        unsafe extern "C" fn $verb(
            queue: &$queue,
            list: *const $wr,
            bad: *mut *const $wr,
        ) -> c_int {
            let _hidden = RaceSuppression::begin_call();
            // SAFETY: the caller's promise is the one that the plain verb needs.
            unsafe { post::$verb(queue, list, bad) }
        }
        $verb as Op
    }};
}

unsafe extern "C" fn poll_cq(cq: &Cq, max_entries: c_int, out: *mut ibv_wc) -> c_int {
    let hidden = RaceSuppression::begin_call();
    // SAFETY: the caller's promise is the one that the plain verb needs.
    let count = unsafe { cq::poll_cq(cq, max_entries, out) };
    drop(hidden);
    if count > 0 {
        checkers::acquire();
    }
    count
}

pub fn wrap_data_path(ops: &mut ibv_context_ops) {
    if checkers::is_present() {
        ops.poll_cq = poll_cq as Op;
        ops.post_send = annotated_post!(post_send, Qp, ibv_send_wr);
        ops.post_recv = annotated_post!(post_recv, Qp, ibv_recv_wr);
        ops.post_srq_recv = annotated_post!(post_srq_recv, Srq, ibv_recv_wr);
    }
}
