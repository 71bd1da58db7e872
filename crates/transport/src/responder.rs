//! The responder: checks a request (PSN, order, permission, resources, length, key), executes
//! it, completes its receive and queues its ACK or response.

use anyverbs_wire::{Body, Nak, Position, Psn, Reth, Service, Syndrome, Trailer, cold_path};

use crate::responses::Response;
use crate::scatter::Buffer;
use crate::{
    Access, Completion, Denial, Discard, Event, Failure, Host, MemoryRange, Packet, PdId, Qp,
    QpType, State, WcOpcode, limits,
};

/// The message that is arriving.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Incoming {
    #[default]
    Nothing,
    /// A SEND, of which this many bytes have come.
    Send(u32),
    /// A WRITE, of which this many bytes have come.
    Write(Reth, u32),
}

#[derive(Debug, Default)]
pub(crate) struct Responder {
    pub expected: Psn,
    pub incoming: Incoming,
    /// A NAK for `expected` has been queued, so later packets are dropped without another.
    pub nak_sent: bool,
    pub established: bool,
    /// A message has taken the oldest receive, which stays in its queue until it completes.
    pub holding: bool,
    /// The length of the receive that was last held.
    pub receive_length: u32,
    srq_quota: SrqQuota,
}

/// How much of a shared receive queue one QP may use.
#[derive(Debug, Default)]
struct SrqQuota {
    taken: u64,
    limit: Option<u64>,
    /// RNR NAKs in a row, because of the limit.
    refusals: u8,
}

impl SrqQuota {
    /// The RNR timer code, 41 ms, up to which the wait grows.
    const MAX_RNR_TIMER: u8 = 24;

    fn is_used_up(&self) -> bool {
        self.limit.is_some_and(|limit| self.taken >= limit)
    }

    #[inline(always)]
    fn take(&mut self, take: impl FnOnce() -> bool) {
        if !self.is_used_up() {
            (self.taken, self.refusals) = (self.taken + u64::from(take()), 0);
        }
    }

    /// Counts an RNR NAK, and returns its timer code. A limit may stand for hours, and each try resends all that the
    /// peer has posted.
    fn on_rnr_nak(&mut self, own: u8) -> u8 {
        self.refusals = self.refusals.saturating_add(self.is_used_up().into());
        match own {
            1..Self::MAX_RNR_TIMER => own.saturating_add(self.refusals).min(Self::MAX_RNR_TIMER),
            _ => own,
        }
    }
}

/// Why a request in sequence was not executed.
pub(crate) enum Refusal {
    NoReceive,
    Fatal(Failure),
}

impl From<Failure> for Refusal {
    #[inline(always)]
    fn from(failure: Failure) -> Self {
        cold_path();
        Self::Fatal(failure)
    }
}

#[inline(always)]
fn require(condition: bool, failure: Failure) -> Result<(), Failure> {
    if condition {
        Ok(())
    } else {
        cold_path();
        Err(failure)
    }
}

#[inline(always)]
fn memory_range(pd: PdId, reth: Reth, access: Access) -> MemoryRange {
    MemoryRange { pd, key: reth.key.0, address: reth.address, length: reth.length, access }
}

fn atomic_failure(denial: Denial) -> Failure {
    match denial {
        Denial::Alignment => Failure::RequestAlignment,
        _ => Failure::RequestAccess(denial),
    }
}

#[inline(always)]
fn srq(packet: &Packet<'_>) -> Option<u32> {
    match packet.header.service {
        Service::Xrc { srq } => Some(srq),
        _ => None,
    }
}

impl Qp {
    /// Lets the QP take `total` receives in all from its SRQ. After that the peer gets RNR NAKs, as if
    /// the SRQ were empty.
    pub fn limit_shared_receives(&mut self, total: u64) {
        self.responder.srq_quota.limit = Some(total);
    }

    /// Takes a whole, plain SEND that is next in sequence, and leaves its payload to the caller.
    /// Returns false, and changes nothing, for any other packet.
    #[inline]
    pub fn receive_directly(&mut self, packet: &Packet<'_>) -> bool {
        let (header, responder, mtu) = (&packet.header, &mut self.responder, self.attributes.mtu);
        let takes = (self.qp_type, self.state, header.service)
            == (QpType::Rc, State::Rts, Service::Rc)
            && header.body == Body::Send(Position::ONLY, Trailer::None)
            && header.in_default_partition()
            && (header.psn, Incoming::Nothing) == (responder.expected, responder.incoming)
            && packet.fits(mtu, true);
        if takes {
            responder.expected += mtu.packets(packet.payload.len() as u32);
            responder.nak_sent = false;
            self.responses.on_executed(responder.expected.previous(), true, true);
        }
        takes
    }

    /// Takes a request of a reliable connection.
    #[inline(always)]
    pub(crate) fn on_request(
        &mut self,
        packet: &Packet<'_>,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        let psn = packet.header.psn;
        if psn != self.responder.expected {
            return self.on_unexpected(packet, host);
        }
        match self.execute_expected(packet, host) {
            Ok(()) => Ok(()),
            Err(Refusal::NoReceive) => {
                cold_path();
                self.responder.nak_sent = true;
                let wait = self.responder.srq_quota.on_rnr_nak(self.attributes.min_rnr_timer & 31);
                self.responses.queue_nak(psn, Syndrome::RnrNak(wait));
                Err(Discard::NoReceive)
            }
            Err(Refusal::Fatal(failure)) => {
                self.refuse(psn, failure, host);
                Err(Discard::Refused)
            }
        }
    }

    /// Executes a reliable connection's request that has the expected PSN.
    #[inline(always)]
    pub(crate) fn execute_expected(
        &mut self,
        packet: &Packet<'_>,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        self.responder.expected = packet.header.psn + self.execute(packet, host)?;
        self.responder.nak_sent = false;
        Ok(())
    }

    /// Ends the connection over the request at `psn`. Earlier requests still get their responses.
    #[cold]
    pub(crate) fn refuse(&mut self, psn: Psn, failure: Failure, host: &mut impl Host) {
        self.responses.queue_nak(psn, Syndrome::Nak(failure.nak()));
        if !self.fail_receive(failure, host) {
            host.event(Event::Refused(failure));
        }
        self.enter_error(host);
    }

    #[cold]
    fn on_unexpected(&mut self, packet: &Packet<'_>, host: &mut impl Host) -> Result<(), Discard> {
        let (psn, expected) = (packet.header.psn, self.responder.expected);
        if !psn.precedes(expected) {
            if !std::mem::replace(&mut self.responder.nak_sent, true) {
                self.responses.queue_nak(expected, Syndrome::Nak(Nak::Sequence));
            }
            return Err(Discard::OutOfSequence);
        }
        match packet.header.body {
            // A duplicate READ is executed and checked again, since its range may differ from the original's.
            Body::Read(reth) => {
                let packets = self.attributes.mtu.packets(reth.length);
                let checked =
                    self.pd_for(packet, host).and_then(|pd| self.check_read(pd, reth, host));
                match checked {
                    _ if packets > expected.since(psn) => {}
                    Ok(range) => {
                        self.responses.queue_duplicate_response(psn, Response::Read(range))
                    }
                    Err(failure) => {
                        self.responses.queue_duplicate_response(psn, Response::Nak(failure.nak()))
                    }
                }
            }
            Body::Atomic(..) => self.responses.replay_atomic(psn),
            Body::AtomicWrite(_) | Body::Flush(..) => {
                self.responses.queue_duplicate_response(psn, Response::Done)
            }
            _ => self.responses.ack_duplicate(expected.previous()),
        }
        Err(Discard::Duplicate)
    }

    #[inline(always)]
    fn pd_for(&self, packet: &Packet<'_>, host: &impl Host) -> Result<PdId, Failure> {
        srq(packet).map_or(Ok(self.pd), |srq| host.xrc_srq_pd(srq).ok_or(Failure::RequestQueue))
    }

    /// Executes the packet that is next in sequence, and returns how many PSNs it took.
    #[inline(always)]
    pub(crate) fn execute(
        &mut self,
        packet: &Packet<'_>,
        host: &mut impl Host,
    ) -> Result<u32, Refusal> {
        if !self.responder.established {
            self.on_first_request(&mut *host.reborrow());
        }
        let (header, mtu) = (&packet.header, self.attributes.mtu);
        let pd = self.pd_for(packet, host)?;
        let position = header.body.position();
        require(
            position.first == (self.responder.incoming == Incoming::Nothing),
            Failure::RequestOrder,
        )?;
        require(packet.fits(mtu, position.last), Failure::RequestLength)?;
        let packets = mtu.packets(packet.payload.len() as u32);
        match header.body {
            Body::Send(_, trailer) => self.execute_send(packet, position, trailer, pd, host)?,
            Body::Write { target, last, immediate } => {
                self.execute_write(packet, target, last, immediate, pd, host)?;
            }
            _ => return Ok(self.execute_rd_atomic(packet, pd, host)?),
        }
        if header.service != Service::Uc {
            self.responses.on_executed(
                header.psn + (packets - 1),
                position.last,
                header.ack_request,
            );
        }
        Ok(packets)
    }

    #[cold]
    fn on_first_request(&mut self, host: &mut impl Host) {
        self.responder.established = true;
        if self.state == State::Rtr {
            host.event(Event::Established);
        }
    }

    /// Makes sure that a receive is held, and returns its `wr_id` and buffer.
    #[inline(always)]
    pub(crate) fn hold_receive(
        &mut self,
        packet: &Packet<'_>,
        host: &mut impl Host,
    ) -> Result<(u64, Buffer<'_>), Refusal> {
        if self.receives.is_empty() {
            cold_path();
            self.take_from_srq(srq(packet), &mut *host.reborrow());
        }
        let receive = self.receives.oldest().ok_or(Refusal::NoReceive)?;
        (self.responder.holding, self.responder.receive_length) = (true, receive.1.list.length());
        Ok(receive)
    }

    #[inline(never)]
    fn take_from_srq(&mut self, srq: Option<u32>, host: &mut impl Host) {
        if !self.has_own_receives {
            self.responder.srq_quota.take(|| host.take_from_srq(srq, &mut self.receives));
        }
    }

    /// Fails the receive that is held, if there is one, and says whether there was.
    #[cold]
    pub(crate) fn fail_receive(&mut self, failure: Failure, host: &mut impl Host) -> bool {
        let Some((id, _)) = self.receives.oldest().filter(|_| self.responder.holding) else {
            return false;
        };
        self.release_receive();
        host.complete(Completion::new(id, WcOpcode::Receive, Some(failure), 0));
        true
    }

    #[inline(always)]
    fn release_receive(&mut self) {
        self.responder.holding = false;
        self.receives.remove_oldest();
    }

    /// The successful completion of the receive that is held, which is thereby released.
    #[inline(always)]
    pub(crate) fn received(
        &mut self,
        id: u64,
        packet: &Packet<'_>,
        opcode: WcOpcode,
        length: u32,
        trailer: Trailer,
    ) -> Completion {
        self.release_receive();
        let completion = Completion::new(id, opcode, None, length);
        Completion { trailer, solicited: packet.header.solicited, ..completion }
    }

    #[inline(always)]
    fn execute_send(
        &mut self,
        packet: &Packet<'_>,
        position: Position,
        trailer: Trailer,
        pd: PdId,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        let offset = match self.responder.incoming {
            Incoming::Nothing => 0,
            Incoming::Send(offset) => offset,
            Incoming::Write(..) => return Err(Failure::RequestOrder.into()),
        };
        let (id, buffer) = self.hold_receive(packet, host)?;
        let end = offset + packet.payload.len() as u32;
        require(end <= buffer.list.length() && end <= limits::MESSAGE, Failure::ReceiveTooShort)?;
        if !buffer.try_scatter(host, offset as usize, packet.payload) {
            self.scatter(offset, packet.payload, &mut *host.reborrow())?;
        }
        if !position.last {
            self.responder.incoming = Incoming::Send(end);
            return Ok(());
        }
        self.responder.incoming = Incoming::Nothing;
        if let Trailer::Invalidate(key) = trailer
            && let Err(denial) = host.invalidate(pd, key)
        {
            // Responder class J: the SEND has been executed, so it gets its ACK and no NAK.
            self.fail_receive(Failure::Window(denial), host);
            self.enter_error(host);
            return Ok(());
        }
        host.complete(self.received(id, packet, WcOpcode::Receive, end, trailer));
        Ok(())
    }

    /// Stores a part of a SEND in the receive that is held.
    #[cold]
    #[inline(never)]
    fn scatter(&self, offset: u32, payload: &[u8], host: &mut impl Host) -> Result<(), Failure> {
        let Some((_, buffer)) = self.receives.oldest() else { return Ok(()) };
        buffer.scatter(host, offset as usize, payload).map_err(Failure::LocalMemory)
    }

    #[inline(always)]
    fn execute_write(
        &mut self,
        packet: &Packet<'_>,
        target: Option<Reth>,
        last: bool,
        immediate: Option<u32>,
        pd: PdId,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        let (reth, offset) = match (target, self.responder.incoming) {
            (Some(reth), _) => (reth, 0),
            (None, Incoming::Write(reth, offset)) => (reth, offset),
            (None, _) => return Err(Failure::RequestOrder.into()),
        };
        require(self.attributes.access.contains(Access::REMOTE_WRITE), Failure::RequestNotEnabled)?;
        let length = packet.payload.len() as u32;
        let left = reth.length - offset;
        let sized =
            reth.length <= limits::MESSAGE && if last { length == left } else { length < left };
        require(sized, Failure::RequestLength)?;
        let receive = match immediate {
            Some(data) => Some((self.hold_receive(packet, host)?.0, Trailer::Immediate(data))),
            None => None,
        };
        // No byte is stored unless the whole range is allowed. An empty WRITE names no memory.
        let whole = memory_range(pd, reth, Access::REMOTE_WRITE);
        if offset == 0 && !last {
            host.check(whole).map_err(Failure::RequestAccess)?;
        }
        if length > 0 {
            let part =
                MemoryRange { address: reth.address.wrapping_add(offset.into()), length, ..whole };
            host.write(part, packet.payload).map_err(Failure::RequestAccess)?;
        }
        self.responder.incoming =
            if last { Incoming::Nothing } else { Incoming::Write(reth, offset + length) };
        if let Some((id, trailer)) = receive {
            host.complete(self.received(id, packet, WcOpcode::ReceiveWrite, reth.length, trailer));
        }
        Ok(())
    }

    fn check_read(&self, pd: PdId, reth: Reth, host: &impl Host) -> Result<MemoryRange, Failure> {
        require(self.attributes.access.contains(Access::REMOTE_READ), Failure::RequestNotEnabled)?;
        require(reth.length <= limits::MESSAGE, Failure::RequestLength)?;
        let range = memory_range(pd, reth, Access::REMOTE_READ);
        if reth.length > 0 {
            host.check(range).map_err(Failure::RequestAccess)?;
        }
        Ok(range)
    }

    /// Executes a request that has a response of its own, and returns how many PSNs it took.
    fn execute_rd_atomic(
        &mut self,
        packet: &Packet<'_>,
        pd: PdId,
        host: &mut impl Host,
    ) -> Result<u32, Failure> {
        require(self.responses.make_room(), Failure::RequestOverflow)?;
        let enabled =
            |right| require(self.attributes.access.contains(right), Failure::RequestNotEnabled);
        let (response, packets) = match packet.header.body {
            Body::Read(reth) => (
                Response::Read(self.check_read(pd, reth, host)?),
                self.attributes.mtu.packets(reth.length),
            ),
            Body::Atomic(address, key, op) => {
                enabled(Access::REMOTE_ATOMIC)?;
                require(address.is_multiple_of(8), Failure::RequestAlignment)?;
                let range =
                    memory_range(pd, Reth { address, key, length: 8 }, Access::REMOTE_ATOMIC);
                (Response::Atomic(host.update(range, op).map_err(atomic_failure)?), 1)
            }
            Body::AtomicWrite(reth) => {
                enabled(Access::REMOTE_WRITE)?;
                require(reth.length == 8 && packet.payload.len() == 8, Failure::RequestLength)?;
                require(reth.address.is_multiple_of(8), Failure::RequestAlignment)?;
                let range = memory_range(pd, reth, Access::REMOTE_WRITE);
                host.write(range, packet.payload).map_err(Failure::RequestAccess)?;
                (Response::Done, 1)
            }
            // Earlier writes are in place by now, so only the checks are left to do.
            Body::Flush(kind, reth) => {
                let rights = Access::for_flush(kind);
                require(!rights.is_empty(), Failure::RequestNotEnabled)?;
                enabled(rights)?;
                let whole_region = kind >> 4 & 3 == 1;
                let range = Reth { length: if whole_region { 0 } else { reth.length }, ..reth };
                host.check(memory_range(pd, range, rights)).map_err(Failure::RequestAccess)?;
                (Response::Done, 1)
            }
            _ => return Err(Failure::RequestOrder),
        };
        self.responses.queue_response(packet.header.psn, response);
        Ok(packets)
    }
}
