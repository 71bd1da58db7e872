//! The sending end of a transfer.

use std::time::Duration;

use super::Key;
use crate::format::rmpp::{ABORT, ACK, DATA, END, Fault, STOP, Segment};
use crate::{Address, Dropped, Mad, MadLayer, Outcome, Patience, WrId};

/// The longest wait for an ACK.
const ACK_WAIT: Duration = Duration::from_secs(2);
/// Resends for a message whose sender states no patience, as that of a response does not.
const RESENDS: u32 = 3;
/// The most segments unacknowledged, whatever window the peer offers.
const MOST_IN_FLIGHT: u32 = 256;

pub(in crate::layer) struct Outgoing {
    pub(super) address: Address,
    /// Has the headers that every segment repeats.
    pub(super) model: Mad,
    pub(super) deadline: Duration,
    message: Vec<u8>,
    headers: usize,
    patience: Patience,
    /// What is left of `patience` since the last progress.
    left: Patience,
    acknowledged: u32,
    sent: u32,
    /// The last segment that the peer allows.
    window: u32,
}

impl Outgoing {
    pub fn new(
        address: Address,
        model: Mad,
        mut message: Vec<u8>,
        given: Option<Patience>,
    ) -> Self {
        let headers = model.header.class.segment_headers().unwrap_or(END);
        message.resize(message.len().max(headers), 0);
        let patience = given.unwrap_or(Patience::fixed(ACK_WAIT, RESENDS));
        Self {
            address,
            model,
            deadline: Duration::MAX,
            message,
            headers,
            patience,
            left: patience,
            acknowledged: 0,
            sent: 0,
            window: 1,
        }
    }

    pub fn key(&self) -> Key {
        Key::new(self.address, &self.model.header)
    }

    pub fn len(&self) -> usize {
        self.message.len()
    }

    fn count(&self) -> u32 {
        (self.len() - self.headers).div_ceil(Mad::LEN - self.headers).max(1) as u32
    }

    fn segment(&self, number: u32) -> Mad {
        let (data, repeated) = (&self.message[self.headers..], self.headers - END);
        let piece = data.chunks(Mad::LEN - self.headers).nth(number as usize - 1).unwrap_or(&[]);
        let (first, last) = (number == 1, number == self.count());
        let length = match (first, last) {
            (_, true) => repeated + piece.len(),
            (true, _) => repeated * self.count() as usize + data.len(),
            _ => 0,
        };
        Segment { first, last, ..Segment::new(DATA, number, length as u32) }
            .around(&self.model, piece)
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
            transfer.window.min(transfer.count()).min(transfer.acknowledged + MOST_IN_FLIGHT);
        let segments: Vec<_> = (transfer.sent + 1..=last).map(|it| transfer.segment(it)).collect();
        transfer.sent = transfer.sent.max(last);
        transfer.deadline = transfer.left.deadline(now).min(now + ACK_WAIT);
        let address = transfer.address;
        for segment in segments {
            // One that finds no room is as good as lost, and is sent again.
            let _ = self.respond(address, segment);
        }
    }

    pub(super) fn resend_window(&mut self, now: Duration, key: Key) {
        let Some((_, transfer)) = self.transfers.outgoing.get_mut(&key) else { return };
        if !transfer.left.retry(now) {
            return self.fail_outgoing(key, Outcome::TimedOut, Some(Fault::TooManyRetries));
        }
        transfer.sent = transfer.acknowledged;
        self.send_window(now, key);
    }

    /// Takes the receiver's word on a transfer.
    pub(super) fn on_verdict(
        &mut self,
        now: Duration,
        key: Key,
        verdict: &Segment,
    ) -> Result<(), Dropped> {
        let (wr_id, transfer) = self.transfers.outgoing.get_mut(&key).ok_or(Dropped::Segment)?;
        let &Segment { kind, number, length: window, .. } = verdict;
        let fault = match kind {
            STOP | ABORT => None,
            ACK if window < number => Some(Fault::Window),
            ACK if number > transfer.count().min(transfer.window) => Some(Fault::SegmentTooHigh),
            ACK if number == transfer.count() => {
                let wr_id = *wr_id;
                self.transfers.outgoing.remove(&key);
                self.sends.transferred(now, wr_id).map(|outcome| self.end(wr_id, outcome));
                return Ok(());
            }
            ACK if number <= transfer.acknowledged && window <= transfer.window => {
                return Err(Dropped::Duplicate);
            }
            ACK => {
                transfer.acknowledged = transfer.acknowledged.max(number);
                transfer.sent = transfer.sent.max(number);
                (transfer.window, transfer.left) = (transfer.window.max(window), transfer.patience);
                self.send_window(now, key);
                return Ok(());
            }
            _ => Some(Fault::Kind),
        };
        self.fail_outgoing(key, Outcome::Unreachable, fault);
        fault.map_or(Ok(()), |_| Err(Dropped::Segment))
    }
}
