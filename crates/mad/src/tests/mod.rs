//! The connection manager on a virtual clock. `world` is the harness; the rest are tests.

mod captures;
mod connect;
mod datagram;
mod faults;
mod listeners;
mod ports;
mod teardown;
mod untrusted;
mod world;
