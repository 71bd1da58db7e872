//! The shell around the engine: the only code with threads, descriptors or a clock.
//!
//! A thread that holds more than one lock has taken them in this order: the connection manager's
//! connection, the endpoints by index, the diagnostics, the common objects, and then leaves (an event queue,
//! the message queue, a capture, the pin table, the port).

mod call_faults;
pub mod cm;
mod cm_connection;
mod connections;
pub mod device;
pub mod device_memory;
mod diagnostics;
pub mod exit;
mod foreign_qp;
pub mod injection;
pub mod mad_file;
mod node;
pub mod platform;
pub mod port;
mod port_changes;
mod process;
mod progress_thread;
pub mod recorder;
pub mod resolution;
pub mod routing;
mod run_stats_feed;
mod shared;
pub mod spinner;
pub mod unmatched;
mod verbs;
pub mod xrc;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: after a panic the device has failed, and its objects must still be destroyed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
