//! The device of one process: its verbs objects, its links, and the engine that moves between them.
//!
//! Objects are named by small ids, as a kernel's are; the C ABI and the Rust API wrap those. One
//! lock guards all of it. Progress is made inside `post` and `poll` calls, and otherwise by one
//! thread that sleeps. The operating system is reached through `anyverbs-sys`.

#![forbid(unsafe_code)]

mod attention;
mod cm;
mod config;
mod device;
mod engine;
mod error;
mod exit;
mod links;
mod mad_file;
mod node;
mod objects;
mod port;
mod progress;
mod schedule;
mod verbs;

pub use cm::CmChannel;
pub use config::Config;
pub use device::Device;
pub use error::Error;
pub use exit::before_exit;
pub use mad_file::{Destination, MadFile, Taken};
pub use objects::{
    AsyncEvent, CqId, Entry, EventKind, Notifier, Owner, QpId, SessionId, SrqId, WindowKind,
};
pub use port::{GidEntry, Path, Port};
pub use verbs::{CqSpec, Poster, QpReport, QpSpec, SrqReport, SrqSpec};

/// Tells the user, on standard error, of a fault that would otherwise look like a hang.
pub fn report(message: impl std::fmt::Display) {
    // One write, past the standard library's lock, which a fork may have caught held.
    let _ = rustix::io::write(std::io::stderr(), format!("anyverbs: {message}\n").as_bytes());
}
