//! The way of a packet from its link to its queue pair.

use anyverbs_control::stats_page::ProcessFlag;
use anyverbs_control::{EndpointId, Slot};
use anyverbs_sys::ring::{Corrupt, Published};
use anyverbs_transport::{Discard, Frame, MemoryRange, OneSided, Packet, QpType, Route};
use anyverbs_wire::{Header, Mtu, Qpn, Service};

use crate::engine::datapath::{Datapath, Queues};
use crate::engine::event::Event;
use crate::engine::links::grants::Grant;
use crate::engine::links::peer::{Delivery, Origin, PASS_BYTES, Peer};
use crate::engine::links::tap::Tap;
use crate::engine::objects::host::with_host;
use crate::engine::objects::table::QpId;
use crate::engine::schedule::{List, Schedule};
use crate::engine::xrc::mailbox::MAILBOX;
use crate::engine::xrc::router::Xrc;
use crate::error::Error;

impl Datapath {
    /// Takes in what the rings hold, while the links are not [observed](crate::engine::links::transmit::Links::is_observed).
    /// Says whether there was anything.
    #[inline(always)]
    pub fn receive_unobserved(&mut self, xrc: &mut Xrc, thorough: bool) -> bool {
        let queues = &mut self.queues;
        self.links.shm_mut().receive(
            thorough,
            PASS_BYTES,
            #[inline(always)]
            |peer, frame| {
                let is_delivered = queues.try_deliver::<{ Header::SEND_LEN }>(peer, frame)
                    || queues.try_deliver::<{ Header::ACK_LEN }>(peer, frame)
                    || queues.try_deliver::<{ Header::WRITE_LEN }>(peer, frame);
                if is_delivered { Ok(()) } else { queues.deliver_frame(xrc, None, peer) }
            },
        )
    }

    /// Takes in what the rings hold, and says whether there was anything.
    pub fn receive_observed(&mut self, xrc: &mut Xrc, thorough: bool) -> bool {
        let (raw, mut tap) = self.links.split();
        raw.shm_mut().receive(thorough, PASS_BYTES, |peer, _| {
            self.queues.deliver_frame(xrc, tap.as_deref_mut(), peer)
        })
    }

    /// Takes in what the sockets hold, and says whether there was anything.
    pub fn receive_udp(&mut self, xrc: &mut Xrc, thorough: bool) -> bool {
        let ((raw, mut tap), queues) = (self.links.split(), &mut self.queues);
        raw.receive_udp(thorough, |packet, shm| {
            let (slot, counters) = (Slot::of(packet.header.dest), queues.resources.counters());
            let is_stray = slot != counters.slot && packet.header.dest != Qpn::MULTICAST;
            let Some(&grh) = packet.grh.filter(|_| is_stray) else {
                return queues
                    .deliver((xrc, tap.as_deref_mut()), packet, Origin::Addressed, false)
                    .map(drop);
            };
            // The packet was coalesced behind one for us, or its own process has no socket.
            let (route, length, mtu) = (&Route::default(), packet.payload.len(), Mtu::B4096);
            if length > mtu.bytes() as usize
                || !counters.stats_page.has_flag(ProcessFlag::OnNetwork, slot.0)
                || !counters.stats_page.has_address(slot.0, grh.dest)
            {
                return Err(Discard::UnknownQp);
            }
            let frame = Frame { header: packet.header, route, length, mtu };
            let fill = anyverbs_transport::fill_from(packet.payload);
            shm.send_addressed(EndpointId::new(slot, 0), frame, grh, fill)
                .map_err(|_| Discard::Undeliverable)
        })
    }

    /// Delivers a packet that has come from a local process by another way than its ring.
    pub fn deliver(&mut self, xrc: &mut Xrc, packet: &Packet<'_>, from: Slot) -> Delivery {
        self.queues.deliver((xrc, self.links.split().1), packet, Origin::Local(from), false)
    }

    /// Hands a request that has waited in a relay to its XRC receive QP, and lets that answer.
    pub fn deliver_waiting(&mut self, id: QpId, packet: &Packet<'_>) {
        let Some((qp, mut host)) = self.with_host(id) else { return };
        if let Err(reason) = qp.receive(packet, &mut host) {
            self.resources().counters().dropped(reason);
            self.queues.on_drop(packet, reason);
        }
        self.transmit(id);
    }

    /// Takes in what the rings hold, and copies a QP's whole SENDs of up to `max_length` bytes to `into`, in the place
    /// of its receives. Returns how many, their bytes and whether anything has come, unless the QP cannot do this.
    pub fn receive_directly(
        &mut self,
        xrc: &mut Xrc,
        id: QpId,
        into: &mut [u8],
        max_length: usize,
    ) -> Result<Option<(usize, usize, bool)>, Error> {
        let (is_observed, queues) = (self.links.is_observed(), &mut self.queues);
        let (raw, mut tap) = self.links.split();
        let qpc = queues.qps.get(id)?;
        let cq = qpc.bindings().receive_cq.and_then(|cq| queues.resources.cqs().table().find(cq));
        let is_first_in_line = cq.is_some_and(|cq| cq.entries().is_empty() && !cq.has_overrun());
        // The tap may drop a message, and `--check` follows each from its receive to its completion.
        let needs_receives = tap.is_some() || queues.tracer.wants().work;
        let Some(peer) = qpc.local_peer().filter(|_| is_first_in_line && !needs_receives) else {
            return Ok(None);
        };
        let (number, mut messages, mut filled, mut open) = (qpc.bindings().number, 0, 0, true);
        // A message that might not fit is left in the ring, for the caller's next bytes.
        let enough = PASS_BYTES.min(into.len().saturating_sub(max_length) + 1);
        let mut deliver = |packet: &Packet<'_>, origin, wants_grant| {
            if open && packet.header.dest == number && !packet.header.body.is_response() {
                let room = into[filled..].get_mut(..packet.payload.len());
                if let Some(room) = room.filter(|room| (1..=max_length).contains(&room.len()))
                    && let Some(qpc) =
                        queues.qps.find_mut(id).filter(|_| origin == Origin::Local(peer))
                    && qpc.qp_mut().receive_directly(packet)
                {
                    anyverbs_sys::memory::copy(room, packet.payload);
                    (messages, filled) = (messages + 1, filled + room.len());
                    queues.output.schedule.add(List::Ready, qpc);
                    if is_observed {
                        queues.observe(None, packet, origin)?;
                    }
                    return Ok(None);
                }
                open = false;
            }
            queues.deliver((xrc, tap.as_deref_mut()), packet, origin, wants_grant)
        };
        let moved = raw.shm_mut().receive(false, enough, |from, _| from.deliver(&mut deliver));
        Ok(Some((messages, filled, moved)))
    }
}

impl Queues {
    /// Header prediction: delivers the next frame if it has the common header of this length, and nothing is in its
    /// way. The QP's usual step is compiled here for that header. Otherwise the frame stays in its ring, and
    /// [`deliver_frame`](Self::deliver_frame) takes the same step again.
    #[inline(always)]
    fn try_deliver<const LENGTH: usize>(&mut self, peer: &mut Peer, frame: Published) -> bool {
        let Some((frame, packet)) = peer.common_packet::<LENGTH>(frame) else { return false };
        let Some(qpc) = self.qps.by_qpn(packet.header.dest).filter(|it| it.has_peer_on(peer.id()))
        else {
            return false;
        };
        let ack = self.output.pending_acks.prepare(qpc, &packet);
        let (qp, host) = with_host(qpc, &mut self.resources);
        if !qp.try_receive(&packet, &mut host.committing(ack)) {
            return false;
        }
        let (body, bytes) = (packet.header.body, packet.payload.len());
        self.resources.arrivals_mut().on_packet(&body);
        peer.accept(frame, &body, bytes);
        // A QP gets its turn at the end of the pass, so that one ACK covers all that the pass brings. If this frame
        // is all, the ACK goes straight back.
        let needs_turn = if body.is_response() {
            qpc.qp().has_unsent_request()
        } else if Schedule::has(List::Ready, qpc) {
            false
        } else if peer.is_drained() && !qpc.is_response_blocked() {
            !qpc.qp_mut().send_lone_ack(peer)
        } else {
            true
        };
        if needs_turn {
            self.output.schedule.add(List::Ready, qpc);
        }
        true
    }

    /// Delivers the next frame, of whatever kind.
    #[cold]
    #[inline(never)]
    fn deliver_frame(
        &mut self,
        xrc: &mut Xrc,
        tap: Option<&mut Tap>,
        peer: &mut Peer,
    ) -> Result<(), Corrupt> {
        peer.deliver(|packet, origin, wants_grant| {
            self.deliver((xrc, tap), packet, origin, wants_grant)
        })
    }

    /// Shows a packet to the tap and the observer, and hands it to its queue pair.
    #[inline(never)]
    fn deliver(
        &mut self,
        (xrc, tap): (&mut Xrc, Option<&mut Tap>),
        packet: &Packet<'_>,
        origin: Origin,
        mut wants_grant: bool,
    ) -> Delivery {
        if (tap.is_some() || self.tracer.wants().packets) && packet.header.dest != MAILBOX {
            // What a peer stores by itself would not come past here.
            wants_grant &= tap.is_none() && !self.tracer.wants().all_writes;
            self.observe(tap, packet, origin)?;
        }
        self.hand_over(xrc, packet, origin, wants_grant)
            .inspect_err(|&reason| self.on_drop(packet, reason))
    }

    #[cold]
    fn observe(
        &mut self,
        tap: Option<&mut Tap>,
        packet: &Packet<'_>,
        origin: Origin,
    ) -> Result<(), Discard> {
        let qpc = self.qps.by_qpn(packet.header.dest);
        let own = qpc.map(|it| *it.qp().attributes()).unwrap_or_default();
        let is_from_this_host = packet.grh.is_some_and(|grh| {
            grh.lid.is_some() || grh.source == grh.dest || grh.source.ip().is_loopback()
        });
        let sender = match (origin, packet.header.service) {
            (Origin::Local(slot), _) => Some(slot),
            (_, Service::Ud { source, .. }) => is_from_this_host.then_some(Slot::of(source)),
            _ => is_from_this_host.then_some(Slot::of(own.dest)),
        };
        if let Some(tap) = tap {
            tap.admit(packet, &own.route, sender)?;
        }
        if self.tracer.wants().packets {
            self.tracer.emit(&self.resources, Event::Arrived(packet, sender));
        }
        Ok(())
    }

    #[cold]
    fn on_drop(&mut self, packet: &Packet<'_>, reason: Discard) {
        let qp = self.qps.by_qpn(packet.header.dest).map(|qpc| qpc.qp());
        let refusal = self.resources.errors_mut().take_refusal(reason);
        self.tracer.emit(&self.resources, Event::Dropped(qp, packet, reason, refusal));
    }

    fn hand_over(
        &mut self,
        xrc: &mut Xrc,
        packet: &Packet<'_>,
        origin: Origin,
        wants_grant: bool,
    ) -> Delivery {
        let Some(qpc) = self.qps.by_qpn(packet.header.dest) else {
            return self.deliver_without_qp(xrc, packet, origin).map(|()| None);
        };
        let (route, service) = (&qpc.qp().attributes().route, packet.header.service);
        let from_peer = match origin {
            Origin::Local(slot) => qpc.local_peer() == Some(slot),
            Origin::Addressed => {
                !route.local && packet.grh.is_some_and(|grh| grh.source == route.dest)
            }
        };
        if !from_peer && qpc.qp().qp_type() != QpType::Ud && qpc.qp().state().receives() {
            return Err(Discard::WrongSource);
        }
        if matches!(service, Service::Xrc { .. })
            && qpc.qp().qp_type() == QpType::XrcReceive
            && qpc.qp().state().receives()
            && xrc.divert(packet)?
        {
            self.resources.deferred().request();
            return Ok(None);
        }
        let ack = self.output.pending_acks.prepare(qpc, packet);
        let (qp, host) = with_host(qpc, &mut self.resources);
        let received = qp.receive(packet, &mut host.committing(ack));
        // A QP on the network has its budget to bring up to date in any case.
        if matches!(service, Service::Rc | Service::Xrc { .. })
            && (qpc.qp().has_output() || qpc.is_response_blocked() || origin == Origin::Addressed)
        {
            self.output.schedule.add(List::Ready, qpc);
        }
        received?;
        self.resources.arrivals_mut().on_packet(&packet.header.body);
        match OneSided::of_packet(&packet.header.body) {
            // The request has just passed every check that a grant stands for.
            Some(OneSided { target, access, .. }) if wants_grant && service == Service::Rc => {
                let (pd, key, address) = (qpc.bindings().pd, target.key.0, target.address);
                let range = MemoryRange { pd, key, address, length: 1, access };
                let requester = qpc.qp().attributes().dest;
                // A window is in no cache, and so gets no grant: another endpoint may invalidate it.
                self.resources.cache_key(key);
                Ok(self.resources.keys().resolve(range).map(|(memory, offset)| Grant {
                    requester,
                    start: address - offset,
                    memory: memory.clone(),
                }))
            }
            _ => Ok(None),
        }
    }

    /// Takes an XRC message, or hands a multicast datagram to each member of its group. A datagram is
    /// dropped only if no member takes it.
    #[cold]
    fn deliver_without_qp(
        &mut self,
        xrc: &mut Xrc,
        packet: &Packet<'_>,
        origin: Origin,
    ) -> Result<(), Discard> {
        if let (MAILBOX, Origin::Local(slot)) = (packet.header.dest, origin) {
            xrc.on_frame(slot, packet.payload);
            self.resources.deferred().request();
            return Ok(());
        }
        let grh = packet
            .grh
            .filter(|_| packet.header.dest == Qpn::MULTICAST)
            .ok_or(Discard::UnknownQp)?;
        let mut outcome = Err(Discard::UnknownQp);
        for &id in self.groups.members(grh.dest) {
            if let Some(qpc) = self.qps.find_mut(id) {
                let (qp, mut host) = with_host(qpc, &mut self.resources);
                outcome = outcome.or(qp.receive(packet, &mut host));
            }
        }
        outcome
    }
}
