//! The sender of an RMPP transfer.

use std::time::Duration;

use super::Key;
use crate::format::rmpp::{ABORT, ACK, DATA, HEADER_END, RmppStatus, STOP, Segment};
use crate::{Address, Dropped, Mad, MadLayer, Outcome, RetryPolicy, WrId};

/// The longest wait for an ACK.
const MAX_ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// The retry count of a message that is sent without a retry policy, as a response is.
const DEFAULT_RETRIES: u32 = 3;
/// The maximum of unacknowledged segments, whatever window the peer offers.
const MAX_IN_FLIGHT: u32 = 256;

pub(in crate::layer) struct Outgoing {
    pub(super) address: Address,
    /// The headers that every segment repeats.
    pub(super) template: Mad,
    pub(super) deadline: Duration,
    message: Vec<u8>,
    headers: usize,
    retry_policy: RetryPolicy,
    /// What is left of `retry_policy` since the last ACK that made progress.
    remaining: RetryPolicy,
    acknowledged: u32,
    sent: u32,
    /// The last segment that the peer allows.
    window_last: u32,
}

impl Outgoing {
    pub fn new(
        address: Address,
        template: Mad,
        mut message: Vec<u8>,
        given: Option<RetryPolicy>,
    ) -> Self {
        let headers = template.header.class.segment_headers().unwrap_or(HEADER_END);
        message.resize(message.len().max(headers), 0);
        let retry_policy = given.unwrap_or(RetryPolicy::fixed(MAX_ACK_TIMEOUT, DEFAULT_RETRIES));
        Self {
            address,
            template,
            deadline: Duration::MAX,
            message,
            headers,
            retry_policy,
            remaining: retry_policy,
            acknowledged: 0,
            sent: 0,
            window_last: 1,
        }
    }

    pub fn key(&self) -> Key {
        Key::new(self.address, &self.template.header)
    }

    pub fn len(&self) -> usize {
        self.message.len()
    }

    fn count(&self) -> u32 {
        (self.len() - self.headers).div_ceil(Mad::LEN - self.headers).max(1) as u32
    }

    fn segment(&self, number: u32) -> Mad {
        let (data, repeated) = (&self.message[self.headers..], self.headers - HEADER_END);
        let piece = data.chunks(Mad::LEN - self.headers).nth(number as usize - 1).unwrap_or(&[]);
        let (first, last) = (number == 1, number == self.count());
        let length = match (first, last) {
            (_, true) => repeated + piece.len(),
            (true, _) => repeated * self.count() as usize + data.len(),
            _ => 0,
        };
        Segment { first, last, ..Segment::new(DATA, number, length as u32) }
            .to_mad(&self.template, piece)
    }
}

impl MadLayer {
    pub(in crate::layer) fn start_transfer(
        &mut self,
        now: Duration,
        key: Key,
        wr_id: WrId,
        transfer: Outgoing,
    ) {
        self.transfers.outgoing.insert(key, (wr_id, transfer));
        self.send_window(now, key);
    }

    fn send_window(&mut self, now: Duration, key: Key) {
        let Some((_, transfer)) = self.transfers.outgoing.get_mut(&key) else { return };
        let last =
            transfer.window_last.min(transfer.count()).min(transfer.acknowledged + MAX_IN_FLIGHT);
        let segments: Vec<_> = (transfer.sent + 1..=last).map(|it| transfer.segment(it)).collect();
        transfer.sent = transfer.sent.max(last);
        transfer.deadline = transfer.remaining.deadline(now).min(now + MAX_ACK_TIMEOUT);
        let address = transfer.address;
        for segment in segments {
            // A segment that cannot be queued counts as lost, and is resent.
            let _ = self.respond(address, segment);
        }
    }

    pub(super) fn resend_window(&mut self, now: Duration, key: Key) {
        let Some((_, transfer)) = self.transfers.outgoing.get_mut(&key) else { return };
        if !transfer.remaining.retry(now) {
            return self.fail_outgoing(key, Outcome::TimedOut, Some(RmppStatus::TooManyRetries));
        }
        transfer.sent = transfer.acknowledged;
        self.send_window(now, key);
    }

    /// Handles the receiver's ACK, STOP or ABORT.
    pub(super) fn on_reply(
        &mut self,
        now: Duration,
        key: Key,
        reply: &Segment,
    ) -> Result<(), Dropped> {
        let (wr_id, transfer) = self.transfers.outgoing.get_mut(&key).ok_or(Dropped::Segment)?;
        let &Segment { kind, number, length: window_last, .. } = reply;
        let status = match kind {
            STOP | ABORT => None,
            ACK if window_last < number => Some(RmppStatus::WindowTooSmall),
            ACK if number > transfer.count().min(transfer.window_last) => {
                Some(RmppStatus::SegmentTooHigh)
            }
            ACK if number == transfer.count() => {
                let wr_id = *wr_id;
                self.transfers.outgoing.remove(&key);
                self.sends.transferred(now, wr_id).map(|outcome| self.end(wr_id, outcome));
                return Ok(());
            }
            ACK if number <= transfer.acknowledged && window_last <= transfer.window_last => {
                return Err(Dropped::Duplicate);
            }
            ACK => {
                transfer.acknowledged = transfer.acknowledged.max(number);
                transfer.sent = transfer.sent.max(number);
                (transfer.window_last, transfer.remaining) =
                    (transfer.window_last.max(window_last), transfer.retry_policy);
                self.send_window(now, key);
                return Ok(());
            }
            _ => Some(RmppStatus::BadType),
        };
        self.fail_outgoing(key, Outcome::Unreachable, status);
        status.map_or(Ok(()), |_| Err(Dropped::Segment))
    }
}
