//! The verbs objects of a process.

pub(crate) mod arrivals;
pub mod async_events;
pub mod common;
pub mod cq;
pub mod drop_record;
pub mod errors;
pub mod groups;
pub mod host;
pub mod key_cache;
pub mod keys;
pub mod qp_numbers;
pub mod qps;
pub mod resources;
pub mod siblings;
pub mod table;
#[cfg(test)]
mod tests;
pub mod violation;
