//! Moving a queue that no QP uses from one endpoint to another.

use crate::engine::endpoint::Endpoint;
use crate::engine::objects::cq::Cq;
use crate::engine::objects::resources::Srq;
use crate::engine::objects::siblings::Queue;
use crate::engine::objects::table::{CqId, SrqId};

pub(crate) enum MovingQueue {
    Cq(CqId, Cq),
    Srq(SrqId, Srq),
}

impl Endpoint {
    /// Records that a new queue is on this endpoint. Its id may have been on another before.
    pub(super) fn adopt(&self, queue: Queue) {
        self.path.resources().siblings().directory().set_home(queue, self.id().index());
    }

    /// Notes that a new QP or SRQ of this endpoint completes to these CQs.
    pub(super) fn on_new_user(&mut self, cqs: [Option<CqId>; 2]) {
        let own = self.path.resources().cqs().table();
        self.feeds_siblings |= cqs.into_iter().flatten().any(|id| own.find(id).is_none());
    }

    pub(crate) fn take_queue(&mut self, queue: Queue) -> Option<MovingQueue> {
        match queue {
            Queue::Cq(id) => {
                self.path.resources_mut().cqs_mut().take(id).map(|it| MovingQueue::Cq(id, it))
            }
            Queue::Srq(id) => {
                self.path.resources_mut().srqs_mut().take(id).map(|it| MovingQueue::Srq(id, it))
            }
        }
    }

    pub(crate) fn put_queue(&mut self, queue: MovingQueue) {
        match queue {
            MovingQueue::Cq(id, cq) => {
                if cq.is_armed() {
                    self.program.on_arming(false);
                }
                self.path.resources_mut().cqs_mut().insert(id, cq);
            }
            MovingQueue::Srq(id, srq) => self.path.resources_mut().srqs_mut().insert(id, srq),
        }
    }
}
