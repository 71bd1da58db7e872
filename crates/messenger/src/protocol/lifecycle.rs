//! How a connection ends.
//!
//! An orderly close goes: post the fin, wait for its completion, hang up the setup channel, wait for
//! the peer's hangup, post the beacon. An error goes straight to the beacon. The fin is an empty SEND
//! that ends the stream; the beacon is a last SEND whose flush shows that the send queue has drained.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::StreamError;

/// How long an end that has finished keeps its queue pair, to acknowledge the peer's retransmissions.
const TIME_WAIT: Duration = Duration::from_millis(250);

/// How long after the peer's hangup its last packets may still arrive, since they take another path.
const HANGUP_GRACE: Duration = Duration::from_millis(2);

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
    TimeWait,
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
    /// The peer has the fin, and so all data before it.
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
    error: Option<StreamError>,
    /// When the beacon is posted at the latest, even if the close has not finished.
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
        let peer_in_time_wait = self.peer_fin && self.fin == Fin::Posted;
        self.end_by(now + if peer_in_time_wait { TIME_WAIT } else { HANGUP_GRACE });
    }

    /// Keeps the first error that names a cause.
    pub fn on_error(&mut self, error: StreamError) {
        if matches!(self.error, None | Some(StreamError::Stopped)) {
            self.error = Some(error);
        }
    }

    pub fn on_destroyed(&mut self) {
        self.phase = Phase::Dead;
    }

    /// The dispatcher's next step. The state advances as if the step were done.
    pub fn step(&mut self, now: Instant) -> Option<Step> {
        if self.phase >= Phase::Draining {
            return None;
        }
        let finished = self.fin == Fin::Delivered && (self.released || self.peer_fin);
        let is_late = self.deadline.is_some_and(|deadline| deadline <= now);
        if self.error.is_some() || is_late || (finished && self.peer_hung_up) {
            self.phase = Phase::Draining;
            Some(Step::PostBeacon)
        } else if finished && self.phase == Phase::Open {
            self.phase = Phase::TimeWait;
            self.end_by(now + TIME_WAIT);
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

    /// The error, once the queue pair is gone. Until then, data or a more specific cause may still come.
    fn failure(&self) -> Poll<Result<(), StreamError>> {
        if !self.is_dead() {
            return Poll::Pending;
        }
        Poll::Ready(Err(match &self.error {
            None | Some(StreamError::Stopped | StreamError::Unreachable(..))
                if self.peer_fin && self.peer_hung_up =>
            {
                StreamError::Closed
            }
            Some(StreamError::Stopped) if self.peer_hung_up => StreamError::Gone,
            Some(error) => error.clone(),
            None => StreamError::Gone,
        }))
    }

    /// What a reader that has read everything gets: the end of the stream, or an error.
    #[inline]
    pub fn reading(&self) -> Poll<Result<(), StreamError>> {
        if self.peer_fin { Poll::Ready(Ok(())) } else { self.failure() }
    }

    /// Whether data may be posted.
    #[inline]
    pub fn writing(&self) -> Poll<Result<(), StreamError>> {
        if self.fin != Fin::Unwanted {
            Poll::Ready(Err(StreamError::ShutDown))
        } else if self.phase == Phase::Open && !self.peer_hung_up {
            Poll::Ready(Ok(()))
        } else {
            self.failure()
        }
    }

    /// Whether the peer has all that was written. A peer that has closed first needs no fin.
    pub fn closing(&self) -> Poll<Result<(), StreamError>> {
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

    fn steps(lifecycle: &mut Lifecycle, now: Instant) -> Vec<Step> {
        std::iter::from_fn(|| lifecycle.step(now)).collect()
    }

    #[test]
    fn a_close_waits_for_its_fin_and_then_for_the_peer() {
        let (mut lifecycle, now) = (Lifecycle::default(), Instant::now());
        lifecycle.release();
        assert_eq!(steps(&mut lifecycle, now), [Step::PostFin]);
        assert_eq!((lifecycle.closing(), lifecycle.deadline()), (Poll::Pending, None));
        lifecycle.on_fin_delivered();
        assert_eq!(steps(&mut lifecycle, now), [Step::HangUp]);
        assert_eq!(lifecycle.closing(), Poll::Ready(Ok(())));
        assert_eq!(steps(&mut lifecycle, now + TIME_WAIT), [Step::PostBeacon]);
    }

    #[test]
    fn a_half_closed_stream_stays() {
        let (mut lifecycle, now) = (Lifecycle::default(), Instant::now());
        lifecycle.shut_down();
        assert_eq!(steps(&mut lifecycle, now), [Step::PostFin]);
        lifecycle.on_fin_delivered();
        assert_eq!(steps(&mut lifecycle, now + 1000 * TIME_WAIT), []);
        assert!(lifecycle.keeps_data());
        assert_eq!(lifecycle.writing(), Poll::Ready(Err(StreamError::ShutDown)));
    }

    #[test]
    fn a_hang_up_does_not_overtake_a_fin_or_a_cause() {
        let hung_up = || {
            let (mut lifecycle, now) = (Lifecycle::default(), Instant::now());
            lifecycle.on_peer_hung_up(now);
            assert_eq!(steps(&mut lifecycle, now), []);
            assert_eq!(steps(&mut lifecycle, now + HANGUP_GRACE), [Step::PostBeacon]);
            assert_eq!((lifecycle.reading(), lifecycle.writing()), (Poll::Pending, Poll::Pending));
            lifecycle
        };
        let mut lifecycles = [hung_up(), hung_up(), hung_up()];
        lifecycles[1].on_peer_fin();
        lifecycles[2].on_error(StreamError::Stopped);
        lifecycles[2].on_error(StreamError::LargerChunks(1));
        lifecycles.iter_mut().for_each(Lifecycle::on_destroyed);
        let seen = lifecycles.map(|lifecycle| lifecycle.reading());
        assert_eq!(
            seen,
            [Err(StreamError::Gone), Ok(()), Err(StreamError::LargerChunks(1))].map(Poll::Ready)
        );
    }

    #[test]
    fn a_close_after_the_peers_fails_only_if_data_was_lost() {
        let (mut lifecycle, now) = (Lifecycle::default(), Instant::now());
        lifecycle.on_peer_fin();
        lifecycle.on_peer_hung_up(now);
        lifecycle.on_destroyed();
        lifecycle.release();
        assert_eq!(lifecycle.closing(), Poll::Ready(Ok(())));
        lifecycle.on_data_lost();
        assert_eq!(lifecycle.closing(), Poll::Ready(Err(StreamError::Closed)));
    }
}
