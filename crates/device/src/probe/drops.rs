//! Packets that a queue pair has turned away: noting why, and saying so where nothing else will.

use anyverbs_transport::{Access, Discard, Failure, Kind, Packet, Qp, State};
use anyverbs_wire::{Body, Psn, Service};

use super::sighting::{Note, Sighting};
use crate::objects::{Qps, Resources};
use crate::voice;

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
    let qp = qps.numbered(number).map(|queued| &queued.qp);
    if packet.header.body.is_response()
        || (qp.is_none() && anyverbs_control::Slot::of(number) != resources.witness.counters.slot)
    {
        return;
    }
    let refusal = resources.witness.refusal.take().filter(|_| reason == Discard::Refused);
    let sighting =
        qp.map_or(Some(Sighting::NoQp), |qp| sighting(qp, resources, packet, reason, refusal));
    let (Some(sighting), witness) = (sighting, &resources.witness) else { return };
    // The packets behind one that was turned away must not hide its reason.
    let aftermath = |note: Note| match sighting {
        Sighting::NoQp | Sighting::State(State::Error) => note.sighting.is_refusal(),
        Sighting::Psn { .. } => note.sighting == Sighting::NoReceive,
        _ => false,
    };
    if witness.read(number).is_some_and(aftermath) {
        return;
    }
    witness.note(number, sighting);

    let reliable = qp.is_some_and(|qp| qp.kind().is_reliable());
    // A completion or an event tells of these, or the sender just tries again.
    let told = refusal.is_some() || (reliable && sighting == Sighting::NoReceive);
    let unnoticed = matches!(sighting, Sighting::Qkey { .. }) || sighting.is_refusal();
    let loss = matches!(sighting, Sighting::Psn { expected, got } if Psn::new(got).since(Psn::new(expected)) < FLIGHT);
    if !told && !loss && (witness.explains || unnoticed) {
        let sender = match (packet.header.service, packet.grh) {
            (Service::Ud { source, .. }, _) => format!(" from QP {source}"),
            (_, Some(grh)) => format!(" from {}", grh.source),
            _ => String::new(),
        };
        voice::say(format_args!(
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
) -> Option<Sighting> {
    let (attributes, header) = (qp.attributes(), &packet.header);
    let (own, got) = (attributes.mtu.bytes(), (packet.payload.len() as u32).min(packet.unit));
    let right = match header.body {
        Body::Write { .. } | Body::AtomicWrite(_) => Access::REMOTE_WRITE,
        Body::Read(_) => Access::REMOTE_READ,
        Body::Atomic(..) => Access::REMOTE_ATOMIC,
        _ => Access::empty(),
    };
    // UC refuses without a word to anyone.
    let unsaid = reason == Discard::Refused && refusal.is_none() && qp.kind() == Kind::Uc;
    let last = header.body.position().last && packet.payload.len() as u32 == got;
    Some(match (reason, refusal, header.service) {
        (Discard::WrongState, ..) => Sighting::State(qp.state()),
        (Discard::WrongService, ..) => Sighting::OtherType(qp.kind()),
        (Discard::WrongSource, ..) => Sighting::OtherPeer(attributes.dest, attributes.route.dest),
        (Discard::WrongQkey, _, Service::Ud { qkey, .. }) => {
            Sighting::Qkey { own: attributes.qkey, got: qkey }
        }
        (Discard::NoReceive, ..) => Sighting::NoReceive,
        (Discard::OutOfSequence | Discard::Duplicate, _, Service::Rc | Service::Xrc { .. })
            if qp.query().receive_psn == attributes.receive_psn && header.body.position().first =>
        {
            Sighting::Psn { expected: attributes.receive_psn.get(), got: header.psn.get() }
        }
        (_, Some(Failure::ReceiveTooShort), _) => Sighting::ShortReceive(qp.last_receive_room()),
        _ if (unsaid || refusal == Some(Failure::RequestLength))
            && (got > own || (got < own && !last)) =>
        {
            Sighting::Mtu { own, got }
        }
        _ if (unsaid || refusal == Some(Failure::RequestNotEnabled))
            && !attributes.access.contains(right) =>
        {
            Sighting::NotEnabled(right.bits())
        }
        (Discard::Refused, None, Service::Ud { .. }) => {
            Sighting::NoRoomForGrh(qp.last_receive_room())
        }
        _ if unsaid && matches!(header.body, Body::Send(..)) => {
            Sighting::ShortReceive(qp.last_receive_room())
        }
        _ if unsaid => Sighting::Memory(resources.trespass(header.dest)?),
        _ => return None,
    })
}
