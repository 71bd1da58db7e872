//! Completions and asynchronous events.

use std::time::Duration;

use anyverbs::{Completion, EventKind, Failure, Status};

use super::{Dispatcher, Key, Sent};
use crate::counters::Counter;
use crate::protocol::Fault;

impl Dispatcher {
    /// Empties the send queue's completions and then the receive queue's.
    #[inline]
    pub fn turn(&mut self) {
        let mut completions = std::mem::take(&mut self.completions);
        let polled = (self.queues.sends.poll_into(&mut completions, usize::MAX))
            .and_then(|_| self.queues.receives.poll_into(&mut completions, usize::MAX));
        if !completions.is_empty() {
            for completion in completions.drain(..) {
                match completion.is_receive {
                    true => self.on_receive(completion),
                    false => self.on_send(completion),
                }
            }
            self.settle_receives();
            self.feed_starved();
        }
        self.completions = completions;
        if let Err(error) = polled {
            self.abandon_all(error.into());
        }
        // A beacon is the last of its sends, and the receives were emptied after it had been taken.
        while let Some(key) = self.dead.pop() {
            self.destroy(key);
        }
    }

    /// Asks that the next completion make its queue's descriptor readable, and takes those before.
    pub fn arm(&mut self) {
        // A queue that cannot be armed cannot be polled either, and the turn deals with that.
        let _ = (self.queues.sends.arm(), self.queues.receives.arm());
        self.turn();
    }

    #[inline]
    fn key_of(&mut self, completion: &Completion) -> Option<Key> {
        let key = self.keys.get(&completion.qp).copied();
        self.counters.add(Counter::StrayWc, key.is_none().into());
        key
    }

    #[inline]
    fn on_send(&mut self, completion: Completion) {
        let (key, sent) = (self.key_of(&completion), Sent::of(completion.id));
        let is_data = matches!(sent, Some(Sent::Data | Sent::MarkedData));
        if is_data {
            self.send_pool.put(completion.buffer);
        }
        self.counters.add(Counter::TxTotalWc, 1);
        let Some(key) = key else { return };
        if self.connections[key].last_lent.take_if(|id| *id == completion.id).is_some() {
            self.announce(key);
        }
        match (sent, completion.failure) {
            (Some(Sent::Beacon), _) => self.dead.push(key),
            (_, Some(failure)) => {
                let status = failure.status();
                self.counters.add(Counter::TxTotalWcErrors, 1);
                self.counters.add(Counter::TxRetryErrors, (status == Status::RetryExceeded).into());
                self.counters.add(Counter::TxWrFlushErrors, (status == Status::Flushed).into());
                if is_data {
                    self.connections[key].life.on_data_lost();
                }
                self.on_failure(key, failure);
            }
            (Some(Sent::MarkedData), None) => {
                self.connections[key].pacer.on_mark_completed();
                self.announce(key);
            }
            (Some(Sent::Fin), None) => {
                self.connections[key].life.on_fin_delivered();
                self.advance(key);
            }
            _ => {}
        }
    }

    #[inline]
    fn on_receive(&mut self, completion: Completion) {
        let (key, chunk) = (self.key_of(&completion), completion.buffer);
        self.posted -= 1;
        self.counters.add(Counter::RxTotalWc, 1);
        let Some(key) = key else { return self.receive_pool.put(chunk) };
        let connection = &mut self.connections[key];
        connection.received += 1;
        if let Some(failure) = completion.failure {
            self.counters.add(Counter::RxTotalWcErrors, 1);
            self.receive_pool.put(chunk);
            return self.on_failure(key, failure);
        } else if chunk.is_empty() {
            self.counters.add(Counter::RxFin, 1);
            self.receive_pool.put(chunk);
            connection.life.on_peer_fin();
            return self.advance(key);
        }
        self.counters.add(Counter::RxChunks, 1);
        self.counters.add(Counter::RxBytes, chunk.len());
        if connection.life.keeps_data() {
            connection.inbox.push(chunk, &mut self.receive_pool);
        } else {
            self.receive_pool.put(chunk);
        }
        connection.ration(self.share.chunks());
        self.announce(key);
    }

    #[cold]
    fn on_failure(&mut self, key: Key, failure: Failure) {
        if let Some(link) = &self.connections[key].link {
            self.fail(key, Fault::of(failure, link.peer_gid, self.send_pool.chunk_size));
        }
    }

    #[inline]
    fn feed_starved(&mut self) {
        if self.starved.is_empty() || self.send_pool.is_exhausted() {
            return;
        }
        for position in 0..self.starved.len() {
            let key = self.starved[position];
            self.connections[key].starved = false;
            self.announce(key);
        }
        self.starved.clear();
    }

    pub fn take_events(&mut self) {
        while let Some(event) = self.queues.pd.device().next_event(Duration::ZERO) {
            self.counters.add(Counter::TotalAsyncEvents, 1);
            match (event.kind, event.qp.and_then(|number| self.keys.get(&number))) {
                (EventKind::DeviceFatal, _) => self.fail_all(Fault::DeviceFailed),
                (EventKind::LastReceive, Some(&key)) => {
                    self.counters.add(Counter::AsyncLastWqeEvents, 1);
                    self.fail(key, Fault::Stopped);
                }
                _ => {}
            }
        }
    }
}
