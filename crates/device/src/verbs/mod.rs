//! The verbs, as methods of [`Device`](crate::Device). Each checks all before it changes anything.

mod completions;
mod connect;
mod driving;
mod memory;
mod multicast;
mod qps;
mod sessions;
mod shared_queues;
mod sharers;
mod streaming;

pub use completions::CqSpec;
pub use qps::{Poster, QpReport, QpSpec};
pub use shared_queues::{SrqReport, SrqSpec};
