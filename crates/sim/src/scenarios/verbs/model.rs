//! What a program may expect of a queue pair. The model sees completions and memory, but no packets.

use std::collections::VecDeque;

use anyverbs_transport::{Completion, Operation, QpType, SendFlags, Sge, Status};
use anyverbs_wire::{Grh, Trailer};

use super::atomics::Counter;
use super::job::Job;
use super::{Connection, Program};
use crate::fabric::Fabric;
use crate::fabric::memory::is_zero;

/// One direction of a connection.
#[derive(Default)]
pub struct Direction {
    pub jobs: Vec<Job>,
    /// How many jobs have completed, and whether any has failed.
    pub completed: usize,
    failed: bool,
    /// How many jobs the receiver has posted receives for, counting those that need none.
    pub receive_cursor: usize,
    /// The receives that have not completed, each with the job that it was posted for.
    pub receives: VecDeque<(usize, Vec<Sge>)>,
    /// One more than the index of the last job with a receive completion.
    delivered: usize,
    /// The count of packet faults on the path when a request last completed.
    fault_count: u64,
}

impl Connection {
    /// Checks a completion against the model. `counter` is that of the peer's host.
    pub fn check_completion(
        &mut self,
        fabric: &mut Fabric,
        side: usize,
        completion: Completion,
        counter: &mut Counter,
    ) {
        if completion.opcode.is_receive() {
            return self.on_receive(fabric, side, completion);
        }
        let (id, first) = (completion.id as usize, self.directions[side].completed);
        assert!(id >= first, "request {id} completes twice or out of order");
        assert_eq!(completion.frees as usize, id + 1 - first, "send queue entries leak");
        for passed in first..id {
            let unsignaled =
                !self.directions[side].jobs[passed].flags.contains(SendFlags::SIGNALED);
            assert!(unsignaled, "request {passed} has no completion");
            self.on_success(fabric, side, passed, counter);
        }
        match completion.failure {
            None => self.on_success(fabric, side, id, counter),
            Some(failure) => self.on_failure(fabric, side, id, failure.status()),
        }
        self.directions[side].completed = id + 1;
        self.directions[side].fault_count = fabric.faults_between(self.config.hosts);
    }

    fn on_success(&self, fabric: &mut Fabric, side: usize, id: usize, counter: &mut Counter) {
        let (direction, job) = (&self.directions[side], &self.directions[side].jobs[id]);
        assert!(!direction.failed && job.expected_error.is_none(), "request {id} must not succeed");
        if self.config.kind.is_reliable() {
            assert!(job.has_full_effect(&fabric.memory), "request {id} has not had its one effect");
            assert!(job.trailer().is_none() || direction.delivered > id, "{id} was not received");
        }
        let bytes = fabric.release(&job.local);
        job.check_result(&fabric.memory, &bytes, counter);
        fabric.count(match job.operation {
            Operation::Send(_) => "SENDs done",
            Operation::Write(..) => "WRITEs done",
            Operation::Read(_) => "READs done",
            Operation::Atomic(..) => "atomics done",
            _ => "atomic WRITEs and flushes done",
        });
    }

    fn on_failure(&mut self, fabric: &mut Fabric, side: usize, id: usize, status: Status) {
        let (direction, peer) = (&mut self.directions[side], 1 - side);
        let job = &direction.jobs[id];
        match status {
            Status::Flushed => {
                let may_be_flushed = job.expected_error.is_none() || !fabric.is_lossless();
                assert!(self.may_fail && may_be_flushed, "request {id} is flushed for no reason");
                fabric.count("requests flushed");
            }
            Status::RetryExceeded => {
                let faults = fabric.faults_between(self.config.hosts);
                let fault_count = faults - direction.fault_count;
                let retries = self.ends[side].inspect(fabric, |it| it.attributes().retry_cnt);
                let path_has_failed = if fabric.route(self.config.hosts).local {
                    // The only fault of shared memory is the loss of a channel.
                    faults > 0
                } else {
                    // Each try needs a fault to fail. The first two may precede the last completion.
                    fault_count + 1 >= retries.into()
                };
                let justified = path_has_failed
                    || (self.ends[peer].has_failed(fabric) && !fabric.is_lossless());
                assert!(
                    justified,
                    "request {id} gives up on a living peer after {fault_count} faults"
                );
                fabric.count("requests out of retries");
            }
            _ => {
                assert_eq!(
                    Some(status),
                    job.expected_error,
                    "request {id} fails for the wrong reason"
                );
                fabric.count("requests refused");
            }
        }
        assert!(self.ends[side].has_failed(fabric), "the QP goes on after a failure");
        fabric.release(&job.local);
        (direction.failed, self.may_fail) = (true, true);
    }

    fn on_receive(&mut self, fabric: &mut Fabric, side: usize, completion: Completion) {
        let (direction, kind) = (&mut self.directions[1 - side], self.config.kind);
        let (posted_for, list) = direction.receives.pop_front().expect("a receive completes twice");
        assert_eq!(completion.id as usize, posted_for, "receives complete out of order");
        let bytes = fabric.release(&list);
        if let Some(failure) = completion.failure {
            // The cause may still be in the other CQ. If none comes, the final check finds that.
            let may_overtake = failure.status() == Status::Flushed && self.ends[side].has_two_cqs;
            return assert!(
                self.may_fail || may_overtake,
                "a receive fails for no reason: {failure}"
            );
        }
        let id = match completion.trailer {
            Trailer::Immediate(id) if !kind.is_reliable() => id as usize,
            _ => posted_for,
        };
        let (job, skip) = (&direction.jobs[id], if kind == QpType::Ud { Grh::LEN } else { 0 });
        let reported = (Some(completion.trailer), completion.length as usize, None);
        assert_eq!(
            reported,
            (job.trailer(), skip + job.payload.len(), job.expected_error),
            "message {id}"
        );
        let written = job.target.map_or(Vec::new(), |target| fabric.memory.bytes(target));
        let (arrived, rest) = match job.target {
            Some(_) => (&written[..], &bytes[..]),
            None => bytes[skip..].split_at(job.payload.len()),
        };
        assert!(arrived == job.payload, "message {id} arrives with the wrong bytes");
        // On UC, a message that was lost may have left its start in the buffer.
        assert!(kind == QpType::Uc || is_zero(rest), "{id} stores too much");
        if kind.is_reliable() {
            let mut before = direction.jobs[direction.delivered..=id].iter();
            assert!(
                before.all(|it| it.has_full_effect(&fabric.memory)),
                "{id} overtakes a request"
            );
        }
        direction.delivered = id + 1;
        fabric.count(if kind.is_reliable() { "messages received" } else { "datagrams received" });
    }

    /// Checks that an end has finished everything, and holds nothing.
    pub fn check_final_state(&self, fabric: &Fabric, side: usize) {
        let (end, own, peers) =
            (&self.ends[side], &self.directions[side], &self.directions[1 - side]);
        let Program { left, unpolled, .. } = self.programs[side];
        assert_eq!((left, unpolled, own.completed), (0, 0, own.jobs.len()), "work is stuck");
        assert!(!end.inspect(fabric, |it| it.is_timed()), "a timer is left");
        assert!(self.may_fail || !end.has_failed(fabric), "a QP has failed for no reason");

        let mut refused = own.jobs.iter().skip_while(|job| job.expected_error.is_none());
        assert!(!refused.any(|job| job.has_any_effect(&fabric.memory)), "a refusal stores bytes");
        if self.config.kind.is_reliable() {
            let mut done = own.jobs.iter().take(if own.failed { 0 } else { own.completed });
            assert!(
                done.all(|job| job.has_full_effect(&fabric.memory)),
                "a request takes effect again"
            );
        }
        let is_lossless = if fabric.route(end.path).local {
            fabric.faults_between(end.path) == 0
        } else {
            fabric.is_lossless()
        };
        if end.has_failed(fabric) {
            assert_eq!(
                peers.receives.len(),
                end.shared_receives(fabric),
                "a receive is not flushed"
            );
        } else if !self.may_fail && (self.config.kind.is_reliable() || is_lossless) {
            assert_eq!(peers.receives.len(), 0, "a message is lost");
        }
    }
}
