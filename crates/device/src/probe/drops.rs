//! Packets that a queue pair has turned away: noting why, and saying so where nothing else will.

use anyverbs_transport::{Access, Discard, Failure, Packet, Qp, QpType, State};
use anyverbs_wire::{Body, Psn, Service};

use super::drop_record::{DropReason, DropRecord};
use crate::logging;
use crate::objects::{Qps, Resources};

/// A packet that is ahead by less than this may just follow a lost one.
const FLIGHT: u32 = 4096;

#[cold]
pub(crate) fn on_drop(
    qps: &mut Qps,
    resources: &mut Resources,
    packet: &Packet<'_>,
    reason: Discard,
) {
    let number = packet.header.dest;
    let qp = qps.by_qpn(number).map(|qpc| &qpc.qp);
    if packet.header.body.is_response()
        || (qp.is_none() && anyverbs_control::Slot::of(number) != resources.witness.counters.slot)
    {
        return;
    }
    let refusal = resources.witness.refusal.take().filter(|_| reason == Discard::Refused);
    let sighting =
        qp.map_or(Some(DropReason::NoQp), |qp| sighting(qp, resources, packet, reason, refusal));
    let (Some(sighting), witness) = (sighting, &resources.witness) else { return };
    // The packets behind one that was turned away must not hide its reason.
    let aftermath = |note: DropRecord| match sighting {
        DropReason::NoQp | DropReason::State(State::Error) => note.reason.is_refusal(),
        DropReason::Psn { .. } => note.reason == DropReason::NoReceive,
        _ => false,
    };
    if witness.read(number).is_some_and(aftermath) {
        return;
    }
    witness.note(number, sighting);

    let reliable = qp.is_some_and(|qp| qp.qp_type().is_reliable());
    // A completion or an event tells of these, or the sender just tries again.
    let told = refusal.is_some() || (reliable && sighting == DropReason::NoReceive);
    let unnoticed = matches!(sighting, DropReason::Qkey { .. }) || sighting.is_refusal();
    let loss = matches!(sighting, DropReason::Psn { expected, got } if Psn::new(got).since(Psn::new(expected)) < FLIGHT);
    if !told && !loss && (witness.explains || unnoticed) {
        let sender = match (packet.header.service, packet.grh) {
            (Service::Ud { source, .. }, _) => format!(" from QP {source}"),
            (_, Some(grh)) => format!(" from {}", grh.source),
            _ => String::new(),
        };
        logging::warn(format_args!(
            "a packet{sender} is dropped: QP {number} {}",
            sighting.predicate()
        ));
    }
}

fn sighting(
    qp: &Qp,
    resources: &Resources,
    packet: &Packet<'_>,
    reason: Discard,
    refusal: Option<Failure>,
) -> Option<DropReason> {
    let (attributes, header) = (qp.attributes(), &packet.header);
    let (own, got) = (attributes.mtu.bytes(), (packet.payload.len() as u32).min(packet.unit));
    let right = match header.body {
        Body::Write { .. } | Body::AtomicWrite(_) => Access::REMOTE_WRITE,
        Body::Read(_) => Access::REMOTE_READ,
        Body::Atomic(..) => Access::REMOTE_ATOMIC,
        _ => Access::empty(),
    };
    // UC refuses without a word to anyone.
    let unsaid = reason == Discard::Refused && refusal.is_none() && qp.qp_type() == QpType::Uc;
    let last = header.body.position().last && packet.payload.len() as u32 == got;
    Some(match (reason, refusal, header.service) {
        (Discard::WrongState, ..) => DropReason::State(qp.state()),
        (Discard::WrongService, ..) => DropReason::OtherType(qp.qp_type()),
        (Discard::WrongSource, ..) => DropReason::OtherPeer(attributes.dest, attributes.route.dest),
        (Discard::WrongQkey, _, Service::Ud { qkey, .. }) => {
            DropReason::Qkey { own: attributes.qkey, got: qkey }
        }
        (Discard::NoReceive, ..) => DropReason::NoReceive,
        (Discard::OutOfSequence | Discard::Duplicate, _, Service::Rc | Service::Xrc { .. })
            if qp.query().rq_psn == attributes.rq_psn && header.body.position().first =>
        {
            DropReason::Psn { expected: attributes.rq_psn.get(), got: header.psn.get() }
        }
        (_, Some(Failure::ReceiveTooShort), _) => DropReason::ShortReceive(qp.last_receive_room()),
        _ if (unsaid || refusal == Some(Failure::RequestLength))
            && (got > own || (got < own && !last)) =>
        {
            DropReason::Mtu { own, got }
        }
        _ if (unsaid || refusal == Some(Failure::RequestNotEnabled))
            && !attributes.access.contains(right) =>
        {
            DropReason::NotEnabled(right.bits())
        }
        (Discard::Refused, None, Service::Ud { .. }) => {
            DropReason::NoRoomForGrh(qp.last_receive_room())
        }
        _ if unsaid && matches!(header.body, Body::Send(..)) => {
            DropReason::ShortReceive(qp.last_receive_room())
        }
        _ if unsaid => DropReason::Memory(resources.violation(header.dest)?),
        _ => return None,
    })
}
