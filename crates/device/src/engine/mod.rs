//! The device's logic, without I/O. An [`endpoint::Endpoint`] takes verbs, control events and the time,
//! and gives completions, events and its next deadline. It reaches the world through a
//! [`platform::Platform`]: the shell's, or the simulator's.
//!
//! Each part uses only those before it: `platform`, `chaos`, `objects`, `policy`, `schedule`, `pending_acks`,
//! `links`, `event`, `datapath`, `xrc`, `endpoint`, `endpoints`. The exceptions are that a QP's context holds
//! its charge to a budget, that `datapath`'s delivery passes packets on to `xrc`, and that `chaos` keeps
//! objects' ids, completions and events.

mod chaos;
pub mod datapath;
pub mod endpoint;
pub mod endpoints;
pub mod event;
pub mod links;
pub mod objects;
mod pending_acks;
pub mod platform;
pub mod policy;
mod schedule;
pub mod xrc;
