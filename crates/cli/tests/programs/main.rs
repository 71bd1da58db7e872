//! C programs on anyverbs, run as `nobody`: the distribution's, unmodified, and our own.
//!
//! They are one test program because each further one would be linked and optimised on its own.

/// Turns each `name => function(arguments)` into a test on either link. The function gets the
/// link as its first argument.
macro_rules! on_both_links {
    ($($name:ident => $check:ident($($argument:expr),*);)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_shared_memory() -> anyverbs_rig::Result<()> {
                $check(anyverbs_rig::Link::SharedMemory, $($argument),*)
            }

            #[test]
            fn on_udp() -> anyverbs_rig::Result<()> {
                $check(crate::support::ETHERNET, $($argument),*)
            }
        }
    )*};
}

mod command;
mod devinfo;
mod kernel_peer;
mod loss;
mod perftest;
mod pingpong;
mod support;
mod verbs;
