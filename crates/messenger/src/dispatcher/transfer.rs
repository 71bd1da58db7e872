//! Bytes into chunks and out of them.

use std::io;
use std::task::{Poll, ready};

use anyverbs::Request;

use super::{Dispatcher, Key, Sent};
use crate::counters::Counter;

impl Dispatcher {
    #[cfg(feature = "tokio")]
    pub fn unread(&self, key: Key) -> usize {
        self.connections[key].inbox.bytes()
    }

    #[inline]
    pub fn read(&mut self, key: Key, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let connection = &mut self.connections[key];
        if into.is_empty() {
            return Poll::Ready(Ok(0));
        } else if connection.inbox.chunks() == 0 {
            ready!(connection.life.reading())?;
            return Poll::Ready(Ok(0));
        }
        let count = connection.inbox.read(into, &mut self.receive_pool);
        self.settle_receives();
        self.connections[key].ration(self.share.chunks());
        self.announce(key);
        Poll::Ready(Ok(count))
    }

    /// Posts as much as there is room for. Nothing is kept back, so the fin can follow at any time.
    #[inline]
    pub fn write(&mut self, key: Key, from: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.post(key, from);
        if self.send_pool.is_exhausted() {
            match written {
                Poll::Pending if !self.connections[key].starved => {
                    self.counters.add(Counter::TxNoMem, 1);
                    self.starve(key);
                }
                Poll::Ready(Ok(count)) if count < from.len() => {
                    self.counters.add(Counter::TxPartialMem, 1);
                }
                _ => {}
            }
        }
        self.announce(key);
        written
    }

    #[inline]
    fn post(&mut self, key: Key, from: &[u8]) -> Poll<io::Result<usize>> {
        let (connection, mut count) = (&mut self.connections[key], 0);
        ready!(connection.life.writing())?;
        for piece in from.chunks(self.send_pool.chunk_size) {
            let Some(link) =
                connection.link.as_ref().filter(|_| connection.has_room(&self.send_pool))
            else {
                break;
            };
            let mut chunk = match self.send_pool.take() {
                Ok(chunk) => chunk,
                Err(_) if count > 0 => break,
                Err(error) => return Poll::Ready(Err(error.into())),
            };
            chunk.set_len(piece.len());
            chunk.copy_from_slice(piece);
            let sent = if connection.pacer.on_post() { Sent::MarkedData } else { Sent::Data };
            if let Err(refused) = link.channel.qp().post(sent as u64, Request::send(chunk)) {
                self.send_pool.put(refused.buffer);
                self.counters.add(Counter::TxFailedPost, 1);
                self.fail(key, refused.error.into());
                break;
            }
            count += piece.len();
            self.counters.add(Counter::TxChunks, 1);
        }
        self.counters.add(Counter::TxBytes, count);
        if count > 0 || from.is_empty() { Poll::Ready(Ok(count)) } else { Poll::Pending }
    }

    /// Replaces every receive that has completed, whatever became of it.
    #[inline]
    pub(super) fn fill_srq(&mut self) -> anyverbs::Result<()> {
        while self.posted < self.queues.srq_depth && !self.receive_pool.is_exhausted() {
            if let Err(refused) = self.queues.srq.post_receive(0, self.receive_pool.take()?) {
                self.receive_pool.put(refused.buffer);
                return Err(refused.error);
            }
            self.posted += 1;
        }
        Ok(())
    }

    /// Follows a change in the chunks that hold unread data.
    #[inline]
    pub(super) fn settle_receives(&mut self) {
        // Before the queue is filled, so that no connection takes a new receive on its old share.
        if self.share.follow(self.receive_pool.lent() - self.posted) {
            let share = self.share.chunks();
            self.connections.iter_mut().for_each(|(_, connection)| connection.ration(share));
        }
        // Without memory for a new chunk, the debt is paid when an old one has been read.
        let _ = self.fill_srq();
    }
}
