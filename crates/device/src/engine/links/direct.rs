//! Storing a WRITE straight into a local peer that is not polling its ring.

use std::time::Duration;

use anyverbs_control::Counters;
use anyverbs_sys::channel::Outbound;
use anyverbs_sys::grant::{DirectWriteError, Target};
use anyverbs_transport::{Fill, Offer};

use crate::engine::links::grants::{liveness, local_buffer, target};
use crate::engine::platform::Platform;
use crate::engine::policy::direct_write::DirectWritePolicy;

/// What a WRITE does besides, when it has had to take the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FollowUp {
    /// It asks for a grant, so that later ones can be stored directly.
    AskForGrant,
    /// None can be, so it wakes the peer's thread without first waiting for the peer to poll.
    Wake,
}

/// What we know about writing into one peer.
pub(super) struct Direct {
    /// `None` where we cannot name the process, or may not write to it.
    pid: Option<u32>,
    next_write: Option<FollowUp>,
    policy: DirectWritePolicy,
}

impl Direct {
    /// Beyond this, the wake-up is a small part of the time.
    pub const MAX_LENGTH: usize = 256 << 10;

    pub fn new(pid: Option<u32>) -> Self {
        Self { pid, next_write: None, policy: DirectWritePolicy::default() }
    }

    pub fn is_allowed(&self) -> bool {
        self.pid.is_some()
    }

    pub fn on_peer_woken(&mut self) {
        self.policy.on_peer_woken();
    }

    pub fn on_shared_core(&mut self, now: Duration) {
        self.policy.on_shared_core(now);
    }

    #[inline(always)]
    pub fn is_worth_trying(&self) -> bool {
        self.policy.is_worth_trying()
    }

    #[inline(always)]
    pub fn follow_up(&self) -> Option<FollowUp> {
        self.next_write
    }

    /// A WRITE is in the ring, with its follow-up.
    #[inline(always)]
    pub fn on_write_pushed(&mut self) {
        self.next_write = None;
    }

    /// Stores the WRITE, or returns false and leaves it, and any error, to the ring.
    pub fn write(
        &mut self,
        out: &mut Outbound,
        (counters, platform): (&Counters, &dyn Platform),
        offer: Offer<'_>,
        staging: &mut [u8],
        mut fill: impl Fill,
    ) -> bool {
        let Target { name, at, length, .. } = target(offer.dest, offer.request);
        let Some(bytes) = staging.get_mut(..length) else { return false };
        if out.flags().is_polling() {
            self.policy.on_peer_polling();
            return false;
        }
        let Some(pid) = self.pid else {
            self.next_write = Some(FollowUp::Wake);
            return false;
        };
        if !out.grants.holds(name) {
            self.next_write = Some(FollowUp::AskForGrant);
            return false;
        }
        let source = local_buffer(offer).and_then(|(region, offset)| region.locate(offset, length));
        let start = platform.now();
        if !self.policy.is_better(length, start) || (source.is_none() && fill(0, bytes).is_err()) {
            return false;
        }
        let first = source.map_or(bytes.as_ptr(), std::ptr::with_exposed_provenance);
        let bytes = std::ptr::slice_from_raw_parts(first, length);
        let grant = (name, offer.source.get());
        match out.grants.write(pid, grant, at, bytes, liveness(counters, offer.dest)) {
            Ok(()) => {
                self.policy.on_written(length, start, platform.now());
                return true;
            }
            Err(DirectWriteError::Forbidden) => *self = Self::new(None),
            Err(DirectWriteError::NotGranted) => self.next_write = Some(FollowUp::AskForGrant),
        }
        false
    }
}
