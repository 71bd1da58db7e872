//! The part of a responder's state with which another process can respond in its place.

use anyverbs_wire::{Body, Header, Psn};

use crate::{Attributes, Failure, Host, Qp, State};

/// Where a responder stands between two messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ResponderState {
    expected: Psn,
    msn: u32,
    nak_sent: bool,
    established: bool,
}

impl Qp {
    /// Whether an ACK, a NAK or a response has yet to be sent.
    #[inline]
    pub fn has_pending_response(&self) -> bool {
        !self.responses.is_empty()
    }

    /// Whether a request is a SEND or WRITE that is not next in sequence. The expected PSN alone
    /// decides its ACK or NAK, so the process that has its SRQ need not see it, nor be alive.
    pub fn responds_by_psn(&self, request: &Header) -> bool {
        request.psn != self.responder.expected
            && matches!(request.body, Body::Send(..) | Body::Write { .. })
    }

    /// Where the responder stands.
    pub fn responder_state(&self) -> ResponderState {
        let responder = &self.responder;
        ResponderState {
            expected: responder.expected,
            msn: self.responses.msn,
            nak_sent: responder.nak_sent,
            established: responder.established || self.state != State::Rtr,
        }
    }

    /// Goes on from where another responder of the same connection stands.
    pub fn resume(&mut self, state: ResponderState) {
        let responder = &mut self.responder;
        (responder.expected, self.responses.msn) = (state.expected, state.msn);
        (responder.nak_sent, responder.established) = (state.nak_sent, state.established);
    }

    /// Takes on the attributes of the XRC receive QP for which this one executes requests.
    pub fn mirror(&mut self, attributes: &Attributes) {
        if self.state == State::Reset {
            self.state = State::Rtr;
        }
        self.attributes = *attributes;
        self.responses.set_resources(attributes.max_dest_rd_atomic);
    }

    /// Ends the connection over the request that is next in sequence.
    pub fn refuse_next(&mut self, failure: Failure, host: &mut impl Host) {
        if self.state.receives() {
            self.refuse(self.responder.expected, failure, host);
        }
    }
}
