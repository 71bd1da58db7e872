//! Calls to the connection manager, which lives in the daemon with all of its state.
//!
//! They travel on a connection of their own, where each gets one reply.

use std::net::{IpAddr, SocketAddr};

use anyverbs_mad::{
    EventKind, Id, IdInfo, IdOption, Params, PortSpace, QpAttributes, QpType, RejectReason,
};
use anyverbs_wire::Mtu;
use serde::{Deserialize, Serialize};

use crate::NetAddress;

/// Names a queue of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChannelId(pub u32);

/// A call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Opens a channel, for a process that the network reaches at these addresses. The reply
    /// carries a descriptor that is readable while the channel has events.
    Open(Vec<NetAddress>),
    /// Closes a channel, and destroys its ids.
    Close(ChannelId),
    /// Takes a channel's oldest event.
    NextEvent(ChannelId),
    /// Makes an id, whose events carry the token.
    Create(ChannelId, u64, PortSpace, QpType),
    /// Acts on an id.
    On(Id, Action),
    /// Ends a membership of a multicast group.
    Leave(u32),
    /// Asks how many ids listen on a port, in any port space.
    Listeners(u16),
}

/// What can be done to an id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Destroys it, with the events that have not been taken.
    Destroy,
    /// Gives it an address of this host, or a wildcard.
    Bind(SocketAddr),
    /// Gives it a source and a destination: at once, or when the next hop has answered.
    Resolve(Resolution, Option<Unresolved>),
    /// Queues the news that its destination has no route, with an errno.
    Unresolvable(i32),
    /// Gives it a path.
    ResolveRoute,
    /// Takes requests, with a backlog.
    Listen(u32),
    /// Asks its destination for a connection.
    Connect(Params),
    /// Accepts a request with an offer, and gives the id its token; or, with none, a response.
    Accept(Option<(u64, Params)>),
    /// Refuses a request or a response, with private data.
    Reject(RejectReason, Vec<u8>),
    /// Says that data has arrived, which stands in for the peer's confirmation.
    Established,
    /// Ends the connection.
    Disconnect,
    /// Sets an option.
    Set(IdOption),
    /// Moves it, and its events, to another channel.
    Migrate(ChannelId),
    /// Makes it a member of a group, whose event carries the token.
    Join(IpAddr, u64),
    /// Gives it a port of a space, on the wildcard of `AF_IB`.
    BindAfIb(PortSpace, u16),
    /// Queues an event that the program has made.
    Write(UserEvent),
}

/// The result of a route lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolution {
    /// The address to leave from.
    pub source: SocketAddr,
    /// The peer.
    pub dest: SocketAddr,
    /// The MTU between them.
    pub mtu: Mtu,
    /// The route's hop limit.
    pub hop_limit: u8,
}

/// A next hop whose link-layer address has been asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unresolved {
    /// Its address and interface.
    pub next_hop: NetAddress,
    /// How long it may take to answer.
    pub timeout_ms: u32,
    /// What an unbound id is bound to meanwhile, and stays bound to if no answer comes.
    pub binding: SocketAddr,
}

/// An event of `rdma_write_cm_event`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserEvent {
    /// Its number in `enum rdma_cm_event_type`.
    pub code: u32,
    /// Its status.
    pub status: i32,
    /// Its argument.
    pub argument: u64,
}

/// What happened to an id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum News {
    /// The protocol's own events.
    Cm(EventKind),
    /// Its destination has no route or does not answer, for this errno.
    AddressError(i32),
    /// It has joined a group, as the membership with this number.
    Joined(IpAddr, u32),
    /// The program has written this itself.
    User(UserEvent),
}

/// An event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// The id that it is about; for a connect request, the new one.
    pub id: Id,
    /// The token of the id; or of the listener, or of the membership.
    pub token: u64,
    /// What happened.
    pub news: News,
}

/// What a call gives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The number of what was made; or how many events were taken for what was moved; or the count
    /// asked for; or 0.
    Number(u32),
    /// How many events were taken for what was destroyed or left. And one that was not, if its
    /// withdrawal has emptied the channel.
    Ended(u32, Option<Event>),
    /// The event, if there was one.
    Event(Option<Event>),
}

/// Why a call was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// What a program is to see.
    pub errno: i32,
    /// What a person is to read.
    pub message: String,
}

/// All that can be asked about an id. It comes with each reply, so that asking takes no call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// Its addresses and path.
    pub info: IdInfo,
    /// What its QP needs for INIT, RTR and RTS, where that is known by now.
    pub qp: [Option<QpAttributes>; 3],
}

/// The reply to a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    /// How it went.
    pub outcome: Result<Answer, Refusal>,
    /// The id that it concerned, as it is now.
    pub view: Option<(Id, View)>,
}
