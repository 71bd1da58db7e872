//! Sending a message: straight into a socket of this host, or to the service.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyverbs_device::Device;
use anyverbs_sys::fork::PrivateFd;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use zerocopy::IntoBytes;

use super::handle::{canonical, is_unicast};
use super::service_connection::Route;
use super::{Handle, blocks, count_message};
use crate::protocol::MAX_MESSAGE;
use crate::protocol::header::Extensions;
use crate::protocol::message::{Cookie, Operation, Vector};
use crate::shared::queue::{OUTBOX, RingSlice};
use crate::shared::records::{Datagram, Outgoing};
use crate::shared::{ControlBlock, Word};
use crate::{Error, Result};

/// The arguments of a send, except the payload's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendArgs<'a> {
    /// The destination, or `None` for the default destination.
    pub to: Option<SocketAddr>,
    /// The payload's length.
    pub length: usize,
    /// A cookie for the peer.
    pub cookie: Option<Cookie>,
    /// The message's RDMA transfer and its atomic.
    pub operations: [Option<Operation>; 2],
    /// The operations' local ranges, in the same order, as [`Handle::with_loans`] gives them.
    pub vectors: &'a [Vector],
    /// The `MSG_ZEROCOPY` cookie to report when the message has ended.
    pub zerocopy: Option<u32>,
    /// `MSG_DONTWAIT`.
    pub dont_wait: bool,
}

/// Why a message cannot be queued now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stall {
    Congested,
    NoRoom,
    /// A stopped process holds the queue's lock. Releasing a lock wakes nobody, so the sender must not sleep.
    Locked,
}

impl Route {
    fn is_congested(&self, port: u16) -> bool {
        match self {
            Self::Socket(block) => block.is_congested(),
            Self::Peer(map) => map.is_congested(port),
            Self::Unbound => false,
        }
    }
}

impl Handle {
    /// Checks a message's size and addresses, and returns its source and its destination.
    pub fn check_send(&self, to: Option<SocketAddr>, length: usize) -> Result<[SocketAddr; 2]> {
        let to = to.map(canonical).or(self.block()?.address(Word::Peer));
        if to.is_some_and(|to| !is_unicast(to.ip())) {
            return Err(Error::new(
                Errno::INVAL,
                "RDS sends to one host, and not to a wildcard or a group",
            ));
        }
        let from = self.bound()?;
        let to = to.ok_or(Error::new(Errno::NOTCONN, "the message has no destination"))?;
        if from.is_ipv4() != to.is_ipv4() {
            return Err(Error::new(
                Errno::OPNOTSUPP,
                "the socket and the destination differ in IP version",
            ));
        }
        if length > MAX_MESSAGE || length as u64 > self.block()?.get(Word::SendLimit) {
            return Err(Error::new(
                Errno::MSGSIZE,
                "the message is longer than 1 MiB or than the socket's send limit",
            ));
        }
        Ok([from, to])
    }

    /// Sends a message, whose payload `fill` writes. Whether the call blocks depends on the
    /// descriptor's flags.
    pub fn send(
        &self,
        fd: BorrowedFd<'_>,
        message: &SendArgs<'_>,
        mut fill: impl FnMut(&RingSlice<'_>) -> Result<()>,
    ) -> Result<()> {
        let ([from, to], block) = (self.check_send(message.to, message.length)?, self.block()?);
        if message.operations.iter().any(Option::is_some) {
            self.check_rdma()?;
        }
        if !block.is(Word::HasSent) {
            block.set(Word::HasSent, true);
        }
        // Without `RDS_CONG_MONITOR`, only readability signals the end of congestion. A new send
        // consumes that signal.
        if !block.is(Word::MonitorCongestion) && block.take(Word::ClearedGroups) != 0 {
            block.update_readiness(self.service.locker, Some(fd));
        }
        let (mut prepared, mut deadline, mut waits) = (None, None, None);
        let mut kept: Option<PrivateFd> = None;
        loop {
            // As in Linux, a send that waits goes on when another thread closes the descriptor.
            if prepared.is_some() && kept.is_none() {
                kept = PrivateFd::copy_of(fd).ok();
            }
            let fd = kept.as_ref().map_or(fd, AsFd::as_fd);
            if block.is(Word::Closed) {
                return Err(Error::GONE);
            }
            let route = self.service.route(block.id, to)?;
            let Some(stall) = self.try_send(fd, [from, to], &route, message, &mut fill)? else {
                let moved = message.operations.iter().flatten().map(|it| it.length as usize);
                count_message(message.length + moved.sum::<usize>());
                return Ok(());
            };
            let waits = *waits.get_or_insert_with(|| !message.dont_wait && blocks(fd));
            let congested = || route.is_congested(to.port());
            if stall == Stall::Congested {
                if waits
                    && matches!(route, Route::Socket(_))
                    && prepared.is_none()
                    && let Some(mut spinner) = self.congestion_spinner.try_lock()
                    && spinner.spin(|| (!congested()).then_some(())).is_some()
                {
                    continue;
                }
                if !waits {
                    block.record_congestion(to.port());
                }
                if let Route::Socket(dest) = &route {
                    dest.set(Word::SenderWaiting, true);
                }
                // The congestion may have ended before we registered for the wake-up.
                if !congested() {
                    continue;
                }
            }
            if prepared.is_none() {
                block.count(match stall {
                    Stall::Congested if waits => Word::CongestionWaits,
                    Stall::Congested => Word::CongestionErrors,
                    Stall::NoRoom | Stall::Locked => Word::QueueFull,
                });
            }
            match stall {
                _ if waits => {}
                Stall::Congested => {
                    return Err(Error::new(Errno::NOBUFS, "the destination's port is congested"));
                }
                Stall::NoRoom | Stall::Locked => {
                    block.update_readiness(self.service.locker, Some(fd));
                    return Err(Error::new(Errno::AGAIN, "the socket's send limit is reached"));
                }
            }
            // As in Linux, the wait for a congested port has no time limit.
            let mut timeout = None;
            if stall != Stall::Congested {
                let limit = || {
                    sockopt::socket_timeout(fd, Timeout::Send).ok()?.map(|it| Instant::now() + it)
                };
                timeout = deadline
                    .get_or_insert_with(limit)
                    .map(|it| it.saturating_duration_since(Instant::now()));
                if timeout.is_some_and(|left| left.is_zero()) {
                    return Err(Error::new(
                        Errno::TIMEDOUT,
                        "the socket's send limit is still reached",
                    ));
                }
            }
            if let Some(prepared) = prepared.filter(|_| stall != Stall::Locked) {
                let slept = block.area().sleep(prepared, timeout);
                slept.map_err(|errno| Error::new(errno, "a signal came"))?;
            }
            prepared = Some(block.area().prepare_to_sleep());
        }
    }

    fn try_send(
        &self,
        fd: BorrowedFd<'_>,
        [from, to]: [SocketAddr; 2],
        route: &Route,
        message: &SendArgs<'_>,
        fill: &mut impl FnMut(&RingSlice<'_>) -> Result<()>,
    ) -> Result<Option<Stall>> {
        let (block, locker) = (self.block()?, self.service.locker);
        let &SendArgs { length, cookie, operations, vectors, zerocopy, .. } = message;
        if matches!(route, Route::Peer(_)) && !block.is(Word::OnNetwork) {
            return Err(Error::off_network(from.ip(), to.ip()));
        }
        if route.is_congested(to.port()) {
            return Ok(Some(Stall::Congested));
        }
        if !block.has_room() {
            return Ok(Some(Stall::NoRoom));
        }
        let (capture, faults) = (self.service.capture.as_ref(), self.service.faults.as_ref());
        let delay = faults.and_then(|it| it.delay(message, block.transport()));
        // The datagram is recorded before it is queued, so that its answer cannot come first in the file.
        let mut fill = |body: &RingSlice<'_>| {
            fill(body)?;
            if let Some(capture) = capture {
                let used_key = operations[0].map(|it| it.cookie.key());
                let extensions = Extensions { used_key, cookie, ..Extensions::default() };
                capture.record([from, to], extensions, body, length);
            }
            Ok::<_, Error>(())
        };
        let plain = operations == [None; 2] && zerocopy.is_none();
        let plain = plain && delay.is_none() && !block.is(Word::MayBeCut);
        // A direct datagram must not overtake messages that went through the service.
        let direct = plain && OUTBOX.is_empty(block) && !block.is(Word::HeldLocal);
        if let (Route::Socket(dest), true) = (route, direct) {
            let times = dest.is(Word::Traces).then(|| [Device::clock(); 2]);
            let is_captured = capture.is_some_and(|it| it.id == dest.get(Word::Capture));
            let timestamp = dest.timestamp();
            let datagram = Datagram { from, cookie, sequence: 0, times, timestamp, is_captured };
            if dest.deliver(locker, &datagram, length, fill)?.is_err() {
                return Ok(Some(Stall::Locked));
            }
            block.count(Word::SentDirectly);
            block.add(Word::SentDirectlyBytes, length as u64);
            if dest.is(Word::Closed) {
                block.count(Word::SentToClosed);
            }
            self.should_spin.store(true, Relaxed);
            self.notify_delivery(dest);
            return Ok(None);
        }
        let head = Outgoing { to, cookie, operations, zerocopy, process: locker.process, delay };
        let pushed =
            OUTBOX.push(block, locker, &head, length + size_of_val(vectors), length, |body| {
                body.write(length, vectors.as_bytes());
                fill(body)
            })?;
        if pushed.is_err() {
            return Ok(Some(Stall::Locked));
        }
        if !block.has_room() {
            block.update_readiness(locker, Some(fd));
        }
        self.service.kick(block);
        Ok(None)
    }

    /// Wakes the receiver of a datagram that has gone directly into `dest`, and tells the service of
    /// congestion.
    fn notify_delivery(&self, dest: &ControlBlock) {
        if dest.take(Word::ReceiverSpinning) == 0 {
            dest.update_readiness(self.service.locker, None);
        }
        if dest.is(Word::OnNetwork) && dest.is_congested() {
            self.service.kick(dest);
        }
    }
}
