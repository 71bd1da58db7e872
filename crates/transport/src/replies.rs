//! What the responder owes the peer, in PSN order: responses, and then one ACK or NAK.

use std::collections::VecDeque;

use anyverbs_wire::{Aeth, Body, Header, Position, Psn, Service, Syndrome};

use crate::{Blocked, Failure, Frame, Host, Kind, Link, Place, Qp, Unsent};

/// The content of a response.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reply {
    /// The bytes of a place, read as they are sent.
    Read(Place),
    /// The value that an atomic found.
    Atomic(u64),
    /// An empty READ response.
    Done,
}

#[derive(Clone, Copy, Debug)]
struct Pending {
    psn: Psn,
    reply: Reply,
    msn: u32,
    begun: bool,
    /// It answers a duplicate, so the requester may have stopped waiting for it.
    repeated: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Replies {
    pending: VecDeque<Pending>,
    /// Later verdicts replace earlier ones, which is what coalesces ACKs.
    verdict: Option<(Psn, Syndrome)>,
    /// The results of the latest atomics, for their duplicates.
    atomics: VecDeque<(Psn, u64)>,
    resources: usize,
    /// Counts the messages that have been executed.
    pub msn: u32,
}

impl Replies {
    /// Sets how many responses may be owed at once. Adapters take none to mean one.
    pub fn allow(&mut self, resources: u8) {
        self.resources = resources.max(1).into();
        self.pending.reserve(self.resources);
        self.atomics.reserve(self.resources);
    }

    /// Notes that a SEND or WRITE has been executed up to `psn`.
    #[inline(always)]
    pub fn executed(&mut self, psn: Psn, ends_message: bool, asked: bool) {
        self.msn = self.msn.wrapping_add(ends_message.into());
        if asked || self.verdict.is_some() {
            self.verdict = Some((psn, Syndrome::ACK));
        }
    }

    pub fn judge(&mut self, psn: Psn, syndrome: Syndrome) {
        self.verdict = Some((psn, syndrome));
    }

    /// Acknowledges a duplicate, unless a verdict that says more is waiting.
    pub fn confirm(&mut self, psn: Psn) {
        self.verdict.get_or_insert((psn, Syndrome::ACK));
    }

    /// Whether another response fits, if need be in the place of a repeated one.
    pub fn make_room(&mut self) -> bool {
        if self.pending.len() >= self.resources && self.pending[0].repeated {
            self.pending.pop_front();
        }
        self.pending.len() < self.resources
    }

    /// Queues the response to a new request. It acknowledges all before it.
    pub fn answer(&mut self, psn: Psn, reply: Reply) {
        self.msn = self.msn.wrapping_add(1);
        self.verdict = None;
        self.pending.push_back(Pending {
            psn,
            reply,
            msn: self.msn,
            begun: false,
            repeated: false,
        });
        if let Reply::Atomic(original) = reply {
            if self.atomics.len() >= self.resources {
                self.atomics.pop_front();
            }
            self.atomics.push_back((psn, original));
        }
    }

    /// Queues the response to a duplicate. The requester has gone back to `psn`, and will ask
    /// again for all that follows it.
    pub fn repeat(&mut self, psn: Psn, reply: Reply) {
        self.pending.retain(|pending| pending.psn.precedes(psn));
        if self.make_room() {
            self.pending.push_back(Pending {
                psn,
                reply,
                msn: self.msn,
                begun: false,
                repeated: true,
            });
        }
    }

    pub fn repeat_atomic(&mut self, psn: Psn) {
        if let Some(&(_, original)) = self.atomics.iter().rfind(|(saved, _)| *saved == psn) {
            self.repeat(psn, Reply::Atomic(original));
        }
    }

    /// Drops the responses. An ACK that is owed still goes out: the peer may be correct and
    /// waiting for it.
    pub fn abandon_data(&mut self) {
        self.pending.clear();
    }

    pub fn abandon(&mut self) {
        self.pending.clear();
        self.verdict = None;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.verdict.is_none()
    }

    #[inline]
    pub fn is_plain_ack(&self) -> bool {
        self.pending.is_empty() && matches!(self.verdict, Some((_, Syndrome::Ack(_))))
    }
}

impl Qp {
    /// The PSN and body of the answer that says the most about what has been executed, of those that
    /// need no memory and would be in order as the next packet.
    #[inline(always)]
    pub fn next_acknowledgement(&self) -> (Psn, Body) {
        let aeth = |msn| Aeth { syndrome: Syndrome::ACK, msn };
        let Some(&Pending { psn, reply, msn, .. }) = self.replies.pending.front() else {
            return (self.responder.expected.previous(), Body::Ack(aeth(self.replies.msn)));
        };
        match reply {
            Reply::Read(_) => (psn.previous(), Body::Ack(aeth(msn.wrapping_sub(1)))),
            Reply::Atomic(original) => (psn, Body::AtomicAck(aeth(msn), original)),
            Reply::Done => (psn, Body::ReadResponse(Position::ONLY, aeth(msn))),
        }
    }

    #[inline(always)]
    fn response(&self, body: Body, psn: Psn, length: u32) -> Frame<'_> {
        let service = if self.kind == Kind::Rc { Service::Rc } else { Service::Xrc { srq: 0 } };
        let header = Header::new(service, body, self.attributes.dest, psn);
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
        while let Some(&pending) = self.replies.pending.front() {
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
        let sent = match pending.reply {
            Reply::Atomic(original) => {
                link.send(self.response(Body::AtomicAck(aeth, original), pending.psn, 0), nothing)
            }
            Reply::Done => link.send(
                self.response(Body::ReadResponse(Position::ONLY, aeth), pending.psn, 0),
                nothing,
            ),
            Reply::Read(place) => {
                let packets = mtu.packets(link.carriage(&self.attributes.route).frame);
                let length = place.length.min(packets * mtu.bytes());
                let position = Position { first: !pending.begun, last: length == place.length };
                let part = |offset: usize, length| Place {
                    address: place.address.wrapping_add(offset as u64),
                    length,
                    ..place
                };
                if !position.last {
                    let reply = Reply::Read(part(length as usize, place.length - length));
                    rest =
                        Some(Pending { psn: pending.psn + packets, reply, begun: true, ..pending });
                }
                let frame = self.response(Body::ReadResponse(position, aeth), pending.psn, length);
                link.send(frame, |offset, into: &mut [u8]| match into.len() {
                    0 => Ok(()),
                    length => host.read(part(offset, length as u32), into),
                })
            }
        };
        match (sent, rest) {
            (Err(Unsent::Blocked), _) => return Err(Blocked),
            (Err(Unsent::Denied(denial, sent)), _) => {
                self.replies.abandon();
                self.refuse(pending.psn + sent, Failure::RequestAccess(denial), host);
            }
            (Ok(()), Some(rest)) => self.replies.pending[0] = rest,
            (Ok(()), None) => drop(self.replies.pending.pop_front()),
        }
        Ok(())
    }

    /// Sends the ACK or NAK that is owed. No response may be waiting before it.
    #[inline(always)]
    pub(crate) fn send_verdict(&mut self, link: &mut impl Link) -> Result<(), Blocked> {
        let Some((psn, syndrome)) = self.replies.verdict else { return Ok(()) };
        let body = Body::Ack(Aeth { syndrome, msn: self.replies.msn });
        link.send(self.response(body, psn, 0), |_, _: &mut [u8]| Ok(())).map_err(|_| Blocked)?;
        self.replies.verdict = None;
        Ok(())
    }
}
