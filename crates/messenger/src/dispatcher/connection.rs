//! What the dispatcher knows of one stream.

use std::task::Waker;
use std::time::Instant;

use anyverbs::Buffer;

use super::inbox::Inbox;
use super::pool::Pool;
use crate::descriptor::ReadinessFd;
use crate::link::Link;
use crate::protocol::{Lifecycle, Pacer};

/// What a caller waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Interest {
    Read,
    Write,
    Close,
    /// The end of the last send of lent bytes.
    LoansReturned,
}

/// A connection's state, which stays until both its queue pair and its stream are gone.
#[derive(Debug, Default)]
pub(crate) struct Connection {
    /// `None` once the queue pair is destroyed.
    pub link: Option<Link>,
    pub lifecycle: Lifecycle,
    pub pacer: Pacer,
    pub inbox: Inbox,
    /// The buffers of the fin and the beacon, made beforehand so that teardown needs nothing that can fail.
    pub empty_buffers: Vec<Buffer>,
    /// The total of receives that have completed, and the total that the queue pair may take from the SRQ.
    pub received: u64,
    pub limit: u64,
    /// The work request id of the last send of lent bytes, until that send completes.
    pub last_lent: Option<u64>,
    /// The last read has taken a full message directly, so more are likely to follow.
    pub streaming: bool,
    /// The program has dropped the stream.
    pub orphan: bool,
    /// The connection is in the dispatcher's `pending_senders`.
    pub is_pending_sender: bool,
    /// The connection's entry in the dispatcher's `deadlines`.
    pub deadline: Option<Instant>,
    /// Indexed by [`Interest`].
    pub wakers: [Vec<Waker>; 4],
    pub readiness: Option<ReadinessFd>,
}

impl Connection {
    /// Lets the queue pair fill the inbox up to `quota` chunks. Small increases of the limit are batched.
    #[inline]
    pub fn update_receive_limit(&mut self, quota: usize) {
        let limit = self.received + quota.saturating_sub(self.inbox.chunks()) as u64;
        if let Some(link) = &self.link
            && (limit < self.limit || limit - self.limit > quota as u64 / 8)
            && link.channel.qp().limit_shared_receives(limit).is_ok()
        {
            self.limit = limit;
        }
    }

    /// Whether a call would return without waiting.
    #[inline]
    pub fn is_ready(&self, interest: Interest, sends: &Pool) -> bool {
        match interest {
            Interest::Read => self.inbox.chunks() > 0 || self.lifecycle.reading().is_ready(),
            Interest::Write => match self.lifecycle.writing() {
                std::task::Poll::Ready(Ok(())) => self.has_room(sends),
                other => other.is_ready(),
            },
            Interest::Close => self.lifecycle.closing().is_ready(),
            Interest::LoansReturned => self.last_lent.is_none() || self.link.is_none(),
        }
    }

    #[inline]
    pub fn has_room(&self, sends: &Pool) -> bool {
        !sends.is_exhausted() && self.pacer.allows(sends.in_use(), sends.size)
    }
}
