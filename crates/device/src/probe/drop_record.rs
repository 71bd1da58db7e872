//! What a responder has seen wrong, put where a requester of the same host can read it.
//!
//! A NAK has two bits for its reason, and a dropped packet none. So each process notes on the board
//! why it last turned a packet away, whether or not it has been asked to explain anything.

use std::cell::Cell;

use anyverbs_control::{Counters, Slot};
use anyverbs_transport::{
    Access, Completion, Denial, Failure, MemoryRange, Operation, QpType, State,
};
use anyverbs_wire::{Gid, Qpn};
use serde::{Deserialize, Serialize};

use super::violation::{self, AccessViolation};
use crate::QpId;
use crate::objects::{Bindings, Resources};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum DropReason {
    NoQp,
    State(State),
    OtherType(QpType),
    OtherPeer(Qpn, Gid),
    Psn {
        expected: u32,
        got: u32,
    },
    Qkey {
        own: u32,
        got: u32,
    },
    NoReceive,
    Mtu {
        own: u32,
        got: u32,
    },
    ShortReceive(u64),
    NoRoomForGrh(u64),
    NotEnabled(u32),
    /// The memory that the request names.
    Memory(AccessViolation),
    /// The memory of the receive.
    Buffer(AccessViolation),
    Refused(Failure),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct DropRecord {
    qp: Qpn,
    pub pid: u32,
    pub reason: DropReason,
}

impl DropReason {
    /// What follows "the QP" in a sentence.
    pub fn predicate(self) -> String {
        match self {
            Self::NoQp => "does not exist; it has been destroyed, or the number is wrong".into(),
            Self::State(state @ (State::Reset | State::Init)) => {
                format!("is still in {state}; bring it to RTR before anything is sent to it")
            }
            Self::State(state) => format!("is in {state}"),
            Self::OtherType(kind) => format!("is of another type, {kind}"),
            Self::OtherPeer(qp, gid) => format!(
                "is connected to another peer, QP {qp} at {gid}; check dest_qp_num, and the GID index at both ends"
            ),
            Self::Psn { expected, got } => format!(
                "expects PSN {expected:#x} and gets {got:#x}; its rq_psn must equal the sender's sq_psn"
            ),
            Self::Qkey { own, got } => {
                format!(
                    "has Q_Key {own:#x}, and the datagram has {got:#x}; set remote_qkey to match"
                )
            }
            Self::NoReceive => "has no receive posted".into(),
            Self::Mtu { own, got } => {
                format!(
                    "has a path MTU of {own} and gets packets of {got} bytes; set the same path_mtu at both ends"
                )
            }
            Self::ShortReceive(room) => format!("has posted a receive of only {room} bytes"),
            Self::NoRoomForGrh(room) => format!(
                "has posted a receive of only {room} bytes, too few for the datagram and its 40 bytes of GRH"
            ),
            Self::NotEnabled(right) => {
                format!(
                    "lacks {} in its qp_access_flags",
                    violation::flags(Access::from_bits_truncate(right))
                )
            }
            Self::Memory(violation) => format!("denies the access: {}", violation.in_process(None)),
            Self::Buffer(violation) => {
                format!("has posted a bad receive: {}", violation.in_process(None))
            }
            Self::Refused(failure) => format!("refuses the request: {failure}"),
        }
    }

    /// Whether it is the reason of a NAK that ends a connection.
    pub fn is_refusal(self) -> bool {
        use DropReason::*;
        matches!(
            self,
            Mtu { .. }
                | ShortReceive(_)
                | NoRoomForGrh(_)
                | NotEnabled(_)
                | Memory(_)
                | Buffer(_)
                | Refused(_)
        )
    }
}

/// An error that is yet to be explained.
pub(crate) struct ErrorRecord {
    pub qp: QpId,
    pub failure: Failure,
    /// Absent if only an asynchronous event reports it.
    pub completion: Option<Completion>,
    pub operation: Option<Operation>,
    pub violation: Option<AccessViolation>,
}

pub(crate) struct Witness {
    pub counters: Counters,
    pub explains: bool,
    /// The last access that was denied, and to which QP.
    denied: Cell<Option<(Qpn, MemoryRange, Denial)>>,
    /// The request whose error completion comes next.
    pub failing: Option<Operation>,
    pub records: Vec<ErrorRecord>,
    /// Why the packet that is being delivered was refused.
    pub refusal: Option<Failure>,
}

impl Witness {
    pub fn new(counters: Counters, explains: bool) -> Self {
        let (denied, failing, records, refusal) = Default::default();
        Self { counters, explains, denied, failing, records, refusal }
    }

    #[cold]
    pub fn on_denial(&self, qp: Qpn, range: MemoryRange, denial: Denial) -> Denial {
        self.denied.set(Some((qp, range, denial)));
        denial
    }

    pub fn note(&self, qp: Qpn, sighting: DropReason) {
        let (note, mut bytes) =
            (DropRecord { qp, pid: std::process::id(), reason: sighting }, [0; _]);
        if postcard::to_slice(&note, &mut bytes).is_ok() {
            self.counters.stats_page.publish_drop_record(
                self.counters.slot.0,
                qp.get() as usize,
                &bytes,
            );
        }
    }

    /// What a QP of this host has last seen.
    pub fn read(&self, qp: Qpn) -> Option<DropRecord> {
        let bytes = self.counters.stats_page.drop_record(Slot::of(qp).0, qp.get() as usize);
        postcard::from_bytes(&bytes).ok().filter(|note: &DropRecord| note.qp == qp && qp.get() != 0)
    }

    /// One of our QPs starts afresh.
    pub fn withdraw(&self, qp: Qpn) {
        if self.read(qp).is_some() {
            self.counters.stats_page.publish_drop_record(
                self.counters.slot.0,
                qp.get() as usize,
                &[0; _],
            );
        }
    }
}

impl Resources {
    /// The access that has just been denied to a QP.
    pub fn violation(&self, qp: Qpn) -> Option<AccessViolation> {
        let (_, range, denial) = self.witness.denied.get().filter(|denied| denied.0 == qp)?;
        Some(AccessViolation::new(range, denial, &self.keys))
    }

    /// A QP has failed some work, or with no `completion` has refused a request.
    #[cold]
    pub fn on_failure(
        &mut self,
        bindings: &Bindings,
        failure: Failure,
        completion: Option<Completion>,
    ) {
        let about_memory = matches!(failure, Failure::LocalMemory(_) | Failure::RequestAccess(_));
        let violation = self.violation(bindings.number).filter(|_| about_memory);
        if matches!(
            failure,
            Failure::LocalMemory(Denial::Key) | Failure::RequestAccess(Denial::Key)
        ) && crate::exit::has_inherited_device()
        {
            crate::logging::warn(format_args!(
                "QP {} was given a key that this process does not have; memory that was registered before this process was forked must be registered again",
                bindings.number
            ));
        }
        let witness = &mut self.witness;
        let operation = witness.failing.take();
        if failure != Failure::Flushed {
            anyverbs_control::run_stats::add(
                anyverbs_control::run_stats::RunCounter::ErrorCompletions,
                completion.is_some().into(),
            );
            if operation.is_none() {
                witness.refusal = Some(failure);
                let sighting = match (failure, violation) {
                    (Failure::LocalMemory(_), Some(violation)) => DropReason::Buffer(violation),
                    (_, Some(violation)) => DropReason::Memory(violation),
                    (_, None) => DropReason::Refused(failure),
                };
                witness.note(bindings.number, sighting);
            }
        }
        if witness.explains {
            witness.records.push(ErrorRecord {
                qp: bindings.id,
                failure,
                completion,
                operation,
                violation,
            });
            self.has_deferred_work = true;
        }
    }
}
