//! The verbs objects of a process.

pub mod async_events;
pub mod cq;
pub mod drop_record;
pub mod errors;
pub mod groups;
pub mod host;
pub mod keys;
pub mod qps;
pub mod resources;
pub mod table;
pub mod violation;
