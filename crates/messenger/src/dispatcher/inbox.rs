//! What a connection has received and its program has not read.

use std::collections::VecDeque;

use anyverbs::Buffer;
use anyverbs_sys::memory::copy;

use super::pool::Pool;

#[derive(Debug, Default)]
pub(crate) struct Inbox {
    chunks: VecDeque<Buffer>,
    /// The bytes of the first chunk that have been read.
    offset: usize,
}

impl Inbox {
    #[inline]
    pub fn chunks(&self) -> usize {
        self.chunks.len()
    }

    #[cfg(feature = "tokio")]
    pub fn bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.len()).sum::<usize>() - self.offset
    }

    /// Adds a message. A short message is appended to the last chunk, so that it does not hold a chunk
    /// of its own.
    #[inline]
    pub fn push(&mut self, chunk: Buffer, pool: &mut Pool) {
        match self.chunks.back_mut() {
            Some(last) if last.len() + chunk.len() <= last.capacity() => {
                let end = last.len();
                last.set_len(end + chunk.len());
                copy(&mut last[end..], &chunk);
                pool.put(chunk);
            }
            _ => self.chunks.push_back(chunk),
        }
    }

    #[inline]
    pub fn read(&mut self, into: &mut [u8], pool: &mut Pool) -> usize {
        let mut filled = 0;
        while let Some(first) = self.chunks.front().filter(|_| filled < into.len()) {
            let count = (first.len() - self.offset).min(into.len() - filled);
            copy(&mut into[filled..][..count], &first[self.offset..][..count]);
            (filled, self.offset) = (filled + count, self.offset + count);
            if self.offset == first.len() {
                self.offset = 0;
                if let Some(chunk) = self.chunks.pop_front() {
                    pool.put(chunk);
                }
            }
        }
        filled
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        self.chunks.drain(..).for_each(|chunk| pool.put(chunk));
        self.offset = 0;
    }
}
