//! The device of one process: its verbs objects, its links, and the engine that moves between them.
//!
//! Objects are named by small ids, as a kernel's are; the C ABI and the Rust API wrap those. One
//! lock guards all of it. Progress is made inside `post` and `poll` calls, and otherwise by one
//! thread that sleeps. The operating system is reached through `anyverbs-sys`.

#![forbid(unsafe_code)]

mod admin_commands;
mod cm;
mod control_events;
mod delivery;
mod device;
mod engine;
mod error;
mod exit;
mod inventory;
mod links;
pub mod logging;
mod mad_file;
mod node;
mod objects;
mod panics;
mod pending_acks;
mod policy;
mod port;
mod probe;
mod progress;
mod quiesce;
mod resolution;
mod schedule;
mod settings;
mod verbs;
mod xrc;

pub use anyverbs_control::report;
pub use cm::CmChannel;
pub use device::Device;
pub use error::Error;
pub use exit::before_exit;
pub use mad_file::{Destination, MadFile, MadRead};
pub use objects::{
    AsyncEvent, CompChannel, ContextId, CqId, Cqe, EventKind, MwType, Owner, QpId, SrqId,
};
pub use port::{GidEntry, Path, Port};
pub use settings::{Config, DebugOptions, Faults, Limits, SpecError, Verb};
pub use verbs::{CqSpec, Poster, QpReport, QpSpec, SrqReport, SrqSpec};
pub use xrc::{XrcQp, XrcdFile};
