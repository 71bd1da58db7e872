//! The events that the connection manager reports to programs.

use anyverbs_wire::Qpn;

use crate::{Params, Path, RejectReason};

/// A program's handle on a listener or on one end of a connection.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Id(pub u32);

/// An event on an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The id. For a connect request it is the new one.
    pub id: Id,
    /// The id's owner.
    pub owner: u64,
    /// What happened.
    pub kind: EventKind,
}

/// What happened to an id.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum EventKind {
    /// The id has a source and a destination address.
    AddressResolved,
    /// The id has a path, and may connect.
    RouteResolved,
    /// A peer asks to connect. The new id has no other event until it is accepted.
    ConnectRequest {
        /// The listening id.
        listener: Id,
        /// The peer's connection parameters.
        params: Params,
    },
    /// The peer accepted. Accepting in turn, with no parameters, establishes the connection.
    ConnectResponse(Params),
    /// The active side has confirmed. Only the passive side gets this event.
    Established,
    /// A SIDR_REP has named the listener's QP. Programs see `RDMA_CM_EVENT_ESTABLISHED`.
    DatagramResolved {
        /// The QP to send to.
        qpn: Qpn,
        /// Its Q_Key.
        qkey: u32,
        /// The path to that QP.
        path: Path,
        /// The whole field of 136 bytes.
        private_data: Vec<u8>,
    },
    /// The peer, or its connection manager, sent a REJ.
    Rejected {
        /// The REJ's reason.
        reason: RejectReason,
        /// The whole field of 148 bytes.
        private_data: Vec<u8>,
    },
    /// A SIDR_REQ was refused. Programs see `RDMA_CM_EVENT_UNREACHABLE`.
    DatagramRefused {
        /// 1 if nobody listens, 2 if the listener rejected.
        status: u8,
        /// The whole field of 136 bytes.
        private_data: Vec<u8>,
    },
    /// The peer did not answer.
    Unreachable(Failure),
    /// The connection has ended; with a failure if no DREP came.
    Disconnected(Option<Failure>),
    /// The connection's packets have left the network, so its QP may be used again.
    TimeWaitExit,
}

/// Why no answer came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Failure {
    /// The announced timeout has expired.
    TimedOut,
    /// The message could not be sent.
    NoRoute,
    /// The peer's host is reachable, but its RoCE UDP port is closed.
    PortClosed,
}

impl EventKind {
    /// The event's value in `enum rdma_cm_event_type`.
    pub const fn code(&self) -> u32 {
        match self {
            Self::AddressResolved => 0,
            Self::RouteResolved => 2,
            Self::ConnectRequest { .. } => 4,
            Self::ConnectResponse(_) => 5,
            Self::Unreachable(_) | Self::DatagramRefused { .. } => 7,
            Self::Rejected { .. } => 8,
            Self::Established | Self::DatagramResolved { .. } => 9,
            Self::Disconnected(_) => 10,
            Self::TimeWaitExit => 15,
        }
    }

    /// The status that librdmacm reports: 0, the peer's reason, or an error number negated.
    pub const fn status(&self) -> i32 {
        match self {
            Self::Rejected { reason, .. } => reason.0 as i32,
            Self::DatagramRefused { status, .. } => *status as i32,
            Self::Unreachable(failure) | Self::Disconnected(Some(failure)) => match failure {
                Failure::TimedOut => -libc::ETIMEDOUT,
                Failure::NoRoute | Failure::PortClosed => -libc::EHOSTUNREACH,
            },
            _ => 0,
        }
    }
}
