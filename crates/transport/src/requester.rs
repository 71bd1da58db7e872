//! The requester: turns send queue entries into frames.

use anyverbs_wire::{Body, Header, Position, Psn, Reth, Service, Trailer};

use crate::congestion::CongestionWindow;
use crate::send_queue::Wqe;
use crate::timer::{Timer, Wait};
use crate::{
    Access, Blocked, Failure, Flight, Frame, Host, Link, Operation, PathLimits, Placement, Qp,
    QpType, Remote, Request, SendError, SendFlags, State,
};

/// Nothing paces a READ's response, so on a lossy link a long READ is requested in chunks of this
/// many bytes. The size never varies, so that a retry always falls within one earlier request.
const READ_CHUNK: u32 = 1 << 16;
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
}

impl Requester {
    pub fn starting_at(psn: Psn) -> Self {
        Self { unacked: psn, next: psn, limit: psn, ..Self::default() }
    }

    /// Records that the next `packets` PSNs have been sent.
    #[inline(always)]
    fn on_sent(&mut self, packets: u32, reliable: bool) {
        self.next += packets;
        self.extend_limit(self.next);
        if !reliable {
            self.unacked = self.next;
        } else if self.timer.wait == Wait::Idle {
            self.timer.start(Wait::Ack);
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

/// What became of the WQE at the cursor.
enum Step {
    Advanced,
    Waiting,
    OutOfCredit,
}

impl Qp {
    /// Sends the request that has just been posted, if it is a SEND or WRITE of one packet that
    /// nothing holds up. This is a short cut for [`transmit`](Self::transmit), which takes every
    /// other case and finds any error again.
    #[inline(always)]
    pub fn send_at_once(&mut self, request: &Request<'_>, host: &impl Host, link: &mut impl Link) {
        let Self { requester, attributes, sends, .. } = self;
        let (route, mtu, cursor) = (&attributes.route, attributes.mtu, requester.cursor);
        let is_free = self.qp_type == QpType::Rc
            && self.state == State::Rts
            && cursor + 1 == sends.entries.len()
            && cursor == requester.started
            && !matches!(requester.timer.wait, Wait::Rnr(_))
            && !request.flags.contains(SendFlags::FENCE)
            && link.path(route).window.is_none()
            && requester.next.since(requester.unacked) < MAX_IN_FLIGHT;
        let Some(length) = request.data.only_length().filter(|&it| is_free && it <= mtu.bytes())
        else {
            return;
        };
        let (body, consumes_receive) = match request.operation {
            Operation::Write(_, None) if cursor == 0 && link.may_place(attributes.dest) => return,
            Operation::Send(_) | Operation::Write(..) => {
                body(&request.operation, length, Position::ONLY, 0, length)
            }
            _ => return,
        };
        let header = Header {
            solicited: consumes_receive && request.flags.contains(SendFlags::SOLICITED),
            ack_request: true,
            ..Header::new(Service::Rc, body, attributes.dest, requester.next)
        };
        let domain = self.pd;
        let sent = link.send(
            Frame { header, route, length: length as usize, mtu },
            #[inline(always)]
            |at, into: &mut [u8]| request.data.gather(domain, host, at, into),
        );
        if let (Ok(()), Some(wqe)) = (sent, sends.entries.back_mut()) {
            (wqe.first, wqe.packets) = (requester.next, 1);
            (requester.started, requester.cursor) = (cursor + 1, cursor + 1);
            requester.on_sent(1, true);
        }
    }

    #[inline(always)]
    pub(crate) fn send_requests(
        &mut self,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<(), Blocked> {
        while self.requester.cursor < self.sends.entries.len() {
            if matches!(self.requester.timer.wait, Wait::Rnr(_)) {
                break;
            }
            let cursor = self.requester.cursor;
            let step =
                if cursor == self.requester.started { self.start(host, link) } else { Ok(None) };
            let step = match step {
                Ok(Some(step)) => Ok(step),
                Ok(None) => match self.send_frame(host, link) {
                    Ok(step) => Ok(step),
                    Err(SendError::Blocked) => return Err(Blocked::Room),
                    Err(SendError::Denied(denial, sent)) => {
                        // The ACK for earlier requests may name the packets that did leave.
                        self.requester.extend_limit(self.requester.next + sent);
                        Err(Failure::LocalMemory(denial))
                    }
                },
                Err(failure) => Err(failure),
            };
            if let Err(failure) = step {
                self.sends.entries[cursor].failure = Some(failure);
            }
            // With nothing in flight, no ACK will come to retire the completed WQEs.
            if self.requester.unacked == self.requester.next {
                self.retire(host);
            }
            let Requester { since_ack_request, unacked, next, .. } = &mut self.requester;
            match step {
                Ok(Step::Advanced) => {}
                Ok(Step::OutOfCredit) => {
                    // With nothing in flight the wait is for our own turn, and says nothing of the peer.
                    if unacked == next {
                        self.requester.timer.start(Wait::Idle);
                    }
                    return Err(Blocked::Credit);
                }
                // The failed WQE was to request the ACK for earlier ones, so those are resent with the bit set.
                Err(_) if std::mem::take(since_ack_request) > 0 && unacked != next => {
                    self.rewind(Wait::Ack)
                }
                _ => break,
            }
        }
        Ok(())
    }

    /// Checks the WQE at the cursor and assigns its PSNs. Returns `None` if it has packets to send.
    #[inline(always)]
    fn start(
        &mut self,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<Option<Step>, Failure> {
        let requester = &mut self.requester;
        let wqe = &self.sends.entries[requester.cursor];
        let fenced = wqe.flags.contains(SendFlags::FENCE) && requester.reads > 0;
        if self.state != State::Rts || fenced {
            return Ok(Some(Step::Waiting));
        }
        if let Some(failure) = wqe.failure {
            return Err(failure);
        }
        let mtu = self.attributes.mtu;
        if self.qp_type == QpType::Ud && wqe.length > mtu.bytes() {
            return Err(Failure::TooLong);
        }
        // A message of one packet is checked as it is copied. A longer one must pass before any packet leaves.
        if wqe.operation.fetches() || wqe.length > mtu.bytes() {
            let access =
                if wqe.operation.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
            let bytes = 0..wqe.length as usize;
            self.sends.buffer(wqe).check(host, bytes, access).map_err(Failure::LocalMemory)?;
        }
        let done = match wqe.operation {
            Operation::Bind(ref bind) => host.bind(self.pd, bind).map(|()| true),
            Operation::Invalidate(key) => host.invalidate(self.pd, key).map(|()| true),
            Operation::Write(remote, None) if requester.cursor == 0 && requester.ever_acked => {
                let fill = |offset, into: &mut [u8]| self.sends.gather(wqe, host, offset, into);
                let (route, dest) = (&self.attributes.route, self.attributes.dest);
                let (target, source) =
                    (reth(remote, 0, wqe.length), self.sends.buffer(wqe).locate(host));
                Ok(self.qp_type == QpType::Rc
                    && link.place(route, Placement { dest, target, source }, fill))
            }
            _ => Ok(false),
        };
        let done = done.map_err(Failure::Window)?;
        let wqe = &mut self.sends.entries[requester.cursor];
        wqe.first = requester.next;
        wqe.packets = if done { 0 } else { mtu.packets(wqe.length) };
        requester.started += 1;
        requester.cursor += usize::from(done);
        Ok(done.then_some(Step::Advanced))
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
        let Requester { next, unacked, limit, recovering, rnr_nak_last, ref timer, .. } = self.requester;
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
    fn window(&self, path: PathLimits) -> u32 {
        match path.window.or((self.qp_type == QpType::XrcSend).then_some(XRC_WINDOW)) {
            Some(bytes) if self.qp_type.is_reliable() => {
                (bytes / self.packet_charge()).clamp(1, self.requester.cwnd.size())
            }
            _ => MAX_IN_FLIGHT,
        }
    }

    /// How many PSNs of `wqe`, from its packet `sent` on, the next frame may take now.
    #[inline(always)]
    fn allowance(&self, wqe: &Wqe, sent: u32, path: PathLimits) -> Option<u32> {
        let (requester, mtu) = (&self.requester, self.attributes.mtu);
        let left = wqe.packets - sent;
        let in_flight = requester.next.since(requester.unacked);
        let window = self.window(path);
        let room = window.saturating_sub(in_flight);
        if wqe.operation.awaits_response() {
            let chunk = mtu.packets(READ_CHUNK);
            let wanted = match (path.window, sent % chunk) {
                (None, _) => left,
                // A probe must not double the load on a path that is merely slow.
                (_, 0) if path.drops_under_load && requester.timer.timeouts > 0 => 1,
                (_, 0) => left.min(chunk),
                // The responder has this chunk's request, and will repeat any part of its response.
                (_, answered) => left.min(chunk - answered).min(window),
            };
            let resource = requester.reads < self.attributes.max_rd_atomic.max(1);
            return (resource && (wanted <= room || in_flight == 0)).then_some(wanted);
        }
        // After loss, several frames are kept in flight, so that a later one makes good a lost ACK.
        let wanted = left.min(mtu.packets(path.frame)).min(requester.cwnd.size().div_ceil(4));
        // A short frame costs as much as a full one, so wait for room if the window can give it.
        (room > 0 && (wanted <= room || window < 2 * wanted)).then_some(wanted.min(room))
    }

    /// Whether the WQE at the cursor needs no AckReq bit, because the next WQE's ACK will cover it.
    #[inline(always)]
    fn next_wqe_requests_ack(&self, wqe: &Wqe) -> bool {
        let is_awaited = self.signal_all
            || wqe.flags.contains(SendFlags::SIGNALED)
            || wqe.operation.awaits_response();
        let follows = |next: &Wqe| {
            matches!(next.operation, Operation::Send(_) | Operation::Write(..))
                && !next.flags.contains(SendFlags::FENCE)
                && next.failure.is_none()
        };
        !is_awaited
            && self.state == State::Rts
            && self.sends.entries.get(self.requester.cursor + 1).is_some_and(follows)
    }

    #[inline(always)]
    fn send_frame(
        &mut self,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<Step, SendError> {
        let wqe = &self.sends.entries[self.requester.cursor];
        if wqe.failure.is_some() {
            return Ok(Step::Waiting);
        }
        if wqe.packets == 0 {
            // A retry passes over a local operation, which has been done.
            self.requester.cursor += 1;
            return Ok(Step::Advanced);
        }
        let (attributes, mtu) = (&self.attributes, self.attributes.mtu);
        let (service, route, dest) = match self.qp_type {
            QpType::Rc => (Service::Rc, &attributes.route, attributes.dest),
            QpType::Uc => (Service::Uc, &attributes.route, attributes.dest),
            QpType::Ud => {
                let to = self.sends.ud_dest(wqe);
                let qkey = if to.qkey >> 31 != 0 { attributes.qkey } else { to.qkey };
                (Service::Ud { qkey, source: self.number }, &to.route, to.qp)
            }
            _ => (Service::Xrc { srq: wqe.srq }, &attributes.route, attributes.dest),
        };
        let sent = self.requester.next.since(wqe.first);
        let path = link.path(route);
        let Some(packets) = self.allowance(wqe, sent, path) else {
            return Ok(Step::Waiting);
        };
        if path.credit.is_some_and(|it| self.needs_credit() && self.flight().bytes >= it) {
            return Ok(Step::OutOfCredit);
        }
        let offset = sent * mtu.bytes();
        let span = (wqe.length - offset).min(packets * mtu.bytes());
        let position = Position { first: sent == 0, last: sent + packets == wqe.packets };
        let (body, consumes_receive) = body(&wqe.operation, wqe.length, position, offset, span);
        // Within a message, an ACK is asked for often enough to keep the window open. With credit,
        // any frame may be the last of the QP's turn.
        let since_ack_request = self.requester.since_ack_request + packets;
        let asks = path.window.is_none()
            || path.credit.is_some()
            || (position.last && !self.next_wqe_requests_ack(wqe))
            || since_ack_request >= self.window(path) / 4
            || self.requester.recovering;
        let header = Header {
            solicited: consumes_receive && wqe.flags.contains(SendFlags::SOLICITED),
            ack_request: asks && self.qp_type.is_reliable(),
            ..Header::new(service, body, dest, self.requester.next)
        };
        let length = if wqe.operation.fetches() { 0 } else { span as usize };
        link.send(
            Frame { header, route, length, mtu },
            #[inline(always)]
            |at, into: &mut [u8]| self.sends.gather(wqe, host, offset as usize + at, into),
        )?;

        let requester = &mut self.requester;
        requester.reads += u8::from(wqe.operation.awaits_response());
        requester.cursor += usize::from(position.last);
        requester.timer.fails_by_time = path.drops_under_load;
        requester.since_ack_request = if asks { 0 } else { since_ack_request };
        requester.on_sent(packets, self.qp_type.is_reliable());
        Ok(Step::Advanced)
    }
}

#[inline(always)]
fn reth(remote: Remote, offset: u32, length: u32) -> Reth {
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
