//! The data path: reads, writes, and refilling the SRQ.

use std::io;
use std::ops::Range;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use anyverbs::{Loan, Request};
use anyverbs_sys::memory::copy;

use super::{Dispatcher, Interest, Key, SendKind};
use crate::counters::Counter;

/// How long a reader polls its queue pair for the message after a full one, before it polls the
/// CQs. A message that arrives while the CQs are polled goes into a chunk, and is copied twice.
const STREAMING: Duration = Duration::from_micros(4);

/// What a write sends.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Copied(&'a [u8]),
    /// The bytes of a loan, from a start offset to an end offset.
    Lent(&'a Loan<'a>, usize, usize),
}

impl Source<'_> {
    fn range(self) -> Range<usize> {
        match self {
            Self::Copied(bytes) => 0..bytes.len(),
            Self::Lent(_, start, end) => start..end,
        }
    }
}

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
            return match connection.lifecycle.reading() {
                Poll::Pending => self.read_directly(key, into),
                end => end.map(|end| Ok(end.map(|()| 0)?)),
            };
        }
        let count = connection.inbox.read(into, &mut self.receive_pool);
        self.replenish_receives();
        self.connections[key].update_receive_limit(self.quota.chunks());
        self.notify(key);
        Poll::Ready(Ok(count))
    }

    /// Receives directly into the reader's buffer, without a chunk, if the buffer has room for a full
    /// message.
    #[inline]
    fn read_directly(&mut self, key: Key, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let (max_length, connection) = (self.receive_pool.chunk_size, &mut self.connections[key]);
        let Some(link) = connection.link.as_ref().filter(|_| into.len() >= max_length) else {
            return Poll::Pending;
        };
        let until = std::mem::take(&mut connection.streaming).then(|| Instant::now() + STREAMING);
        let polls =
            (0..).take_while(|&nth| nth == 0 || until.is_some_and(|it| Instant::now() < it));
        let mut polls = polls.map(|_| link.channel.qp().receive_directly(into, max_length));
        // If the direct receive fails, so does the next `poll_cqs`, which handles the error.
        let Some(Ok((messages, bytes))) = polls.find(|found| !matches!(found, Ok((0, _)))) else {
            return Poll::Pending;
        };
        connection.streaming = bytes == messages * max_length;
        self.counters.add(Counter::RxChunks, messages);
        self.counters.add(Counter::RxBytes, bytes);
        Poll::Ready(Ok(bytes))
    }

    /// Posts as much as there is room for. Nothing is buffered, so the fin can follow at any time.
    #[inline]
    pub fn write(&mut self, key: Key, from: Source<'_>) -> Poll<io::Result<usize>> {
        let written = self.post(key, from);
        if self.send_pool.is_exhausted() {
            match written {
                Poll::Pending if !self.connections[key].is_pending_sender => {
                    self.counters.add(Counter::TxNoMem, 1);
                    self.add_pending_sender(key);
                }
                Poll::Ready(Ok(count)) if count < from.range().len() => {
                    self.counters.add(Counter::TxPartialMem, 1);
                }
                _ => {}
            }
        }
        self.notify(key);
        written
    }

    #[inline]
    fn post(&mut self, key: Key, from: Source<'_>) -> Poll<io::Result<usize>> {
        let (connection, mut count) = (&mut self.connections[key], 0);
        ready!(connection.lifecycle.writing())?;
        let (whole, size) = (from.range(), self.send_pool.chunk_size);
        for piece in whole.clone().step_by(size).map(|start| start..whole.end.min(start + size)) {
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
            let kind =
                if connection.pacer.on_post() { SendKind::MarkedData } else { SendKind::Data };
            // A lent piece takes a chunk too, so that the pool bounds what is in flight.
            let (id, request) = match from {
                Source::Copied(bytes) => {
                    chunk.set_len(piece.len());
                    copy(&mut chunk, &bytes[piece.clone()]);
                    (kind as u64, Request::send(chunk))
                }
                Source::Lent(loan, ..) => {
                    self.lent_pieces += 1;
                    let id = *connection.last_lent.insert(kind.numbered(self.lent_pieces));
                    let request = Request::send_lent(chunk, loan, piece.clone());
                    // Each copy evicts everything else from the cache, so a whole burst is posted
                    // before any is copied.
                    let followed = piece.end < whole.end && connection.has_room(&self.send_pool);
                    (id, if followed { request.followed() } else { request })
                }
            };
            if let Err(refused) = link.channel.qp().post(id, request) {
                self.send_pool.put(refused.buffer);
                self.counters.add(Counter::TxFailedPost, 1);
                self.fail(key, refused.error.into());
                break;
            }
            count += piece.len();
            self.counters.add(Counter::TxChunks, 1);
        }
        self.counters.add(Counter::TxBytes, count);
        if count > 0 || whole.is_empty() { Poll::Ready(Ok(count)) } else { Poll::Pending }
    }

    /// Whether all sends of lent bytes have ended.
    pub fn has_returned_loans(&self, key: Key) -> bool {
        self.connections[key].is_ready(Interest::LoansReturned, &self.send_pool)
    }

    /// Reposts a receive for each that has completed, successfully or not, while the pool has a chunk.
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

    /// Updates the quota and refills the SRQ, after a change in the number of chunks that hold unread data.
    #[inline]
    pub(super) fn replenish_receives(&mut self) {
        // Shrink the quota before the SRQ is refilled, so that no connection takes a new receive on its
        // old quota.
        if self.quota.update(self.receive_pool.in_use() - self.posted) {
            let quota = self.quota.chunks();
            self.connections
                .iter_mut()
                .for_each(|(_, connection)| connection.update_receive_limit(quota));
        }
        // If a new chunk cannot be allocated, the SRQ is refilled once an old chunk has been read.
        let _ = self.fill_srq();
    }
}
