//! The receiver of an RMPP transfer.

use std::time::Duration;

use anyverbs_wire::limits;

use super::{Key, MAX_MESSAGE_LEN, error_segment};
use crate::format::rmpp::{ACK, HEADER_END, RmppStatus, Segment};
use crate::{Dropped, Mad, MadLayer, Received};

/// How many segments each ACK allows.
const SEGMENTS_PER_ACK: u32 = 64;
/// How long a whole transfer may take.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(40);
/// How long a completed transfer is kept, in case its last ACK was lost.
const COMPLETED_RETENTION: Duration = Duration::from_secs(10);

pub(super) struct Incoming {
    pub deadline: Duration,
    first: Received,
    /// The reassembly buffer; `None` once the message has been delivered.
    message: Option<Vec<u8>>,
    /// The last segment that has come in order.
    arrived: u32,
    /// The last segment that the sender has been allowed to send.
    window_last: u32,
}

impl MadLayer {
    /// Handles a DATA segment. `request_waiting` says that a request awaits this response, so a
    /// completed transfer with the same key is an earlier one.
    pub(super) fn on_data(
        &mut self,
        now: Duration,
        key: Key,
        segment: &Segment,
        received: Received,
        request_waiting: bool,
    ) -> Result<(), Dropped> {
        let headers = received.mad.header.class.segment_headers().unwrap_or(HEADER_END);
        let known = self.transfers.incoming.get(&key);
        if segment.first && known.is_none_or(|known| request_waiting && known.message.is_none()) {
            self.begin_incoming(now, key, &received, headers)?;
        }
        let transfer = self.transfers.incoming.get_mut(&key).ok_or(Dropped::Segment)?;
        let (address, arrived) = (transfer.first.address, transfer.arrived);
        let ack = |transfer: &Incoming| Segment::new(ACK, transfer.arrived, transfer.window_last);
        let Some(message) = transfer.message.as_mut().filter(|_| segment.number == arrived + 1)
        else {
            // Only a duplicate of the newest segment is acknowledged: a resent window would
            // otherwise cause an ACK per segment.
            if segment.number == arrived {
                let ack = ack(transfer);
                self.reply_to_sender(address, &received.mad, &ack);
            }
            return Err(if segment.number <= arrived {
                Dropped::Duplicate
            } else {
                Dropped::Segment
            });
        };

        let data = received.mad.at(headers);
        let stated =
            (segment.length as usize).checked_sub(headers - HEADER_END).filter(|_| segment.last);
        let data = stated.and_then(|length| data.get(..length)).unwrap_or(data);
        if message.len() + data.len() > MAX_MESSAGE_LEN
            || self.transfers.incoming_bytes + data.len() > limits::RMPP_BYTES
        {
            self.abort_incoming(key, RmppStatus::NoResources);
            return Err(Dropped::InboxFull);
        }
        message.extend_from_slice(data);
        self.transfers.incoming_bytes += data.len();
        transfer.arrived += 1;
        let whole = transfer.message.take_if(|_| segment.last);
        if whole.is_none() {
            if transfer.arrived < transfer.window_last {
                return Ok(());
            }
            transfer.window_last += SEGMENTS_PER_ACK;
        }
        let (ack, first) = (ack(transfer), transfer.first.clone());
        if let Some(whole) = &whole {
            transfer.deadline = now + COMPLETED_RETENTION;
            self.transfers.incoming_bytes -= whole.len();
        }
        self.reply_to_sender(address, &received.mad, &ack);
        if whole.is_some() { self.route(Received { reassembled: whole, ..first }) } else { Ok(()) }
    }

    fn begin_incoming(
        &mut self,
        now: Duration,
        key: Key,
        first: &Received,
        headers: usize,
    ) -> Result<(), Dropped> {
        let incoming = &mut self.transfers.incoming;
        if incoming.len() >= limits::RMPP_TRANSFERS {
            incoming.retain(|_, transfer| transfer.message.is_some());
        }
        if incoming.len() >= limits::RMPP_TRANSFERS {
            self.reply_to_sender(
                first.address,
                &first.mad,
                &error_segment(RmppStatus::NoResources),
            );
            return Err(Dropped::InboxFull);
        }
        let mut message = Vec::with_capacity(Mad::LEN);
        message.extend_from_slice(&first.mad.encode()[..headers]);
        self.transfers.incoming_bytes += headers;
        let (deadline, first, message) = (now + TRANSFER_TIMEOUT, first.clone(), Some(message));
        incoming.insert(key, Incoming { deadline, first, message, arrived: 0, window_last: 1 });
        Ok(())
    }

    /// Returns the first segment, if the transfer was unfinished.
    pub(super) fn remove_incoming(&mut self, key: Key) -> Option<Received> {
        let transfer = self.transfers.incoming.remove(&key)?;
        self.transfers.incoming_bytes -= transfer.message?.len();
        Some(transfer.first)
    }

    pub(super) fn abort_incoming(&mut self, key: Key, status: RmppStatus) {
        if let Some(first) = self.remove_incoming(key) {
            self.reply_to_sender(first.address, &first.mad, &error_segment(status));
        }
    }
}
