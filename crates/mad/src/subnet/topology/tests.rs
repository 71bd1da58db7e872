//! Topologies as users save them.
