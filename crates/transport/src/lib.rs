//! The InfiniBand transport: one queue pair as a state machine.
//!
//! Requests, packets and the time go in; frames, completions and deadlines come out. The crate
//! does no I/O and reads no clock. It reaches memory and completion queues through a [`Host`],
//! and the wire through a [`Link`].
//!
//! A [`Qp`] plays three parts. The *requester* turns posted work into packets, the *completer*
//! turns their ACKs and responses into completions, and the *responder* serves the peer's requests.

#![forbid(unsafe_code)]

mod attributes;
mod completer;
mod completion;
mod congestion;
mod fifo;
mod handover;
mod host;
mod inspection;
mod link;
mod one_sided;
mod qp;
mod receive_queue;
mod requester;
mod responder;
mod responses;
mod scatter;
mod send_queue;
mod timer;
mod transitions;
mod unreliable;
mod work;

pub use anyverbs_wire::limits;
pub use attributes::{AttrMask, Attributes, QpAttr, QpType, Route, State};
pub use completion::{Completion, Failure, STATUS_NAMES, Sender, Status, WcOpcode};
pub use fifo::Fifo;
pub use handover::ResponderState;
pub use host::{Access, Denial, Event, Host, LocalMemory, MemoryRange, PdId};
pub use inspection::{Outstanding, Waiting};
pub use link::{
    Blocked, Discard, Fill, Flight, Frame, Lag, Link, Offer, Packet, PathLimits, SendError,
    fill_from,
};
pub use one_sided::OneSided;
pub use qp::{Qp, QpCap};
pub use receive_queue::ReceiveQueue;
pub use requester::Posted;
pub use transitions::ModifyError;
pub use work::{Bind, Data, Destination, Operation, PostError, Remote, Request, SendFlags, Sge};
