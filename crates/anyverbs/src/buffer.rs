//! Registered memory with one owner at a time: the program, or a request.

#![allow(unsafe_code, reason = "ownership of a buffer is what makes its bytes a slice")]

use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

use anyverbs_transport::Sge;
use anyverbs_wire::Lkey;

use crate::domain::Registered;

/// Registered bytes. It is a slice while the program holds it, and the device's while it is posted.
///
/// A SEND, WRITE or READ moves its [`len`](slice::len) bytes. A receive may fill its whole
/// [`capacity`](Self::capacity), and sets its length to that of the message.
pub struct Buffer {
    pub(crate) registered: Registered,
    /// Where the contents start: past the routing header, after a datagram has been received.
    start: usize,
    length: usize,
}

impl Buffer {
    pub(crate) fn new(registered: Registered) -> Self {
        Self { start: 0, length: registered.memory.length() as usize, registered }
    }

    /// The maximum length of the buffer.
    pub fn capacity(&self) -> usize {
        self.registered.memory.length() as usize
    }

    /// Changes the length. Bytes that are added keep what they last held.
    ///
    /// # Panics
    /// If `length` is above the capacity.
    pub fn set_len(&mut self, length: usize) {
        assert!(
            length <= self.capacity(),
            "{length} bytes do not fit a buffer of {}",
            self.capacity()
        );
        if self.start + length > self.capacity() {
            let contents = self.start..self.start + self.length;
            self.whole().copy_within(contents, 0);
            self.start = 0;
        }
        self.length = length;
    }

    fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.registered.memory.address() as usize)
    }

    pub(crate) fn whole(&mut self) -> &mut [u8] {
        // SAFETY: the pages are ours and initialised. They have no remote rights, so the device
        // touches them only for a request, and a request owns its buffer.
        unsafe { slice::from_raw_parts_mut(self.pointer(), self.capacity()) }
    }

    /// Sets the contents to a range that lies within the capacity.
    pub(crate) fn set_range(&mut self, start: usize, end: usize) {
        assert!(start <= end && end <= self.capacity());
        (self.start, self.length) = (start, end - start);
    }

    /// The SGE for the contents, or with `whole` for the full capacity.
    pub(crate) fn sge(&self, whole: bool) -> Sge {
        let (start, length) = if whole { (0, self.capacity()) } else { (self.start, self.length) };
        Sge {
            address: self.registered.memory.address() + start as u64,
            length: length as u32,
            key: Lkey(self.registered.key),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: as in `whole`; the contents always lie within the capacity.
        unsafe { slice::from_raw_parts(self.pointer().add(self.start), self.length) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let contents = self.start..self.start + self.length;
        &mut self.whole()[contents]
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.length)
            .field("capacity", &self.capacity())
            .finish()
    }
}
