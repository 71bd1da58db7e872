//! The state of one connection.

use std::time::Duration;

use anyverbs_wire::{Psn, Qpn};

use super::timing;
use crate::format::{CommId, Rej, Req, SidrRep};
use crate::{Address, Id, Path, QpType, Timeout, WrId};

pub(crate) enum State {
    ReqSent,
    /// Waiting for the user to accept or reject. The REP will be resent for as long as the REQ allowed.
    ReqReceived {
        total_timeout: Duration,
    },
    RepSent,
    /// Waiting for the user to modify its QP and confirm.
    RepReceived,
    Established,
    DreqSent,
    /// Waiting for the user to disconnect, because a DREP tells the peer that the QP has stopped.
    DreqReceived,
    SidrReqSent,
    SidrReqReceived {
        service: u64,
    },
    /// Ended, but kept because duplicates from the peer may still arrive.
    Lingering(CloseReason),
    /// Ended, and kept only because its user still holds it.
    Closed,
}

pub(crate) enum CloseReason {
    /// Time-wait.
    Disconnected,
    /// This end sent the REJ, and repeats it if the peer retries.
    Rejected(Box<Rej>),
    /// This end sent the SIDR_REP, and repeats it if the peer retries.
    Answered(Box<SidrRep>),
    /// The peer rejected, or stopped answering.
    Abandoned,
}

/// A remote communication ID or QP, which only one connection at a time can have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum PeerKey {
    Request(CommId),
    Sidr(CommId),
    Qp { guid: u64, qpn: Qpn },
}

/// The connection's attributes as negotiated so far, seen from this end.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionAttrs {
    pub qp_type: QpType,
    pub path: Path,
    pub local_qpn: Qpn,
    pub remote_qpn: Qpn,
    /// The starting PSN that this end announces. As in Linux, it is the first PSN to receive.
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub ack_timeout: Timeout,
    /// The ECE options that this end announces.
    pub ece_options: u32,
}

impl ConnectionAttrs {
    /// The attributes before any negotiation.
    pub fn new(qp_type: QpType, path: Path) -> Self {
        Self {
            qp_type,
            path,
            local_qpn: Qpn::default(),
            remote_qpn: Qpn::default(),
            rq_psn: Psn::default(),
            sq_psn: Psn::default(),
            responder_resources: 0,
            initiator_depth: 0,
            retry_count: 0,
            rnr_retry_count: 0,
            ack_timeout: timing::ack_timeout(&path, timing::ACK_DELAY),
            ece_options: 0,
        }
    }

    /// The attributes that a REQ proposes for the local QP.
    pub fn from_req(qp_type: QpType, req: &Req) -> Self {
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
            sq_psn: req.psn,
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
    pub attrs: ConnectionAttrs,
    /// The id that gets the connection's events. Without one, the connection only finishes its teardown.
    pub(super) user: Option<Id>,
    pub(super) address: Address,
    pub(super) remote: CommId,
    /// The transaction ID of the current exchange: the REQ's, and later the DREQ's.
    pub(super) transaction: u64,
    /// The message that waits for an answer.
    pub(super) resend: Option<WrId>,
}

impl Connection {
    pub(super) fn new(
        user: Option<Id>,
        address: Address,
        transaction: u64,
        attrs: ConnectionAttrs,
    ) -> Self {
        let (state, remote) = (State::Closed, CommId::NONE);
        Self { state, attrs, user, address, remote, transaction, resend: None }
    }
}
