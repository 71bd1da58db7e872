//! Why a call was refused, and why a MAD was dropped.

use crate::{Class, Malformed, RejectReason};

/// Why a call was refused. A refused call changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    /// The id never existed, or was destroyed.
    #[error("there is no such id")]
    UnknownId,
    /// The call is not valid in the id's state.
    #[error("the id is in the wrong state")]
    WrongState,
    /// The connection is established already.
    #[error("the connection is established already")]
    AlreadyEstablished,
    /// The port space or the option is not for this type of QP.
    #[error("that does not apply to this type of QP")]
    QpType,
    /// The message has no room for that much private data.
    #[error("{length} bytes of private data exceed the {room} that the message has room for")]
    PrivateData {
        /// How many bytes were given.
        length: usize,
        /// How many fit.
        room: usize,
    },
    /// A program may not give this reason.
    #[error("a program may not reject with reason {}", .0.0)]
    Reason(RejectReason),
    /// One address is IPv4 and the other IPv6.
    #[error("source and destination are of different address families")]
    FamilyMismatch,
    /// Neither the binding nor the route names a source address.
    #[error("the source address is a wildcard")]
    NoSource,
    /// Another id holds the port on that address.
    #[error("the address is in use")]
    AddressInUse,
    /// Another id holds the port, and one of the two is bound to a wildcard or to loopback.
    #[error("the port is in use")]
    PortInUse,
    /// The id has an `AF_IB` address.
    #[error("a RoCE port connects by IP address, and not by AF_IB")]
    AfIb,
    /// Every ephemeral port is taken.
    #[error("no ephemeral port is free")]
    NoFreePort,
    /// The limit on ids, agents or unfinished sends is reached.
    #[error("too many {0}")]
    TooMany(&'static str),
    /// The agent was never registered, or has been unregistered.
    #[error("there is no such agent")]
    UnknownAgent,
    /// The class is unassigned, or belongs on the other QP.
    #[error("class {:#04x} does not travel on that QP", .0.0)]
    Class(Class),
    /// Only an InfiniBand port has QP0.
    #[error("a RoCE port has no subnet management")]
    NoQp0,
    /// The class does not use RMPP, or the agent did not register for it.
    #[error("RMPP is not for this class or agent")]
    Rmpp,
    /// The message is too short for its headers, or too long.
    #[error("a message cannot have {0} bytes")]
    Length(usize),
    /// The hop count, the hop pointer or the first port of a directed route is wrong.
    #[error("the directed route cannot start at this port")]
    DirectedRoute,
    /// The class needs a vendor's OUI, which is 24 bits and not zero.
    #[error("the vendor class needs an OUI")]
    Oui,
    /// Another agent serves one of the methods.
    #[error("another agent serves one of these methods")]
    MethodsTaken,
    /// An outstanding request has the same transaction ID and class, so the responses would be ambiguous.
    #[error("a request with this transaction ID and class is still waiting")]
    TransactionInUse,
    /// No send with that `wr_id` awaits a completion.
    #[error("no send with that wr_id is posted")]
    NotPosted,
}

impl Refused {
    /// The error number that a program gets for it.
    pub const fn errno(self) -> i32 {
        match self {
            Self::UnknownId => libc::ENOENT,
            Self::AlreadyEstablished => libc::EISCONN,
            Self::AddressInUse => libc::EADDRINUSE,
            Self::PortInUse | Self::NoSource | Self::NoFreePort => libc::EADDRNOTAVAIL,
            Self::AfIb => libc::EAFNOSUPPORT,
            Self::TooMany(_) => libc::ENOMEM,
            Self::UnknownAgent => libc::EIO,
            Self::NoQp0 => libc::EPROTONOSUPPORT,
            Self::WrongState
            | Self::QpType
            | Self::PrivateData { .. }
            | Self::Reason(_)
            | Self::FamilyMismatch
            | Self::Class(_)
            | Self::Oui
            | Self::Rmpp
            | Self::Length(_)
            | Self::DirectedRoute
            | Self::MethodsTaken
            | Self::TransactionInUse
            | Self::NotPosted => libc::EINVAL,
        }
    }
}

/// Why an incoming MAD reached no agent or program. Its sender may still have been answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Dropped {
    /// The MAD does not parse.
    #[error(transparent)]
    Malformed(#[from] Malformed),
    /// Subnet management has QP0, and all other classes have QP1.
    #[error("the class does not travel on that QP")]
    WrongQp,
    /// A port on the route is down or not active, or a forwarding table has no entry for the LID.
    #[error("there is no way to the destination")]
    NoRoute,
    /// The SMP lacks the M_Key that protects the port.
    #[error("the M_Key is wrong")]
    WrongMkey,
    /// The RMPP segment or ACK fits no transfer.
    #[error("the segment fits no transfer")]
    Segment,
    /// No agent serves the MAD's class, version and method.
    #[error("no agent serves the request")]
    Unclaimed,
    /// No request waits for this response.
    #[error("no request waits for the response")]
    Unmatched,
    /// The agent has too many MADs unread.
    #[error("the agent has too many MADs unread")]
    InboxFull,
    /// The communication IDs match no connection with the sender.
    #[error("there is no such connection")]
    UnknownConnection,
    /// The message is a duplicate of one that has been processed.
    #[error("the message is a duplicate")]
    Duplicate,
    /// The message is not valid in the connection's state.
    #[error("the connection is in the wrong state")]
    WrongState,
    /// The DREQ names another QP than the connection's.
    #[error("the disconnect request names another QP")]
    WrongQpn,
    /// There is no room for another request now. The peer's retry may succeed.
    #[error("the listener's backlog is full")]
    BacklogFull,
    /// The connection manager rejected the message without asking a program.
    #[error("rejected with reason {}", .0.0)]
    Rejected(RejectReason),
}
