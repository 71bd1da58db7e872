//! Posting requests and receives.

use anyverbs_transport::Sge;

use crate::engine::datapath::work::Poster;
use crate::engine::endpoint::Endpoint;
use crate::engine::endpoint::progress::Pass;
use crate::engine::objects::table::{QpId, SrqId};
use crate::error::Error;

impl Endpoint {
    #[inline(always)]
    pub fn post_sends(
        &mut self,
        id: QpId,
        post: impl FnOnce(&mut Poster<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self.path.post_sends(id, self.inspection.as_deref_mut(), post) {
            Ok(true) => self.program.on_post(),
            // A WRITE that was stored directly leaves the thread nothing to do.
            Ok(false) => {}
            Err(error) => {
                self.send_posted(id);
                return Err(error);
            }
        }
        self.pass_now_and_then();
        Ok(())
    }

    /// Sends the requests that came before a refused one.
    #[cold]
    #[inline(never)]
    fn send_posted(&mut self, id: QpId) {
        if self.path.qps().find(id).is_some() {
            let _ = self.post_sends(id, |_| Ok(()));
        }
    }

    #[inline(always)]
    pub fn post_receives<'a>(
        &mut self,
        id: QpId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        self.judge_earlier_packets();
        self.path.post_receives(id, receives)
    }

    #[inline(always)]
    pub fn post_srq_receives<'a>(
        &mut self,
        id: SrqId,
        receives: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), Error> {
        self.judge_earlier_packets();
        self.path.post_srq_receives(id, receives)
    }

    pub fn receive_directly(
        &mut self,
        id: QpId,
        into: &mut [u8],
        max_length: usize,
    ) -> Result<(usize, usize), Error> {
        let taken = self.path.receive_directly(&mut self.xrc, id, into, max_length)?;
        let Some((messages, filled, moved)) = taken else { return Ok((0, 0)) };
        let moved = self.finish_pass(Pass::Program, moved);
        self.count_program_pass(moved);
        Ok((messages, filled))
    }
}
