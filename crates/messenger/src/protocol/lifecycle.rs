//! How a connection ends.
//!
//! In order, it goes: the fin, its completion, hanging up the channel that set the connection up,
//! the peer's hanging up, the beacon. A fault goes straight to the beacon.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::Fault;

/// How long an end that has finished stays to acknowledge what the other may have to send again.
const PARTING: Duration = Duration::from_millis(250);

/// How long after the peer has hung up its last packets may still come, since they take another way.
const SETTLING: Duration = Duration::from_millis(2);

/// What the dispatcher is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    PostFin,
    HangUp,
    /// Move the queue pair to the error state, and post the beacon.
    PostBeacon,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Open,
    /// This end has hung up.
    Parting,
    /// The beacon is posted.
    Draining,
    /// The queue pair is destroyed, so all that it received is known.
    Dead,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Fin {
    #[default]
    Unwanted,
    Wanted,
    Posted,
    /// The peer has it, and so has all before it.
    Delivered,
}

#[derive(Debug, Default)]
pub struct Lifecycle {
    phase: Phase,
    fin: Fin,
    /// The program will neither read nor write again.
    released: bool,
    peer_fin: bool,
    peer_hung_up: bool,
    /// A send with data has failed.
    lost: bool,
    fault: Option<Fault>,
    /// When the beacon is posted, whatever has not happened by then.
    deadline: Option<Instant>,
}

impl Lifecycle {
    pub fn shut_down(&mut self) {
        if self.fin == Fin::Unwanted {
            self.fin = Fin::Wanted;
        }
    }

    pub fn release(&mut self) {
        self.shut_down();
        self.released = true;
    }

    pub fn end_by(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    pub fn on_fin_delivered(&mut self) {
        self.fin = Fin::Delivered;
    }

    pub fn on_peer_fin(&mut self) {
        self.peer_fin = true;
    }

    pub fn on_data_lost(&mut self) {
        self.lost = true;
    }

    pub fn on_peer_hung_up(&mut self, now: Instant) {
        self.peer_hung_up = true;
        let peer_is_parting = self.peer_fin && self.fin == Fin::Posted;
        self.end_by(now + if peer_is_parting { PARTING } else { SETTLING });
    }

    /// Keeps the first fault that names a cause.
    pub fn on_fault(&mut self, fault: Fault) {
        if matches!(self.fault, None | Some(Fault::Stopped)) {
            self.fault = Some(fault);
        }
    }

    pub fn on_destroyed(&mut self) {
        self.phase = Phase::Dead;
    }

    /// The next thing to do, which it takes as done.
    pub fn step(&mut self, now: Instant) -> Option<Step> {
        if self.phase >= Phase::Draining {
            return None;
        }
        let finished = self.fin == Fin::Delivered && (self.released || self.peer_fin);
        let is_late = self.deadline.is_some_and(|deadline| deadline <= now);
        if self.fault.is_some() || is_late || (finished && self.peer_hung_up) {
            self.phase = Phase::Draining;
            Some(Step::PostBeacon)
        } else if finished && self.phase == Phase::Open {
            self.phase = Phase::Parting;
            self.end_by(now + PARTING);
            Some(Step::HangUp)
        } else if self.fin == Fin::Wanted {
            self.fin = Fin::Posted;
            Some(Step::PostFin)
        } else {
            None
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| self.phase < Phase::Draining)
    }

    /// Whether data that arrives is for the program.
    #[inline]
    pub fn keeps_data(&self) -> bool {
        !self.released && !self.peer_fin
    }

    #[inline]
    pub fn is_dead(&self) -> bool {
        self.phase == Phase::Dead
    }

    /// The error, once the queue pair is gone. Until then, data or a truer cause may still come.
    fn failure(&self) -> Poll<Result<(), Fault>> {
        if !self.is_dead() {
            return Poll::Pending;
        }
        Poll::Ready(Err(match &self.fault {
            None | Some(Fault::Stopped | Fault::Unreachable(..))
                if self.peer_fin && self.peer_hung_up =>
            {
                Fault::Closed
            }
            Some(Fault::Stopped) if self.peer_hung_up => Fault::Gone,
            Some(fault) => fault.clone(),
            None => Fault::Gone,
        }))
    }

    /// What a reader that has read everything gets: the end of the stream, or an error.
    #[inline]
    pub fn reading(&self) -> Poll<Result<(), Fault>> {
        if self.peer_fin { Poll::Ready(Ok(())) } else { self.failure() }
    }

    /// Whether data may be posted.
    #[inline]
    pub fn writing(&self) -> Poll<Result<(), Fault>> {
        if self.fin != Fin::Unwanted {
            Poll::Ready(Err(Fault::ShutDown))
        } else if self.phase == Phase::Open && !self.peer_hung_up {
            Poll::Ready(Ok(()))
        } else {
            self.failure()
        }
    }

    /// Whether the peer has all that was written. One that has closed first needs no fin.
    pub fn closing(&self) -> Poll<Result<(), Fault>> {
        if self.fin == Fin::Delivered || (self.is_dead() && self.peer_fin && !self.lost) {
            Poll::Ready(Ok(()))
        } else {
            self.failure()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(life: &mut Lifecycle, now: Instant) -> Vec<Step> {
        std::iter::from_fn(|| life.step(now)).collect()
    }

    #[test]
    fn a_close_waits_for_its_fin_and_then_for_the_peer() {
        let (mut life, now) = (Lifecycle::default(), Instant::now());
        life.release();
        assert_eq!(steps(&mut life, now), [Step::PostFin]);
        assert_eq!((life.closing(), life.deadline()), (Poll::Pending, None));
        life.on_fin_delivered();
        assert_eq!(steps(&mut life, now), [Step::HangUp]);
        assert_eq!(life.closing(), Poll::Ready(Ok(())));
        assert_eq!(steps(&mut life, now + PARTING), [Step::PostBeacon]);
    }

    #[test]
    fn a_half_closed_stream_stays() {
        let (mut life, now) = (Lifecycle::default(), Instant::now());
        life.shut_down();
        assert_eq!(steps(&mut life, now), [Step::PostFin]);
        life.on_fin_delivered();
        assert_eq!(steps(&mut life, now + 1000 * PARTING), []);
        assert!(life.keeps_data());
        assert_eq!(life.writing(), Poll::Ready(Err(Fault::ShutDown)));
    }

    #[test]
    fn a_hang_up_does_not_overtake_a_fin_or_a_cause() {
        let hung_up = || {
            let (mut life, now) = (Lifecycle::default(), Instant::now());
            life.on_peer_hung_up(now);
            assert_eq!(steps(&mut life, now), []);
            assert_eq!(steps(&mut life, now + SETTLING), [Step::PostBeacon]);
            assert_eq!((life.reading(), life.writing()), (Poll::Pending, Poll::Pending));
            life
        };
        let mut lives = [hung_up(), hung_up(), hung_up()];
        lives[1].on_peer_fin();
        lives[2].on_fault(Fault::Stopped);
        lives[2].on_fault(Fault::LargerChunks(1));
        lives.iter_mut().for_each(Lifecycle::on_destroyed);
        let seen = lives.map(|life| life.reading());
        assert_eq!(seen, [Err(Fault::Gone), Ok(()), Err(Fault::LargerChunks(1))].map(Poll::Ready));
    }

    #[test]
    fn a_close_after_the_peers_fails_only_if_data_was_lost() {
        let (mut life, now) = (Lifecycle::default(), Instant::now());
        life.on_peer_fin();
        life.on_peer_hung_up(now);
        life.on_destroyed();
        life.release();
        assert_eq!(life.closing(), Poll::Ready(Ok(())));
        life.on_data_lost();
        assert_eq!(life.closing(), Poll::Ready(Err(Fault::Closed)));
    }
}
