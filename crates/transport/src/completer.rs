//! The completer: turns the peer's responses, or a timeout, into completions and retries.

use std::time::Duration;

use anyverbs_wire::{Aeth, Body, Nak, Psn, Syndrome, cold_path};

use crate::requester::Requester;
use crate::timer::Wait;
use crate::{Discard, Event, Failure, Host, Operation, Packet, Qp, State};

/// The least RNR retry count that never runs out.
const RNR_RETRY_INFINITE: u8 = 7;

#[inline(always)]
fn is_ack(packet: &Packet<'_>) -> bool {
    matches!(packet.header.body, Body::Ack(Aeth { syndrome: Syndrome::Ack(_), .. }))
}

impl Requester {
    /// How many unacknowledged PSNs come before `psn`, if that is one too.
    #[inline(always)]
    fn place_in_flight(&self, psn: Psn) -> Option<u32> {
        Some(psn.since(self.unacked)).filter(|&place| place < self.limit.since(self.unacked))
    }

    /// A response for all before `end` has come after a timeout.
    #[cold]
    fn on_progress_after_timeout(&mut self, end: Psn) {
        // An ACK for more than was resent, but not for all, is from a peer that is slow but at work.
        let (has_more, has_all) = (self.next.precedes(end), end == self.limit);
        self.timer.on_recovery(has_more && !has_all);
        self.timer.timeouts = 0;
        if has_more && has_all {
            self.cwnd.undo_timeout();
        }
    }
}

impl Qp {
    pub(crate) fn on_response(
        &mut self,
        packet: &Packet<'_>,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        if self.requester.place_in_flight(packet.header.psn).is_none() {
            self.requester.timer.on_duplicate_response();
            return Err(Discard::StaleResponse);
        }
        if self.try_ack(packet, host) {
            return Ok(());
        }
        // An ACK covers its own PSN. Every other response covers those before its own.
        self.on_other_response(packet, packet.header.psn + u32::from(is_ack(packet)), host)
    }

    /// Takes an ACK for packets in flight, unless it may have overtaken a response with data.
    #[inline(always)]
    pub(crate) fn try_ack(&mut self, packet: &Packet<'_>, host: &mut impl Host) -> bool {
        let (psn, requester) = (packet.header.psn, &self.requester);
        let place = requester
            .place_in_flight(psn)
            .filter(|_| is_ack(packet) && !requester.may_await_response);
        let Some(place) = place else { return false };
        self.advance(place + 1, psn + 1, host);
        true
    }

    /// Takes a NAK, a response with data, or an ACK that may have overtaken such a response. It covers all before `end`.
    fn on_other_response(
        &mut self,
        packet: &Packet<'_>,
        end: Psn,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        let (psn, in_order) = (packet.header.psn, self.acknowledge(end, host));
        if !self.state.receives() {
            return Ok(());
        }
        let syndrome = match packet.header.body {
            Body::Ack(aeth) => Some(aeth.syndrome),
            _ => None,
        };
        match syndrome {
            Some(Syndrome::Nak(Nak::InvalidRequest)) => {
                self.fail_at(psn, Failure::RefusedAsInvalid, host)
            }
            Some(Syndrome::Nak(Nak::RemoteAccess)) => {
                self.fail_at(psn, Failure::RefusedAccess, host)
            }
            Some(Syndrome::Nak(Nak::RemoteOperation)) => {
                self.fail_at(psn, Failure::PeerFailed, host)
            }
            Some(Syndrome::Nak(Nak::Sequence)) => self.on_gap(host),
            _ if !in_order => {
                self.on_gap(host);
                return Err(Discard::OutOfSequence);
            }
            Some(Syndrome::Ack(_)) => {}
            Some(Syndrome::RnrNak(code)) => self.on_rnr_nak(code, host),
            None => {
                if let Err(failure) = self.on_data(packet, host) {
                    self.fail_oldest(failure, host);
                }
            }
        }
        Ok(())
    }

    /// Takes every PSN before `end` as executed. Returns false on reaching a READ or an atomic whose
    /// own response has not come: that response was lost.
    fn acknowledge(&mut self, end: Psn, host: &mut impl Host) -> bool {
        let (unacked, reach) = (self.requester.unacked, end.since(self.requester.unacked));
        let mut covered = 0;
        for wqe in self.sends.entries.iter() {
            if covered >= reach || wqe.operation.awaits_response() {
                break;
            }
            covered = (wqe.first + wqe.packets).since(unacked);
        }
        if covered.min(reach) > 0 {
            self.advance(covered.min(reach), end, host);
        }
        covered >= reach
    }

    /// Stores the response to the oldest request.
    fn on_data(&mut self, packet: &Packet<'_>, host: &mut impl Host) -> Result<(), Failure> {
        let wqe = self.sends.entries.front().ok_or(Failure::BadResponse)?;
        let (mtu, length) = (self.attributes.mtu, packet.payload.len() as u32);
        let buffer = self.sends.data().buffer(wqe);
        match (wqe.operation, packet.header.body) {
            (Operation::Read(_), Body::ReadResponse(..)) => {
                let offset = packet.header.psn.since(wqe.first) * mtu.bytes();
                let left = wqe.length - offset;
                if length > left || !packet.fits(mtu, length == left) {
                    return Err(Failure::BadResponse);
                }
                buffer.scatter(host, offset as usize, packet.payload)
            }
            (Operation::Atomic(..), Body::AtomicAck(_, original)) => {
                buffer.scatter(host, 0, &original.to_ne_bytes())
            }
            (Operation::AtomicWrite(_) | Operation::Flush { .. }, Body::ReadResponse(..))
                if length == 0 =>
            {
                Ok(())
            }
            _ => return Err(Failure::BadResponse),
        }
        .map_err(Failure::LocalMemory)?;

        // A response to an attempt before the last rewind frees none of the READ resources counted now.
        let requester = &mut self.requester;
        if packet.header.body.position().last && packet.header.psn.precedes(requester.next) {
            requester.reads = requester.reads.saturating_sub(1);
        }
        let packets = mtu.packets(length);
        self.advance(packets, packet.header.psn + packets, host);
        Ok(())
    }

    /// Records that the oldest `packets` PSNs are acknowledged, by a response for all before `end`.
    #[inline(always)]
    fn advance(&mut self, packets: u32, end: Psn, host: &mut impl Host) {
        let requester = &mut self.requester;
        requester.unacked += packets;
        if requester.timer.timeouts > 0 {
            requester.on_progress_after_timeout(end);
        }
        if requester.next == requester.unacked {
            requester.reads = 0;
        } else if requester.next.precedes(requester.unacked) {
            cold_path();
            (requester.next, requester.cursor, requester.reads) = (requester.unacked, 0, 0);
        }
        (requester.retries, requester.rnr_retries) = (0, 0);
        (requester.recovering, requester.rnr_nak_last, requester.ever_acked) = (false, false, true);
        requester.cwnd.on_progress(packets);
        let idle = requester.unacked == requester.limit;
        requester.may_await_response &= !idle;
        requester.timer.start(if idle { Wait::Idle } else { Wait::Ack });
        self.retire(host);
    }

    /// Completes, in order, the requests that have ended.
    #[inline(always)]
    pub(crate) fn retire(&mut self, host: &mut impl Host) {
        while self.requester.started > 0 {
            let (oldest, requester) = (&self.sends.entries[0], &mut self.requester);
            if let Some(failure) = oldest.failure {
                return self.fail_oldest(failure, &mut *host.reborrow());
            }
            if requester.unacked.since(oldest.first) < oldest.packets {
                return;
            }
            requester.started -= 1;
            requester.cursor = requester.cursor.saturating_sub(1);
            self.sends.complete(None, host);
        }
        if self.draining || !self.sends.entries.is_empty() {
            self.on_none_started(&mut *host.reborrow());
        }
    }

    /// No request is under way. That ends a drain, and is the turn of a request that has failed before its start.
    #[cold]
    #[inline(never)]
    fn on_none_started(&mut self, host: &mut impl Host) {
        let failure = self.sends.entries.front().and_then(|oldest| oldest.failure);
        if let Some(failure) = failure.filter(|_| self.state == State::Rts) {
            self.fail_oldest(failure, host);
        } else if std::mem::take(&mut self.draining) && self.attributes.en_sqd_async_notify {
            host.event(Event::Drained);
        }
    }

    /// A request or a response was lost.
    #[cold]
    fn on_gap(&mut self, host: &mut impl Host) {
        let requester = &mut self.requester;
        if !requester.recovering {
            requester.cwnd.on_loss(requester.limit.since(requester.unacked));
            self.retry(host);
        }
    }

    /// The network is congested, and has lost nothing yet. The CNPs that one flight causes count as one.
    #[cold]
    pub(crate) fn on_cnp(&mut self) {
        let Requester { unacked, limit, notified_until, cwnd, .. } = &mut self.requester;
        let in_flight = limit.since(*unacked);
        let is_same_flight =
            |end: Psn| end == *limit || (1..in_flight).contains(&end.since(*unacked));
        if !notified_until.is_some_and(is_same_flight) {
            *notified_until = Some(*limit);
            cwnd.on_cnp(in_flight);
        }
    }

    pub(crate) fn on_timeout(&mut self, now: Duration, host: &mut impl Host) {
        let requester = &mut self.requester;
        requester.cwnd.on_timeout(requester.limit.since(requester.unacked));
        requester.timer.on_timeout(now);
        self.retry(host);
    }

    fn retry(&mut self, host: &mut impl Host) {
        let Requester { timer, retries, .. } = &mut self.requester;
        let is_exhausted = if timer.fails_by_time {
            timer.has_run_out(&self.attributes)
        } else {
            *retries >= self.attributes.retry_cnt
        };
        if is_exhausted {
            return self.fail_oldest(Failure::NoAnswer, host);
        }
        *retries = retries.saturating_add(1);
        self.rewind(Wait::Ack);
    }

    #[cold]
    fn on_rnr_nak(&mut self, code: u8, host: &mut impl Host) {
        let requester = &mut self.requester;
        requester.rnr_nak_last = true;
        if matches!(requester.timer.wait, Wait::Rnr(_)) {
            return;
        }
        if self.attributes.rnr_retry < RNR_RETRY_INFINITE {
            if requester.rnr_retries >= self.attributes.rnr_retry {
                return self.fail_oldest(Failure::PeerNotReady, host);
            }
            requester.rnr_retries += 1;
        }
        requester.rnr_naks += 1;
        // The peer is alive, so the losses of a long wait for a receive must not add up.
        (requester.retries, requester.timer.timeouts) = (0, 0);
        self.rewind(Wait::Rnr(code));
    }

    pub(crate) fn rewind(&mut self, wait: Wait) {
        let requester = &mut self.requester;
        (requester.next, requester.cursor, requester.reads) = (requester.unacked, 0, 0);
        requester.recovering = true;
        requester.resends += 1;
        requester.timer.start(wait);
    }

    /// Fails the request that holds `psn`. Earlier requests will never get their responses.
    #[cold]
    fn fail_at(&mut self, psn: Psn, failure: Failure, host: &mut impl Host) {
        while self.sends.entries.front().is_some_and(|wqe| psn.since(wqe.first) >= wqe.packets) {
            self.sends.complete(Some(Failure::Flushed), host);
        }
        self.fail_oldest(failure, host);
    }

    #[cold]
    pub(crate) fn fail_oldest(&mut self, failure: Failure, host: &mut impl Host) {
        if !self.sends.entries.is_empty() {
            self.sends.complete(Some(failure), host);
        }
        if self.qp_type.is_reliable() {
            self.move_to_error(host);
        } else {
            self.state = State::Sqe;
            self.flush_sends(host);
        }
    }
}
