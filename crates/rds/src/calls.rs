//! What a process and the RDS service say to each other. Datagrams never travel this way.

use std::net::SocketAddr;

use anyverbs_control::Server;
use serde::{Deserialize, Serialize};

use crate::protocol::message::Cookie;

/// Changes whenever these messages or a socket's shared memory do.
pub const VERSION: u32 = 2;

pub const SERVICE: Server = Server { socket: "anyverbs-rds", command: c"rds-service" };

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// The first call. [`Answer::Number`] is the process's number, or 0 for another version.
    Hello(u32),
    /// Comes with a socket, which becomes a client too. It gets no answer.
    /// See [`Credential`](anyverbs_control::Credential).
    Adopt,
    /// Names the interface on which this process may reach other hosts. It comes with a datagram
    /// socket, on which the service sends the addresses of hosts that do not answer.
    /// [`Answer::Number`] is 1 if the process is within the service's pid namespace, and so cannot outlive it.
    Configure { net: Option<String> },
    /// Comes with the process's address space, and the file of its loans.
    LendMemory,
    /// The state of everything comes back in a file, as one message could not hold it.
    Info,
    /// Breaks every connection to another host.
    Reset,
    /// Says whether receive queues are armed for every completion, to measure what that costs.
    WakeAlways(bool),
    /// About a socket, which a random number names.
    On(u64, SocketCall),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SocketCall {
    /// Makes it, with the far end of its descriptor. The answer is as for `Attach`.
    Open {
        send_limit: u64,
        receive_limit: u64,
        inode: u64,
    },
    /// [`Answer::Socket`].
    Attach,
    /// Its outbox or its congestion has changed. It gets no answer.
    Kick,
    Bind(SocketAddr),
    /// Where its datagrams for this address go: [`Answer::Socket`], [`Answer::Peer`] or `Done`.
    Resolve(SocketAddr),
    /// [`Answer::Number`] is the key.
    Register {
        loan: u64,
        length: u64,
        once: bool,
    },
    /// Fails unless the cookie is one of the socket's.
    Check(Cookie),
    Free(Cookie),
    Cancel(SocketAddr),
    /// Ends it: in any case, or only if its last descriptor has been closed.
    Close {
        forced: bool,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Number(u64),
    /// With the socket's memory and the far end of its descriptor.
    Socket(u64),
    /// With the congestion map of another host.
    Peer,
}
