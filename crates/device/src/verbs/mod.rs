//! The verbs, as methods of [`Device`](crate::Device). Each checks all before it changes anything.

mod completions;
mod connect;
mod contexts;
mod external_progress;
mod memory;
mod multicast;
mod qps;
mod srq_quota;
mod srqs;
mod streaming;

pub use completions::CqSpec;
pub use qps::{Poster, QpReport, QpSpec};
pub use srqs::{SrqReport, SrqSpec};
