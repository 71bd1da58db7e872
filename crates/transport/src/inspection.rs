//! What a queue pair is in the middle of, for diagnostics, and errors that `--fault` injects into it.

use std::fmt;

use anyverbs_wire::{AtomicOp, Psn, Trailer};

use crate::timer::Wait;
use crate::{Failure, Operation, Qp, QpType, ReceiveQueue, SendFlags, Sge, State, Status};

/// A request that has been posted and has not completed.
#[derive(Clone, Copy, Debug)]
pub struct Outstanding<'a> {
    /// The `wr_id`.
    pub id: u64,
    /// The operation.
    pub operation: Operation,
    /// The length of the message.
    pub length: u32,
    /// The scatter-gather list.
    pub sges: &'a [Sge],
}

/// What a requester waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waiting {
    /// The oldest unacknowledged PSN.
    pub psn: Psn,
    /// The peer's last response was an RNR NAK.
    pub rnr: bool,
}

impl Qp {
    /// The send queue's requests, oldest first.
    pub fn outstanding(&self) -> impl ExactSizeIterator<Item = Outstanding<'_>> {
        self.sends.entries.iter().map(|wqe| Outstanding {
            id: wqe.id,
            operation: wqe.operation,
            length: wqe.length,
            sges: self.sends.data().sges(wqe),
        })
    }

    /// The receive queue, unless the QP uses an SRQ.
    pub fn receive_queue(&self) -> Option<&ReceiveQueue> {
        self.has_own_receives.then_some(&self.receives)
    }

    /// The size of the receive that the responder took last.
    pub fn last_receive_room(&self) -> u64 {
        self.responder.receive_length.into()
    }

    /// What the requester waits for, if anything.
    pub fn waiting(&self) -> Option<Waiting> {
        let requester = &self.requester;
        (requester.timer.wait != Wait::Idle)
            .then_some(Waiting { psn: requester.unacked, rnr: requester.rnr_nak_last })
    }

    /// Whether any request has ever been acknowledged.
    pub fn has_been_acked(&self) -> bool {
        self.requester.ever_acked
    }

    /// Whether a request with these flags gives a completion.
    #[inline(always)]
    pub fn signals(&self, flags: SendFlags) -> bool {
        (flags | self.forced_flags).contains(SendFlags::SIGNALED)
    }

    /// Makes the request that has just been posted fail, when its turn comes.
    pub fn inject_error(&mut self, status: Status) {
        if let Some(wqe) = self.sends.entries.back_mut() {
            wqe.failure = Some(Failure::Injected(status));
        }
    }
}

impl Operation {
    /// The operation's name in the specification.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Send(Trailer::None) => "SEND",
            Self::Send(Trailer::Immediate(_)) => "SEND_WITH_IMM",
            Self::Send(Trailer::Invalidate(_)) => "SEND_WITH_INV",
            Self::Write(_, None) => "WRITE",
            Self::Write(_, Some(_)) => "WRITE_WITH_IMM",
            Self::Read(_) => "READ",
            Self::Atomic(_, AtomicOp::FetchAdd(_)) => "FETCH_AND_ADD",
            Self::Atomic(..) => "CMP_AND_SWP",
            Self::AtomicWrite(_) => "ATOMIC_WRITE",
            Self::Flush { .. } => "FLUSH",
            Self::Bind(_) => "BIND_MW",
            Self::Invalidate(_) => "LOCAL_INV",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

impl fmt::Display for QpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcSend => "XRC_SEND",
            Self::XrcReceive => "XRC_RECV",
        })
    }
}
