//! Scripts on the real engine, for what the seeded workloads never do or cannot judge.
//!
//! A script makes the programs' calls itself, and lets virtual time pass in between. Nothing goes wrong unless
//! it says so. Progress threads run only as the driving contract has it, so a lost wake-up shows as work that
//! has not been done in time.

/// Asserts that a verb gives an error that matches.
macro_rules! assert_refused {
    ($outcome:expr, $error:pat) => {
        match $outcome {
            Err($error) => {}
            other => panic!("{} gives {:?}", stringify!($outcome), other.map(drop)),
        }
    };
}

mod calls;
mod channels;
mod chaos;
mod completions;
mod delivery;
mod direct_writes;
mod endings;
mod endpoints;
mod memory;
mod multicast;
mod network;
mod objects;
mod observer;
mod pending_acks;
mod port;
mod posting;
mod replies;
mod stopped_peers;
mod subnet;
mod tap;
mod testbed;
mod wakeups;
mod xrc;
