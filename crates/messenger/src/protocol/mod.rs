//! The protocol logic, with no I/O and no clock.

mod error;
mod fairness;
mod lifecycle;
mod record;

pub use error::Fault;
pub use fairness::{Pacer, Share};
pub use lifecycle::{Lifecycle, Step};
pub use record::Record;
