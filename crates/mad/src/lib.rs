//! Management datagrams (MADs) and the connection manager, as state machines.
//!
//! This crate does no I/O and reads no clock. Calls and `handle_*` go in, with `now` as the time
//! since any fixed moment; `poll_transmit`, `poll_event` and `poll_timeout` come out.
//!
//! Each layer holds the one below it:
//!
//! - [`Cm`] (folder `cm`) has what programs see: ids, IP addresses, ports and listeners.
//! - The InfiniBand connection manager (`connection`) speaks REQ, REP, RTU and the rest.
//! - [`MadLayer`] (`layer`) shares a port's QP0 and QP1 among agents, and resends for them.
//! - [`Mad`] (`format`) is the bytes.
//!
//! The crate also has a port's [`PerformanceAgent`], and [`subnet`]: a whole InfiniBand subnet,
//! with a MAD layer, a subnet management agent and a performance agent at each of its ports.

#![forbid(unsafe_code)]

mod cm;
mod connection;
mod event;
mod format;
mod layer;
mod params;
mod performance;
mod random;
mod reason;
pub mod subnet;
#[cfg(test)]
mod tests;

pub use cm::{
    Cm, IdInfo, IdOption, PortSpace, QpAttributes, QpState, RemoteAccess, ResourceCounts,
};
pub use event::{Event, EventKind, Failure, Id};
pub use format::{Class, ConnectionRef, Header, Mad, Malformed, Method, RejectReason, Timeout};
pub use layer::{
    Address, AgentEvent, AgentId, MAX_MESSAGE_LEN, MadLayer, Origin, Outcome, Received,
    Registration, Released, RetryPolicy, Rmpp, SendStatus, Transmit, WrId,
};
pub use params::{Ece, Params, Path, QpType};
pub use performance::{PerformanceAgent, PortCounter, PortCounters, TrafficCount};
pub use reason::{Dropped, Refused};

/// The Q_Key of QP1, which every MAD on it carries.
pub const QP1_QKEY: u32 = 0x8001_0000;

/// The Q_Key of the UD QPs that are found through the connection manager.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;
