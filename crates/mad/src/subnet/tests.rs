//! The subnet, driven by MADs.
