//! What the responder has yet to send, in PSN order: READ and atomic responses, then one ACK or NAK.

use std::collections::VecDeque;

use anyverbs_wire::{Aeth, Body, Header, Nak, Position, Psn, Service, Syndrome};

use crate::{Blocked, Failure, Frame, Host, Link, MemoryRange, Packet, Qp, QpType, SendError};

/// The content of a response.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Response {
    /// The bytes of a memory range, read as they are sent.
    Read(MemoryRange),
    /// The value that an atomic found.
    Atomic(u64),
    /// An empty READ response.
    Done,
    /// A duplicate READ may not be executed. The QP goes on: a resend can be needless and come after the READ
    /// has completed and its MR is rightly gone. Only a requester that still waits takes the NAK.
    Nak(Nak),
}

#[derive(Clone, Copy, Debug)]
struct Pending {
    psn: Psn,
    response: Response,
    msn: u32,
    begun: bool,
    /// The request was a duplicate, so the requester may have stopped waiting for this response.
    for_duplicate: bool,
}

#[derive(Debug, Default)]
pub(crate) struct ResponseQueue {
    pending: VecDeque<Pending>,
    /// The pending ACK or NAK. A later one replaces it, which is what coalesces ACKs.
    ack: Option<(Psn, Syndrome)>,
    /// The results of the latest atomics, for their duplicates.
    atomics: VecDeque<(Psn, u64)>,
    resources: usize,
    /// Counts the messages that have been executed.
    pub msn: u32,
}

impl ResponseQueue {
    /// Sets how many responses may be pending at once. Adapters take 0 to mean 1.
    pub fn set_resources(&mut self, resources: u8) {
        self.resources = resources.max(1).into();
        self.pending.reserve(self.resources);
        self.atomics.reserve(self.resources);
    }

    /// Notes that a SEND or WRITE has been executed up to `psn`.
    #[inline(always)]
    pub fn on_executed(&mut self, psn: Psn, ends_message: bool, asked: bool) {
        self.msn = self.msn.wrapping_add(ends_message.into());
        if asked || self.ack.is_some() {
            self.ack = Some((psn, Syndrome::ACK));
        }
    }

    pub fn queue_nak(&mut self, psn: Psn, syndrome: Syndrome) {
        self.ack = Some((psn, syndrome));
    }

    /// Acknowledges a duplicate, unless an ACK or NAK that says more is pending.
    pub fn ack_duplicate(&mut self, psn: Psn) {
        self.ack.get_or_insert((psn, Syndrome::ACK));
    }

    /// Whether another response fits, if need be in place of one for a duplicate.
    pub fn make_room(&mut self) -> bool {
        if self.pending.len() >= self.resources && self.pending[0].for_duplicate {
            self.pending.pop_front();
        }
        self.pending.len() < self.resources
    }

    /// Queues the response to a new request. That acknowledges all earlier PSNs too.
    pub fn queue_response(&mut self, psn: Psn, response: Response) {
        self.msn = self.msn.wrapping_add(1);
        self.ack = None;
        self.pending.push_back(Pending {
            psn,
            response,
            msn: self.msn,
            begun: false,
            for_duplicate: false,
        });
        if let Response::Atomic(original) = response {
            if self.atomics.len() >= self.resources {
                self.atomics.pop_front();
            }
            self.atomics.push_back((psn, original));
        }
    }

    /// Queues the response to a duplicate. The requester has gone back to `psn`, and will ask again for all
    /// that follows it, so the later responses are dropped. Those that an atomic has yet to get for the first
    /// time stay: this process may have ended before it is asked again.
    pub fn queue_duplicate_response(&mut self, psn: Psn, response: Response) {
        let is_dropped = |it: &Pending| {
            !it.psn.precedes(psn) && (it.for_duplicate || matches!(it.response, Response::Read(_)))
        };
        self.pending.truncate(self.pending.iter().take_while(|it| !is_dropped(it)).count());
        if self.pending.iter().all(|it| it.psn != psn) && self.make_room() {
            let index = self.pending.partition_point(|it| it.psn.precedes(psn));
            let pending =
                Pending { psn, response, msn: self.msn, begun: false, for_duplicate: true };
            self.pending.insert(index, pending);
        }
    }

    pub fn replay_atomic(&mut self, psn: Psn) {
        if let Some(&(_, original)) = self.atomics.iter().rfind(|(saved, _)| *saved == psn) {
            self.queue_duplicate_response(psn, Response::Atomic(original));
        }
    }

    /// Drops the responses. A pending ACK still goes out, since a correct peer may be
    /// waiting for it.
    pub fn drop_responses(&mut self) {
        self.pending.clear();
    }

    pub fn clear(&mut self) {
        self.pending.clear();
        self.ack = None;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ack.is_none() && self.pending.is_empty()
    }

    #[inline]
    pub fn is_plain_ack(&self) -> bool {
        self.pending.is_empty() && matches!(self.ack, Some((_, Syndrome::ACK)))
    }
}

impl Qp {
    /// The PSN and body of the response that says the most about what has been executed, of those that
    /// need no memory and would be in order as the next packet.
    #[inline(always)]
    pub fn next_acknowledgement(&self) -> (Psn, Body) {
        let aeth = |msn| Aeth { syndrome: Syndrome::ACK, msn };
        let Some(&Pending { psn, response, msn, .. }) = self.responses.pending.front() else {
            return (self.responder.expected.previous(), Body::Ack(aeth(self.responses.msn)));
        };
        match response {
            Response::Read(_) | Response::Nak(_) => {
                (psn.previous(), Body::Ack(aeth(msn.wrapping_sub(1))))
            }
            Response::Atomic(original) => (psn, Body::AtomicAck(aeth(msn), original)),
            Response::Done => (psn, Body::ReadResponse(Position::ONLY, aeth(msn))),
        }
    }

    /// The PSN and body of the response that `packet` is to get, if it ends a request that changes memory.
    /// An atomic's has 0 for the value. There is none if the response must wait for a READ's.
    #[inline(always)]
    pub fn acknowledgement_for(&self, packet: &Packet<'_>) -> Option<(Psn, Body)> {
        let aeth = Aeth { syndrome: Syndrome::ACK, msn: self.responses.msn.wrapping_add(1) };
        let body = match packet.header.body {
            Body::Write { last: true, .. } => Body::Ack(aeth),
            Body::Atomic(..) => Body::AtomicAck(aeth, 0),
            Body::AtomicWrite(_) => Body::ReadResponse(Position::ONLY, aeth),
            _ => return None,
        };
        let is_read = |it: &Pending| matches!(it.response, Response::Read(_));
        let pending = &self.responses.pending;
        let is_in_order = pending.is_empty() || !pending.iter().any(is_read);
        let packets = self.attributes.mtu.packets(packet.payload.len() as u32);
        (self.qp_type.is_reliable() && is_in_order)
            .then(|| (packet.header.psn + (packets - 1), body))
    }

    #[inline(always)]
    fn response_service(&self) -> Service {
        if self.qp_type == QpType::Rc { Service::Rc } else { Service::Xrc { srq: 0 } }
    }

    #[inline(always)]
    fn response(&self, body: Body, psn: Psn, length: u32) -> Frame<'_> {
        let header = Header::new(self.response_service(), body, self.attributes.dest, psn);
        Frame {
            header,
            route: &self.attributes.route,
            length: length as usize,
            mtu: self.attributes.mtu,
        }
    }

    #[inline(always)]
    pub(crate) fn send_responses(
        &mut self,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<(), Blocked> {
        while let Some(&pending) = self.responses.pending.front() {
            self.send_response(pending, host, link)?;
        }
        Ok(())
    }

    /// Sends the next frame of the oldest response.
    fn send_response(
        &mut self,
        pending: Pending,
        host: &mut impl Host,
        link: &mut impl Link,
    ) -> Result<(), Blocked> {
        let (mtu, aeth) = (self.attributes.mtu, Aeth { syndrome: Syndrome::ACK, msn: pending.msn });
        let nothing = |_, _: &mut [u8]| Ok(());
        let mut rest = None;
        let sent = match pending.response {
            Response::Atomic(original) => {
                link.send(self.response(Body::AtomicAck(aeth, original), pending.psn, 0), nothing)
            }
            Response::Done => link.send(
                self.response(Body::ReadResponse(Position::ONLY, aeth), pending.psn, 0),
                nothing,
            ),
            Response::Nak(nak) => {
                let body = Body::Ack(Aeth { syndrome: Syndrome::Nak(nak), ..aeth });
                link.send(self.response(body, pending.psn, 0), nothing)
            }
            Response::Read(range) => {
                let packets = mtu.packets(link.path(&self.attributes.route).frame);
                let length = range.length.min(packets * mtu.bytes());
                let position = Position { first: !pending.begun, last: length == range.length };
                let part = |offset: usize, length| MemoryRange {
                    address: range.address.wrapping_add(offset as u64),
                    length,
                    ..range
                };
                if !position.last {
                    let response = Response::Read(part(length as usize, range.length - length));
                    rest = Some(Pending {
                        psn: pending.psn + packets,
                        response,
                        begun: true,
                        ..pending
                    });
                }
                let frame = self.response(Body::ReadResponse(position, aeth), pending.psn, length);
                link.send(frame, |offset, into: &mut [u8]| match into.len() {
                    0 => Ok(()),
                    length => host.read(part(offset, length as u32), into),
                })
            }
        };
        match (sent, rest) {
            (Err(SendError::Blocked), _) => return Err(Blocked::Room),
            (Err(SendError::Denied(_, sent)), _) if pending.for_duplicate => {
                let (psn, response) = (pending.psn + sent, Response::Nak(Nak::RemoteAccess));
                self.responses.pending[0] = Pending { psn, response, ..pending };
            }
            (Err(SendError::Denied(denial, sent)), _) => {
                self.responses.clear();
                self.refuse(pending.psn + sent, Failure::RequestAccess(denial), host);
            }
            (Ok(()), Some(rest)) => self.responses.pending[0] = rest,
            (Ok(()), None) => drop(self.responses.pending.pop_front()),
        }
        Ok(())
    }

    /// Sends the ACK or NAK that is pending. All responses must have been sent.
    #[inline(always)]
    pub(crate) fn send_ack(&mut self, link: &mut impl Link) -> Result<(), Blocked> {
        let Some((psn, syndrome)) = self.responses.ack else { return Ok(()) };
        self.send_aeth(self.response_service(), psn, syndrome, link)
    }

    /// Sends the ACK that a request has left pending in [`try_receive`](Self::try_receive). Returns false if that has to
    /// wait for room or for earlier responses, and so for a [`transmit`](Self::transmit).
    #[inline(always)]
    pub fn send_lone_ack(&mut self, link: &mut impl Link) -> bool {
        let Some((psn, _)) = self.responses.ack else { return true };
        self.responses.pending.is_empty()
            && self.send_aeth(Service::Rc, psn, Syndrome::ACK, link).is_ok()
    }

    #[inline(always)]
    fn send_aeth(
        &mut self,
        service: Service,
        psn: Psn,
        syndrome: Syndrome,
        link: &mut impl Link,
    ) -> Result<(), Blocked> {
        let mut frame =
            self.response(Body::Ack(Aeth { syndrome, msn: self.responses.msn }), psn, 0);
        frame.header.service = service;
        link.send(frame, |_, _: &mut [u8]| Ok(())).map_err(|_| Blocked::Room)?;
        self.responses.ack = None;
        Ok(())
    }
}
