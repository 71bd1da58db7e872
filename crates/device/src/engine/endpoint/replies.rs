//! The [reply spin](crate::engine::policy::reply_spin): whether a WRITE is awaited, and the passes that wait for it.

use crate::engine::endpoint::Endpoint;
use crate::engine::objects::table::CqId;
use crate::engine::policy::reply_spin::Wait;

impl Endpoint {
    /// Whether a poll that has taken completions is to go on with [`spin_for_reply`](Self::spin_for_reply).
    #[inline(always)]
    pub(crate) fn expects_reply(&self, cq: CqId) -> bool {
        self.reply_spin.is_expected() && self.has_only_to_wait(cq)
    }

    /// Runs one pass of a spin after a poll of `cq`, and says whether another is due.
    #[cold]
    pub(crate) fn spin_for_reply(&mut self, cq: CqId) -> bool {
        let wait = self.has_only_to_wait(cq).then(|| self.reply_spin.wait(self.platform.now()));
        let spins = wait == Some(Wait::Spin);
        self.path.links_mut().shm_mut().set_polling(spins);
        match wait {
            Some(Wait::Spin) => self.program_pass(),
            Some(Wait::LeaveToThread) => {
                self.program.on_watching_memory();
                self.arm_in_threads_place();
            }
            None => {
                let has_paid = self.path.resources().arrivals().has_reply();
                self.reply_spin.end(has_paid, || self.platform.now());
            }
        }
        spins
    }

    /// Whether the program has taken all that its last request has brought, and the peer cannot store a WRITE
    /// itself. What forbids us that, such as the ptrace policy, is taken to forbid it the peer too.
    #[cold]
    fn has_only_to_wait(&self, cq: CqId) -> bool {
        let Some(qp) = self.path.resources().arrivals().awaited_on() else { return false };
        let (cqs, shm) = (self.path.resources().cqs(), self.path.links().shm());
        let is_done = self.path.qps().find(qp).is_some_and(|qpc| {
            let is_direct =
                qpc.local_peer().is_some() && shm.may_write_directly(qpc.qp().attributes().dest);
            qpc.qp().is_idle() && qpc.bindings().send_cq == Some(cq) && !is_direct
        });
        is_done && !cqs.any_armed() && cqs.is_empty(cq).unwrap_or(false)
    }
}
