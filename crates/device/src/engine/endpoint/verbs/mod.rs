//! The verbs. Each checks all before it changes anything. [`Device`](crate::Device) documents them.

mod contexts;
mod cqs;
mod memory;
pub mod moves;
mod multicast;
pub mod post;
pub mod qps;
pub mod srqs;
mod xrc;
