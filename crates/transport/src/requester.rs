//! The requester: turns send queue entries into frames.

use anyverbs_wire::{Body, Header, Mtu, Position, Psn, Reth, Service, Trailer, cold_path};

use crate::congestion::CongestionWindow;
use crate::one_sided::Offered;
use crate::send_queue::{Wqe, WqeData};
use crate::timer::{Timer, Wait};
use crate::{
    Blocked, Denial, Failure, Flight, Frame, Host, Link, Operation, PathLimits, Qp, QpType, Remote,
    Request, SendError, SendFlags, State,
};

/// Nothing paces a READ's response, so on a lossy link a long READ is requested in chunks: a quarter of the
/// path's window, within these bounds. Each chunk's first and last packets are longer than the others, and so
/// cost as much as a run of them. The size never varies on a path, so that a retry falls within one earlier
/// request. After a probe it may not: the responder then ignores it, and the next timeout asks for less.
const MIN_READ_CHUNK: u32 = 1 << 16;
const MAX_READ_CHUNK: u32 = 1 << 18;
/// A receiver's buffer is charged about this much for a packet, however small it is.
const MIN_CHARGE: u32 = 1024;
/// The bytes that an XRC requester has in flight on a link with back-pressure. The responder buffers
/// the requests that it relays to other processes, and the link alone would not bound those.
const XRC_WINDOW: u32 = 1 << 20;
/// Half the number space would make new packets look like duplicates.
const MAX_IN_FLIGHT: u32 = Psn::HALF / 2;

/// The sending side's progress through the send queue. `unacked <= next <= limit`.
#[derive(Debug, Default)]
pub(crate) struct Requester {
    /// The oldest PSN that has not been acknowledged.
    pub unacked: Psn,
    /// The PSN to send next. It moves back for a retry.
    pub next: Psn,
    /// The first PSN that has never been sent.
    pub limit: Psn,
    /// The WQE that `next` lies in.
    pub cursor: usize,
    /// How many WQEs have their PSNs.
    pub started: usize,
    /// Requests between `unacked` and `next` that hold one of the responder's READ resources.
    pub reads: u8,
    /// A request that needs a response of its own has been sent since all was last acknowledged.
    pub may_await_response: bool,
    /// Packets sent since the last that asked for an ACK.
    since_ack_request: u32,
    /// Retries and RNR retries spent since the last progress.
    pub retries: u8,
    pub rnr_retries: u8,
    /// A retry is under way, so more signs of the same loss are to be ignored.
    pub recovering: bool,
    /// The peer has acknowledged at least one packet.
    pub ever_acked: bool,
    /// The peer's last response was an RNR NAK.
    pub rnr_nak_last: bool,
    pub resends: u32,
    pub rnr_naks: u32,
    pub timer: Timer,
    pub cwnd: CongestionWindow,
    /// The end of the flight during which a CNP last shrank the window.
    pub notified_until: Option<Psn>,
    /// So many more requests for mapped memory go as packets without waiting for those before them.
    pub without_waiting: u8,
}

impl Requester {
    pub fn starting_at(psn: Psn) -> Self {
        Self { unacked: psn, next: psn, limit: psn, ..Self::default() }
    }

    /// Records that the next `packets` PSNs have been sent.
    #[inline(always)]
    fn on_sent(&mut self, packets: u32, shape: Shape) {
        self.next += packets;
        // No PSN has been sent beyond those of the WQEs that have started.
        if shape.is_new {
            self.limit = self.next;
        } else {
            self.extend_limit(self.next);
        }
        if !shape.qp_type.is_reliable() {
            self.unacked = self.next;
        } else if self.timer.wait == Wait::Idle {
            self.timer.start_from_idle();
        }
    }

    /// Records that all before `end` has been sent.
    #[inline(always)]
    fn extend_limit(&mut self, end: Psn) {
        if self.limit.precedes(end) {
            self.limit = end;
        }
    }
}

/// What is known of a WQE before its step. Where these are constants, the choices by them fall away.
#[derive(Clone, Copy)]
struct Shape {
    qp_type: QpType,
    mtu: Mtu,
    /// The WQE has not started yet.
    is_new: bool,
    /// The WQE is being [posted](Qp::post_and_send), and is one packet.
    is_posting: bool,
}

/// What a step has done with the WQE at the cursor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// A frame has left, and awaits its ACK or response.
    InFlight,
    /// The cursor has moved, and the next step may follow.
    Moved,
    Stopped,
}

/// What has become of a request that was [posted to be sent at once](Qp::post_and_send).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It is not of that kind, and nothing has changed.
    No,
    /// It is on its way, and the QP's timer runs.
    InFlight,
    /// It has completed, or waits for a [`transmit`](Qp::transmit).
    Queued,
}

/// Why the WQE at the cursor has not advanced.
#[derive(Clone, Copy)]
enum Stop {
    /// It waits for an ACK, a response or a change of state.
    Waiting,
    Blocked,
    OutOfCredit,
    /// It has failed, after so many of its frame's packets had left.
    Failed(Failure, u32),
}

/// Checks a new WQE, and carries it out if it is local. Returns whether it has.
#[inline(always)]
fn start(
    Shape { qp_type, mtu, is_posting, .. }: Shape,
    (wqe, storage): (&Wqe, &WqeData),
    host: &mut impl Host,
) -> Result<bool, Failure> {
    if let Some(failure) = wqe.failure {
        return Err(failure);
    }
    let (operation, is_long) = (wqe.operation, !is_posting && wqe.length > mtu.bytes());
    if qp_type == QpType::Ud && is_long {
        return Err(Failure::TooLong);
    }
    // A message of one packet is checked as it is copied. A longer one must pass before any packet leaves.
    if operation.fetches() || is_long {
        // A copy is passed to what is not inlined, so that a post can keep the WQE in registers.
        storage
            .buffer(&{ *wqe })
            .check(host, 0..wqe.length as usize, operation.local_access())
            .map_err(Failure::LocalMemory)?;
    }
    match operation {
        Operation::Bind(ref bind) => {
            host.bind(storage.pd(), bind).map(|()| true).map_err(Failure::Window)
        }
        Operation::Invalidate(key) => {
            host.invalidate(storage.pd(), key).map(|()| true).map_err(Failure::Window)
        }
        _ => Ok(false),
    }
}

impl Qp {
    #[inline(always)]
    pub(crate) fn send_requests(
        &mut self,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<(), Blocked> {
        while let Some(&wqe) = self.sends.entries.get(self.requester.cursor)
            && !matches!(self.requester.timer.wait, Wait::Rnr(_))
        {
            let (qp_type, mtu) = (self.qp_type, self.attributes.mtu);
            let is_new = self.requester.cursor == self.requester.started;
            if self.step(Shape { qp_type, mtu, is_new, is_posting: false }, &wqe, host, link)?
                == Step::Stopped
            {
                break;
            }
        }
        Ok(())
    }

    /// [`post_send`](Self::post_send) and the request's step at once, for one packet of an RC QP that has nothing
    /// waiting before it. The step is then compiled for the caller's kind of request, and reads nothing back from
    /// the queue.
    #[inline(always)]
    pub fn post_and_send(
        &mut self,
        request: &Request<'_>,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Posted {
        let (qp_type, mtu) = (QpType::Rc, self.attributes.mtu);
        // During an RNR delay, the request that has met the NAK is unsent.
        let is_next =
            (self.qp_type, self.state) == (qp_type, State::Rts) && !self.has_unsent_request();
        match self.sends.check(qp_type, request) {
            Ok(length) if is_next && length <= mtu.bytes().into() && self.sends.room() > 0 => {
                let wqe = self.sends.push(request, length, self.forced_flags, self.requester.next);
                let shape = Shape { qp_type, mtu, is_new: true, is_posting: true };
                match self.step(shape, &wqe, host, link) {
                    Ok(Step::InFlight) => Posted::InFlight,
                    _ => Posted::Queued,
                }
            }
            _ => Posted::No,
        }
    }

    /// Sends the next frame of the WQE at the cursor, of which `wqe` is a copy.
    #[inline(always)]
    fn step(
        &mut self,
        shape: Shape,
        wqe: &Wqe,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<Step, Blocked> {
        match self.assign_psns(shape, wqe, host, link) {
            Ok((first, packets @ 1..)) => {
                let wqe = &wqe.with_psns(first, packets);
                if let Err(stop) = self.send_frame(shape, wqe, host, link) {
                    cold_path();
                    // A post leaves whatever is in the way to `transmit`, which tries again.
                    return if shape.is_posting {
                        Ok(Step::Stopped)
                    } else {
                        self.on_stop(stop, &mut *host.reborrow())
                    };
                }
                if shape.qp_type.is_reliable() {
                    return Ok(Step::InFlight);
                }
            }
            // A local operation or a direct request is done, also when a retry passes over it.
            Ok(_) => self.requester.cursor += 1,
            Err(Stop::Waiting) if shape.is_posting => return Ok(Step::Stopped),
            Err(stop) => return self.on_stop(stop, &mut *host.reborrow()),
        }
        // With nothing in flight, no ACK will come to retire the completed WQEs.
        if self.requester.unacked == self.requester.next {
            self.retire_unacked(&mut *host.reborrow());
        }
        Ok(Step::Moved)
    }

    #[inline(never)]
    fn retire_unacked(&mut self, host: &mut impl Host) {
        self.retire(host);
    }

    /// The WQE at the cursor cannot go on.
    #[cold]
    fn on_stop(&mut self, stop: Stop, host: &mut impl Host) -> Result<Step, Blocked> {
        match stop {
            Stop::Blocked => return Err(Blocked::Room),
            Stop::Failed(failure, sent) => {
                // The ACK for earlier requests may name the packets that did leave.
                self.requester.extend_limit(self.requester.next + sent);
                self.sends.entries[self.requester.cursor].failure = Some(failure);
            }
            _ => {}
        }
        if self.requester.unacked == self.requester.next {
            self.retire(host);
        }
        let Requester { since_ack_request, unacked, next, timer, .. } = &mut self.requester;
        match stop {
            Stop::OutOfCredit => {
                // With nothing in flight the wait is for our own turn, and says nothing of the peer.
                if unacked == next {
                    timer.start(Wait::Idle);
                }
                Err(Blocked::Credit)
            }
            // The failed WQE was to request the ACK for earlier ones, so those are resent with the bit set.
            Stop::Failed(..) if std::mem::take(since_ack_request) > 0 && unacked != next => {
                self.rewind(Wait::Ack);
                Ok(Step::Moved)
            }
            _ => Ok(Step::Stopped),
        }
    }

    /// Starts the WQE at the cursor if it is new. Returns its first PSN, and how many it has.
    #[inline(always)]
    fn assign_psns(
        &mut self,
        shape: Shape,
        wqe: &Wqe,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<(Psn, u32), Stop> {
        if !shape.is_new {
            return if wqe.failure.is_some() {
                Err(Stop::Waiting)
            } else {
                Ok((wqe.first, wqe.packets))
            };
        }
        if !shape.is_posting && self.state != State::Rts {
            return Err(Stop::Waiting);
        }
        let (mut is_done, is_oldest) = (false, self.requester.cursor == 0);
        if shape.qp_type == QpType::Rc
            && (wqe.operation.fetches() || matches!(wqe.operation, Operation::Write(_, None)))
            && link.has_direct_access(&self.attributes.route, self.attributes.dest, is_oldest)
            && self.requester.ever_acked
        {
            match self.offer(host, link) {
                Offered::Declined => {}
                Offered::Waiting => return Err(Stop::Waiting),
                Offered::Done(Err(failure)) => return Err(Stop::Failed(failure, 0)),
                Offered::Done(Ok(())) => is_done = true,
            }
        }
        if wqe.flags.contains(SendFlags::FENCE) {
            cold_path();
            if self.requester.reads > 0 {
                return Err(Stop::Waiting);
            }
        }
        let is_done = is_done
            || start(shape, (wqe, self.sends.data()), host)
                .map_err(|failure| Stop::Failed(failure, 0))?;
        let mut psns = (wqe.first, wqe.packets);
        if is_done || !shape.is_posting {
            psns = (self.requester.next, if is_done { 0 } else { shape.mtu.packets(wqe.length) });
            let queued = &mut self.sends.entries[self.requester.cursor];
            (queued.first, queued.packets) = psns;
        }
        self.requester.started += 1;
        Ok(psns)
    }

    #[inline(always)]
    fn packet_charge(&self) -> u32 {
        self.attributes.mtu.bytes().max(MIN_CHARGE)
    }

    /// Whether the next frame needs credit. A resend has had its credit, except after an RNR NAK. Without a
    /// timeout, a QP would never give credit back after a loss.
    fn needs_credit(&self) -> bool {
        let Requester { next, limit, rnr_nak_last, ref timer, .. } = self.requester;
        (next == limit || rnr_nak_last) && timer.timeouts == 0 && self.attributes.timeout != 0
    }

    /// What the requester has in flight.
    pub fn flight(&self) -> Flight {
        let Requester { next, unacked, limit, recovering, rnr_nak_last, ref timer, .. } =
            self.requester;
        // An early timeout may only show a slow path, on which the packets are still queued.
        let end = if timer.presumes_path_empty(&self.attributes) {
            unacked
        } else if rnr_nak_last {
            next
        } else {
            limit
        };
        let oldest = self.sends.entries.front();
        Flight {
            bytes: end.since(unacked).saturating_mul(self.packet_charge()),
            is_read: oldest.is_some_and(|wqe| matches!(wqe.operation, Operation::Read(_))),
            unacked,
            has_lost: recovering && !rnr_nak_last,
        }
    }

    /// How many PSNs may be unacknowledged.
    #[inline(always)]
    fn window(&self, qp_type: QpType, path: PathLimits) -> u32 {
        match path.window.or((qp_type == QpType::XrcSend).then_some(XRC_WINDOW)) {
            Some(bytes) if qp_type.is_reliable() => {
                (bytes / self.packet_charge()).clamp(1, self.requester.cwnd.size())
            }
            _ => MAX_IN_FLIGHT,
        }
    }

    /// How many PSNs the next frame may take now, of a WQE that has `sent` packets and has some left.
    #[inline(always)]
    fn allowance(&self, shape: Shape, wqe: &Wqe, sent: u32, path: PathLimits) -> Option<u32> {
        let (requester, mtu, left) = (&self.requester, shape.mtu, wqe.packets - sent);
        let in_flight = requester.next.since(requester.unacked);
        let window = self.window(shape.qp_type, path);
        let room = window.saturating_sub(in_flight);
        if wqe.operation.awaits_response() {
            let quarter = path.window.map_or(0, |it| it / 4).min(MAX_READ_CHUNK);
            let chunk = (quarter / self.packet_charge()).max(mtu.packets(MIN_READ_CHUNK));
            let wanted = match (path.window, sent % chunk) {
                (None, _) => left,
                // A probe must not double the load on a path that is merely slow.
                (_, 0) if path.drops_under_load && requester.timer.timeouts > 0 => 1,
                (_, 0) => left.min(chunk),
                // The rest of the chunk is asked for again, as far as the window allows.
                (_, answered) => left.min(chunk - answered).min(window),
            };
            let resource = requester.reads < self.attributes.max_rd_atomic.max(1);
            return (resource && (wanted <= room || in_flight == 0)).then_some(wanted);
        }
        if left == 1 {
            return (room > 0).then_some(1);
        }
        if let Some(window) = path.window.filter(|_| !shape.qp_type.is_reliable()) {
            // The link paces whole frames, and one of many small packets could overflow a socket by itself.
            return Some(
                left.min(mtu.packets(path.frame)).min((window / self.packet_charge()).max(1)),
            );
        }
        // After loss, several frames are kept in flight, so that a later one makes good a lost ACK.
        let wanted = left.min(mtu.packets(path.frame)).min(requester.cwnd.size().div_ceil(4));
        // A short frame costs as much as a full one, so wait for room if the window can give it.
        (room > 0 && (wanted <= room || window < 2 * wanted)).then_some(wanted.min(room))
    }

    /// Whether the WQE at the cursor needs no AckReq bit, because the next WQE's ACK will cover it.
    #[inline(always)]
    fn next_wqe_requests_ack(&self, wqe: &Wqe) -> bool {
        let is_awaited = wqe.flags.contains(SendFlags::SIGNALED) || wqe.operation.awaits_response();
        let follows = |next: &Wqe| {
            matches!(next.operation, Operation::Send(_) | Operation::Write(..))
                && !next.flags.contains(SendFlags::FENCE)
                && next.failure.is_none()
        };
        !is_awaited
            && self.state == State::Rts
            && self.sends.entries.get(self.requester.cursor + 1).is_some_and(follows)
    }

    /// Sends the next frame of the WQE at the cursor, which has its PSNs.
    #[inline(always)]
    fn send_frame(
        &mut self,
        shape @ Shape { qp_type, mtu, is_posting, .. }: Shape,
        wqe @ &Wqe { operation, .. }: &Wqe,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<(), Stop> {
        let (attributes, storage) = (&self.attributes, self.sends.data());
        let (service, route, dest) = match qp_type {
            QpType::Rc => (Service::Rc, &attributes.route, attributes.dest),
            QpType::Uc => (Service::Uc, &attributes.route, attributes.dest),
            QpType::Ud => {
                let to = storage.ud_dest(wqe);
                let qkey = if to.qkey >> 31 != 0 { attributes.qkey } else { to.qkey };
                (Service::Ud { qkey, source: self.number }, &to.route, to.qp)
            }
            _ => (Service::Xrc { srq: wqe.srq }, &attributes.route, attributes.dest),
        };
        let sent = if is_posting { 0 } else { self.requester.next.since(wqe.first) };
        let path = link.path(route);
        let packets = self.allowance(shape, wqe, sent, path).ok_or(Stop::Waiting)?;
        if path.credit.is_some_and(|it| self.needs_credit() && self.flight().bytes >= it) {
            return Err(Stop::OutOfCredit);
        }
        let position = Position { first: sent == 0, last: sent + packets == wqe.packets };
        let offset = sent * mtu.bytes();
        let span = if position.last { wqe.length - offset } else { packets * mtu.bytes() };
        let (body, consumes_receive) = body(&operation, wqe.length, position, offset, span);
        // Within a message, an ACK is asked for often enough to keep the window open. With credit,
        // any frame may be the last of the QP's turn.
        let asks = path.window.is_none()
            || path.credit.is_some()
            || (position.last && !self.next_wqe_requests_ack(wqe))
            || self.requester.since_ack_request + packets >= self.window(qp_type, path) / 4
            || self.requester.recovering;
        let header = Header {
            solicited: consumes_receive && wqe.flags.contains(SendFlags::SOLICITED),
            ack_request: asks && qp_type.is_reliable(),
            ..Header::new(service, body, dest, wqe.first + sent)
        };
        let length = if operation.fetches() { 0 } else { span as usize };
        let frame = Frame { header, route, length, mtu };
        let outcome = if is_posting {
            let (source, host) = (storage.source(wqe), host.reborrow());
            link.send(
                frame,
                // The cause of a failure does not matter, since `transmit` tries again and finds it.
                #[inline(always)]
                move |at, into: &mut [u8]| {
                    source.try_copy(&*host, at, into).then_some(()).ok_or(Denial::Key)
                },
            )
        } else {
            link.send(
                frame,
                #[inline(always)]
                move |at, into: &mut [u8]| storage.gather(wqe, host, offset as usize + at, into),
            )
        };
        match outcome {
            Ok(()) => {}
            Err(SendError::Blocked) => return Err(Stop::Blocked),
            Err(SendError::Denied(denial, sent)) => {
                return Err(Stop::Failed(Failure::LocalMemory(denial), sent));
            }
        }
        let requester = &mut self.requester;
        requester.reads += u8::from(operation.awaits_response());
        requester.may_await_response |= operation.awaits_response();
        requester.cursor += usize::from(position.last);
        requester.timer.fails_by_time = path.drops_under_load;
        requester.since_ack_request = if asks { 0 } else { requester.since_ack_request + packets };
        requester.on_sent(packets, shape);
        Ok(())
    }
}

#[inline(always)]
pub(crate) fn reth(remote: Remote, offset: u32, length: u32) -> Reth {
    Reth { address: remote.address.wrapping_add(offset.into()), key: remote.key, length }
}

/// The body of the frame for `span` bytes from `offset` on, and whether it completes a receive.
#[inline(always)]
fn body(
    operation: &Operation,
    whole: u32,
    position: Position,
    offset: u32,
    span: u32,
) -> (Body, bool) {
    let Position { first, last } = position;
    match *operation {
        Operation::Send(trailer) => {
            (Body::Send(position, if last { trailer } else { Trailer::None }), last)
        }
        Operation::Write(remote, immediate) => {
            let target = first.then(|| reth(remote, 0, whole));
            let immediate = immediate.filter(|_| last);
            (Body::Write { target, last, immediate }, immediate.is_some())
        }
        Operation::Read(remote) => (Body::Read(reth(remote, offset, span)), false),
        Operation::Atomic(remote, op) => (Body::Atomic(remote.address, remote.key, op), false),
        Operation::AtomicWrite(remote) => (Body::AtomicWrite(reth(remote, 0, span)), false),
        Operation::Flush { remote, length, kind } => {
            (Body::Flush(kind, reth(remote, 0, length)), false)
        }
        Operation::Bind(_) | Operation::Invalidate(_) => {
            unreachable!("a local operation has no PSN")
        }
    }
}
