//! Packets that a queue pair has dropped: recording why, and saying so where nothing else will.

use anyverbs_control::Slot;
use anyverbs_transport::{Access, Discard, Failure, Packet, Qp, QpType, State};
use anyverbs_wire::{Body, Psn, Service};

use crate::engine::objects::drop_record::{DropReason, DropRecord};
use crate::engine::objects::resources::Resources;

/// A packet that is ahead by less than this may just follow a lost one.
const FLIGHT: u32 = 4096;

/// Publishes the drop record. Returns a message, if the user is to have one.
pub(super) fn record(
    resources: &Resources,
    qp: Option<&Qp>,
    packet: &Packet<'_>,
    (discard, refusal): (Discard, Option<Failure>),
    explains: bool,
) -> Option<String> {
    let (number, drops) = (packet.header.dest, resources.errors().drop_records());
    if packet.header.body.is_response() || Slot::of(number) != resources.counters().slot {
        return None;
    }
    let reason =
        qp.map_or(Some(DropReason::NoQp), |qp| classify(qp, resources, packet, discard, refusal))?;
    // The packets behind one that was dropped must not hide its reason.
    let follows = |earlier: DropRecord| match reason {
        DropReason::NoQp | DropReason::State(State::Error) => earlier.reason.is_refusal(),
        DropReason::Psn { .. } => earlier.reason == DropReason::NoReceive,
        _ => false,
    };
    if drops.read(number).is_some_and(follows) {
        return None;
    }
    drops.publish(number, reason);

    let reliable = qp.is_some_and(|qp| qp.qp_type().is_reliable());
    // A completion or an event tells of these, or the sender just tries again.
    let is_told = refusal.is_some() || (reliable && reason == DropReason::NoReceive);
    // Packets are still under way when a connection is ended in good order.
    let is_late = reason == DropReason::State(State::Error);
    let goes_unnoticed = matches!(reason, DropReason::Qkey { .. }) || reason.is_refusal();
    let is_loss = matches!(reason, DropReason::Psn { expected, got } if Psn::new(got).since(Psn::new(expected)) < FLIGHT);
    (!is_told && !is_loss && !is_late && (explains || goes_unnoticed)).then(|| {
        let sender = match (packet.header.service, packet.grh) {
            (Service::Ud { source, .. }, _) => format!(" from QP {source}"),
            (_, Some(grh)) => format!(" from {}", grh.source),
            _ => String::new(),
        };
        format!("a packet{sender} is dropped: QP {number} {}", reason.predicate())
    })
}

fn classify(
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
        Body::Flush(kind, _) => Access::for_flush(kind),
        _ => Access::empty(),
    };
    // UC refuses with neither a NAK nor a completion.
    let is_silent = reason == Discard::Refused && refusal.is_none() && qp.qp_type() == QpType::Uc;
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
        (_, Some(Failure::RequestOverflow), _) => {
            DropReason::TooManyReads(attributes.max_dest_rd_atomic)
        }
        (_, Some(Failure::ReceiveTooShort), _) => DropReason::ShortReceive(qp.last_receive_room()),
        _ if (is_silent || refusal == Some(Failure::RequestLength))
            && (got > own || (got < own && !last)) =>
        {
            DropReason::Mtu { own, got }
        }
        _ if (is_silent || refusal == Some(Failure::RequestNotEnabled))
            && !attributes.access.contains(right) =>
        {
            DropReason::NotEnabled(right.bits())
        }
        (Discard::Refused, None, Service::Ud { .. }) => {
            DropReason::NoRoomForGrh(qp.last_receive_room())
        }
        _ if is_silent && matches!(header.body, Body::Send(..)) => {
            DropReason::ShortReceive(qp.last_receive_room())
        }
        _ if is_silent => DropReason::Memory(resources.errors().violation(header.dest)?),
        _ => return None,
    })
}
