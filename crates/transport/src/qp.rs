//! The queue pair: its state, and the calls that drive it.

use std::time::Duration;

use anyverbs_wire::{Body, Mtu, Qpn, Service, cold_path};

use crate::requester::Requester;
use crate::responder::Responder;
use crate::responses::ResponseQueue;
use crate::send_queue::{SendQueue, UdDest, Wqe};
use crate::timer::Wait;
use crate::{
    Attributes, Blocked, Completion, Discard, Event, Failure, Fifo, Host, Lag, Link, ModifyError,
    Packet, PdId, PostError, QpAttr, QpType, ReceiveQueue, Request, SendFlags, Sge, State,
    WcOpcode, limits, transitions,
};

/// The sizes of a queue pair's queues. Its layout is that of `ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct QpCap {
    /// Requests in the send queue.
    pub sends: u32,
    /// Receives in the receive queue.
    pub receives: u32,
    /// Scatter-gather entries in a request.
    pub send_sges: u32,
    /// Scatter-gather entries in a receive.
    pub receive_sges: u32,
    /// Bytes of inline data in a request.
    pub inline: u32,
}

impl QpCap {
    /// The most memory that queues of these sizes reserve.
    pub fn bytes(&self) -> usize {
        let data = self.send_sges as usize * size_of::<Sge>() + self.inline as usize;
        Fifo::<Wqe>::slots_for(self.sends) * (size_of::<Wqe>() + size_of::<UdDest>() + data)
            + ReceiveQueue::bytes(self.receives, self.receive_sges)
    }
}

/// One end of a connection, or a datagram endpoint.
#[derive(Debug)]
pub struct Qp {
    pub(crate) number: Qpn,
    pub(crate) qp_type: QpType,
    pub(crate) pd: PdId,
    /// What every request has beside its own flags.
    pub(crate) forced_flags: SendFlags,
    pub(crate) state: State,
    pub(crate) attributes: Attributes,
    pub(crate) sends: SendQueue,
    pub(crate) receives: ReceiveQueue,
    /// If not, `receives` has only the receive that a message has taken from a shared queue.
    pub(crate) has_own_receives: bool,
    pub(crate) requester: Requester,
    pub(crate) responder: Responder,
    pub(crate) responses: ResponseQueue,
    /// In SQD, with requests that have started and not completed.
    pub(crate) draining: bool,
    /// The port's MTU, which bounds a datagram.
    port_mtu: Mtu,
}

impl Qp {
    /// A queue pair in the reset state. With `shared`, its receives come from an SRQ of the host.
    pub fn new(
        number: Qpn,
        qp_type: QpType,
        pd: PdId,
        capacity: &QpCap,
        shared: bool,
        signal_all: bool,
        port_mtu: Mtu,
    ) -> Self {
        let own = !shared && matches!(qp_type, QpType::Rc | QpType::Uc | QpType::Ud);
        let (depth, sges) =
            if own { (capacity.receives, capacity.receive_sges) } else { (1, limits::SGES) };
        Self {
            number,
            qp_type,
            pd,
            forced_flags: if signal_all { SendFlags::SIGNALED } else { SendFlags::empty() },
            state: State::Reset,
            attributes: Attributes { mtu: port_mtu, ..Attributes::default() },
            sends: SendQueue::new(qp_type, pd, capacity),
            receives: ReceiveQueue::new(pd, depth, sges),
            has_own_receives: own,
            requester: Requester::default(),
            responder: Responder::default(),
            responses: ResponseQueue::default(),
            draining: false,
            port_mtu,
        }
    }

    /// The QP number.
    #[inline]
    pub fn number(&self) -> Qpn {
        self.number
    }

    /// The QP type.
    #[inline]
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// The QP's protection domain.
    pub fn pd(&self) -> PdId {
        self.pd
    }

    /// The QP's state.
    #[inline]
    pub fn state(&self) -> State {
        self.state
    }

    /// The attributes as they were set.
    #[inline]
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    /// The attributes, with the PSNs that are next.
    pub fn query(&self) -> Attributes {
        let (sq_psn, rq_psn) = (self.requester.limit, self.responder.expected);
        Attributes { sq_psn, rq_psn, ..self.attributes }
    }

    /// Whether the QP is in SQD and has not drained yet.
    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// Sets attributes and changes state, or refuses and changes nothing.
    pub fn modify(&mut self, changes: &QpAttr, host: &mut impl Host) -> Result<(), ModifyError> {
        let (from, to) = (self.state, transitions::check(self.qp_type, self.state, changes)?);
        if to == State::Sqd && self.draining {
            return Err(ModifyError::Draining);
        }
        if to == State::Sqd {
            self.attributes.en_sqd_async_notify = false;
        }
        changes.apply(&mut self.attributes);
        if let Some(psn) = changes.rq_psn {
            self.responder.expected = psn;
        }
        if let Some(psn) = changes.sq_psn {
            self.requester = Requester::starting_at(psn);
        }
        if to == State::Rtr || changes.max_dest_rd_atomic.is_some() {
            self.responses.set_resources(self.attributes.max_dest_rd_atomic);
        }
        match to {
            State::Reset => self.reset(),
            State::Error => self.move_to_error(host),
            _ => {
                self.state = to;
                self.draining = (from, to) == (State::Rts, State::Sqd);
                self.retire(host);
            }
        }
        Ok(())
    }

    /// Takes note of the port's new MTU, which bounds the datagrams that are posted from now on.
    pub fn set_port_mtu(&mut self, mtu: Mtu) {
        self.port_mtu = mtu;
        if self.qp_type() == QpType::Ud {
            self.attributes.mtu = mtu;
        }
    }

    fn reset(&mut self) {
        self.state = State::Reset;
        self.attributes = Attributes { mtu: self.port_mtu, ..Attributes::default() };
        self.sends.clear();
        self.receives.drain().for_each(drop);
        self.requester = Requester::default();
        self.responder = Responder::default();
        self.responses = ResponseQueue::default();
        self.draining = false;
    }

    /// Moves to the error state and flushes all work.
    pub fn move_to_error(&mut self, host: &mut impl Host) {
        self.responses.drop_responses();
        self.enter_error(host);
    }

    pub(crate) fn enter_error(&mut self, host: &mut impl Host) {
        let is_new = self.state != State::Error;
        self.state = State::Error;
        self.flush_sends(host);
        self.flush_receives(host);
        if is_new {
            host.event(Event::EnteredError);
        }
    }

    #[cold]
    pub(crate) fn flush_sends(&mut self, host: &mut impl Host) {
        while !self.sends.entries.is_empty() {
            self.sends.complete(Some(Failure::Flushed), host);
        }
        self.requester = Requester::starting_at(self.requester.limit);
        self.draining = false;
    }

    #[cold]
    fn flush_receives(&mut self, host: &mut impl Host) {
        self.responder.holding = false;
        for id in self.receives.drain() {
            host.complete(Completion::new(id, WcOpcode::Receive, Some(Failure::Flushed), 0));
        }
    }

    /// Whether `request` would be posted, after `before` others that would.
    pub fn check_send(&self, request: &Request<'_>, before: u32) -> Result<(), PostError> {
        self.checked_length(request, before).map(drop)
    }

    #[inline(always)]
    fn checked_length(&self, request: &Request<'_>, before: u32) -> Result<u64, PostError> {
        if matches!(self.state, State::Reset | State::Init | State::Rtr) {
            return Err(PostError::State(self.state));
        }
        let length = self.sends.check(self.qp_type, request)?;
        if self.sends.room() > before { Ok(length) } else { Err(self.sends.why_full()) }
    }

    /// Queues a request; [`transmit`](Self::transmit) sends it.
    #[inline(always)]
    pub fn post_send(
        &mut self,
        request: &Request<'_>,
        host: &mut impl Host,
    ) -> Result<(), PostError> {
        let length = self.checked_length(request, 0)?;
        self.sends.push(request, length, self.forced_flags, self.requester.next);
        if matches!(self.state, State::Sqe | State::Error) {
            self.flush_sends(host);
        }
        Ok(())
    }

    /// Queues a receive.
    #[inline(always)]
    pub fn post_receive(
        &mut self,
        id: u64,
        sges: &[Sge],
        host: &mut impl Host,
    ) -> Result<(), PostError> {
        let state = self.state;
        if !self.has_own_receives {
            cold_path();
            return Err(PostError::NoReceiveQueue);
        }
        if state == State::Reset {
            cold_path();
            return Err(PostError::State(state));
        }
        self.receives.post(id, sges)?;
        if state == State::Error {
            self.flush_receives(&mut *host.reborrow());
        }
        Ok(())
    }

    /// Frees send queue entries, when the completion that covers them has been polled. That must be of a request
    /// since the last reset.
    #[inline]
    pub fn free_sends(&mut self, count: u32) {
        self.sends.free(count);
    }

    /// [`free_sends`](Self::free_sends), for a completion that may be from before a reset.
    pub fn free_sends_late(&mut self, count: u32) {
        self.sends.free(count.min(self.sends.completed()));
    }

    /// Processes a packet. Its ACK or response goes out at the next [`transmit`](Self::transmit).
    #[inline(always)]
    pub fn receive(&mut self, packet: &Packet<'_>, host: &mut impl Host) -> Result<(), Discard> {
        if !self.state.receives() {
            cold_path();
            return Err(Discard::WrongState);
        }
        if !packet.header.in_default_partition() {
            return Err(Discard::WrongPkey);
        }
        if matches!(packet.header.body, Body::Cnp) {
            self.on_cnp();
            return Ok(());
        }
        match (self.qp_type, packet.header.service, packet.header.body.is_response()) {
            (QpType::Rc, Service::Rc, true) | (QpType::XrcSend, Service::Xrc { .. }, true) => {
                self.on_response(packet, host)
            }
            (QpType::Rc, Service::Rc, false) | (QpType::XrcReceive, Service::Xrc { .. }, false) => {
                self.on_request(packet, host)
            }
            (QpType::Uc, Service::Uc, _) => self.on_unreliable(packet, host),
            (QpType::Ud, Service::Ud { qkey, source }, _) => {
                self.on_datagram(packet, qkey, source, host)
            }
            _ => {
                cold_path();
                Err(Discard::WrongService)
            }
        }
    }

    /// [`receive`](Self::receive), for an RC QP and a SEND, a WRITE or a plain ACK that is in sequence and has nothing in
    /// its way. False leaves the packet to `receive`, which takes the same step again and deals with what it finds.
    #[inline(always)]
    pub fn try_receive(&mut self, packet: &Packet<'_>, host: &mut impl Host) -> bool {
        debug_assert!(self.qp_type == QpType::Rc && packet.header.service == Service::Rc);
        if packet.header.body.is_response() {
            // In a state that receives nothing, no packet is in flight.
            self.try_ack(packet, host)
        } else {
            self.state.receives()
                && packet.header.psn == self.responder.expected
                && self.execute_expected(packet, host).is_ok()
        }
    }

    /// Sends all that can go now. The ACK comes last, so that no request waits behind it.
    #[inline(always)]
    pub fn transmit(&mut self, host: &mut impl Host, link: &mut impl Link) -> Result<(), Blocked> {
        let data = self.send_responses(host, link);
        let requests = self.send_requests(host, link);
        data.and_then(|()| self.send_ack(link)).and(requests)
    }

    /// Whether [`transmit`](Self::transmit) may have anything to send.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        !self.responses.is_empty() || self.has_unsent_request()
    }

    /// Whether a request has packets that are yet to be sent.
    #[inline(always)]
    pub fn has_unsent_request(&self) -> bool {
        self.requester.cursor < self.sends.entries.len()
    }

    /// Whether every request has been acknowledged, and no ACK or response is pending.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.sends.entries.is_empty() && self.qp_type.is_reliable() && self.responses.is_empty()
    }

    /// Whether a plain ACK is all that there is to send.
    #[inline(always)]
    pub fn has_only_an_ack(&self) -> bool {
        self.responses.is_plain_ack() && !self.has_unsent_request()
    }

    /// Whether [`tick`](Self::tick) has anything to do.
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.requester.timer.wait != Wait::Idle
    }

    /// Acts on the timer if it has expired, and then returns true: there may be more to send.
    /// `behind` says that the link knows the peer to be alive and merely behind, which is no reason
    /// to send again.
    pub fn tick(
        &mut self,
        now: Duration,
        behind: impl FnOnce(&mut Lag) -> bool,
        host: &mut impl Host,
    ) -> bool {
        let timer = &mut self.requester.timer;
        let expired = timer.deadline.is_some_and(|deadline| deadline <= now);
        match timer.wait {
            _ if !expired => {}
            Wait::Ack if behind(&mut timer.lag) => timer.deadline = None,
            Wait::Ack => self.on_timeout(now, host),
            _ => timer.start(Wait::Idle),
        }
        expired
    }

    /// When the timer expires. One that has started since the last call counts from `now`.
    pub fn deadline(&mut self, now: Duration, lossy: bool) -> Option<Duration> {
        self.requester.timer.arm(now, &self.attributes, lossy)
    }

    /// The peer's process has ended, so outstanding requests fail without waiting for their timeout.
    pub fn peer_gone(&mut self, host: &mut impl Host) {
        self.responses.clear();
        if self.qp_type.is_reliable() && self.requester.started > 0 {
            self.fail_oldest(Failure::PeerGone, host);
        }
    }

    /// How many times the requester has waited after an RNR NAK, since this was last called.
    #[inline]
    pub fn take_rnr_naks(&mut self) -> u32 {
        std::mem::take(&mut self.requester.rnr_naks)
    }

    /// How many times a request has been sent again since this was last called.
    #[inline]
    pub fn take_resends(&mut self) -> u32 {
        std::mem::take(&mut self.requester.resends)
    }
}
