//! Completions and asynchronous events.

use std::time::Duration;

use anyverbs::{Completion, EventKind, Failure, Status};

use super::{Dispatcher, Key, SendKind};
use crate::counters::Counter;
use crate::protocol::StreamError;

impl Dispatcher {
    /// Polls the send CQ and then the receive CQ until empty, and handles the completions.
    #[inline]
    pub fn poll_cqs(&mut self) {
        let mut completions = std::mem::take(&mut self.completions);
        let polled = (self.queues.sends.poll_into(&mut completions, usize::MAX))
            .and_then(|_| self.queues.receives.poll_into(&mut completions, usize::MAX));
        if !completions.is_empty() {
            for completion in completions.drain(..) {
                if completion.is_receive {
                    self.on_receive(completion)
                } else {
                    self.on_send(completion)
                }
            }
            self.replenish_receives();
            self.wake_pending_senders();
        }
        self.completions = completions;
        if let Err(error) = polled {
            self.abandon_all(error.into());
        }
        // A beacon is its queue pair's last send, and the receive CQ was emptied after the beacon was
        // polled, so no completion of that queue pair is left.
        while let Some(key) = self.dead.pop() {
            self.destroy(key);
        }
    }

    /// Arms both CQs, and then handles the completions that came before the arming.
    pub fn arm(&mut self) {
        // A CQ that cannot be armed cannot be polled either, and `poll_cqs` handles that error.
        let _ = (self.queues.sends.arm(), self.queues.receives.arm());
        self.poll_cqs();
    }

    /// Has both CQs armed once no caller polls them any more.
    pub fn arm_when_unpolled(&mut self) {
        let armed =
            self.queues.sends.arm_when_unpolled().and(self.queues.receives.arm_when_unpolled());
        // No completion is to come for a connection whose beacon could not be posted.
        if armed.is_err() || !self.dead.is_empty() {
            self.poll_cqs();
        }
    }

    #[inline]
    fn key_of(&mut self, completion: &Completion) -> Option<Key> {
        let key = self.keys.get(&completion.qp).copied();
        self.counters.add(Counter::StrayWc, key.is_none().into());
        key
    }

    #[inline]
    fn on_send(&mut self, completion: Completion) {
        let (key, kind) = (self.key_of(&completion), SendKind::of(completion.id));
        let is_data = matches!(kind, Some(SendKind::Data | SendKind::MarkedData));
        if is_data {
            self.send_pool.put(completion.buffer);
        }
        self.counters.add(Counter::TxTotalWc, 1);
        let Some(key) = key else { return };
        if self.connections[key].last_lent.take_if(|id| *id == completion.id).is_some() {
            self.notify(key);
        }
        match (kind, completion.failure) {
            (Some(SendKind::Beacon), _) => self.dead.push(key),
            (_, Some(failure)) => {
                let status = failure.status();
                self.counters.add(Counter::TxTotalWcErrors, 1);
                self.counters.add(Counter::TxRetryErrors, (status == Status::RetryExceeded).into());
                self.counters.add(Counter::TxWrFlushErrors, (status == Status::Flushed).into());
                if is_data {
                    self.connections[key].lifecycle.on_data_lost();
                }
                self.on_failure(key, failure);
            }
            (Some(SendKind::MarkedData), None) => {
                self.connections[key].pacer.on_mark_completed();
                self.notify(key);
            }
            (Some(SendKind::Fin), None) => {
                self.connections[key].lifecycle.on_fin_delivered();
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
            connection.lifecycle.on_peer_fin();
            return self.advance(key);
        }
        self.counters.add(Counter::RxChunks, 1);
        self.counters.add(Counter::RxBytes, chunk.len());
        if connection.lifecycle.keeps_data() {
            connection.inbox.push(chunk, &mut self.receive_pool);
        } else {
            self.receive_pool.put(chunk);
        }
        connection.update_receive_limit(self.quota.chunks());
        self.notify(key);
    }

    #[cold]
    fn on_failure(&mut self, key: Key, failure: Failure) {
        if let Some(link) = &self.connections[key].link {
            self.fail(key, StreamError::of(failure, link.peer_gid, self.send_pool.chunk_size));
        }
    }

    #[inline]
    fn wake_pending_senders(&mut self) {
        if self.pending_senders.is_empty() || self.send_pool.is_exhausted() {
            return;
        }
        for position in 0..self.pending_senders.len() {
            let key = self.pending_senders[position];
            self.connections[key].is_pending_sender = false;
            self.notify(key);
        }
        self.pending_senders.clear();
    }

    pub fn take_events(&mut self) {
        while let Some(event) = self.queues.pd.device().next_event(Duration::ZERO) {
            self.counters.add(Counter::TotalAsyncEvents, 1);
            match (event.kind, event.qp.and_then(|number| self.keys.get(&number))) {
                (EventKind::DeviceFatal, _) => self.fail_all(StreamError::DeviceFailed),
                (EventKind::LastReceive, Some(&key)) => {
                    self.counters.add(Counter::AsyncLastWqeEvents, 1);
                    self.fail(key, StreamError::Stopped);
                }
                _ => {}
            }
        }
    }
}
