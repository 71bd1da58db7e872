//! Byte streams over RDMA, wire-compatible with Ceph's `async+rdma` messenger.
//!
//! A [`Messenger`] owns two pools of registered chunks, a shared receive queue and a dispatcher. Each
//! [`Stream`] is one RC queue pair that uses those. For RDMA the crate uses only the public API of
//! [`anyverbs`], and its protocol logic is in a module that has no I/O and no clock.
//!
//! ```
//! use std::io::{Read, Write};
//!
//! use anyverbs_messenger::{Messenger, Options};
//!
//! let messenger = Messenger::new(&anyverbs::Fabric::private()?.open()?, &Options::default())?;
//! let listener = messenger.listen("127.0.0.1:0")?;
//!
//! let mut client = messenger.connect(listener.local_addr())?;
//! client.write_all(b"hello")?;
//! client.shutdown();
//!
//! let mut text = String::new();
//! listener.accept()?.read_to_string(&mut text)?;
//! assert_eq!(text, "hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
mod asynchronous;
mod counters;
mod descriptor;
mod dispatcher;
mod driver;
mod handshake;
mod link;
mod listener;
mod messenger;
mod options;
/// For the simulator. No part of the API.
#[doc(hidden)]
pub mod protocol;
mod stream;
#[cfg(test)]
mod tests;
mod wait;

pub use listener::Listener;
pub use messenger::Messenger;
pub use options::{Options, Setup};
pub use stream::Stream;
