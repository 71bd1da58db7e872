//! What a messenger is made with.

use std::fmt::Debug;
use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

/// How connections are made. Both ends must choose the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setup {
    /// By Ceph's records over TCP, on a socket that stays open to show that the peer is alive.
    #[default]
    Tcp,
    /// By the connection manager, whose ports are separate from TCP's.
    ConnectionManager,
}

/// The sizes and times of a messenger. Start from the default, and change what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How connections are made: over TCP.
    pub setup: Setup,
    /// The most bytes in one message: 16 KiB. It is not negotiated, so give peers the same.
    pub chunk_size: usize,
    /// The chunks that all connections send from: 1,280.
    pub send_chunks: usize,
    /// The chunks that all connections receive into: 1,344.
    pub receive_chunks: usize,
    /// How long a handshake may take, and a peer stay silent: 10 s.
    pub timeout: Duration,
    /// How long a dropped stream goes on trying to deliver: 60 s.
    pub linger: Duration,
    /// How long a blocking call polls before it sleeps: 250 µs.
    pub polling: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            setup: Setup::Tcp,
            chunk_size: 16 << 10,
            send_chunks: 1280,
            receive_chunks: 1344,
            timeout: Duration::from_secs(10),
            linger: Duration::from_secs(60),
            // Longer than a burst of chunks takes to arrive, or a writer would sleep after each burst.
            polling: Duration::from_micros(250),
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> io::Result<()> {
        const HOUR: Duration = Duration::from_secs(3600);
        within("chunk_size", self.chunk_size, 1..=16 << 20)?;
        within("send_chunks", self.send_chunks, 1..=1 << 18)?;
        within("receive_chunks", self.receive_chunks, 1..=1 << 18)?;
        within("timeout", self.timeout, Duration::from_millis(100)..=HOUR)?;
        within("linger", self.linger, Duration::ZERO..=24 * HOUR)?;
        within("polling", self.polling, Duration::ZERO..=HOUR)
    }

    /// The longest ACK timeout whose eight tries fit the timeout. The default gives Ceph's, 18.
    pub(crate) fn ack_timeout(&self) -> u8 {
        (self.timeout.as_nanos() / (8 * 4096)).ilog2() as u8
    }
}

fn within<T: PartialOrd + Debug>(name: &str, value: T, range: RangeInclusive<T>) -> io::Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let text =
        format!("{name} must be from {:?} to {:?}, not {value:?}", range.start(), range.end());
    Err(io::Error::new(io::ErrorKind::InvalidInput, text))
}
