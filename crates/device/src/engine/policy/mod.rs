//! The heuristics: when to poll, sleep or wake a peer, how to copy, and whose turn it is to send. Each is a
//! function of its own state, an observation and the time.

pub mod budget;
pub mod coalescing;
pub mod copy_strategy;
pub mod pacing;
pub mod wait;
