//! Registered chunks, made as they are first needed.

use anyverbs::{Buffer, ProtectionDomain};

#[derive(Debug)]
pub(crate) struct Pool {
    pd: ProtectionDomain,
    pub chunk_size: usize,
    /// The maximum number of chunks.
    pub size: usize,
    pub allocated: usize,
    /// A stack: the chunk that was returned last is reused first, while it is still in the cache.
    free: Vec<Buffer>,
}

impl Pool {
    pub fn new(pd: &ProtectionDomain, chunk_size: usize, size: usize) -> Self {
        Self { pd: pd.clone(), chunk_size, size, allocated: 0, free: Vec::with_capacity(size) }
    }

    #[inline]
    pub fn in_use(&self) -> usize {
        self.allocated - self.free.len()
    }

    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.in_use() == self.size
    }

    /// Takes a chunk. The pool must not be exhausted.
    #[inline]
    pub fn take(&mut self) -> anyverbs::Result<Buffer> {
        if let Some(chunk) = self.free.pop() {
            return Ok(chunk);
        }
        self.pd.buffer(self.chunk_size).inspect(|_| self.allocated += 1)
    }

    #[inline]
    pub fn put(&mut self, chunk: Buffer) {
        self.free.push(chunk);
    }
}
