//! The channel to one process: frames each way, and when to wake it.

use std::time::Duration;

use anyverbs_control::{Counters, Slot, Traffic};
use anyverbs_sys::channel::{Inbound, Outbound, Sleep};
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::memory::Region;
use anyverbs_sys::ring;
use anyverbs_transport::{Discard, Fill, Frame, Lag, Packet, SendError};
use anyverbs_wire::{Body, Header};

use super::Origin;
use super::coalescing::{Wakeup, WakeupCoalescing};
use super::copy_strategy::{CopyStrategy, CopyTuner};
use super::direct::{self, Direct};
use super::tag::{WANTS_GRANT, address_length, unpack};

/// What one pass takes from one peer, before it answers.
const PASS_FRAMES: usize = 128;
pub(crate) const PASS_BYTES: usize = 128 << 10;
/// The passes that empty any ring.
pub(crate) const RING_PASSES: usize = ring::FRAMES / PASS_FRAMES + ring::CAPACITY / PASS_BYTES + 1;
/// Watching the slot that a sender is about to fill takes its cache line away, and stalls it. So
/// after catching up with a stream of small requests, the ring is left alone for this many passes.
const POLLS_SKIPPED: u32 = 24;
/// A peer that leaves frames untouched for this long has stopped polling.
const WAKEUP_DELAY: Duration = Duration::from_micros(15);
/// After this long it is not running at all, and UC and UD stop waiting for it.
const STALL_TIMEOUT: Duration = Duration::from_millis(500);

/// What became of a packet, as far as the link cares.
pub(crate) type Delivery = Result<Option<(u64, Region)>, Discard>;

/// The oldest frame that a peer has not taken, and since when.
#[derive(Clone, Copy)]
struct Backlog {
    position: u32,
    since: Duration,
    woken: bool,
}

pub(super) struct Peer {
    pub slot: Slot,
    pub out: Outbound,
    pub into: Inbound,
    doorbell: Doorbell,
    pub direct: Direct,
    backlog: Option<Backlog>,
    /// The frames that it has not taken include a request, and not just answers to its own.
    has_request: bool,
    pub stalled: bool,
    copy_tuner: CopyTuner,
    coalescing: WakeupCoalescing,
    /// Requests that have found it asleep since we last waited.
    requests_while_asleep: u32,
    /// Passes for which its ring is left alone.
    pub skip_polls: u32,
    /// The last frame offered found no room.
    pub full: bool,
    /// It has written nonsense, and is not listened to any more.
    pub corrupt: bool,
}

fn current_core() -> u32 {
    rustix::thread::sched_getcpu() as u32
}

impl Peer {
    pub fn new(
        slot: Slot,
        (mut out, into): (Outbound, Inbound),
        doorbell: Doorbell,
        pid: Option<u32>,
    ) -> Self {
        out.ring.set_depth(CopyStrategy::default().depth());
        Self {
            slot,
            out,
            into,
            doorbell,
            direct: Direct::new(pid),
            backlog: None,
            has_request: false,
            stalled: false,
            copy_tuner: CopyTuner::default(),
            coalescing: WakeupCoalescing::default(),
            requests_while_asleep: 0,
            skip_polls: 0,
            full: false,
            corrupt: false,
        }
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
        let grant_flag = if self.direct.take_grant_request() { WANTS_GRANT } else { 0 };
        let length = frame.length + address_length(flags);
        let urgent = matches!(frame.header.body, Body::Ack(_));
        let pushed = self.out.ring.push(
            frame.mtu.code() | flags | grant_flag,
            urgent,
            self.copy_tuner.strategy == CopyStrategy::NonTemporal,
            #[inline(always)]
            |room| frame.header.encode(0, room),
            length,
            fill,
        );
        if !pushed.map_err(|denial| SendError::Denied(denial, 0))? {
            self.full = true;
            self.out.flags().set_wants_room(true);
            return Err(SendError::Blocked);
        }
        if self.copy_tuner.on_payload(length) {
            self.out.ring.set_depth(self.copy_tuner.strategy.depth());
        }
        let is_request = !frame.header.body.is_response();
        self.has_request |= is_request;
        if self.out.flags().sleep() != Sleep::Awake {
            *wakeup_deferred |= is_request;
            self.on_found_asleep(is_request);
        }
        Ok(())
    }

    #[cold]
    fn on_found_asleep(&mut self, is_request: bool) {
        self.requests_while_asleep = self.requests_while_asleep.saturating_add(is_request.into());
        if !is_request || self.out.flags().sleep() == Sleep::Armed {
            self.wake();
        }
    }

    /// Wakes it if it dozes over our requests.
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
                self.out.flags().set_waker_cpu(current_core());
            }
            self.doorbell.ring();
            self.direct.on_peer_woken();
            // A thread on another core takes far longer to wake than the call does.
            if self.out.ring.backlog().is_none() {
                self.direct.on_shared_core();
            }
        }
    }

    /// Wakes it if it has stopped taking frames without having armed its doorbell.
    pub fn check_backlog(&mut self, now: Duration) {
        let known = |position| self.backlog.filter(|backlog| backlog.position == position);
        self.backlog = (self.out.ring.backlog()).map(|position| {
            known(position).unwrap_or(Backlog { position, since: now, woken: false })
        });
        let waited =
            self.backlog.map_or(Duration::ZERO, |backlog| now.saturating_sub(backlog.since));
        self.stalled = waited > STALL_TIMEOUT;
        self.has_request &= self.backlog.is_some();
        if let Some(backlog) = self
            .backlog
            .as_mut()
            .filter(|backlog| self.has_request && waited > WAKEUP_DELAY && !backlog.woken)
        {
            backlog.woken = true;
            self.doorbell.ring();
            self.direct.on_peer_woken();
        }
    }

    /// See [`Shm::arm`](super::Shm::arm).
    pub fn arm(&self, may_coalesce: bool) -> bool {
        let coalesces = may_coalesce && self.coalescing.is_due();
        self.into.flags().set_sleep(if coalesces { Sleep::Coalescing } else { Sleep::Armed })
            || coalesces
    }

    pub fn on_own_wakeup(&mut self) {
        let flags = self.into.flags();
        self.coalescing.on_wakeup(match flags.take_waker_cpu() {
            Some(core) if core == current_core() => Wakeup::SameCore,
            _ if flags.sleep() == Sleep::Coalescing && self.has_unread() => Wakeup::TimedOut,
            _ => Wakeup::Other,
        });
    }

    /// See [`Shm::is_behind`](super::Shm::is_behind).
    pub fn is_behind(&mut self, lag: &mut Lag) -> bool {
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
    pub fn has_unread(&self) -> bool {
        self.into.ring.is_ready() && !self.corrupt
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        counters: &Counters,
        enough: usize,
        deliver: &mut impl FnMut(&Packet<'_>, Origin, bool) -> Delivery,
    ) {
        let (mut packets, mut bytes, mut requests) = (0, 0, 0);
        for _ in 0..PASS_FRAMES {
            let Inbound { ring, grants, .. } = &mut self.into;
            let popped = ring.pop(
                #[inline(always)]
                |tag, head, payload| {
                    let delivered = Header::decode_then(
                        head,
                        #[inline(always)]
                        |decoded| {
                            let mut grh = None;
                            let (packet, mtu) = unpack(tag, decoded?.0, payload, &mut grh)?;
                            requests += usize::from(!packet.header.body.is_response());
                            packets += u64::from(mtu.packets(packet.payload.len() as u32));
                            bytes += packet.payload.len();
                            let origin = if packet.grh.is_some() {
                                Origin::Addressed
                            } else {
                                Origin::Local(self.slot)
                            };
                            if let Some(range) = deliver(&packet, origin, tag & WANTS_GRANT != 0)? {
                                direct::grant(grants, counters, &packet.header, range);
                            }
                            Ok(())
                        },
                    );
                    if let Err(reason) = delivered {
                        counters.dropped(reason);
                    }
                },
            );
            match popped {
                Ok(None) => {
                    self.skip_polls =
                        if requests > 1 && bytes < requests * 1024 { POLLS_SKIPPED } else { 0 };
                    break;
                }
                // Room for long payloads is given back at once, to keep the sender copying.
                Ok(Some(length)) if length > 1024 => ring.release(),
                Ok(Some(_)) => {}
                Err(_) => {
                    self.corrupt = true;
                    counters.dropped(Discard::Malformed);
                    break;
                }
            }
            if bytes >= enough {
                break;
            }
        }
        self.into.ring.release();
        if self.into.flags().wants_room() && self.out.flags().take_armed() {
            self.doorbell.ring();
        }
        counters.add(Traffic::ShmPacketsReceived, packets);
        counters.add(Traffic::ShmBytesReceived, bytes as u64);
    }
}
