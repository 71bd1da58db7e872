//! The shared-memory link: a channel to each process of the fabric that we talk to.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyverbs_control::{Connection, Counters, Slot, ToDaemon, Traffic};
use anyverbs_sys::channel::{self, End, Sleep};
use anyverbs_sys::doorbell::Doorbell;
use anyverbs_sys::stats_page::ProcessFlag;
use anyverbs_transport::{
    Discard, Fill, Frame, Lag, Link, Packet, PathLimits, Placement, Route, SendError,
};
use anyverbs_wire::{Grh, Qpn, Service};

use super::peer::{Delivery, Peer};
use super::tag::{address_length, addressed, grh};
use super::{Origin, direct};

/// Small enough that the two copies of a message overlap, and large enough to hide a frame's cost.
pub(super) const CARRIAGE: PathLimits = PathLimits { frame: 32 << 10, window: None };

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChannelState {
    None,
    /// The daemon has been asked for a channel.
    Requested,
    /// Its position in `peers`.
    Linked(u8),
    /// There is no such process, and what waits for it is being given up.
    Gone,
}

pub(crate) struct Shm {
    daemon: Arc<Connection>,
    counters: Counters,
    states: [ChannelState; 256],
    peers: Vec<Peer>,
    polling: bool,
    /// A request has found its peer asleep since we last waited.
    wakeup_deferred: bool,
    /// A direct write's bytes, if they have to be gathered.
    staging: Vec<u8>,
}

impl Shm {
    pub fn new(daemon: Arc<Connection>, counters: Counters) -> Self {
        let staging = vec![0; direct::MAX_LENGTH];
        Self {
            daemon,
            counters,
            states: [ChannelState::None; 256],
            peers: Vec::new(),
            polling: false,
            wakeup_deferred: false,
            staging,
        }
    }

    /// Asks for a channel to a process, unless there is one or it has been asked for.
    pub fn request_channel(&mut self, slot: Slot) {
        // If the daemon has no room for the request, the next frame for the slot asks again.
        if self.states[slot.index()] == ChannelState::None
            && self.daemon.try_send(&ToDaemon::Link(slot), &[]).is_ok()
        {
            self.states[slot.index()] = ChannelState::Requested;
        }
    }

    /// Whether a channel has been asked for and has not come.
    pub fn awaits_channel(&self) -> bool {
        self.states.contains(&ChannelState::Requested)
    }

    /// Makes the channel on which this process's queue pairs reach each other.
    pub fn link_to_self(&mut self, doorbell: &Doorbell) -> io::Result<()> {
        let doorbell = doorbell.as_fd().try_clone_to_owned()?.into();
        self.link(self.counters.slot, channel::create()?.as_fd(), doorbell, None)
    }

    pub fn link(
        &mut self,
        slot: Slot,
        channel: BorrowedFd<'_>,
        doorbell: Doorbell,
        pid: Option<u32>,
    ) -> io::Result<()> {
        let end = match self.counters.slot.cmp(&slot) {
            std::cmp::Ordering::Less => End::First,
            std::cmp::Ordering::Equal => End::Both,
            std::cmp::Ordering::Greater => End::Second,
        };
        let peer = Peer::new(slot, channel::open(channel, end)?, doorbell, pid);
        peer.into.flags().set_polling(self.polling);
        self.states[slot.index()] = ChannelState::Linked(self.peers.len() as u8);
        self.peers.push(peer);
        Ok(())
    }

    /// Drops the channel to a process. Frames for it are dropped too, until [`forget`](Self::forget).
    pub fn unlink(&mut self, slot: Slot) {
        if let ChannelState::Linked(position) =
            std::mem::replace(&mut self.states[slot.index()], ChannelState::Gone)
        {
            self.peers.swap_remove(position.into());
            if let Some(moved) = self.peers.get(usize::from(position)) {
                self.states[moved.slot.index()] = ChannelState::Linked(position);
            }
        }
    }

    /// Gives up a channel that cannot be used, so that the other end does not wait on it either.
    pub fn report_broken(&self, slot: Slot) {
        report_broken(&self.daemon, slot);
    }

    /// Another process may take the slot, so the next frame for it asks the daemon again.
    pub fn forget(&mut self, slot: Slot) {
        self.states[slot.index()] = ChannelState::None;
    }

    #[inline(always)]
    fn position(&self, slot: Slot) -> Option<usize> {
        match self.states[slot.index()] {
            ChannelState::Linked(position) => Some(position.into()),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn send(&mut self, slot: Slot, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        match frame.header.service {
            Service::Ud { .. } => self.send_addressed(slot, frame, grh(&frame), fill),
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
            if !self.counters.stats_page.has_flag(ProcessFlag::Multicast, slot.0)
                || !reached(slot)
                || self.states[slot.index()] == ChannelState::Gone
            {
                continue;
            }
            members[slot.index()] = true;
            match self.position(slot).map(|at| &mut self.peers[at]) {
                Some(peer) if !peer.stalled => {
                    let room = peer.out.ring.has_room(length);
                    if !room {
                        peer.out.flags().set_wants_room(true);
                    }
                    ready &= room;
                }
                Some(_) => {}
                None => {
                    self.request_channel(slot);
                    ready = false;
                }
            }
        }
        if !ready {
            return Err(SendError::Blocked);
        }
        let mut members = (0..=u8::MAX).map(Slot).filter(|slot| members[slot.index()]);
        members.try_for_each(|slot| self.send_addressed(slot, frame, grh(&frame), &mut fill))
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
        if self.position(slot).is_some_and(|at| {
            self.peers[at].stalled
                && !self.peers[at].out.ring.has_room(address_length(flags) + frame.length)
        }) {
            self.counters.dropped(Discard::Undeliverable);
            return Ok(());
        }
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
        let Some(position) = self.position(slot) else { return self.send_unlinked(slot) };
        let peer = &mut self.peers[position];
        match peer.push(frame, flags, fill, &mut self.wakeup_deferred) {
            // Nothing holds an unreliable sender up on a network, so a stopped receiver must not.
            Err(SendError::Blocked) if peer.stalled && frame.header.service == Service::Uc => {
                peer.full = false;
                self.counters.dropped(Discard::Undeliverable);
                return Ok(());
            }
            pushed => pushed?,
        }
        self.counters.add(Traffic::ShmPacketsSent, frame.mtu.packets(frame.length as u32).into());
        self.counters.add(Traffic::ShmBytesSent, frame.length as u64);
        Ok(())
    }

    #[cold]
    fn send_unlinked(&mut self, slot: Slot) -> Result<(), SendError> {
        if self.states[slot.index()] == ChannelState::Gone {
            self.counters.dropped(Discard::Undeliverable);
            return Ok(());
        }
        self.request_channel(slot);
        Err(SendError::Blocked)
    }

    /// Whether a frame for this slot has been refused since the last [`retry_all`](Self::retry_all).
    #[inline(always)]
    pub fn is_full(&self, slot: Slot) -> bool {
        self.position(slot).is_some_and(|at| self.peers[at].full)
    }

    /// Forgets which peers were full. With nothing blocked, they need not wake us for room either.
    pub fn retry_all(&mut self, any_blocked: bool) {
        for peer in &mut self.peers {
            peer.full = false;
            if !any_blocked {
                peer.out.flags().set_wants_room(false);
            }
        }
    }

    #[inline(always)]
    pub fn place(&mut self, write: Placement, fill: impl Fill) -> bool {
        let Some(position) = self.position(Slot::of(write.dest)) else { return false };
        let Peer { direct, out, .. } = &mut self.peers[position];
        direct.is_worth_trying()
            && direct.write(out, &self.counters, write, &mut self.staging, fill)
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
        let mut any = false;
        for peer in &mut self.peers {
            if peer.skip_polls > 0 && !thorough {
                peer.skip_polls -= 1;
            } else if peer.has_unread() {
                peer.receive(&self.counters, enough, &mut deliver);
                if peer.corrupt {
                    report_broken(&self.daemon, peer.slot);
                }
                any = true;
            }
        }
        any
    }

    /// Whether frames from this process wait for us.
    pub fn has_unread(&self, slot: Slot) -> bool {
        self.position(slot).is_some_and(|at| self.peers[at].has_unread())
    }

    /// Whether the process is alive, and a QP's request or its answer may still be in a ring. What
    /// other QPs have added since the first time that this was asked is no excuse.
    pub fn is_behind(&mut self, slot: Slot, lag: &mut Lag) -> bool {
        let Some(at) = self.position(slot).filter(|&at| !self.peers[at].corrupt) else {
            return self.states[slot.index()] == ChannelState::Requested;
        };
        self.peers[at].is_behind(lag)
    }

    /// Wakes the peers that have stopped taking frames without having armed their doorbells.
    pub fn check_backlogs(&mut self, now: Duration) {
        self.peers.iter_mut().for_each(|peer| peer.check_backlog(now));
    }

    /// We have nothing to do but wait, so the peers that doze over our requests are woken.
    #[inline(always)]
    pub fn on_idle(&mut self) {
        if self.wakeup_deferred {
            self.wakeup_deferred = false;
            self.peers.iter_mut().for_each(Peer::end_stream);
        }
    }

    /// Our thread has woken.
    pub fn on_wakeup(&mut self) {
        self.peers.iter_mut().for_each(Peer::on_own_wakeup);
    }

    /// Tells all peers not to ring our doorbell.
    pub fn disarm(&self) {
        self.peers.iter().for_each(|peer| _ = peer.into.flags().set_sleep(Sleep::Awake));
    }

    /// Tells all peers when to ring our doorbell, and says whether the sleep must be a short one:
    /// if that is news to any, or if we doze.
    pub fn arm(&self, may_coalesce: bool) -> bool {
        self.peers.iter().fold(false, |brief, peer| peer.arm(may_coalesce) | brief)
    }

    #[inline(always)]
    pub fn set_polling(&mut self, polling: bool) {
        if std::mem::replace(&mut self.polling, polling) != polling {
            self.peers.iter().for_each(|peer| peer.into.flags().set_polling(polling));
        }
    }

    pub fn revoke_grants(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.into.grants.revoke());
    }
}

/// The way of a QP whose peer is local, where there is neither a tap nor a subnet.
impl Link for Shm {
    #[inline(always)]
    fn path(&self, _: &Route) -> PathLimits {
        CARRIAGE
    }

    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        self.send(Slot::of(frame.header.dest), frame, fill)
    }

    #[inline(always)]
    fn may_place(&self, dest: Qpn) -> bool {
        self.position(Slot::of(dest)).is_some_and(|at| self.peers[at].direct.is_worth_trying())
    }
}

#[cold]
fn report_broken(daemon: &Connection, slot: Slot) {
    // If this fails the daemon is gone, and with it every channel.
    let _ = daemon.send(&ToDaemon::Unlink(slot), &[]);
}
