//! The shared-memory link: a channel to each endpoint of the fabric that we talk to.
//!
//! A pass polls only the *active* peers' rings, so its cost does not grow with the number of peers. One that
//! has been quiet for a while leaves that set, and then announces its next frame in our *ready set*.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use anyverbs_control::{Counters, EndpointId, Slot, ToDaemon};
use anyverbs_sys::mapping::Part;
use anyverbs_sys::ring::{Corrupt, Published};
use anyverbs_transport::{Discard, Fill, Frame, Lag, Offer, OneSided, SendError};
use anyverbs_wire::{Grh, Qpn, Service};

use crate::engine::links::direct::Direct;
use crate::engine::links::peer::{ChannelEnd, Peer};
use crate::engine::links::peer_table::PeerTable;
use crate::engine::links::sender::{self, Sender};
use crate::engine::links::tag::{self, address_length, addressed};
use crate::engine::platform::Platform;
use crate::engine::policy::backlog::STALL_TIMEOUT;
use crate::engine::policy::idle::{QUIET_PERIOD, RELEASE_PERIOD};
use crate::settings::policies::Policies;

/// So many rings are polled however quiet they are, since that is cheaper than an announcement.
const ALWAYS_ACTIVE: usize = 1;
/// How soon a message for which the daemon had no room is sent again.
const RETRY: Duration = Duration::from_millis(1);

/// A channel that the daemon has been asked for. It makes none while the peer reads no messages.
struct ChannelRequest {
    peer: EndpointId,
    /// When a timer sweep first saw the request.
    since: Option<Duration>,
    /// The request is so old that UC and UD wait for it no longer.
    is_stalled: bool,
}

pub(crate) struct Shm {
    platform: Arc<dyn Platform>,
    counters: Counters,
    policies: Policies,
    peers: PeerTable,
    ready_set: Part<AtomicU64>,
    requests: Vec<ChannelRequest>,
    /// The processes that have ended, and for which what waits is being given up.
    gone: Vec<Slot>,
    /// The processes of whose channels the daemon has yet to hear that they are of no use.
    broken: Vec<Slot>,
    next_quiet_check: Duration,
    /// `None` while no ring has pages to give back.
    next_release: Option<Duration>,
    polling: bool,
    /// A request has found its peer asleep since we last waited.
    wakeup_deferred: bool,
    /// A direct write's bytes, if they have to be gathered.
    staging: Vec<u8>,
}

impl Shm {
    pub fn new(platform: Arc<dyn Platform>, counters: Counters, policies: Policies) -> Self {
        Self {
            ready_set: counters.stats_page.clone().own_ready_set(counters.endpoint.position()),
            platform,
            counters,
            policies,
            peers: PeerTable::new(),
            requests: Vec::new(),
            gone: Vec::new(),
            broken: Vec::new(),
            next_quiet_check: Duration::ZERO,
            next_release: None,
            polling: false,
            wakeup_deferred: false,
            staging: vec![0; Direct::MAX_LENGTH],
        }
    }

    /// The way to the endpoint of a QP.
    #[inline(always)]
    fn sender_to(&self, qp: Qpn) -> Option<&Sender> {
        self.peers.get(self.counters.endpoint_of(qp)).map(Peer::sender)
    }

    fn request_for(&self, peer: EndpointId) -> Option<&ChannelRequest> {
        self.requests.iter().find(|request| request.peer == peer)
    }

    /// Asks for a channel to an endpoint, unless there is one or it has been asked for.
    pub fn request_channel(&mut self, peer: EndpointId) {
        let is_needed = self.peers.get(peer).is_none()
            && self.request_for(peer).is_none()
            && !self.gone.contains(&peer.slot());
        // If the daemon has no room for the request, the next frame for the endpoint asks again.
        let own = self.counters.endpoint.index();
        if is_needed && self.platform.tell_daemon(&ToDaemon::Link(own, peer)) {
            self.requests.push(ChannelRequest { peer, since: None, is_stalled: false });
        }
    }

    /// Whether a channel has been asked for and has not come.
    pub fn awaits_channel(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn link(&mut self, id: EndpointId, end: ChannelEnd) {
        self.requests.retain(|request| request.peer != id);
        self.peers.remove(|peer| peer == id);
        self.peers.insert(Peer::new(
            id,
            end,
            self.platform.clone(),
            self.counters.clone(),
            self.policies,
        ));
        self.activate(id);
    }

    /// Drops the channels to a process. Frames for it are dropped too, until [`forget`](Self::forget).
    pub fn unlink(&mut self, slot: Slot) {
        self.peers.remove(|peer| peer.slot() == slot);
        self.requests.retain(|request| request.peer.slot() != slot);
        self.broken.retain(|&it| it != slot);
        self.forget(slot);
        self.gone.push(slot);
    }

    /// Gives up the channels to a process if one cannot be used, so that the other end does not wait either.
    #[cold]
    #[inline(never)]
    pub fn report_broken(&mut self, slot: Slot) {
        if !self.platform.tell_daemon(&ToDaemon::Unlink(slot)) {
            self.broken.push(slot);
        }
    }

    /// Another process may take the slot, so the next frame for it asks the daemon again.
    pub fn forget(&mut self, slot: Slot) {
        self.gone.retain(|&it| it != slot);
    }

    #[cold]
    fn activate(&mut self, id: EndpointId) {
        if self.peers.get_mut(id).is_some_and(|peer| peer.activate(self.polling)) {
            self.peers.set_active(id);
        }
    }

    /// Sends a frame to the endpoint of its destination QP.
    #[inline(always)]
    pub fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        self.send_to(self.counters.endpoint_of(frame.header.dest), frame, fill)
    }

    #[inline(always)]
    pub fn send_to(
        &mut self,
        peer: EndpointId,
        frame: Frame<'_>,
        fill: impl Fill,
    ) -> Result<(), SendError> {
        match frame.header.service {
            Service::Ud { .. } => self.send_addressed(peer, frame, tag::grh(&frame), fill),
            _ => self.push(peer, frame, 0, fill),
        }
    }

    /// Sends a datagram to every endpoint that is in any group and whose process is `reached`: to all of
    /// them now, or to none yet.
    pub fn send_to_group(
        &mut self,
        frame: Frame<'_>,
        mut fill: impl Fill,
        reached: impl Fn(Slot) -> bool,
    ) -> Result<(), SendError> {
        let masks: [u8; 256] = std::array::from_fn(|slot| {
            let slot = Slot(slot as u8);
            let mask = self.counters.stats_page.multicast_endpoints(slot.0).load(SeqCst);
            if mask != 0 && reached(slot) && !self.gone.contains(&slot) { mask } else { 0 }
        });
        let mut members = (0..=u8::MAX).zip(masks).flat_map(|(slot, mask)| {
            let indexes =
                (0..u8::BITS - mask.leading_zeros()).filter(move |it| mask >> it & 1 != 0);
            indexes.map(move |index| EndpointId::new(Slot(slot), index as u8))
        });
        let (length, mut ready) = (address_length(addressed(frame.route.lid)) + frame.length, true);
        for id in members.clone() {
            self.request_channel(id);
            ready &= match self.peers.get_mut(id).map(Peer::sender_mut) {
                Some(peer) => peer.is_stalled() || peer.ask_for_room(length),
                None => self.request_for(id).is_some_and(|request| request.is_stalled),
            };
        }
        if !ready {
            return Err(SendError::Blocked);
        }
        members.try_for_each(|id| self.send_addressed(id, frame, tag::grh(&frame), &mut fill))
    }

    /// Sends a frame with its routing header.
    pub fn send_addressed(
        &mut self,
        peer: EndpointId,
        frame: Frame<'_>,
        grh: Grh,
        mut fill: impl Fill,
    ) -> Result<(), SendError> {
        let flags = addressed(grh.lid);
        self.push(peer, frame, flags, |_, room: &mut [u8]| {
            let (header, payload) = room.split_at_mut(address_length(flags));
            header[..Grh::LEN].copy_from_slice(&grh.encode());
            if let Some(lid) = grh.lid {
                header[Grh::LEN..].copy_from_slice(&lid.encode());
            }
            fill(0, payload)
        })
    }

    #[inline(always)]
    fn push(
        &mut self,
        id: EndpointId,
        frame: Frame<'_>,
        flags: u8,
        fill: impl Fill,
    ) -> Result<(), SendError> {
        // The backlog of every frame is watched, and a reply is likely.
        if !self.peers.get(id).is_some_and(Peer::is_active) {
            self.activate(id);
        }
        let Some(peer) = self.peers.get_mut(id) else {
            return self.send_unlinked(id, sender::may_drop(&frame, flags));
        };
        peer.sender_mut().push(frame, flags, fill, &mut self.wakeup_deferred)
    }

    #[cold]
    fn send_unlinked(&mut self, id: EndpointId, may_drop: bool) -> Result<(), SendError> {
        let is_stalled = self.request_for(id).is_some_and(|request| request.is_stalled);
        if (is_stalled && may_drop) || self.gone.contains(&id.slot()) {
            self.counters.dropped(Discard::Undeliverable);
            return Ok(());
        }
        self.request_channel(id);
        Err(SendError::Blocked)
    }

    /// Whether a frame for this QP's endpoint has been refused since the last [`retry_all`](Self::retry_all).
    #[inline(always)]
    pub fn is_full(&self, dest: Qpn) -> bool {
        self.sender_to(dest).is_some_and(Sender::is_full)
    }

    /// Forgets which peers were full. With nothing blocked, they need not wake us for room either.
    pub fn retry_all(&mut self, any_blocked: bool) {
        self.peers.active().for_each(|peer| peer.sender_mut().retry(any_blocked));
    }

    /// Tells the endpoint of the QP `dest` whether a response for that QP waits for room.
    pub fn set_response_blocked(&self, dest: Qpn, blocked: bool) {
        if let Some(peer) = self.sender_to(dest) {
            peer.set_response_blocked(dest, blocked);
        }
    }

    /// See [`Link::has_direct_access`](anyverbs_transport::Link::has_direct_access).
    #[inline(always)]
    pub fn has_direct_access(&self, dest: Qpn, is_oldest: bool) -> bool {
        self.sender_to(dest).is_some_and(|peer| peer.has_direct_access(is_oldest))
    }

    /// Whether a WRITE to this QP can do without its process's thread, as far as is known.
    pub fn may_write_directly(&self, dest: Qpn) -> bool {
        self.sender_to(dest).is_some_and(Sender::may_write_directly)
    }

    pub fn is_mapped(&self, dest: Qpn, request: &OneSided) -> bool {
        self.sender_to(dest).is_some_and(|peer| peer.is_mapped(dest, request))
    }

    #[inline(always)]
    pub fn execute(&mut self, offer: Offer<'_>, fill: impl Fill) -> Option<u64> {
        let peer = self.peers.get_mut(self.counters.endpoint_of(offer.dest))?;
        peer.sender_mut().execute(offer, &mut self.staging, fill)
    }

    /// Passes waiting frames to `deliver`, and says whether there were any. A peer's turn ends once it has brought
    /// `enough` bytes.
    #[inline(always)]
    pub fn receive(
        &mut self,
        thorough: bool,
        enough: usize,
        mut deliver: impl FnMut(&mut Peer, Published) -> Result<(), Corrupt>,
    ) -> bool {
        if self.ready_set.load(Relaxed) != 0 {
            self.activate_ready();
        }
        let (mut any, mut place) = (false, 0);
        while let Some(peer) = self.peers.active_at(place) {
            if let Some(first) = peer.frame_to_receive(thorough) {
                any = true;
                if peer.receive(first, enough, &mut deliver).is_err() {
                    let slot = peer.id().slot();
                    self.report_broken(slot);
                }
            }
            place += 1;
        }
        any
    }

    #[cold]
    #[inline(never)]
    fn activate_ready(&mut self) {
        let ready = self.ready_set.swap(0, SeqCst);
        self.activate_where(|peer| ready & sender::ready_bit(peer.id()) != 0 && peer.has_unread());
    }

    fn activate_where(&mut self, wanted: impl Fn(&Peer) -> bool) {
        while let Some(id) = self.peers.find_inactive(&wanted) {
            self.activate(id);
        }
    }

    /// Whether frames from this process wait for us.
    pub fn has_unread(&self, slot: Slot) -> bool {
        self.peers.of_process(slot).any(Peer::has_unread)
    }

    /// Makes the next pass read this process's rings. It may have ended before announcing its frame.
    pub fn expect_frames(&mut self, slot: Slot) {
        self.activate_where(|peer| peer.id().slot() == slot && peer.has_unread());
    }

    /// Whether the process of the QP `dest` is alive, and the request of our QP `own`, or its response, may
    /// still be on the way.
    pub fn is_behind(&mut self, dest: Qpn, own: Qpn, lag: &mut Lag) -> bool {
        let id = self.counters.endpoint_of(dest);
        match self.peers.get_mut(id) {
            Some(peer) => peer.is_behind(own, lag),
            None => self.request_for(id).is_some(),
        }
    }

    /// Wakes the peers that have stopped taking frames without having armed their doorbells.
    pub fn check_backlogs(&mut self, now: Duration) {
        self.peers.active().for_each(|peer| peer.sender_mut().check_backlog(now));
    }

    /// Takes quiet peers out of the active set, and gives back the pages of rings that have rested.
    /// Returns when to call this again at the latest.
    pub fn on_timer(&mut self, now: Duration) -> Option<Duration> {
        for ChannelRequest { since, is_stalled, .. } in &mut self.requests {
            *is_stalled = now > *since.get_or_insert(now) + STALL_TIMEOUT;
        }
        if self.next_release.is_none() && self.peers.active().any(|peer| peer.sender().has_pages())
        {
            self.next_release = Some(now + RELEASE_PERIOD);
        }
        if now >= self.next_quiet_check {
            self.next_quiet_check = now + QUIET_PERIOD;
            self.peers.deactivate(ALWAYS_ACTIVE, Peer::deactivate_if_quiet);
        }
        if self.next_release.is_some_and(|due| now >= due) {
            let has_pages = self
                .peers
                .all()
                .fold(false, |any, it| it.sender_mut().release_pages_if_unused() | any);
            self.next_release = has_pages.then_some(now + RELEASE_PERIOD);
        }
        self.broken.retain(|&slot| !self.platform.tell_daemon(&ToDaemon::Unlink(slot)));
        if self.broken.is_empty() { self.next_release } else { Some(now + RETRY) }
    }

    /// We have nothing to do but wait, so the peers that coalesce our wake-ups are woken.
    #[inline(always)]
    pub fn on_idle(&mut self) {
        if self.wakeup_deferred {
            self.wakeup_deferred = false;
            self.peers.active().for_each(|peer| peer.sender_mut().end_stream());
        }
    }

    /// Our progress thread has woken.
    pub fn on_wakeup(&mut self) {
        self.peers.all().for_each(Peer::on_own_wakeup);
    }

    /// Tells all peers not to ring our doorbell.
    pub fn disarm(&mut self) {
        self.peers.all().for_each(|peer| peer.disarm());
    }

    /// Tells all peers when to ring our doorbell, and says whether the sleep must be a short one:
    /// if that is a change for any, or if we coalesce wake-ups.
    pub fn arm(&mut self, may_coalesce: bool) -> bool {
        self.peers.all().fold(false, |is_short, peer| peer.arm(may_coalesce) | is_short)
    }

    /// Tells the active peers whether we are busy-polling, in which case a ring is the fastest way to us.
    #[inline(always)]
    pub fn set_polling(&mut self, polling: bool) {
        if self.polling != polling {
            self.toggle_polling();
        }
    }

    #[cold]
    #[inline(never)]
    fn toggle_polling(&mut self) {
        self.polling = !self.polling;
        self.peers.active().for_each(|peer| peer.set_polling(self.polling));
    }

    pub fn revoke_grants(&mut self) {
        self.peers.all().for_each(Peer::revoke_grants);
    }
}
