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
    /// Shared memory. It is never chosen: every socket uses it for this host's addresses.
    Loop = 3,
}

impl std::fmt::Display for Transport {
    /// Linux's name for it.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Ib => "infiniband",
            Self::Tcp => "tcp",
            Self::Loop => "loopback",
        })
    }
}

/// Everything at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Info {
    /// Each counter's name and value.
    pub counters: Vec<(String, u64)>,
    /// In order of address.
    pub sockets: Vec<SocketInfo>,
    /// In order of address.
    pub connections: Vec<ConnectionInfo>,
    /// Those that wait to be sent, acknowledged or received.
    pub messages: Vec<MessageInfo>,
}

/// An open socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SocketInfo {
    /// Its address.
    pub bound: Option<SocketAddr>,
    /// Its default destination.
    pub connected: Option<SocketAddr>,
    /// The process that made it, if that is visible from the service.
    pub pid: Option<u32>,
    /// The inode of its descriptor.
    pub inode: u64,
    /// Its send limit, in bytes.
    pub send_limit: u64,
    /// Its receive limit.
    pub receive_limit: u64,
    /// The payload bytes that await acknowledgement.
    pub unacknowledged: u64,
    /// Those that wait to be received.
    pub unread: u64,
    /// Whether its senders are held back.
    pub congested: bool,
}

/// How far a connection's transport has come.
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
    /// The peer's.
    pub peer: IpAddr,
    /// What carries it.
    pub transport: Transport,
    /// Its type of service.
    pub tos: u8,
    /// Whether it is up.
    pub state: State,
    /// The next sequence number to be sent.
    pub next_sent: u64,
    /// The next to be expected.
    pub next_expected: u64,
    /// Its TCP connection, while it has one.
    pub stream: Option<StreamInfo>,
}

/// A TCP connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamInfo {
    /// Our port and the peer's.
    pub ports: [u16; 2],
    /// The bytes that the arriving message still lacks, of its header and of its payload.
    pub missing: [u64; 2],
    /// The bytes written to it.
    pub written: u64,
    /// Those that the peer has acknowledged.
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
    /// Which queue.
    pub awaits: Awaits,
    /// This host's end.
    pub local: SocketAddr,
    /// The other.
    pub peer: SocketAddr,
    /// Its connection's type of service.
    pub tos: u8,
    /// Its number on that connection.
    pub sequence: u64,
    /// Of its payload.
    pub length: u32,
}
