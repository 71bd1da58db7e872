//! The shell around the engine: the only code with locks, threads, descriptors or a clock.
//!
//! A thread that holds more than one lock has taken them in this order: the connection manager's
//! connection, the endpoint, and then leaves (an event queue, the message queue, a capture, the pin table).

pub mod cm;
mod cm_connection;
mod connections;
pub mod device;
pub mod exit;
pub mod mad_file;
mod node;
pub mod platform;
pub mod port;
mod progress_thread;
mod recorder;
mod resolution;
mod shared;
mod unreachable;
mod verbs;
pub mod xrc;
