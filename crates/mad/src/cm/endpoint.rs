//! What is known about one id.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyverbs_wire::Mtu;

use super::ports::Binding;
use crate::format::CommId;
use crate::{Id, Path, PortSpace, QpType, Timeout};

pub(super) enum Stage {
    Idle,
    Bound,
    Listening(Listener),
    /// Its next hop has yet to answer.
    AddressQuery,
    AddressResolved(Mtu),
    RouteResolved(Path),
    /// From here on the connection has the state. An id makes one attempt only.
    Connection(CommId),
}

pub(super) struct Listener {
    /// How many requests may be pending.
    pub backlog: usize,
    /// The requests that the program has not been handed.
    pub pending: BTreeSet<Id>,
    /// The local addresses on which the network may reach it.
    pub network: Vec<IpAddr>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub tos: u8,
    pub ack_timeout: Option<Timeout>,
    pub reuse_address: bool,
    pub family_only: bool,
    pub hop_limit: Option<u8>,
    pub host: Option<std::net::IpAddr>,
}

pub(super) struct Endpoint {
    pub owner: u64,
    pub space: PortSpace,
    pub qp_type: QpType,
    pub stage: Stage,
    pub options: Options,
    /// Its hold on a port. An id that a listener made has none.
    pub binding: Option<Binding>,
    /// Unlike the binding, a wildcard here gives way to the address that a route leaves from.
    pub source: Option<SocketAddr>,
    pub dest: Option<SocketAddr>,
    /// The listener among whose pending requests it is.
    pub backlog_of: Option<Id>,
    /// A listener made it, and it has not been accepted.
    pub undecided: bool,
    /// It is bound to the wildcard of `AF_IB`, for which IPv6's stands in `source`.
    pub af_ib: bool,
}

impl Endpoint {
    pub fn new(owner: u64, space: PortSpace, qp_type: QpType) -> Self {
        Self {
            owner,
            space,
            qp_type,
            stage: Stage::Idle,
            options: Options::default(),
            binding: None,
            source: None,
            dest: None,
            backlog_of: None,
            undecided: false,
            af_ib: false,
        }
    }

    /// Its source address, unless that is a wildcard.
    pub fn device_address(&self) -> Option<SocketAddr> {
        self.source.filter(|source| !source.ip().is_unspecified())
    }
}
