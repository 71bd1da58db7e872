//! The way of a packet from its link to its queue pair.

use anyverbs_control::Slot;
use anyverbs_transport::{Discard, MemoryRange, OneSided, Packet, QpType};
use anyverbs_wire::{Qpn, Service};

use crate::engine::datapath::{Datapath, Output};
use crate::engine::event::{Event, Tracer};
use crate::engine::links::grants::Grant;
use crate::engine::links::peer::{Delivery, Origin};
use crate::engine::links::raw::RawLinks;
use crate::engine::links::tap::Tap;
use crate::engine::objects::groups::Groups;
use crate::engine::objects::host::with_host;
use crate::engine::objects::qps::Qps;
use crate::engine::objects::resources::Resources;
use crate::engine::pending_acks::PendingAcks;
use crate::engine::schedule::{List, Schedule};
use crate::engine::xrc::mailbox::MAILBOX;
use crate::engine::xrc::router::Xrc;

/// What a packet may touch. The links are busy with receiving it.
pub(crate) struct Receivers<'a> {
    pub qps: &'a mut Qps,
    pub groups: &'a Groups,
    pub resources: &'a mut Resources,
    pub schedule: &'a mut Schedule,
    pub pending_acks: &'a mut PendingAcks,
    pub xrc: &'a mut Xrc,
    pub tracer: &'a mut Tracer,
    pub tap: Option<&'a mut Tap>,
}

impl<'a> Receivers<'a> {
    #[inline(always)]
    pub fn of(path: &'a mut Datapath, xrc: &'a mut Xrc) -> (Self, &'a mut RawLinks) {
        let Datapath { qps, groups, resources, output, tracer } = path;
        let Output { links, schedule, pending_acks, .. } = output;
        let (raw, tap) = links.split();
        (Self { qps, groups, resources, schedule, pending_acks, xrc, tracer, tap }, raw)
    }

    /// A copy for a call that is not inlined, so that the usual path need not have the original in memory.
    #[inline(always)]
    fn reborrow(&mut self) -> Receivers<'_> {
        let Self { qps, groups, resources, schedule, pending_acks, xrc, tracer, tap } = self;
        let tap = tap.as_deref_mut();
        Receivers { qps, groups, resources, schedule, pending_acks, xrc, tracer, tap }
    }

    /// Whether packets must go through [`deliver`](Self::deliver), and not straight to
    /// [`deliver_unobserved`](Self::deliver_unobserved).
    #[inline(always)]
    pub fn is_observed(&self) -> bool {
        self.tap.is_some() || self.tracer.wants().packets
    }

    /// Shows a packet to the tap and the observer, and hands it to its queue pair.
    #[inline(never)]
    pub fn deliver(
        &mut self,
        packet: &Packet<'_>,
        origin: Origin,
        mut wants_grant: bool,
    ) -> Delivery {
        if self.is_observed() && packet.header.dest != MAILBOX {
            // What a peer stores by itself would not come past here.
            wants_grant &= self.tap.is_none() && !self.tracer.wants().all_writes;
            self.observe(packet, origin)?;
        }
        self.deliver_unobserved(packet, origin, wants_grant)
    }

    #[cold]
    pub fn observe(&mut self, packet: &Packet<'_>, origin: Origin) -> Result<(), Discard> {
        let qpc = self.qps.by_qpn(packet.header.dest);
        let own = qpc.map(|it| *it.qp.attributes()).unwrap_or_default();
        let is_from_this_host = packet.grh.is_some_and(|grh| {
            grh.lid.is_some() || grh.source == grh.dest || grh.source.ip().is_loopback()
        });
        let sender = match (origin, packet.header.service) {
            (Origin::Local(slot), _) => Some(slot),
            (_, Service::Ud { source, .. }) => is_from_this_host.then_some(Slot::of(source)),
            _ => is_from_this_host.then_some(Slot::of(own.dest)),
        };
        if let Some(tap) = &mut self.tap {
            tap.admit(packet, &own.route, sender)?;
        }
        if self.tracer.wants().packets {
            self.tracer.emit(self.resources, Event::Arrived(packet, sender));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn deliver_unobserved(
        &mut self,
        packet: &Packet<'_>,
        origin: Origin,
        wants_grant: bool,
    ) -> Delivery {
        let delivery = self.hand_over(packet, origin, wants_grant);
        if let Err(reason) = delivery {
            // A copy is passed to what is not inlined, so that the usual path can keep the packet in registers.
            self.reborrow().on_drop(&{ *packet }, reason);
        }
        delivery
    }

    #[cold]
    fn on_drop(&mut self, packet: &Packet<'_>, reason: Discard) {
        let qp = self.qps.by_qpn(packet.header.dest).map(|qpc| &qpc.qp);
        let refusal = self.resources.errors.take_refusal(reason);
        self.tracer.emit(self.resources, Event::Dropped(qp, packet, reason, refusal));
    }

    #[inline(always)]
    fn hand_over(&mut self, packet: &Packet<'_>, origin: Origin, wants_grant: bool) -> Delivery {
        let Some(qpc) = self.qps.by_qpn(packet.header.dest) else {
            return self.reborrow().deliver_without_qp(&{ *packet }, origin).map(|()| None);
        };
        let (route, qp_type) = (&qpc.qp.attributes().route, qpc.qp.qp_type());
        let from_peer = match origin {
            Origin::Local(slot) => qpc.local_peer() == Some(slot),
            Origin::Addressed => {
                !route.local && packet.grh.is_some_and(|grh| grh.source == route.dest)
            }
        };
        if !from_peer && qp_type != QpType::Ud && qpc.qp.state().receives() {
            return Err(Discard::WrongSource);
        }
        if qp_type == QpType::XrcReceive
            && qpc.qp.state().receives()
            && self.xrc.divert(&{ *packet })?
        {
            self.resources.deferred.request();
            return Ok(None);
        }
        // A program may watch the memory, and end as soon as that changes. So the ACK's record is made ready
        // now, and valid right after the store. Any sooner would let a request succeed that the end cut short.
        let ack =
            qpc.qp.acknowledgement_for(packet).and_then(|it| self.pending_acks.prepare(qpc, it));
        let (qp, host) = with_host(qpc, self.resources);
        let received = qp.receive(packet, &mut host.committing(ack));
        // A QP on the network has its budget to bring up to date in any case.
        let has_work = qpc.qp.has_output() || qpc.response_blocked || origin == Origin::Addressed;
        if qp_type.is_reliable() && has_work {
            self.schedule.add(List::Ready, qpc);
        }
        received?;
        self.resources.arrivals.on_packet(&packet.header.body);
        match OneSided::of_packet(&packet.header.body) {
            // The request has just passed every check that a grant stands for.
            Some(OneSided { target, access, .. }) if wants_grant && qp_type == QpType::Rc => {
                let (pd, key, address) = (qpc.bindings.pd, target.key.0, target.address);
                let range = MemoryRange { pd, key, address, length: 1, access };
                // A window is in no cache, and so gets no grant: another endpoint may invalidate it.
                let Resources { keys, common, .. } = self.resources;
                keys.fill(common, key);
                let resolved = keys.find(key).and_then(|mr| mr.resolve(range).ok());
                Ok(resolved.map(|(memory, offset)| Grant {
                    requester: qpc.qp.attributes().dest,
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
    fn deliver_without_qp(&mut self, packet: &Packet<'_>, origin: Origin) -> Result<(), Discard> {
        if let (MAILBOX, Origin::Local(slot)) = (packet.header.dest, origin) {
            self.xrc.on_frame(slot, packet.payload);
            self.resources.deferred.request();
            return Ok(());
        }
        let grh = packet
            .grh
            .filter(|_| packet.header.dest == Qpn::MULTICAST)
            .ok_or(Discard::UnknownQp)?;
        let mut outcome = Err(Discard::UnknownQp);
        for &id in self.groups.members(grh.dest) {
            if let Some(qpc) = self.qps.find_mut(id) {
                let (qp, mut host) = with_host(qpc, self.resources);
                outcome = outcome.or(qp.receive(packet, &mut host));
            }
        }
        outcome
    }
}
