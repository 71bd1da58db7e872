//! Storing a WRITE straight into a local peer that is not polling its ring.
//!
//! Waking that peer's thread takes tens of microseconds, and a system call about one. The ring is
//! faster than either while the peer polls it, and for a stream.

use std::time::Duration;

use anyverbs_control::{Counters, Slot, Traffic};
use anyverbs_sys::channel::Outbound;
use anyverbs_sys::grant::{DirectWriteError, Grantor};
use anyverbs_sys::memory::Region;
use anyverbs_transport::{Fill, Placement};
use anyverbs_wire::{Body, Header, Qpn, Rkey};

use crate::engine::platform::Platform;

/// On one core the ring's two copies cannot overlap. From this length on one call is as good, and
/// needs no turn of the peer's.
const LONG: usize = 32 << 10;
/// The long writes after which the ring is tried again, in case the peer has a core by then.
const LONG_WRITES: u32 = 256;

fn name(qp: Qpn, key: Rkey) -> u64 {
    1 << 63 | u64::from(qp.get()) << 32 | u64::from(key.0)
}

/// Publishes what the checks of the WRITE with this header have allowed.
pub(super) fn grant(
    grants: &mut Grantor,
    counters: &Counters,
    header: &Header,
    (start, region): (u64, Region),
) {
    if let Body::Write { target: Some(target), .. } = header.body {
        grants.grant(
            name(header.dest, target.key),
            start,
            &region,
            counters.stats_page.liveness(counters.slot.0),
        );
    }
}

/// What we know about writing into one peer.
pub(super) struct Direct {
    /// `None` where we cannot name the process, or may not write to it.
    pid: Option<u32>,
    /// The peer had to be woken, and has not been seen polling since.
    not_polling: bool,
    /// The next WRITE on the ring is to ask for a grant.
    wants_grant: bool,
    /// The long writes that are still to be stored directly, even in a stream.
    long_writes_left: u32,
    /// When the last direct write ended, and how long it took.
    last: Option<(Duration, Duration)>,
}

impl Direct {
    /// Beyond this, the wake-up is a small part of the time.
    pub const MAX_LENGTH: usize = 256 << 10;

    pub fn new(pid: Option<u32>) -> Self {
        Self { pid, not_polling: false, wants_grant: false, long_writes_left: 0, last: None }
    }

    pub fn on_peer_woken(&mut self) {
        self.not_polling = self.pid.is_some();
    }

    pub fn on_shared_core(&mut self) {
        self.long_writes_left = LONG_WRITES;
    }

    #[inline(always)]
    pub fn is_worth_trying(&self) -> bool {
        self.not_polling
    }

    #[inline(always)]
    pub fn take_grant_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_grant)
    }

    /// Stores the WRITE, or returns false and leaves it, and any error, to the ring.
    pub fn write(
        &mut self,
        out: &mut Outbound,
        (counters, platform): (&Counters, &dyn Platform),
        Placement { dest, target, source }: Placement,
        staging: &mut [u8],
        mut fill: impl Fill,
    ) -> bool {
        let (Some(pid), Some(bytes @ [_, ..])) =
            (self.pid, staging.get_mut(..target.length as usize))
        else {
            return false;
        };
        if out.flags().is_polling() {
            self.not_polling = false;
            return false;
        }
        let name = name(dest, target.key);
        if !out.grants.holds(name) {
            self.wants_grant = true;
            return false;
        }
        // A program that comes back much faster than we can write is streaming.
        // The last write may have been preempted, so its time counts only as far as it is plausible.
        let (start, max) = (platform.now(), Duration::from_nanos(500 + bytes.len() as u64 / 16));
        let streams = self
            .last
            .is_some_and(|(ended, took)| start.saturating_sub(ended) < (took / 4).min(max));
        let stays_direct = bytes.len() >= LONG && self.long_writes_left > 0;
        self.long_writes_left -= u32::from(stays_direct);
        if (streams && !stays_direct) || (source.is_none() && fill(0, bytes).is_err()) {
            return false;
        }
        let first = source.map_or(bytes.as_ptr(), std::ptr::with_exposed_provenance);
        let bytes = std::ptr::slice_from_raw_parts(first, bytes.len());
        match out.grants.write(pid, name, target.address, bytes, || {
            counters.stats_page.liveness(Slot::of(dest).0)
        }) {
            Ok(()) => {
                let end = platform.now();
                self.last = Some((end, end.saturating_sub(start)));
                counters.add(Traffic::DirectWrites, 1);
                counters.add(Traffic::DirectBytes, target.length.into());
                return true;
            }
            Err(DirectWriteError::Forbidden) => *self = Self::new(None),
            Err(DirectWriteError::NotGranted) => self.wants_grant = true,
        }
        false
    }
}
