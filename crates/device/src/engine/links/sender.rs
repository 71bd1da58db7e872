//! The way to one endpoint: its ring, when to wake its thread, and direct access to its memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyverbs_control::{Counters, EndpointId, Slot, Traffic};
use anyverbs_sys::channel::{Outbound, Sleep};
use anyverbs_sys::ring;
use anyverbs_transport::{Access, Discard, Fill, Frame, Offer, OneSided, PathLimits, SendError};
use anyverbs_wire::{Body, Qpn, Service};

use crate::engine::links::direct::{Direct, FollowUp};
use crate::engine::links::mapped::Mapper;
use crate::engine::links::tag::{WANTS_GRANT, address_length};
use crate::engine::links::{grants, mapped, tag};
use crate::engine::platform::{Platform, Waker};
use crate::engine::policy::backlog::Backlog;
use crate::engine::policy::copy_strategy::{CopyStrategy, CopyTuner};
use crate::engine::policy::idle::RingPages;
use crate::settings::policies::{Policies, Policy};

/// Frames are small enough that the two copies of a message overlap, and large enough to hide their own cost.
pub(crate) const PATH: PathLimits = PathLimits::lossless(32 << 10);

/// Whether a frame is dropped when its receiver is stopped. That would not hold up UC on a network, nor a
/// frame with addresses among its `flags`: a datagram, or a packet from the network.
#[inline(always)]
pub(super) fn may_drop(frame: &Frame<'_>, flags: u8) -> bool {
    flags != 0 || frame.header.service == Service::Uc
}

/// What an endpoint sets in a ready set.
pub(super) fn ready_bit(sender: EndpointId) -> u64 {
    1 << (sender.slot().0.wrapping_add(sender.index() * 8) % 64)
}

pub(crate) struct Sender {
    /// The endpoint that the frames go to.
    id: EndpointId,
    out: Outbound,
    waker: Arc<dyn Waker>,
    platform: Arc<dyn Platform>,
    counters: Counters,
    direct: Direct,
    mapper: Mapper,
    policies: Policies,
    backlog: Backlog,
    pages: RingPages,
    copy_tuner: CopyTuner,
    /// Requests that have found the peer asleep since we last waited.
    requests_while_asleep: u32,
    /// The last frame offered found no room.
    full: bool,
}

impl Sender {
    /// `pid` is the peer's, if we may write into its memory.
    pub fn new(
        id: EndpointId,
        (mut out, waker, pid): (Outbound, Arc<dyn Waker>, Option<u32>),
        platform: Arc<dyn Platform>,
        counters: Counters,
        policies: Policies,
    ) -> Self {
        out.ring.set_depth(CopyStrategy::default().depth());
        Self {
            id,
            out,
            waker,
            platform,
            counters,
            direct: Direct::new(pid.filter(|_| policies.has(Policy::DirectWrite))),
            mapper: Mapper::new(pid.filter(|_| policies.has(Policy::Mapping))),
            policies,
            backlog: Backlog::default(),
            pages: RingPages::default(),
            copy_tuner: CopyTuner::default(),
            requests_while_asleep: 0,
            full: false,
        }
    }

    #[inline(always)]
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline(always)]
    pub fn id(&self) -> EndpointId {
        self.id
    }

    /// Adds a frame. If that sets `wakeup_deferred`, [`end_stream`](Self::end_stream) is due before we wait.
    #[inline(always)]
    pub fn push(
        &mut self,
        frame: Frame<'_>,
        flags: u8,
        fill: impl Fill,
        wakeup_deferred: &mut bool,
    ) -> Result<(), SendError> {
        let is_write = matches!(frame.header.body, Body::Write { .. });
        let follow_up = if is_write { self.direct.follow_up() } else { None };
        let mut wants_grant = follow_up == Some(FollowUp::AskForGrant);
        if let (Service::Rc, Some(request)) =
            (frame.header.service, OneSided::of_packet(&frame.header.body))
        {
            wants_grant |= self.on_unmapped(frame.header.dest, &request);
        }
        let grant_flag = if wants_grant { WANTS_GRANT } else { 0 };
        let length = frame.length + address_length(flags);
        let pushed = self.out.ring.push(
            tag::of_frame(&frame) | flags | grant_flag,
            matches!(frame.header.body, Body::Ack(_)),
            || self.copy_tuner.strategy() == CopyStrategy::NonTemporal,
            #[inline(always)]
            |room| frame.header.encode(0, room),
            length,
            fill,
        );
        if !pushed.map_err(|denial| SendError::Denied(denial, 0))? {
            return self.on_full(may_drop(&frame, flags));
        }
        if is_write {
            self.direct.on_write_pushed();
        }
        if length > ring::ENTRY_CAPACITY && self.copy_tuner.on_payload(length) {
            self.end_lap();
        }
        let is_request = !frame.header.body.is_response();
        self.backlog.on_frame(is_request);
        let must_wake = follow_up == Some(FollowUp::Wake);
        if !self.out.flags().is_attended() || must_wake {
            *wakeup_deferred |= self.notify(is_request, must_wake);
        }
        let packets = frame.mtu.packets(frame.length as u32);
        self.counters.add_packets(
            Traffic::ShmPacketsSent,
            packets,
            &frame.header.body,
            frame.length,
        );
        Ok(())
    }

    #[cold]
    fn on_full(&mut self, may_drop: bool) -> Result<(), SendError> {
        if may_drop && self.is_stalled() {
            self.counters.dropped(Discard::Undeliverable);
            return Ok(());
        }
        // A stalled peer's unreliable QPs must get their turn to drop, also behind a reliable one.
        self.full = !self.is_stalled();
        self.out.flags().set_wants_room(true);
        Err(SendError::Blocked)
    }

    #[cold]
    fn end_lap(&mut self) {
        self.copy_tuner.end_lap(self.platform.now());
        if !self.policies.has(Policy::CopyStrategy) {
            self.copy_tuner = CopyTuner::default();
        }
        self.out.ring.set_depth(self.copy_tuner.strategy().depth());
    }

    /// Makes a new frame known to a peer that does not poll the ring. Says whether a request has found it asleep.
    #[cold]
    fn notify(&mut self, is_request: bool, must_wake: bool) -> bool {
        if self.out.flags().is_unwatched() {
            let ready_set = self.counters.stats_page.ready_set(self.id.position());
            ready_set.fetch_or(ready_bit(self.counters.endpoint), SeqCst);
        }
        if self.out.flags().sleep() == Sleep::Awake {
            if must_wake {
                self.waker.wake();
            }
            return false;
        }
        self.requests_while_asleep = self.requests_while_asleep.saturating_add(is_request.into());
        if !is_request || self.out.flags().sleep() == Sleep::Armed {
            self.wake();
        }
        is_request
    }

    /// Wakes the peer if it is coalescing wake-ups while our requests wait.
    #[cold]
    pub fn end_stream(&mut self) {
        if self.requests_while_asleep > 0 && self.out.ring.backlog().is_some() {
            self.wake();
        }
        self.requests_while_asleep = 0;
    }

    fn wake(&mut self) {
        if self.out.flags().take_armed() {
            if self.requests_while_asleep > 1 {
                self.out.flags().set_waker_cpu(self.platform.current_cpu());
            }
            self.waker.wake();
            self.direct.on_peer_woken();
            // A thread on another core takes far longer to wake than the call does.
            if self.out.ring.backlog().is_none() {
                self.direct.on_shared_core(self.platform.now());
            }
        }
    }

    /// Whether a payload of this length fits now. If not, the peer wakes us when it has made room.
    pub fn ask_for_room(&mut self, length: usize) -> bool {
        let has_room = self.out.ring.has_room(length);
        if !has_room {
            self.out.flags().set_wants_room(true);
        }
        has_room
    }

    pub fn is_stalled(&self) -> bool {
        self.backlog.is_stalled()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.full
    }

    /// See [`Shm::retry_all`](super::shm::Shm::retry_all).
    pub fn retry(&mut self, any_blocked: bool) {
        self.full = false;
        if !any_blocked {
            self.out.flags().set_wants_room(false);
        }
    }

    pub fn set_response_blocked(&self, dest: Qpn, blocked: bool) {
        self.out.set_response_blocked(dest.get() as u16, blocked);
    }

    #[inline(always)]
    pub fn has_direct_access(&self, is_oldest: bool) -> bool {
        self.out.grants.has_mappings() || (is_oldest && self.direct.is_worth_trying())
    }

    pub fn may_write_directly(&self) -> bool {
        self.direct.is_allowed() || self.out.grants.has_mappings()
    }

    pub fn is_mapped(&self, dest: Qpn, request: &OneSided) -> bool {
        self.out.grants.is_mapped(grants::target(dest, request))
    }

    /// Carries a request out through a mapping or by a system call, or leaves it to the ring.
    #[inline(always)]
    pub fn execute(
        &mut self,
        offer: Offer<'_>,
        staging: &mut [u8],
        mut fill: impl Fill,
    ) -> Option<u64> {
        let Offer { dest, request, .. } = offer;
        let original = mapped::execute(&self.out.grants, &self.counters, offer, staging, &mut fill)
            .or_else(|| self.write_by_system_call(offer, staging, fill).then_some(0))?;
        self.counters.add_direct(Slot::of(dest), request.access, request.target.length.into());
        Some(original)
    }

    #[inline(never)]
    fn write_by_system_call(
        &mut self,
        offer: Offer<'_>,
        staging: &mut [u8],
        fill: impl Fill,
    ) -> bool {
        if offer.request.access != Access::REMOTE_WRITE || !self.direct.is_worth_trying() {
            return false;
        }
        let had_mappings = self.out.grants.has_mappings();
        self.on_unmapped(offer.dest, offer.request);
        let context = (&self.counters, &*self.platform);
        // A frame follows the first mapping, since only that starts the timer which ends mappings.
        had_mappings == self.out.grants.has_mappings()
            && self.direct.write(&mut self.out, context, offer, staging, fill)
    }

    #[inline(always)]
    fn on_unmapped(&mut self, dest: Qpn, request: &OneSided) -> bool {
        self.mapper.on_request(
            (dest, request),
            &mut self.out.grants,
            (&self.counters, &*self.platform),
        )
    }

    /// Wakes the peer if it has stopped taking frames without having armed its doorbell.
    pub fn check_backlog(&mut self, now: Duration) {
        if self.backlog.check(self.out.ring.backlog(), now)
            && self.policies.has(Policy::BacklogWakeup)
        {
            self.waker.wake();
            self.direct.on_peer_woken();
        }
    }

    /// The number of frames added so far, which wraps.
    pub fn added(&self) -> u32 {
        self.out.ring.added()
    }

    /// If frames wait for the peer, how many it has taken so far.
    pub fn backlog(&mut self) -> Option<u32> {
        self.out.ring.backlog()
    }

    /// We have made the room that the peer waits for.
    #[cold]
    pub fn on_room_made(&self) {
        if self.out.flags().take_armed() {
            self.waker.wake();
        }
    }

    /// The peer has left the active set.
    pub fn on_inactive(&mut self) {
        self.backlog = Backlog::default();
        self.retry(false);
    }

    /// Whether long payloads have gone through the ring since its pages were last given back, or pages of
    /// the peer's are mapped.
    pub fn has_pages(&self) -> bool {
        self.pages.are_resident(self.out.ring.added_bytes()) || self.out.grants.has_mappings()
    }

    /// Gives those pages back, unless they have been used since the last call. Returns
    /// [`has_pages`](Self::has_pages).
    pub fn release_pages_if_unused(&mut self) -> bool {
        self.pages.look(self.out.ring.added_bytes(), || self.out.release_pages());
        self.out.grants.unmap_unused();
        self.has_pages()
    }
}
