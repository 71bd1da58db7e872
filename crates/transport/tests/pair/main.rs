//! The transport, driven as a pair of endpoints on a virtual clock.

mod errors;
mod forgery;
mod queues;
mod recovery;
mod rig;
mod storm;
mod transfer;
mod unreliable;
