//! The Rust API, between devices of a private fabric.

mod connections;
mod lifetimes;
mod support;
mod transfers;
