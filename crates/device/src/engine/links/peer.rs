//! The channel to one endpoint: the frames from it, when it is to wake us, and the [`Sender`] that leads there.

use std::sync::Arc;

use anyverbs_control::{Counters, EndpointId, Slot, Traffic};
use anyverbs_sys::channel::{Inbound, Outbound, Sleep};
use anyverbs_sys::ring::{self, Corrupt, MAX_HEAD, Published};
use anyverbs_transport::{Discard, Fill, Frame, Lag, Link, Packet, PathLimits, Route, SendError};
use anyverbs_wire::{Body, Header, Qpn, cold_path};

use crate::engine::links::grants::{self, Grant};
use crate::engine::links::sender::{PATH, Sender};
use crate::engine::links::tag::{self, WANTS_GRANT};
use crate::engine::platform::{Platform, Waker};
use crate::engine::policy::backoff::Backoff;
use crate::engine::policy::coalescing::{Wakeup, WakeupCoalescing};
use crate::engine::policy::idle::RingActivity;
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

/// What a pass has taken from a peer so far.
#[derive(Clone, Copy, Default)]
struct Intake {
    frames: u32,
    requests: u32,
    bytes: usize,
}

impl Intake {
    #[inline(always)]
    fn count(&mut self, counters: &Counters, packets: u32, body: &Body, bytes: usize) {
        counters.add_packets(Traffic::ShmPacketsReceived, packets, body, bytes);
        self.requests += u32::from(!body.is_response());
        self.bytes += bytes;
    }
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
    sender: Sender,
    into: Inbound,
    platform: Arc<dyn Platform>,
    policies: Policies,
    activity: RingActivity,
    backoff: Backoff,
    coalescing: WakeupCoalescing,
    intake: Intake,
    /// The peer has written nonsense, and is not listened to any more.
    corrupt: bool,
}

impl Peer {
    pub fn new(
        id: EndpointId,
        ChannelEnd { lanes: (out, into), waker, pid }: ChannelEnd,
        platform: Arc<dyn Platform>,
        counters: Counters,
        policies: Policies,
    ) -> Self {
        // A ring of our own process is mostly filled by the thread that reads it.
        let is_own = id.slot() == counters.slot;
        Self {
            sender: Sender::new(id, (out, waker, pid), platform.clone(), counters, policies),
            into,
            platform,
            policies: if is_own { policies.without(Policy::Backoff) } else { policies },
            activity: RingActivity::Inactive,
            backoff: Backoff::default(),
            coalescing: WakeupCoalescing::default(),
            intake: Intake::default(),
            corrupt: false,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> EndpointId {
        self.sender.id()
    }

    #[inline(always)]
    pub fn sender(&self) -> &Sender {
        &self.sender
    }

    #[inline(always)]
    pub fn sender_mut(&mut self) -> &mut Sender {
        &mut self.sender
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
            *lag = Lag::Before(self.sender.added());
            return true;
        }
        let end = match *lag {
            Lag::Unknown => self.sender.added(),
            Lag::Before(end) => end,
            Lag::Over => return false,
        };
        if self.sender.backlog().is_some_and(|taken| end.wrapping_sub(taken) as i32 > 0) {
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
        if self.has_unread() || self.sender.backlog().is_some() {
            return false;
        }
        self.activity = self.activity.after_quiet_period();
        self.into.flags().set_unwatched(self.activity.is_unwatched());
        if self.activity == RingActivity::Inactive {
            self.set_polling(false);
            self.sender.on_inactive();
        }
        self.activity == RingActivity::Inactive
    }

    #[inline(always)]
    pub fn has_unread(&self) -> bool {
        self.into.ring.peek().is_some() && !self.corrupt
    }

    /// The first frame, if this pass is to read the ring.
    #[inline(always)]
    pub fn frame_to_receive(&mut self, thorough: bool) -> Option<Published> {
        let is_due = thorough || self.backoff.is_over(|| self.platform.now());
        if is_due { self.into.ring.peek().filter(|_| !self.corrupt) } else { None }
    }

    /// Passes frames to `deliver`, from `frame` on. That is to [accept](Self::accept) or [deliver](Self::deliver) each.
    #[inline(always)]
    pub fn receive(
        &mut self,
        mut frame: Published,
        enough: usize,
        deliver: &mut impl FnMut(&mut Self, Published) -> Result<(), Corrupt>,
    ) -> Result<(), Corrupt> {
        self.intake = Intake::default();
        loop {
            deliver(self, frame)?;
            let Some(next) = self.into.ring.peek() else {
                let Intake { requests, bytes, .. } = self.intake;
                if Backoff::is_due(requests, bytes) && self.policies.has(Policy::Backoff) {
                    self.backoff.start(self.platform.now());
                }
                break;
            };
            let intake = &mut self.intake;
            intake.frames += 1;
            if intake.frames == PASS_FRAMES as u32 || intake.bytes >= enough {
                break;
            }
            // Where frames may be long, their room is given back at once, to keep the sender copying.
            if intake.bytes > 1024 {
                self.into.ring.release();
            }
            frame = next;
        }
        self.into.ring.release();
        if self.into.flags().wants_room() {
            self.sender.on_room_made();
        }
        if !self.is_active() {
            cold_path();
            self.into.flags().set_unwatched(false);
            self.activity = RingActivity::Active;
        }
        Ok(())
    }

    /// The next frame as a packet, if it is a single one with the [common header](Header::decode_common) of this
    /// length, and asks for no grant. It stays in the ring until the frame that is returned with it is
    /// [accepted](Self::accept).
    #[inline(always)]
    pub fn common_packet<const LENGTH: usize>(
        &self,
        frame: Published,
    ) -> Option<(Published, Packet<'_>)> {
        let frame = match LENGTH {
            Header::ACK_LEN => frame.if_only_head(0, LENGTH as u8)?,
            _ => frame.if_of_form(0, LENGTH as u8)?,
        };
        let (head, payload) = self.into.ring.read(frame).ok()?;
        let header = Header::decode_common(head.copy::<LENGTH>())?;
        Some((frame, Packet { header, payload, unit: u32::MAX, grh: None }))
    }

    /// Takes the frame of a common packet out of the ring.
    #[inline(always)]
    pub fn accept(&mut self, frame: Published, body: &Body, bytes: usize) {
        self.intake.count(self.sender.counters(), 1, body, bytes);
        self.into.ring.advance(frame);
    }

    /// Takes the next frame out of the ring, and passes it to `deliver` with whether it asks for a grant.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        deliver: impl FnOnce(&Packet<'_>, Origin, bool) -> Delivery,
    ) -> Result<(), Corrupt> {
        let Some(frame) = self.into.ring.peek() else { return Ok(()) };
        let (counters, mut grh) = (self.sender.counters(), None);
        let Ok((head, payload)) = self.into.ring.take(frame) else {
            self.corrupt = true;
            counters.dropped(Discard::Malformed);
            return Err(Corrupt);
        };
        let unpacked = Header::decode(&head.copy::<MAX_HEAD>()[..head.length()])
            .map_err(Discard::from)
            .and_then(|(header, _)| tag::unpack(frame.tag(), header, payload, &mut grh));
        let Ok((packet, packets)) = unpacked.inspect_err(|&reason| counters.dropped(reason)) else {
            return Ok(());
        };
        self.intake.count(counters, packets, &packet.header.body, packet.payload.len());
        let slot = self.sender.id().slot();
        let origin = if packet.grh.is_some() { Origin::Addressed } else { Origin::Local(slot) };
        match deliver(&packet, origin, frame.tag() & WANTS_GRANT != 0) {
            Ok(Some(grant)) => {
                grants::publish(&mut self.into.grants, counters, &packet.header, grant)
            }
            Ok(None) => {}
            Err(reason) => counters.dropped(reason),
        }
        Ok(())
    }

    /// Whether no frame waits, so that a later ACK could not cover more than one that leaves now.
    #[inline(always)]
    pub fn is_drained(&self) -> bool {
        self.into.ring.peek().is_none()
    }
}

/// The way back, for an ACK.
impl Link for Peer {
    fn path(&self, _: &Route) -> PathLimits {
        PATH
    }

    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        // Only a request's wake-up is ever deferred.
        debug_assert!(frame.header.body.is_response());
        self.sender.push(frame, 0, fill, &mut false)
    }
}
