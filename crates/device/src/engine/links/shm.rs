//! The shared-memory link: a channel to each process of the fabric that we talk to.
//!
//! A pass polls only the *active* peers' rings, so its cost does not grow with the number of peers. One that
//! has been quiet for a while leaves that set, and then announces its next frame in our *ready set*.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use anyverbs_control::{Counters, Slot, ToDaemon};
use anyverbs_sys::stats_page::ProcessFlag;
use anyverbs_transport::{Discard, Fill, Frame, Lag, Packet, PathLimits, Placement, SendError};
use anyverbs_wire::{Grh, Qpn, Service};

use crate::engine::links::direct::Direct;
use crate::engine::links::peer::{ChannelEnd, Delivery, Origin, Peer, STALL_TIMEOUT};
use crate::engine::links::tag::{address_length, addressed};
use crate::engine::links::{peer, tag};
use crate::engine::platform::Platform;

/// So many rings are polled however quiet they are, since that is cheaper than an announcement.
const ALWAYS_ACTIVE: usize = 2;
/// The time between two looks for quiet peers. A peer leaves the active set after two.
const QUIET_PERIOD: Duration = Duration::from_millis(1);
/// The time between two looks for rings whose pages can be given back. Touching a ring's pages anew takes
/// some 200 µs, which is nothing after a rest of this length.
const RELEASE_PERIOD: Duration = Duration::from_millis(500);
/// How soon a message for which the daemon had no room is sent again.
const RETRY: Duration = Duration::from_millis(1);

enum Channel {
    None,
    /// The daemon has been asked for a channel. It makes none while the peer reads no messages.
    Requested {
        /// When a timer sweep first saw the request.
        since: Option<Duration>,
        /// The request is so old that UC and UD wait for it no longer.
        is_stalled: bool,
    },
    Linked(Box<Peer>),
    /// There is no such process, and what waits for it is being given up.
    Gone,
}

pub(crate) struct Shm {
    platform: Arc<dyn Platform>,
    counters: Counters,
    channels: Box<[Channel; 256]>,
    requested: Vec<Slot>,
    linked: Vec<Slot>,
    active: Vec<Slot>,
    /// The channels of which the daemon has yet to hear that they are of no use.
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

impl Channel {
    #[inline(always)]
    fn peer(&self) -> Option<&Peer> {
        if let Self::Linked(peer) = self { Some(peer) } else { None }
    }

    #[inline(always)]
    fn peer_mut(&mut self) -> Option<&mut Peer> {
        if let Self::Linked(peer) = self { Some(peer) } else { None }
    }
}

/// Calls `visit` for the peers in `slots`.
#[inline(always)]
fn each(channels: &mut [Channel; 256], slots: &[Slot], mut visit: impl FnMut(&mut Peer)) {
    for slot in slots {
        if let Some(peer) = channels[slot.index()].peer_mut() {
            visit(peer);
        }
    }
}

impl Shm {
    /// Frames are small enough that the two copies of a message overlap, and large enough to hide their
    /// own cost.
    pub const PATH: PathLimits = PathLimits::lossless(32 << 10);

    pub fn new(platform: Arc<dyn Platform>, counters: Counters) -> Self {
        Self {
            platform,
            counters,
            channels: Box::new([const { Channel::None }; 256]),
            requested: Vec::new(),
            linked: Vec::new(),
            active: Vec::with_capacity(256),
            broken: Vec::new(),
            next_quiet_check: Duration::ZERO,
            next_release: None,
            polling: false,
            wakeup_deferred: false,
            staging: vec![0; Direct::MAX_LENGTH],
        }
    }

    #[inline(always)]
    fn peer(&self, slot: Slot) -> Option<&Peer> {
        self.channels[slot.index()].peer()
    }

    /// Asks for a channel to a process, unless there is one or it has been asked for.
    pub fn request_channel(&mut self, slot: Slot) {
        // If the daemon has no room for the request, the next frame for the slot asks again.
        let channel = &mut self.channels[slot.index()];
        if matches!(channel, Channel::None) && self.platform.tell_daemon(&ToDaemon::Link(slot)) {
            *channel = Channel::Requested { since: None, is_stalled: false };
            self.requested.push(slot);
        }
    }

    /// Whether a channel has been asked for and has not come.
    pub fn awaits_channel(&self) -> bool {
        !self.requested.is_empty()
    }

    pub fn link(&mut self, slot: Slot, end: ChannelEnd) {
        self.unlink(slot);
        let peer = Peer::new(slot, end, self.platform.clone(), self.counters.clone());
        self.channels[slot.index()] = Channel::Linked(Box::new(peer));
        self.linked.push(slot);
        self.activate(slot);
    }

    /// Drops the channel to a process. Frames for it are dropped too, until [`forget`](Self::forget).
    pub fn unlink(&mut self, slot: Slot) {
        self.channels[slot.index()] = Channel::Gone;
        for list in [&mut self.requested, &mut self.linked, &mut self.active, &mut self.broken] {
            list.retain(|&it| it != slot);
        }
    }

    /// Gives up a channel that cannot be used, so that the other end does not wait on it either.
    #[cold]
    pub fn report_broken(&mut self, slot: Slot) {
        if !self.platform.tell_daemon(&ToDaemon::Unlink(slot)) {
            self.broken.push(slot);
        }
    }

    /// Another process may take the slot, so the next frame for it asks the daemon again.
    pub fn forget(&mut self, slot: Slot) {
        self.channels[slot.index()] = Channel::None;
    }

    #[cold]
    fn activate(&mut self, slot: Slot) {
        if let Some(peer) = self.channels[slot.index()].peer_mut()
            && peer.activate(self.polling)
        {
            self.active.push(slot);
        }
    }

    #[inline(always)]
    pub fn send(&mut self, slot: Slot, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        match frame.header.service {
            Service::Ud { .. } => self.send_addressed(slot, frame, tag::grh(&frame), fill),
            _ => self.push(slot, frame, 0, fill),
        }
    }

    /// Sends a datagram to every process that is in any group and `reached`: to all of them now,
    /// or to none yet.
    pub fn send_to_group(
        &mut self,
        frame: Frame<'_>,
        mut fill: impl Fill,
        reached: impl Fn(Slot) -> bool,
    ) -> Result<(), SendError> {
        let (mut members, mut ready) = ([false; 256], true);
        let length = address_length(addressed(frame.route.lid)) + frame.length;
        for slot in (0..=u8::MAX).map(Slot) {
            if !self.counters.stats_page.has_flag(ProcessFlag::Multicast, slot.0) || !reached(slot)
            {
                continue;
            }
            match &mut self.channels[slot.index()] {
                Channel::Gone => continue,
                Channel::Linked(peer) => ready &= peer.is_stalled() || peer.ask_for_room(length),
                Channel::Requested { is_stalled: true, .. } => {}
                Channel::None | Channel::Requested { .. } => {
                    self.request_channel(slot);
                    ready = false;
                }
            }
            members[slot.index()] = true;
        }
        if !ready {
            return Err(SendError::Blocked);
        }
        let mut members = (0..=u8::MAX).map(Slot).filter(|slot| members[slot.index()]);
        members.try_for_each(|slot| self.send_addressed(slot, frame, tag::grh(&frame), &mut fill))
    }

    /// Sends a frame with its routing header.
    pub fn send_addressed(
        &mut self,
        slot: Slot,
        frame: Frame<'_>,
        grh: Grh,
        mut fill: impl Fill,
    ) -> Result<(), SendError> {
        let flags = addressed(grh.lid);
        self.push(slot, frame, flags, |_, room: &mut [u8]| {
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
        slot: Slot,
        frame: Frame<'_>,
        flags: u8,
        fill: impl Fill,
    ) -> Result<(), SendError> {
        let Some(peer) = self.channels[slot.index()].peer_mut() else {
            return self.send_unlinked(slot, peer::may_drop(&frame, flags));
        };
        let pushed = peer.push(frame, flags, fill, &mut self.wakeup_deferred);
        // The backlog of every frame is watched, and a reply is likely.
        if !peer.is_active() {
            self.activate(slot);
        }
        pushed
    }

    #[cold]
    fn send_unlinked(&mut self, slot: Slot, may_drop: bool) -> Result<(), SendError> {
        let is_lost = match self.channels[slot.index()] {
            Channel::Requested { is_stalled, .. } => is_stalled && may_drop,
            ref channel => matches!(channel, Channel::Gone),
        };
        if is_lost {
            self.counters.dropped(Discard::Undeliverable);
            return Ok(());
        }
        self.request_channel(slot);
        Err(SendError::Blocked)
    }

    /// Whether a frame for this slot has been refused since the last [`retry_all`](Self::retry_all).
    #[inline(always)]
    pub fn is_full(&self, slot: Slot) -> bool {
        self.peer(slot).is_some_and(Peer::is_full)
    }

    /// Forgets which peers were full. With nothing blocked, they need not wake us for room either.
    pub fn retry_all(&mut self, any_blocked: bool) {
        each(&mut self.channels, &self.active, |peer| peer.retry(any_blocked));
    }

    /// Tells the process of the QP `dest` whether a response for that QP waits for room.
    pub fn set_response_blocked(&self, dest: Qpn, blocked: bool) {
        if let Some(peer) = self.peer(Slot::of(dest)) {
            peer.set_response_blocked(dest, blocked);
        }
    }

    /// Whether [`place`](Self::place) might take a WRITE for this QP.
    #[inline(always)]
    pub fn may_place(&self, dest: Qpn) -> bool {
        self.peer(Slot::of(dest)).is_some_and(Peer::may_place)
    }

    #[inline(never)]
    pub fn place(&mut self, write: Placement, fill: impl Fill) -> bool {
        let peer = self.channels[Slot::of(write.dest).index()].peer_mut();
        peer.is_some_and(|peer| peer.may_place() && peer.place(write, &mut self.staging, fill))
    }

    /// Passes waiting frames to `deliver`, and says whether there were any. If `deliver` is asked
    /// for a grant, it returns the range that the frame's key covers. A peer's turn ends once it has
    /// brought `enough` bytes.
    #[inline(always)]
    pub fn receive(
        &mut self,
        thorough: bool,
        enough: usize,
        mut deliver: impl FnMut(&Packet<'_>, Origin, bool) -> Delivery,
    ) -> bool {
        if self.active.len() < self.linked.len() {
            self.read_ready_set();
        }
        let mut any = false;
        for position in 0..self.active.len() {
            let slot = self.active[position];
            if let Some(peer) = self.channels[slot.index()].peer_mut()
                && peer.should_receive(thorough)
            {
                if !peer.receive(enough, &mut deliver) {
                    self.report_broken(slot);
                }
                any = true;
            }
        }
        any
    }

    #[inline(always)]
    fn read_ready_set(&mut self) {
        if self.counters.stats_page.ready_set(self.counters.slot.0).load(Relaxed) != 0 {
            self.activate_ready();
        }
    }

    #[cold]
    fn activate_ready(&mut self) {
        let ready = self.counters.stats_page.ready_set(self.counters.slot.0).swap(0, SeqCst);
        for slot in (0..=u8::MAX).filter(|slot| ready >> (slot % 64) & 1 != 0).map(Slot) {
            if self.has_unread(slot) {
                self.activate(slot);
            }
        }
    }

    /// Whether frames from this process wait for us.
    pub fn has_unread(&self, slot: Slot) -> bool {
        self.peer(slot).is_some_and(Peer::has_unread)
    }

    /// Makes the next pass read this process's ring, which may have ended before announcing its frame.
    pub fn expect_frames(&mut self, slot: Slot) {
        self.activate(slot);
    }

    /// Whether the process is alive, and the request of our QP `own`, or its response, may still be on
    /// the way.
    pub fn is_behind(&mut self, slot: Slot, own: Qpn, lag: &mut Lag) -> bool {
        match &mut self.channels[slot.index()] {
            Channel::Linked(peer) => peer.is_behind(own, lag),
            channel => matches!(channel, Channel::Requested { .. }),
        }
    }

    /// Wakes the peers that have stopped taking frames without having armed their doorbells.
    pub fn check_backlogs(&mut self, now: Duration) {
        each(&mut self.channels, &self.active, |peer| peer.check_backlog(now));
    }

    /// Takes quiet peers out of the active set, and gives back the pages of rings that have rested.
    /// Returns when to call this again at the latest.
    pub fn on_timer(&mut self, now: Duration) -> Option<Duration> {
        let Self { channels, active, .. } = self;
        for slot in &self.requested {
            if let Channel::Requested { since, is_stalled } = &mut channels[slot.index()] {
                *is_stalled = now > *since.get_or_insert(now) + STALL_TIMEOUT;
            }
        }
        if self.next_release.is_none() {
            let mut has_pages = false;
            each(channels, active, |peer| has_pages |= peer.has_pages());
            self.next_release = has_pages.then_some(now + RELEASE_PERIOD);
        }
        if now >= self.next_quiet_check {
            self.next_quiet_check = now + QUIET_PERIOD;
            let mut spare = active.len().saturating_sub(ALWAYS_ACTIVE);
            active.retain(|slot| {
                let peer = channels[slot.index()].peer_mut().filter(|_| spare > 0);
                let leaves = peer.is_some_and(Peer::deactivate_if_quiet);
                spare -= usize::from(leaves);
                !leaves
            });
        }
        if self.next_release.is_some_and(|due| now >= due) {
            let mut has_pages = false;
            each(channels, &self.linked, |peer| has_pages |= peer.release_pages_if_unused());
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
            each(&mut self.channels, &self.active, Peer::end_stream);
        }
    }

    /// Our progress thread has woken.
    pub fn on_wakeup(&mut self) {
        each(&mut self.channels, &self.linked, Peer::on_own_wakeup);
    }

    /// Tells all peers not to ring our doorbell.
    pub fn disarm(&mut self) {
        each(&mut self.channels, &self.linked, |peer| peer.disarm());
    }

    /// Tells all peers when to ring our doorbell, and says whether the sleep must be a short one:
    /// if that is a change for any, or if we coalesce wake-ups.
    pub fn arm(&mut self, may_coalesce: bool) -> bool {
        let mut is_short = false;
        each(&mut self.channels, &self.linked, |peer| is_short |= peer.arm(may_coalesce));
        is_short
    }

    /// Tells the active peers whether we are busy-polling, in which case a ring is the fastest way to us.
    #[inline(always)]
    pub fn set_polling(&mut self, polling: bool) {
        if self.polling != polling {
            self.polling = polling;
            each(&mut self.channels, &self.active, |peer| peer.set_polling(polling));
        }
    }

    pub fn revoke_grants(&mut self) {
        each(&mut self.channels, &self.linked, Peer::revoke_grants);
    }
}
