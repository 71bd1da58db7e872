//! The transport, driven as a pair of endpoints on a virtual clock.

mod answers;
mod direct;
mod errors;
mod forgery;
mod inspection;
mod load;
mod pacing;
mod posting;
mod queues;
mod recovery;
mod rig;
mod shared;
mod states;
mod storm;
mod transfer;
mod unreliable;
