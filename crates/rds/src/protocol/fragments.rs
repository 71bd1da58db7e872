//! Reassembly of a message from its fragments.

use super::Violation;
use super::header::Header;

/// The payload of a SEND on the IB transport. Only a message's last fragment may be shorter.
pub const FRAGMENT: usize = 4096;

/// Whether the fragment at an offset of a message can go without a header, to a peer that has offered that. Every
/// full one but the first can. They are then whole packets at any MTU, and a run of equal packets passes the
/// kernel as one.
pub fn may_be_bare(offset: usize, message_length: usize) -> bool {
    offset > 0 && message_length - offset >= FRAGMENT
}

#[derive(Debug, Default)]
pub struct Reassembly {
    /// The header of the message that is arriving, or that is complete and has not been cleared.
    header: Option<Header>,
    /// The buffer never shrinks, so that it is zeroed only once.
    buffer: Vec<u8>,
    filled: usize,
}

impl Reassembly {
    /// Whether no message is in progress.
    pub fn is_empty(&self) -> bool {
        self.header.is_none()
    }

    pub fn begin(&mut self, header: Header) {
        self.buffer.resize(self.buffer.len().max(header.length as usize), 0);
        (self.header, self.filled) = (Some(header), 0);
    }

    /// How many bytes the message still lacks.
    pub fn missing(&self) -> usize {
        self.header.map_or(0, |header| header.length as usize - self.filled)
    }

    /// The room for up to `max` further bytes, which the caller must fill.
    pub fn extend(&mut self, max: usize) -> &mut [u8] {
        let (start, length) = (self.filled, max.min(self.missing()));
        self.filled += length;
        &mut self.buffer[start..start + length]
    }

    /// Takes a SEND that has `length` bytes after this header, and returns the room for them.
    pub fn fragment(&mut self, header: Header, length: usize) -> Result<&mut [u8], Violation> {
        let identity = |it: Header| (it.sequence, it.length, it.source, it.dest);
        match self.header {
            None => self.begin(header),
            Some(first) if identity(first) != identity(header) => {
                return Err(Violation::Interleaved);
            }
            Some(_) => {}
        }
        if length < self.missing().min(FRAGMENT) {
            return Err(Violation::Truncated);
        }
        Ok(self.extend(FRAGMENT))
    }

    /// Whether a SEND of this length is a bare fragment. With a header it would be too short for its place.
    pub fn is_bare(&self, length: usize) -> bool {
        length == FRAGMENT && may_be_bare(self.filled, self.filled + self.missing())
    }

    /// The message, once it is whole and until it is cleared.
    pub fn whole(&self) -> Option<(&Header, &[u8])> {
        self.header
            .as_ref()
            .filter(|_| self.missing() == 0)
            .map(|it| (it, &self.buffer[..self.filled]))
    }

    pub fn clear(&mut self) {
        self.header = None;
    }
}
