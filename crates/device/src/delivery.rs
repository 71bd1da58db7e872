//! The way of a packet from its link to its queue pair.

use anyverbs_control::Slot;
use anyverbs_transport::{Access, Discard, MemoryRange, Packet, QpType};
use anyverbs_wire::{Body, Qpn, Service};

use crate::links::{Delivery, Origin, Tap};
use crate::objects::{Qps, Resources};
use crate::schedule::{List, Schedule};
use crate::{probe, xrc};

/// Hands a packet to its queue pair.
#[inline(always)]
pub(crate) fn deliver(
    (qps, resources, schedule): (&mut Qps, &mut Resources, &mut Schedule),
    tap: &mut Option<Box<Tap>>,
    packet: &Packet<'_>,
    origin: Origin,
    mut wants_grant: bool,
) -> Delivery {
    if let Some(tap) = tap
        && packet.header.dest != xrc::MAILBOX
    {
        // What a peer stores by itself would not come past the tap.
        wants_grant = false;
        pass_tap(tap, qps, resources, packet, origin)?;
    }
    let delivery = hand_over((qps, resources, schedule), packet, origin, wants_grant);
    if let Err(reason) = delivery {
        probe::on_drop(qps, resources, packet, reason);
    }
    delivery
}

/// [`deliver`], where speed is not worth another copy of its code.
#[inline(never)]
pub(crate) fn deliver_by_call(
    objects: (&mut Qps, &mut Resources, &mut Schedule),
    tap: &mut Option<Box<Tap>>,
    packet: &Packet<'_>,
    origin: Origin,
    wants_grant: bool,
) -> Delivery {
    deliver(objects, tap, packet, origin, wants_grant)
}

#[cold]
fn pass_tap(
    tap: &mut Tap,
    qps: &mut Qps,
    resources: &mut Resources,
    packet: &Packet<'_>,
    origin: Origin,
) -> Result<(), Discard> {
    let own = qps.by_qpn(packet.header.dest).map(|it| *it.qp.attributes()).unwrap_or_default();
    let here = packet.grh.is_some_and(|grh| {
        grh.lid.is_some() || grh.source == grh.dest || grh.source.ip().is_loopback()
    });
    let peer = match (origin, packet.header.service) {
        (Origin::Local(slot), _) => Some(slot),
        (_, Service::Ud { source, .. }) => here.then_some(Slot::of(source)),
        _ => here.then_some(Slot::of(own.dest)),
    };
    tap.admit(packet, &own.route, peer)?;
    let echo = peer == Some(resources.witness.counters.slot) && !packet.header.body.is_response();
    if !echo && !matches!(packet.header.body, Body::Ack(_)) {
        resources.sanitize(probe::Sanitizer::verify_send_buffers);
    }
    Ok(())
}

#[inline(always)]
fn hand_over(
    (qps, resources, schedule): (&mut Qps, &mut Resources, &mut Schedule),
    packet: &Packet<'_>,
    origin: Origin,
    wants_grant: bool,
) -> Delivery {
    let Some(qpc) = qps.by_qpn(packet.header.dest) else {
        if let (xrc::MAILBOX, Origin::Local(slot)) = (packet.header.dest, origin) {
            resources.on_xrc_message(slot, packet);
            return Ok(None);
        }
        return deliver_to_group(qps, resources, packet).map(|()| None);
    };
    let (attributes, kind) = (qpc.qp.attributes(), qpc.qp.qp_type());
    let from_peer = match origin {
        Origin::Local(slot) => attributes.route.local && Slot::of(attributes.dest) == slot,
        Origin::Addressed => {
            !attributes.route.local
                && packet.grh.is_some_and(|grh| grh.source == attributes.route.dest)
        }
    };
    if !from_peer && kind != QpType::Ud && qpc.qp.state().receives() {
        return Err(Discard::WrongSource);
    }
    if kind == QpType::XrcReceive
        && qpc.qp.state().receives()
        && resources.divert_xrc_request(packet)?
    {
        return Ok(None);
    }
    if kind.is_reliable() {
        schedule.add(List::Ready, qpc);
    }
    let (qp, mut host) = qpc.split(resources);
    qp.receive(packet, &mut host)?;
    // A program may watch the memory, and end as soon as that changes. Recording the ACK any sooner
    // would let a WRITE succeed that the end cut short, in memory that may be shared or a file's.
    if let Body::Write { last: true, .. } | Body::Atomic(..) | Body::AtomicWrite(_) =
        packet.header.body
        && kind.is_reliable()
    {
        resources.pending_acks.record(qpc);
    }
    match packet.header.body {
        // The WRITE has just passed every check that a grant stands for.
        Body::Write { target: Some(target), .. }
            if wants_grant && kind == QpType::Rc && target.length > 0 =>
        {
            let (pd, key, address) = (qpc.bindings.pd, target.key.0, target.address);
            let range = MemoryRange { pd, key, address, length: 1, access: Access::REMOTE_WRITE };
            let range = resources.keys.resolve(range, qpc.bindings.number).ok();
            Ok(range.map(|(memory, offset)| (address - offset, memory.clone())))
        }
        _ => Ok(None),
    }
}

/// Hands a multicast datagram to each member of its group. It is dropped only if none takes it.
fn deliver_to_group(
    qps: &mut Qps,
    resources: &mut Resources,
    packet: &Packet<'_>,
) -> Result<(), Discard> {
    let grh =
        packet.grh.filter(|_| packet.header.dest == Qpn::MULTICAST).ok_or(Discard::UnknownQp)?;
    let mut outcome = Err(Discard::UnknownQp);
    for &id in qps.groups.members(grh.dest) {
        if let Some(qpc) = qps.table.find_mut(id) {
            let (qp, mut host) = qpc.split(resources);
            let taken = qp.receive(packet, &mut host);
            outcome = outcome.or(taken);
        }
    }
    outcome
}
