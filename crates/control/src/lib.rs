//! The control path: how a process finds its fabric's daemon, what the two say to each other, and
//! the counters that they share. Data never travels this way.

#![forbid(unsafe_code)]

pub mod chart;
pub mod cm;
mod connection;
mod counters;
mod fabric;
pub mod management;
mod messages;

pub use connection::Connection;
pub use counters::{Counter, Counters, Traffic};
pub use fabric::{ConnectError, FabricName, NameError, Server};
pub use messages::{Identity, NetAddress, Refusal, Slot, ToClient, ToDaemon, VERSION};
