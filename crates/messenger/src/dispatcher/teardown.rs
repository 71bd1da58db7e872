//! Carries out what each connection's [`Lifecycle`](crate::protocol::Lifecycle) says.

use std::io;
use std::task::Poll;
use std::time::Instant;

use anyverbs::Request;
use rustix::event::epoll;

use super::{Dispatcher, Key, SendKind};
use crate::counters::Counter;
use crate::protocol::{Step, StreamError};

impl Dispatcher {
    pub fn shut_down(&mut self, key: Key) {
        self.connections[key].lifecycle.shut_down();
        self.advance(key);
    }

    /// Ends reading and writing, and says whether the peer has all that was written.
    pub fn close(&mut self, key: Key) -> Poll<io::Result<()>> {
        self.release(key);
        self.connections[key].lifecycle.closing().map_err(Into::into)
    }

    /// Handles a dropped stream, whose written data may take until `deadline` to arrive.
    pub fn orphan(&mut self, key: Key, deadline: Instant) {
        self.connections[key].lifecycle.end_by(deadline);
        self.release(key);
        let connection = &mut self.connections[key];
        connection.orphan = true;
        connection.readiness = None;
        connection.wakers.iter_mut().for_each(|wakers| self.woken.append(wakers));
        self.remove_if_unused(key);
    }

    /// Discards unread and future data, so that two ends that close at once do not block each other.
    fn release(&mut self, key: Key) {
        let connection = &mut self.connections[key];
        connection.lifecycle.release();
        connection.inbox.clear(&mut self.receive_pool);
        connection.update_receive_limit(self.quota.chunks());
        self.replenish_receives();
        self.advance(key);
    }

    pub fn fail(&mut self, key: Key, error: StreamError) {
        self.connections[key].lifecycle.on_error(error);
        self.advance(key);
    }

    fn with_queue_pairs(&self) -> Vec<Key> {
        self.keys.values().copied().collect()
    }

    pub(super) fn fail_all(&mut self, error: StreamError) {
        self.with_queue_pairs().into_iter().for_each(|key| self.fail(key, error.clone()));
    }

    /// Fails every connection and marks it dead at once: the CQs have failed, so no beacon will complete.
    #[cold]
    pub(super) fn abandon_all(&mut self, error: StreamError) {
        self.fail_all(error);
        self.dead = self.with_queue_pairs();
    }

    /// Handles readability of the setup channel of the queue pair with this number.
    pub fn on_channel(&mut self, number: u32) {
        let Some(&key) = self.keys.get(&number) else { return };
        let connection = &mut self.connections[key];
        let Some(link) = &connection.link else { return };
        match link.channel.has_hung_up() {
            Ok(false) => return,
            Ok(true) => connection.lifecycle.on_peer_hung_up(Instant::now()),
            Err(error) => connection.lifecycle.on_error(error),
        }
        let _ = epoll::delete(&self.epoll, &link.channel);
        self.advance(key);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn handle_timeouts(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|&&(at, _)| at <= now) {
            self.advance(key);
        }
    }

    pub(super) fn advance(&mut self, key: Key) {
        let (connection, now) = (&mut self.connections[key], Instant::now());
        while let Some((link, step)) = connection.link.as_ref().zip(connection.lifecycle.step(now))
        {
            let qp = link.channel.qp();
            let mut post = |kind| match connection.empty_buffers.pop() {
                Some(buffer) => qp.post(kind as u64, Request::send(buffer)).map_err(Into::into),
                None => unreachable!("a connection posts one fin and one beacon"),
            };
            let done = match step {
                Step::PostFin => post(SendKind::Fin),
                Step::HangUp => {
                    if !link.channel.hang_up() {
                        connection.lifecycle.end_by(now);
                    }
                    Ok(())
                }
                Step::PostBeacon => qp.flush().and_then(|()| post(SendKind::Beacon)),
            };
            if let Err(error) = done {
                self.counters.add(Counter::TxFailedPost, 1);
                connection.lifecycle.on_error(error.into());
                self.dead.extend((step == Step::PostBeacon).then_some(key));
            }
        }
        self.update_deadline(key);
        self.notify(key);
    }

    fn update_deadline(&mut self, key: Key) {
        let connection = &mut self.connections[key];
        let deadline = connection.lifecycle.deadline();
        if let Some(old) = std::mem::replace(&mut connection.deadline, deadline) {
            self.deadlines.remove(&(old, key));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    /// Destroys a queue pair. Its work requests that have not been polled are lost, along with their chunks.
    pub fn destroy(&mut self, key: Key) {
        let connection = &mut self.connections[key];
        if let Some(link) = connection.link.take() {
            // A forked child may keep the socket open, which would keep it in the epoll set.
            let _ = epoll::delete(&self.epoll, &link.channel);
            link.channel.hang_up();
            self.keys.remove(&link.channel.qp().endpoint().qp);
        }
        connection.empty_buffers.clear();
        connection.lifecycle.on_destroyed();
        self.advance(key);
        self.remove_if_unused(key);
    }

    fn remove_if_unused(&mut self, key: Key) {
        let connection = &self.connections[key];
        if connection.orphan
            && connection.link.is_none()
            && self.connections.remove(key).is_pending_sender
        {
            self.pending_senders.retain(|&other| other != key);
        }
    }
}
