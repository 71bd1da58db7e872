//! The heuristics: when to poll, sleep or wake a peer, how to copy, and whose turn it is to send. Each is a
//! function of its own state, an observation and the time. The benchmark's `policy-` rows show what they buy.

pub mod backlog;
pub mod backoff;
pub mod budget;
pub mod coalescing;
pub mod copy_strategy;
pub mod direct_write;
pub mod event_backlog;
pub mod idle;
pub mod mapping;
pub mod pacing;
pub mod program;
pub mod reply_spin;
pub mod spin;
mod stopwatch;
pub mod thread;
pub mod yielding;
