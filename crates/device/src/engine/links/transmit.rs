//! The [`Link`] that queue pairs send on: the raw links, behind the tap if there is one.

use std::time::Duration;

use anyverbs_transport::{Fill, Frame, Link, Offer, OneSided, PathLimits, Route, SendError};
use anyverbs_wire::{Header, Qpn};

use crate::engine::links::fault_queue::DrainScope;
use crate::engine::links::raw::{LinkError, RawLinks};
use crate::engine::links::sender;
use crate::engine::links::tap::Tap;

/// One queue pair sends at most this many bytes before others, and the other direction, get a turn.
const QUANTUM: usize = 256 << 10;

/// What a QP may have in flight on shared memory, when packets are lost on purpose.
const LOSSY_WINDOW: u32 = 256 << 10;

pub(crate) struct Links {
    raw: RawLinks,
    tap: Option<Box<Tap>>,
    /// The headers and lengths of the frames sent, if the observer wants those.
    sent: Option<Vec<(Header, usize)>>,
    /// The observer wants the packets that arrive.
    traces_arrivals: bool,
    /// It wants any packets, or there is a tap.
    is_observed: bool,
    /// There is no tap, no subnet and no `sent`.
    wraps_nothing: bool,
    /// There is one of those, or a UDP socket.
    has_more_than_rings: bool,
    /// The bytes that are left of the current QP's turn, and that QP's credit.
    quantum: usize,
    credit: Option<u32>,
    frames_sent: u32,
}

impl std::ops::Deref for Links {
    type Target = RawLinks;

    #[inline(always)]
    fn deref(&self) -> &RawLinks {
        &self.raw
    }
}

impl std::ops::DerefMut for Links {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut RawLinks {
        &mut self.raw
    }
}

impl Links {
    pub fn new(
        raw: RawLinks,
        tap: Option<Box<Tap>>,
        traces_arrivals: bool,
        traces_sent: bool,
    ) -> Self {
        let (sent, (is_observed, wraps_nothing, has_more_than_rings, credit, frames_sent)) =
            (traces_sent.then(Vec::new), Default::default());
        let mut links = Self {
            raw,
            tap,
            sent,
            traces_arrivals,
            is_observed,
            wraps_nothing,
            has_more_than_rings,
            quantum: QUANTUM,
            credit,
            frames_sent,
        };
        links.update_flags();
        links
    }

    /// The links have changed.
    pub fn update_flags(&mut self) {
        self.is_observed = self.tap.is_some() || self.traces_arrivals || self.sent.is_some();
        self.wraps_nothing = self.tap.is_none() && self.sent.is_none() && !self.raw.is_on_subnet();
        self.has_more_than_rings =
            !self.wraps_nothing || self.is_observed || self.raw.udp().is_open();
    }

    /// Whether a tap or the observer must see each packet.
    #[inline(always)]
    pub fn is_observed(&self) -> bool {
        self.is_observed
    }

    /// Whether every frame goes straight into a ring.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        !self.has_more_than_rings
    }

    #[inline(always)]
    pub fn tap(&self) -> Option<&Tap> {
        self.tap.as_deref()
    }

    /// Changes the tap, which `make` makes if there is none. One that is left with nothing to do is removed.
    pub fn change_tap(&mut self, make: impl FnOnce() -> Box<Tap>, change: impl FnOnce(&mut Tap)) {
        change(self.tap.get_or_insert_with(make));
        if self.tap.take_if(|tap| tap.is_idle()).is_none() {
            // What a peer stores by itself would not come past the tap.
            self.raw.shm_mut().revoke_grants();
        }
        self.update_flags();
    }

    #[inline(always)]
    pub fn split(&mut self) -> (&mut RawLinks, Option<&mut Tap>) {
        (&mut self.raw, self.tap.as_deref_mut())
    }

    #[inline(always)]
    pub fn start_turn(&mut self, credit: Option<u32>) {
        (self.quantum, self.credit) = (QUANTUM, credit);
    }

    /// A count that wraps.
    pub fn frames_sent(&self) -> u32 {
        self.frames_sent
    }

    /// Sends the packets that the tap has delayed until now, or that are in `scope`. Says whether there
    /// were any.
    pub fn release(&mut self, scope: DrainScope) -> bool {
        self.tap.as_mut().is_some_and(|tap| tap.release(&mut self.raw, scope))
    }

    /// These links as they are for a local peer, if that leaves no choice to make for each frame. They serve one
    /// QP's turn.
    #[inline(always)]
    pub fn rings_only(&mut self) -> Option<Rings<'_>> {
        if self.wraps_nothing { Some(Rings { links: self, quantum: QUANTUM }) } else { None }
    }

    #[inline(always)]
    fn on_sent(&mut self, header: Header, length: usize) {
        if let Some(sent) = &mut self.sent {
            sent.push((header, length));
        }
    }

    pub fn take_sent(&mut self, mut take: impl FnMut(&Header, usize)) {
        for (header, length) in self.sent.iter_mut().flat_map(|sent| sent.drain(..)) {
            take(&header, length);
        }
    }

    pub fn take_error(&mut self) -> Option<LinkError> {
        let send =
            self.raw.udp_mut().take_error().map(|(dest, error)| LinkError::Send(dest, error));
        send.or_else(|| self.tap.as_mut()?.take_error().map(LinkError::Capture))
    }

    /// How soon packets that are held back need a pass, if there are any.
    pub fn timeout(&self) -> Option<Duration> {
        let delayed = self.tap.as_ref().and_then(|tap| tap.timeout());
        delayed.into_iter().chain(self.raw.udp().timeout()).min()
    }
}

impl Link for Links {
    #[inline(always)]
    fn path(&self, route: &Route) -> PathLimits {
        let injects_loss = self.tap.as_ref().is_some_and(|tap| tap.is_lossy());
        match self.raw.udp().path() {
            // Under `--fault` a program tests its own retry counts, so every retry counts.
            path if !route.local && !route.is_misaddressed => {
                PathLimits { credit: self.credit, drops_under_load: !injects_loss, ..path }
            }
            _ => PathLimits { window: injects_loss.then_some(LOSSY_WINDOW), ..sender::PATH },
        }
    }

    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        self.quantum = self.quantum.checked_sub(frame.length).ok_or(SendError::Blocked)?;
        match &mut self.tap {
            None => self.raw.send(frame, fill)?,
            Some(tap) => tap.send(&mut self.raw, frame, fill)?,
        }
        self.on_sent(frame.header, frame.length);
        self.frames_sent = self.frames_sent.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn has_direct_access(&self, route: &Route, dest: Qpn, is_oldest: bool) -> bool {
        (route.local || self.raw.is_on_subnet())
            && self.tap.is_none()
            && self.raw.shm().has_direct_access(dest, is_oldest)
    }

    fn is_mapped(&self, dest: Qpn, request: &OneSided) -> bool {
        self.raw.shm().is_mapped(dest, request)
    }

    #[inline(always)]
    fn execute(&mut self, offer: Offer<'_>, fill: impl Fill) -> Option<u64> {
        self.raw.execute(offer, fill)
    }
}

/// See [`Links::rings_only`].
pub(crate) struct Rings<'a> {
    links: &'a mut Links,
    quantum: usize,
}

impl Link for Rings<'_> {
    #[inline(always)]
    fn path(&self, _: &Route) -> PathLimits {
        sender::PATH
    }

    #[inline(always)]
    fn send(&mut self, frame: Frame<'_>, fill: impl Fill) -> Result<(), SendError> {
        self.quantum = self.quantum.checked_sub(frame.length).ok_or(SendError::Blocked)?;
        self.links.raw.shm_mut().send(frame, fill)?;
        self.links.frames_sent = self.links.frames_sent.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn has_direct_access(&self, _: &Route, dest: Qpn, is_oldest: bool) -> bool {
        self.links.raw.shm().has_direct_access(dest, is_oldest)
    }

    fn is_mapped(&self, dest: Qpn, request: &OneSided) -> bool {
        self.links.is_mapped(dest, request)
    }

    #[inline(always)]
    fn execute(&mut self, offer: Offer<'_>, fill: impl Fill) -> Option<u64> {
        self.links.raw.shm_mut().execute(offer, fill)
    }
}
