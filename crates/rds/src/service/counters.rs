//! The counters of `RDS_INFO_COUNTERS`, under Linux's names where it has the same.

use std::cell::Cell;

use strum::VariantArray;

use crate::shared::queue::INBOX;
use crate::shared::{ControlBlock, Word};

#[derive(Clone, Copy, Debug, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Counter {
    ConnReset,
    RecvDropBadChecksum,
    RecvDropBadHeader,
    RecvDropOldSeq,
    RecvDropNoSock,
    RecvDropDeadSock,
    RecvDelivered,
    RecvQueued,
    RecvDelayedRetry,
    RecvAckRequired,
    RecvRdmaBytes,
    RecvPing,
    SendQueueEmpty,
    SendQueueFull,
    SendDelayedRetry,
    SendAckRequired,
    SendQueued,
    SendDirect,
    SendRdma,
    SendRdmaBytes,
    SendPong,
    CopyToUser,
    CopyFromUser,
    CongUpdateQueued,
    CongUpdateReceived,
    CongSendError,
    CongSendBlocked,
    RecvBytesAddedToSock,
    RecvBytesFreedFromsock,
    AtomicCswp,
    AtomicFadd,
    IbConnectRaced,
    IbListenClosedStale,
    IbEvtHandlerCall,
    IbTxCqEvent,
    IbTxRingFull,
    IbTxThrottle,
    IbTxCreditUpdates,
    /// As in Linux, this counter and `IbTxCqEvent` count completions. Send completions are polled only
    /// when something waits for them.
    IbRxCqEvent,
    /// The completion events of receive CQs.
    IbRxCqWakeup,
    IbRxRingEmpty,
    IbRxRefillFromCq,
    IbRxCreditUpdates,
    IbAckSent,
    IbAckSendFailure,
    IbAckSendDelayed,
    IbAckSendPiggybacked,
    IbAckReceived,
    IbAtomicCswp,
    IbAtomicFadd,
    TcpDataReadyCalls,
    TcpWriteSpaceCalls,
    TcpSndbufFull,
    TcpConnectRaced,
    TcpListenClosedStale,
}

/// What processes count in their sockets.
const IN_SOCKETS: &[(Word, Counter)] = &[
    (Word::Received, Counter::RecvDelivered),
    (Word::ReceivedBytes, Counter::CopyToUser),
    (Word::DeliveredBytes, Counter::RecvBytesAddedToSock),
    (Word::SentDirectlyBytes, Counter::CopyFromUser),
    (Word::SentToClosed, Counter::RecvDropDeadSock),
    // Such a message has left the send queue when its send returns.
    (Word::SentDirectly, Counter::SendQueueEmpty),
    (Word::Delivered, Counter::RecvQueued),
    (Word::SentDirectly, Counter::SendQueued),
    (Word::SentDirectly, Counter::SendDirect),
    (Word::QueueFull, Counter::SendQueueFull),
    (Word::CongestionErrors, Counter::CongSendError),
    (Word::CongestionWaits, Counter::CongSendBlocked),
];

#[derive(Clone)]
pub struct Counters([Cell<u64>; Counter::VARIANTS.len()]);

impl Default for Counters {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Cell::new(0)))
    }
}

impl Counters {
    pub fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].update(|count| count.wrapping_add(amount));
    }

    pub fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub fn add_socket(&self, socket: &ControlBlock) {
        IN_SOCKETS.iter().for_each(|&(word, counter)| self.add(counter, socket.get(word)));
        let unread = if socket.is(Word::Closed) { 0 } else { INBOX.level(socket).bytes };
        let freed = socket.get(Word::DeliveredBytes).saturating_sub(unread);
        self.add(Counter::RecvBytesFreedFromsock, freed);
    }

    pub fn list(&self) -> Vec<(String, u64)> {
        let names = Counter::VARIANTS.iter().map(|counter| <&str>::from(counter).into());
        names.zip(self.0.iter().map(Cell::get)).collect()
    }
}
