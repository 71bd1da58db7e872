//! Carries out what each connection's [`Lifecycle`](crate::protocol::Lifecycle) says.

use std::io;
use std::task::Poll;
use std::time::Instant;

use anyverbs::Request;
use rustix::event::epoll;

use super::{Dispatcher, Key, Sent};
use crate::counters::Counter;
use crate::protocol::{Fault, Step};

impl Dispatcher {
    pub fn shut_down(&mut self, key: Key) {
        self.connections[key].life.shut_down();
        self.advance(key);
    }

    /// Ends reading and writing, and says whether the peer has all that was written.
    pub fn close(&mut self, key: Key) -> Poll<io::Result<()>> {
        self.release(key);
        self.connections[key].life.closing().map_err(Into::into)
    }

    /// The stream has been dropped. What it has written may take until `deadline` to arrive.
    pub fn orphan(&mut self, key: Key, deadline: Instant) {
        self.connections[key].life.end_by(deadline);
        self.release(key);
        let connection = &mut self.connections[key];
        connection.orphan = true;
        self.waiters -= usize::from(connection.signal.take().is_some());
        self.waiters -= connection.wakers.iter().map(Vec::len).sum::<usize>();
        connection.wakers.iter_mut().for_each(|wakers| self.woken.append(wakers));
        self.remove_if_unused(key);
    }

    /// What comes from now on is dropped, so that two ends that close at once do not block each other.
    fn release(&mut self, key: Key) {
        let connection = &mut self.connections[key];
        connection.life.release();
        connection.inbox.clear(&mut self.receive_pool);
        connection.ration(self.share.chunks());
        self.settle_receives();
        self.advance(key);
    }

    pub fn fail(&mut self, key: Key, fault: Fault) {
        self.connections[key].life.on_fault(fault);
        self.advance(key);
    }

    fn with_queue_pairs(&self) -> Vec<Key> {
        self.keys.values().copied().collect()
    }

    pub(super) fn fail_all(&mut self, fault: Fault) {
        self.with_queue_pairs().into_iter().for_each(|key| self.fail(key, fault.clone()));
    }

    /// No completion will ever come again, and so no beacon.
    #[cold]
    pub(super) fn abandon_all(&mut self, fault: Fault) {
        self.fail_all(fault);
        self.dead = self.with_queue_pairs();
    }

    /// The channel of the queue pair with this number is readable.
    pub fn on_channel(&mut self, number: u32) {
        let Some(&key) = self.keys.get(&number) else { return };
        let connection = &mut self.connections[key];
        let Some(link) = &connection.link else { return };
        match link.channel.has_hung_up() {
            Ok(false) => return,
            Ok(true) => connection.life.on_peer_hung_up(Instant::now()),
            Err(fault) => connection.life.on_fault(fault),
        }
        let _ = epoll::delete(&self.epoll, &link.channel);
        self.advance(key);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn keep_deadlines(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|&&(at, _)| at <= now) {
            self.advance(key);
        }
    }

    pub(super) fn advance(&mut self, key: Key) {
        let (connection, now) = (&mut self.connections[key], Instant::now());
        while let Some((link, step)) = connection.link.as_ref().zip(connection.life.step(now)) {
            let qp = link.channel.qp();
            let mut post = |sent| match connection.empty_buffers.pop() {
                Some(buffer) => qp.post(sent as u64, Request::send(buffer)).map_err(Into::into),
                None => unreachable!("a connection posts one fin and one beacon"),
            };
            let done = match step {
                Step::PostFin => post(Sent::Fin),
                Step::HangUp => {
                    if !link.channel.hang_up() {
                        connection.life.end_by(now);
                    }
                    Ok(())
                }
                Step::PostBeacon => qp.flush().and_then(|()| post(Sent::Beacon)),
            };
            if let Err(error) = done {
                self.counters.add(Counter::TxFailedPost, 1);
                connection.life.on_fault(error.into());
                self.dead.extend((step == Step::PostBeacon).then_some(key));
            }
        }
        self.enter_deadline(key);
        self.announce(key);
    }

    fn enter_deadline(&mut self, key: Key) {
        let connection = &mut self.connections[key];
        let deadline = connection.life.deadline();
        if let Some(old) = std::mem::replace(&mut connection.deadline, deadline) {
            self.deadlines.remove(&(old, key));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    /// Destroys a queue pair. Its work that has not been polled is lost, chunks and all.
    pub fn destroy(&mut self, key: Key) {
        let connection = &mut self.connections[key];
        if let Some(link) = connection.link.take() {
            // A forked child may keep the socket open, and with it in the set.
            let _ = epoll::delete(&self.epoll, &link.channel);
            link.channel.hang_up();
            self.keys.remove(&link.channel.qp().endpoint().qp);
        }
        connection.empty_buffers.clear();
        connection.life.on_destroyed();
        self.advance(key);
        self.remove_if_unused(key);
    }

    fn remove_if_unused(&mut self, key: Key) {
        let connection = &self.connections[key];
        if connection.orphan && connection.link.is_none() && self.connections.remove(key).starved {
            self.starved.retain(|&starved| starved != key);
        }
    }
}
