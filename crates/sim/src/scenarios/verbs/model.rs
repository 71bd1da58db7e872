//! What a program may expect of a queue pair. It knows completions and memory, and no packet.

use std::collections::VecDeque;

use anyverbs_transport::{Completion, Kind, Operation, SendFlags, Sge, Status};
use anyverbs_wire::{Grh, Trailer};

use super::Connection;
use super::job::Job;
use crate::end::RETRIES;
use crate::world::World;

/// One direction of a connection.
#[derive(Default)]
pub struct Ledger {
    pub jobs: Vec<Job>,
    /// How many of them have completed, and whether any has failed.
    pub completed: usize,
    failed: bool,
    /// How many of them the receiver has posted for.
    pub foreseen: usize,
    /// The receives that have not completed, each with the job that it was posted for.
    pub receives: VecDeque<(usize, Vec<Sge>)>,
    /// One more than the last job that a receive has shown.
    delivered: usize,
    /// The harm that the wire had done when a request last completed.
    harm: u64,
}

impl Connection {
    /// Checks the completions that an end has.
    pub fn audit(&mut self, world: &mut World, side: usize) {
        while let Some(completion) = self.ends[side].poll(world) {
            match completion.work.is_receive() {
                true => self.on_receive(world, side, completion),
                false => self.on_request(world, side, completion),
            }
        }
    }

    fn on_request(&mut self, world: &mut World, side: usize, completion: Completion) {
        let (id, first) = (completion.id as usize, self.ledgers[side].completed);
        assert!(id >= first, "request {id} completes twice or out of order");
        assert_eq!(completion.frees as usize, id + 1 - first, "send queue entries leak");
        for passed in first..id {
            let silent = !self.ledgers[side].jobs[passed].flags.contains(SendFlags::SIGNALED);
            assert!(silent, "request {passed} has no completion");
            self.on_success(world, side, passed);
        }
        match completion.failure {
            None => self.on_success(world, side, id),
            Some(failure) => self.on_failure(world, side, id, failure.status()),
        }
        self.ledgers[side].completed = id + 1;
        self.ledgers[side].harm = world.harm_between(self.plan.hosts);
    }

    fn on_success(&self, world: &mut World, side: usize, id: usize) {
        let (ledger, job) = (&self.ledgers[side], &self.ledgers[side].jobs[id]);
        assert!(!ledger.failed && job.flaw.is_none(), "request {id} must not succeed");
        if self.plan.kind.is_reliable() {
            assert!(job.is_in_place(&world.memory), "request {id} has not had its one effect");
            assert!(job.trailer().is_none() || ledger.delivered > id, "{id} was not received");
        }
        let result = job.result(&world.memory);
        assert!(world.memory.release(&job.local) == result, "request {id} has the wrong bytes");
        world.count(match job.operation {
            Operation::Send(_) => "SENDs done",
            Operation::Write(..) => "WRITEs done",
            Operation::Read(_) => "READs done",
            Operation::Atomic(..) => "atomics done",
            _ => "atomic WRITEs and flushes done",
        });
    }

    fn on_failure(&mut self, world: &mut World, side: usize, id: usize, status: Status) {
        let (ledger, peer) = (&mut self.ledgers[side], 1 - side);
        let job = &ledger.jobs[id];
        match status {
            Status::Flushed => {
                let is_told = job.flaw.is_none() || !world.weather.is_fair();
                assert!(self.doomed && is_told, "request {id} is flushed for no reason");
                world.count("requests flushed");
            }
            Status::RetryExceeded => {
                // Each try takes a fault to fail. The first two may be older than the last completion.
                let harm = world.harm_between(self.plan.hosts) - ledger.harm;
                let is_deaf = !self.programs[peer].alive || self.ends[peer].has_failed();
                let excused = (is_deaf && !world.weather.is_fair()) || harm + 1 >= RETRIES.into();
                assert!(excused, "request {id} gives up on a living peer after {harm} faults");
                world.count("requests out of retries");
            }
            _ => {
                assert_eq!(Some(status), job.flaw, "request {id} fails for the wrong reason");
                world.count("requests refused");
            }
        }
        assert!(self.ends[side].has_failed(), "the QP goes on after a failure");
        world.memory.release(&job.local);
        (ledger.failed, self.doomed) = (true, true);
    }

    fn on_receive(&mut self, world: &mut World, side: usize, completion: Completion) {
        let (ledger, kind) = (&mut self.ledgers[1 - side], self.plan.kind);
        let (posted_for, list) = ledger.receives.pop_front().expect("a receive completes twice");
        assert_eq!(completion.id as usize, posted_for, "receives complete out of order");
        let bytes = world.memory.release(&list);
        if let Some(failure) = completion.failure {
            return assert!(self.doomed, "a receive fails for no reason: {failure}");
        }
        let id = match completion.trailer {
            Trailer::Immediate(id) if !kind.is_reliable() => id as usize,
            _ => posted_for,
        };
        let (job, skip) = (&ledger.jobs[id], if kind == Kind::Ud { Grh::LEN } else { 0 });
        let told = (Some(completion.trailer), completion.length as usize, None);
        assert_eq!(told, (job.trailer(), skip + job.payload.len(), job.flaw), "message {id}");
        let (arrived, rest) = match job.target {
            Some(target) => (world.memory.bytes(target), &bytes[..]),
            None => bytes[skip..].split_at(job.payload.len()),
        };
        assert!(arrived == job.payload, "message {id} arrives with the wrong bytes");
        // On UC, a message that was lost may have left its start in the buffer.
        assert!(kind == Kind::Uc || rest.iter().all(|&byte| byte == 0), "{id} stores too much");
        if kind.is_reliable() {
            let mut before = ledger.jobs[ledger.delivered..=id].iter();
            assert!(before.all(|it| it.is_in_place(&world.memory)), "{id} overtakes a request");
        }
        ledger.delivered = id + 1;
        world.count(if kind.is_reliable() { "messages received" } else { "datagrams received" });
    }

    /// Checks that an end has finished everything, and holds nothing.
    pub fn close_the_books(&mut self, world: &mut World, side: usize) {
        self.audit(world, side);
        let (end, own, peers) = (&self.ends[side], &self.ledgers[side], &self.ledgers[1 - side]);
        assert_eq!((self.programs[side].left, own.completed), (0, own.jobs.len()), "work is stuck");
        assert!(!end.qp.is_timed(), "a timer is left");
        assert!(self.doomed || !end.has_failed(), "a QP has failed for no reason");

        let mut refused = own.jobs.iter().skip_while(|job| job.flaw.is_none());
        assert!(!refused.any(|job| job.has_left_a_mark(&world.memory)), "a refusal stores bytes");
        if self.plan.kind.is_reliable() {
            let mut done = own.jobs.iter().take(if own.failed { 0 } else { own.completed });
            assert!(done.all(|job| job.is_in_place(&world.memory)), "a request takes effect again");
        }
        if end.has_failed() {
            assert_eq!(peers.receives.len(), end.shared_receives(), "a receive is not flushed");
        } else if !self.doomed && (self.plan.kind.is_reliable() || world.weather.is_fair()) {
            assert_eq!(peers.receives.len(), 0, "a message is lost");
        }
    }
}
