//! The channel to one endpoint: frames each way, and when to wake that endpoint's thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyverbs_control::{Counters, EndpointId, Slot, Traffic};
use anyverbs_sys::channel::{Inbound, Outbound, Sleep};
use anyverbs_sys::ring::{self, Published};
use anyverbs_transport::{Access, Discard, Fill, Frame, Lag, Offer, OneSided, Packet, SendError};
use anyverbs_wire::{Body, Header, Qpn, Service, cold_path};

use crate::engine::links::direct::{Direct, FollowUp};
use crate::engine::links::grants::Grant;
use crate::engine::links::mapped::Mapper;
use crate::engine::links::tag::{WANTS_GRANT, address_length, unpack};
use crate::engine::links::{grants, mapped, tag};
use crate::engine::platform::{Platform, Waker};
use crate::engine::policy::backlog::Backlog;
use crate::engine::policy::backoff::Backoff;
use crate::engine::policy::coalescing::{Wakeup, WakeupCoalescing};
use crate::engine::policy::copy_strategy::{CopyStrategy, CopyTuner};
use crate::engine::policy::idle::{RingActivity, RingPages};
use crate::settings::policies::{Policies, Policy};

/// What one pass takes from one peer, before it answers.
pub(crate) const PASS_FRAMES: usize = 128;
pub(crate) const PASS_BYTES: usize = 128 << 10;
/// The passes that empty any ring.
pub(crate) const RING_PASSES: usize = ring::FRAMES / PASS_FRAMES + ring::CAPACITY / PASS_BYTES + 1;

/// Where a packet came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A process of this fabric.
    Local(Slot),
    /// The address in the packet's routing header.
    Addressed,
}

/// What became of a packet. It has a grant if one was asked for and can be given.
pub(crate) type Delivery = Result<Option<Grant>, Discard>;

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

/// Our end of a channel, mapped.
pub struct ChannelEnd {
    pub lanes: (Outbound, Inbound),
    /// The peer's doorbell.
    pub waker: Arc<dyn Waker>,
    /// The peer's pid, if we may write into its memory.
    pub pid: Option<u32>,
}

pub(crate) struct Peer {
    id: EndpointId,
    out: Outbound,
    into: Inbound,
    waker: Arc<dyn Waker>,
    platform: Arc<dyn Platform>,
    counters: Counters,
    direct: Direct,
    mapper: Mapper,
    policies: Policies,
    activity: RingActivity,
    backlog: Backlog,
    pages: RingPages,
    backoff: Backoff,
    copy_tuner: CopyTuner,
    coalescing: WakeupCoalescing,
    /// Requests that have found the peer asleep since we last waited.
    requests_while_asleep: u32,
    /// The last frame offered found no room.
    full: bool,
    /// The peer has written nonsense, and is not listened to any more.
    corrupt: bool,
}

impl Peer {
    pub fn new(
        id: EndpointId,
        end: ChannelEnd,
        platform: Arc<dyn Platform>,
        counters: Counters,
        policies: Policies,
    ) -> Self {
        let ChannelEnd { lanes: (mut out, into), waker, pid } = end;
        out.ring.set_depth(CopyStrategy::default().depth());
        Self {
            id,
            out,
            into,
            waker,
            platform,
            counters,
            direct: Direct::new(pid.filter(|_| policies.has(Policy::DirectWrite))),
            mapper: Mapper::new(pid.filter(|_| policies.has(Policy::Mapping))),
            policies,
            activity: RingActivity::Inactive,
            backlog: Backlog::default(),
            pages: RingPages::default(),
            backoff: Backoff::default(),
            copy_tuner: CopyTuner::default(),
            coalescing: WakeupCoalescing::default(),
            requests_while_asleep: 0,
            full: false,
            corrupt: false,
        }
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
            self.copy_tuner.strategy() == CopyStrategy::NonTemporal,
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
        self.counters.add(Traffic::ShmPacketsSent, frame.mtu.packets(frame.length as u32).into());
        self.counters.add(Traffic::ShmBytesSent, frame.length as u64);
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

    /// See [`Shm::arm`](super::shm::Shm::arm).
    pub fn arm(&self, may_coalesce: bool) -> bool {
        let coalesces =
            may_coalesce && self.coalescing.is_due() && self.policies.has(Policy::Coalescing);
        self.into.flags().set_sleep(if coalesces { Sleep::Coalescing } else { Sleep::Armed })
            || coalesces
    }

    pub fn disarm(&self) {
        self.into.flags().set_sleep(Sleep::Awake);
    }

    pub fn set_polling(&self, polling: bool) {
        self.into.flags().set_polling(polling);
    }

    pub fn revoke_grants(&mut self) {
        self.into.grants.revoke();
    }

    pub fn on_own_wakeup(&mut self) {
        let flags = self.into.flags();
        self.coalescing.on_wakeup(match flags.take_waker_cpu() {
            Some(cpu) if cpu == self.platform.current_cpu() => Wakeup::SameCore,
            _ if flags.sleep() == Sleep::Coalescing && self.has_unread() => Wakeup::TimedOut,
            _ => Wakeup::Other,
        });
    }

    /// See [`Shm::is_behind`](super::shm::Shm::is_behind). Frames that other QPs have added since the
    /// first call are no excuse.
    pub fn is_behind(&mut self, own: Qpn, lag: &mut Lag) -> bool {
        if self.corrupt {
            return false;
        }
        if self.into.is_response_blocked(own.get() as u16) {
            // The response may next be found in the ring.
            *lag = Lag::Before(self.out.ring.added());
            return true;
        }
        let end = match *lag {
            Lag::Unknown => self.out.ring.added(),
            Lag::Before(end) => end,
            Lag::Over => return false,
        };
        if self.out.ring.backlog().is_some_and(|taken| end.wrapping_sub(taken) as i32 > 0) {
            *lag = Lag::Before(end);
            return true;
        }
        std::mem::replace(lag, Lag::Over) != Lag::Unknown || self.has_unread()
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.activity == RingActivity::Active
    }

    /// Notes that a frame has passed, and returns true if the peer was not in the active set.
    pub fn activate(&mut self, polling: bool) -> bool {
        self.into.flags().set_unwatched(false);
        self.set_polling(polling);
        std::mem::replace(&mut self.activity, RingActivity::Active) == RingActivity::Inactive
    }

    /// Takes the peer one step out of the active set, unless frames wait either way. Returns true after the
    /// last step.
    pub fn deactivate_if_quiet(&mut self) -> bool {
        if self.has_unread() || self.out.ring.backlog().is_some() {
            return false;
        }
        self.activity = self.activity.after_quiet_period();
        self.into.flags().set_unwatched(self.activity.is_unwatched());
        if self.activity == RingActivity::Inactive {
            self.backlog = Backlog::default();
            self.set_polling(false);
            self.retry(false);
        }
        self.activity == RingActivity::Inactive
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

    #[inline(always)]
    pub fn has_unread(&self) -> bool {
        self.into.ring.peek().is_some() && !self.corrupt
    }

    /// The first frame, if this pass is to read the ring.
    #[inline(always)]
    pub fn frame_to_receive(&mut self, thorough: bool) -> Option<Published> {
        let is_due = self.backoff.is_over(|| self.platform.now()) || thorough;
        if is_due { self.into.ring.peek().filter(|_| !self.corrupt) } else { None }
    }

    /// Passes frames to `deliver`, from `frame` on. Returns false if the ring turns out to be corrupt.
    #[inline(always)]
    pub fn receive(
        &mut self,
        mut frame: Published,
        enough: usize,
        deliver: &mut impl FnMut(&Packet<'_>, Origin, bool) -> Delivery,
    ) -> bool {
        let (mut frames, mut bytes, mut requests) = (0, 0, 0);
        let counters = &self.counters;
        loop {
            let Inbound { ring, grants, .. } = &mut self.into;
            let taken = ring.take(
                frame,
                #[inline(always)]
                |tag, head, payload| {
                    Header::decode_then(
                        head,
                        tag::is_plain(tag),
                        #[inline(always)]
                        |decoded| {
                            let mut grh = None;
                            let (packet, packets) = unpack(tag, decoded?.0, payload, &mut grh)?;
                            let length = packet.payload.len();
                            (requests, bytes) = (
                                requests + usize::from(!packet.header.body.is_response()),
                                bytes + length,
                            );
                            counters.add(Traffic::ShmPacketsReceived, packets.into());
                            let origin = if packet.grh.is_some() {
                                Origin::Addressed
                            } else {
                                Origin::Local(self.id.slot())
                            };
                            if let Some(grant) = deliver(&packet, origin, tag & WANTS_GRANT != 0)? {
                                grants::publish(grants, counters, &{ packet.header }, grant);
                            }
                            Ok(())
                        },
                    )
                    .unwrap_or_else(|reason| counters.dropped(reason));
                },
            );
            let Ok(length) = taken else {
                cold_path();
                self.corrupt = true;
                counters.dropped(Discard::Malformed);
                return false;
            };
            // Room for long payloads is given back at once, to keep the sender copying.
            if length > 1024 {
                ring.release();
            }
            frames += 1;
            let Some(next) = ring.peek() else {
                // A ring of our own process is mostly filled by the thread that reads it.
                if requests > 1
                    && self.id.slot() != counters.slot
                    && self.policies.has(Policy::Backoff)
                {
                    self.backoff.on_empty_ring(requests, bytes, || self.platform.now());
                }
                break;
            };
            if frames == PASS_FRAMES || bytes >= enough {
                break;
            }
            frame = next;
        }
        self.into.ring.release();
        if self.into.flags().wants_room() && self.out.flags().take_armed() {
            cold_path();
            self.waker.wake();
        }
        counters.add(Traffic::ShmBytesReceived, bytes as u64);
        if !self.is_active() {
            cold_path();
            self.into.flags().set_unwatched(false);
            self.activity = RingActivity::Active;
        }
        true
    }
}
