//! What stands at the head of each entry in a socket's queues.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::message::{Cookie, Operation, Status};

/// In the inbox, before the payload.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Datagram {
    /// Who sent it.
    pub from: SocketAddr,
    /// The cookie that came with it.
    pub cookie: Option<Cookie>,
    /// Its number on its connection, or 0 if it took none.
    pub sequence: u64,
    /// If the socket traces: when it began to arrive and when it was whole, in nanoseconds.
    pub times: Option<[u64; 2]>,
    /// With `SO_TIMESTAMP`: when it was queued, since the epoch.
    pub timestamp: Option<Duration>,
}

/// In the outbox, before the payload and the operations' vectors.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Outgoing {
    pub to: SocketAddr,
    pub cookie: Option<Cookie>,
    pub operations: [Option<Operation>; 2],
    pub zerocopy: Option<u32>,
    pub process: u32,
}

/// News for a socket's holder that is no datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The operation with this token has ended.
    Operation(u64, Status),
    /// The buffer of the `MSG_ZEROCOPY` send with this cookie is free.
    Zerocopy(u32),
}
