//! The protocol logic, with no I/O and no clock.

mod error;
mod fairness;
mod lifecycle;
mod record;

pub use error::StreamError;
pub use fairness::{Pacer, ReceiveQuota};
pub use lifecycle::{Lifecycle, Step};
pub use record::Record;
