//! The receiving end of a transfer.

use std::time::Duration;

use anyverbs_wire::limits;

use super::{Key, LONGEST_MESSAGE, failure};
use crate::format::rmpp::{ACK, END, Fault, Segment};
use crate::{Dropped, Mad, MadLayer, Received};

/// How many segments each ACK allows.
const WINDOW: u32 = 64;
/// How long a whole transfer may take.
const ALLOWED: Duration = Duration::from_secs(40);
/// How long a finished one is remembered, in case its last ACK was lost.
const REMEMBERED: Duration = Duration::from_secs(10);

pub(super) struct Incoming {
    pub deadline: Duration,
    first: Received,
    /// None once it has been delivered.
    message: Option<Vec<u8>>,
    /// The last segment that has come in order.
    arrived: u32,
    /// The last that the sender has been allowed.
    window: u32,
}

impl MadLayer {
    /// `asked_anew` says that a request waits for it, so a finished transfer is an earlier one.
    pub(super) fn on_data(
        &mut self,
        now: Duration,
        key: Key,
        segment: &Segment,
        received: Received,
        asked_anew: bool,
    ) -> Result<(), Dropped> {
        let headers = received.mad.header.class.segment_headers().unwrap_or(END);
        let known = self.transfers.incoming.get(&key);
        if segment.first && known.is_none_or(|known| asked_anew && known.message.is_none()) {
            self.begin_incoming(now, key, &received, headers)?;
        }
        let transfer = self.transfers.incoming.get_mut(&key).ok_or(Dropped::Segment)?;
        let (address, arrived) = (transfer.first.address, transfer.arrived);
        let ack = |transfer: &Incoming| Segment::new(ACK, transfer.arrived, transfer.window);
        let Some(message) = transfer.message.as_mut().filter(|_| segment.number == arrived + 1)
        else {
            // Only the repeat of the newest is answered, or a resent window would draw a flood.
            if segment.number == arrived {
                let ack = ack(transfer);
                self.tell_sender(address, &received.mad, &ack);
            }
            return Err(if segment.number <= arrived {
                Dropped::Duplicate
            } else {
                Dropped::Segment
            });
        };

        let data = received.mad.at(headers);
        let stated = (segment.length as usize).checked_sub(headers - END).filter(|_| segment.last);
        let data = stated.and_then(|length| data.get(..length)).unwrap_or(data);
        if message.len() + data.len() > LONGEST_MESSAGE
            || self.transfers.incoming_bytes + data.len() > limits::RMPP_BYTES
        {
            self.give_up_incoming(key, Fault::NoResources);
            return Err(Dropped::InboxFull);
        }
        message.extend_from_slice(data);
        self.transfers.incoming_bytes += data.len();
        transfer.arrived += 1;
        let whole = transfer.message.take_if(|_| segment.last);
        if whole.is_none() {
            if transfer.arrived < transfer.window {
                return Ok(());
            }
            transfer.window += WINDOW;
        }
        let (ack, first) = (ack(transfer), transfer.first.clone());
        if let Some(whole) = &whole {
            transfer.deadline = now + REMEMBERED;
            self.transfers.incoming_bytes -= whole.len();
        }
        self.tell_sender(address, &received.mad, &ack);
        if whole.is_some() { self.route(Received { whole, ..first }) } else { Ok(()) }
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
            self.tell_sender(first.address, &first.mad, &failure(Fault::NoResources));
            return Err(Dropped::InboxFull);
        }
        let mut message = Vec::with_capacity(Mad::LEN);
        message.extend_from_slice(&first.mad.encode()[..headers]);
        self.transfers.incoming_bytes += headers;
        let (deadline, first, message) = (now + ALLOWED, first.clone(), Some(message));
        incoming.insert(key, Incoming { deadline, first, message, arrived: 0, window: 1 });
        Ok(())
    }

    /// Returns the first segment, if the transfer was unfinished.
    pub(super) fn forget_incoming(&mut self, key: Key) -> Option<Received> {
        let transfer = self.transfers.incoming.remove(&key)?;
        self.transfers.incoming_bytes -= transfer.message?.len();
        Some(transfer.first)
    }

    pub(super) fn give_up_incoming(&mut self, key: Key, fault: Fault) {
        if let Some(first) = self.forget_incoming(key) {
            self.tell_sender(first.address, &first.mad, &failure(fault));
        }
    }
}
