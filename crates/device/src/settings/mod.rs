//! What a device is opened with.

pub mod config;
pub mod faults;
pub mod limits;
pub mod policies;
pub mod spec;
