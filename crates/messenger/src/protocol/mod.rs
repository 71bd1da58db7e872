//! The rules, with no I/O and no clock.

mod fairness;
mod fault;
mod lifecycle;
mod record;

pub use fairness::{Pacer, Share};
pub use fault::Fault;
pub use lifecycle::{Lifecycle, Step};
pub use record::Record;
