//! The two links, the choice between them, and the tap that wraps both.

mod direct;
pub mod fault_queue;
pub mod forwarding;
pub mod grants;
mod mapped;
pub mod peer;
mod peer_table;
pub mod raw;
mod sender;
pub mod shm;
mod tag;
pub mod tap;
pub mod transmit;
pub mod udp;
