//! The state of a host's RDS, as `rds-info` would show it.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// What carries a connection. The values are those of `RDS_TRANS_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA: a reliable connection of RoCEv2.
    Ib = 0,
    /// TCP, which has no RDMA and no atomics.
    Tcp = 2,
    /// Shared memory. A socket cannot select it: every socket uses it for this host's addresses.
    Loop = 3,
}

impl std::fmt::Display for Transport {
    /// Writes Linux's name for the transport.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Ib => "infiniband",
            Self::Tcp => "tcp",
            Self::Loop => "loopback",
        })
    }
}

/// A snapshot of a host's RDS state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Info {
    /// Each counter's name and value.
    pub counters: Vec<(String, u64)>,
    /// The open sockets, in order of address.
    pub sockets: Vec<SocketInfo>,
    /// The connections, in order of address.
    pub connections: Vec<ConnectionInfo>,
    /// The messages that wait to be sent, acknowledged or received.
    pub messages: Vec<MessageInfo>,
}

/// An open socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SocketInfo {
    /// The bound address.
    pub bound: Option<SocketAddr>,
    /// The default destination.
    pub connected: Option<SocketAddr>,
    /// The process that created the socket, if the service can see that process.
    pub pid: Option<u32>,
    /// The inode of the socket's descriptor.
    pub inode: u64,
    /// The send limit, in bytes.
    pub send_limit: u64,
    /// The receive limit, in bytes.
    pub receive_limit: u64,
    /// The payload bytes that await acknowledgement.
    pub unacknowledged: u64,
    /// The payload bytes that wait to be received.
    pub unread: u64,
    /// Whether the port is congested, which blocks its senders.
    pub congested: bool,
}

/// The state of a connection's transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it")]
pub enum State {
    Down,
    Connecting,
    Up,
}

/// The connection between two addresses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionInfo {
    /// This host's address.
    pub local: IpAddr,
    /// The peer's address.
    pub peer: IpAddr,
    /// The transport in use.
    pub transport: Transport,
    /// The type of service.
    pub tos: u8,
    /// Whether the transport is up.
    pub state: State,
    /// The next sequence number to be sent.
    pub next_sent: u64,
    /// The next sequence number expected from the peer.
    pub next_expected: u64,
    /// The TCP connection, while there is one.
    pub stream: Option<StreamInfo>,
}

/// A TCP connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamInfo {
    /// Our port and the peer's.
    pub ports: [u16; 2],
    /// The bytes that the arriving message still lacks, of its header and of its payload.
    pub missing: [u64; 2],
    /// The bytes written to the stream.
    pub written: u64,
    /// The written bytes that the peer has acknowledged.
    pub acknowledged: u64,
}

/// What a message waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Awaits {
    Sending,
    Acknowledgement,
    Reading,
}

/// A message in a queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MessageInfo {
    /// Which queue the message is in.
    pub awaits: Awaits,
    /// This host's end.
    pub local: SocketAddr,
    /// The peer's end.
    pub peer: SocketAddr,
    /// The type of service of the message's connection.
    pub tos: u8,
    /// The sequence number on that connection.
    pub sequence: u64,
    /// The payload's length.
    pub length: u32,
}
