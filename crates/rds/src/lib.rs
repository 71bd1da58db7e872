//! Reliable Datagram Sockets: one socket reaches every peer, reliably and in order, and a datagram
//! can carry an RDMA transfer or an atomic. On the wire it is Linux's RDS.
//!
//! ```
//! use anyverbs_rds::{Atomic, Memory, Received, Request, Stack, Status};
//!
//! let stack = Stack::private()?;
//! let [owner, user] = [stack.bind("127.0.0.1:0".parse()?)?, stack.bind("127.0.0.1:0".parse()?)?];
//!
//! let counter = Memory::new(8)?;
//! counter.write_at(0, &40u64.to_ne_bytes())?;
//! let registration = owner.register(&counter)?;
//! owner.send_cookie(b"count here", user.local_addr(), &registration)?;
//!
//! let Received::Datagram { from, cookie: Some(cookie), .. } = user.receive(&mut [0; 64])? else {
//!     panic!("the cookie comes first");
//! };
//! let old = Memory::new(8)?;
//! user.request(&Request::atomic(Atomic::FetchAdd(2), &old, 0, cookie, 0), None, from)?;
//! assert!(matches!(user.receive(&mut [])?, Received::Completion { status: Status::Success, .. }));
//!
//! let mut word = [0; 8];
//! counter.read_at(0, &mut word)?;
//! assert_eq!(u64::from_ne_bytes(word), 42);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Inside, `protocol` is state machines with no I/O; `service` runs them for a whole host, on the
//! device and on TCP; `shared` is a socket's shared memory; and `client` is a process's side of a
//! socket.

#![forbid(unsafe_code)]

mod calls;
mod client;
mod error;
mod info;
mod memory;
/// For the simulator. No part of the API.
#[doc(hidden)]
pub mod protocol;
mod service;
mod shared;
mod socket;

pub use error::{Error, Result};
use info::Transport;
pub use memory::{Memory, Registration, Request};
pub use protocol::message::{Atomic, Cookie, Status};
pub use socket::{Received, Socket, Stack};

/// For the `anyverbs` command and its preload library, which are of the same release. No part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::client::{
        BoolOption, Handle, LABEL, Limit, ReceiveFlags, SendArgs, ServiceConnection, Sink, blocks,
    };
    pub use crate::error::of_device;
    pub use crate::info::*;
    pub use crate::protocol::MAX_MESSAGE;
    pub use crate::protocol::message::{Action, Operation, Vector};
    pub use crate::service::{RINGS, serve};
    pub use crate::shared::Timestamps;
    pub use crate::shared::queue::RingSlice;
    pub use crate::shared::records::{Datagram, Notice};

    /// The open sockets of a fabric, in order of address. Nothing is started: where RDS is not
    /// running, there are none.
    pub fn sockets(fabric: &anyverbs_control::FabricName) -> crate::Result<Vec<SocketInfo>> {
        ServiceConnection::existing(fabric)?
            .map_or(Ok(Vec::new()), |service| Ok(service.info()?.sockets))
    }
}
