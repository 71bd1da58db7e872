//! The RoCEv2 link, over ordinary UDP sockets.

pub mod link;
mod marker;
mod outbox;
