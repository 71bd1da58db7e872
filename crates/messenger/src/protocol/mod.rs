//! The rules, with no I/O and no clock.

mod fairness;
mod fault;
mod lifecycle;
mod record;

pub(crate) use fairness::{Pacer, Share};
pub(crate) use fault::Fault;
pub(crate) use lifecycle::{Lifecycle, Step};
pub(crate) use record::Record;
