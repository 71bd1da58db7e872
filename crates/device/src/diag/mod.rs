//! Looking into what goes wrong: explanations, stall reports and `--check`. All of it reads the engine's
//! events and snapshots, and writes to a [`MessageQueue`](crate::logging::MessageQueue).

pub mod description;
mod drops;
mod failures;
mod history;
pub mod inventory;
mod leaks;
pub mod observer;
mod sanitizer;
pub mod stalls;
