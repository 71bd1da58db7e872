//! The Rust API, between devices of a private fabric.

mod lifetimes;
mod support;
mod transfers;
