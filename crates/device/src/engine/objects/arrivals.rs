//! What has arrived lately. That shows whether the program waits for a WRITE.

use anyverbs_wire::Body;

use crate::engine::objects::table::QpId;

#[derive(Debug, Default)]
pub(crate) struct Arrivals {
    /// The QP of the last request, until a WRITE without immediate data comes, which may be the reply.
    unanswered: Option<QpId>,
    /// A message for a receive has come since the thread last delivered a reply. The program will poll for it.
    has_message: bool,
}

impl Arrivals {
    #[inline(always)]
    pub fn on_post(&mut self, qp: QpId) {
        self.unanswered = Some(qp);
    }

    /// A QP has taken a packet.
    #[inline(always)]
    pub fn on_packet(&mut self, body: &Body) {
        match body {
            Body::Send(..) | Body::Write { immediate: Some(_), .. } => self.has_message = true,
            Body::Write { last: true, .. } => self.unanswered = None,
            _ => {}
        }
    }

    /// Whether a WRITE has come since the last request, or there has been no request.
    pub fn has_reply(&self) -> bool {
        self.unanswered.is_none()
    }

    /// The QP of the last request, if neither a WRITE nor a message has come.
    pub fn awaited_on(&self) -> Option<QpId> {
        self.unanswered.filter(|_| !self.has_message)
    }

    /// Whether a message for a receive has come since the last call.
    pub fn take_message(&mut self) -> bool {
        std::mem::take(&mut self.has_message)
    }
}
