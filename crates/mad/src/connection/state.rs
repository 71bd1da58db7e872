//! What is known about one connection.

use std::time::Duration;

use anyverbs_wire::{Psn, Qpn};

use super::timing;
use crate::format::{CommId, Rej, Req, SidrRep};
use crate::{Address, Id, Path, QpType, Timeout, WrId};

pub(crate) enum State {
    ReqSent,
    /// The user is deciding. The REP will be resent for as long as the REQ allowed.
    ReqReceived {
        allowance: Duration,
    },
    RepSent,
    /// The user is moving its QP.
    RepReceived,
    Established,
    DreqSent,
    /// The DREP says that the QP has stopped, so it waits for the user.
    DreqReceived,
    LookupSent,
    LookupReceived {
        service: u64,
    },
    /// Over, but the peer's duplicates may still come.
    Lingering(Ending),
    /// Over, and kept only because its user still holds it.
    Closed,
}

pub(crate) enum Ending {
    /// This is time-wait.
    Disconnected,
    /// This end rejected, and says so again to a peer that did not hear.
    Rejected(Box<Rej>),
    /// This end answered a lookup, likewise.
    Answered(Box<SidrRep>),
    /// The peer rejected, or fell silent.
    Abandoned,
}

/// Something of the peer's that only one connection at a time can have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Request(CommId),
    Lookup(CommId),
    Qp { guid: u64, qpn: Qpn },
}

/// What the two ends have agreed on so far, seen from this one.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub qp_type: QpType,
    pub path: Path,
    pub local_qpn: Qpn,
    pub remote_qpn: Qpn,
    /// The PSN that this end announces: as in Linux, it is where receiving starts.
    pub receive_psn: Psn,
    pub send_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub ack_timeout: Timeout,
    /// Those that this end announces.
    pub ece_options: u32,
}

impl Terms {
    /// Before anything is agreed.
    pub fn new(qp_type: QpType, path: Path) -> Self {
        Self {
            qp_type,
            path,
            local_qpn: Qpn::default(),
            remote_qpn: Qpn::default(),
            receive_psn: Psn::default(),
            send_psn: Psn::default(),
            responder_resources: 0,
            initiator_depth: 0,
            retry_count: 0,
            rnr_retry_count: 0,
            ack_timeout: timing::ack_timeout(&path, timing::ACK_DELAY),
            ece_options: 0,
        }
    }

    /// What a REQ proposes to a QP of this end.
    pub fn proposed(qp_type: QpType, req: &Req) -> Self {
        let path = Path {
            source: req.receiver_gid,
            dest: req.sender_gid,
            mtu: req.mtu,
            traffic_class: req.traffic_class,
            flow_label: req.flow_label,
            hop_limit: req.hop_limit,
            packet_lifetime: req.ack_timeout.halved(),
        };
        Self {
            remote_qpn: req.qpn,
            send_psn: req.psn,
            responder_resources: req.initiator_depth,
            initiator_depth: req.responder_resources,
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            ack_timeout: path.packet_lifetime.doubled(),
            ..Self::new(qp_type, path)
        }
    }
}

pub(crate) struct Connection {
    pub state: State,
    pub terms: Terms,
    /// Who gets its events. Without one it lives on only to end cleanly.
    pub(super) user: Option<Id>,
    pub(super) address: Address,
    pub(super) remote: CommId,
    /// That of the exchange under way: the REQ's, and later the DREQ's.
    pub(super) transaction: u64,
    /// The message that waits for an answer.
    pub(super) resend: Option<WrId>,
}

impl Connection {
    pub(super) fn new(user: Option<Id>, address: Address, transaction: u64, terms: Terms) -> Self {
        let (state, remote) = (State::Closed, CommId::NONE);
        Self { state, terms, user, address, remote, transaction, resend: None }
    }
}
