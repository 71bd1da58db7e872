//! What a queue pair needs from the device around it.

use std::any::Any;
use std::ops::DerefMut;

use anyverbs_wire::{AtomicOp, Rkey};

use crate::{Bind, Completion, Failure, Operation, ReceiveQueue};

bitflags::bitflags! {
    /// Rights on memory. The values are those of `ibv_access_flags`; reading locally needs none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    #[serde(from = "u32", into = "u32")]
    pub struct Access: u32 {
        /// Receives, READs and atomics of this process may store here.
        const LOCAL_WRITE = 1;
        /// A peer may WRITE here.
        const REMOTE_WRITE = 1 << 1;
        /// A peer may READ from here.
        const REMOTE_READ = 1 << 2;
        /// A peer may run atomics here.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound here.
        const BIND = 1 << 4;
        /// Addresses count from the start of the range.
        const ZERO_BASED = 1 << 5;
        /// The pages need not exist until they are used.
        const ON_DEMAND = 1 << 6;
        /// A peer may flush its writes to global visibility.
        const FLUSH_GLOBAL = 1 << 8;
        /// A peer may flush its writes to persistence.
        const FLUSH_PERSISTENT = 1 << 9;
    }
}

impl From<u32> for Access {
    fn from(bits: u32) -> Self {
        Self::from_bits_retain(bits)
    }
}

impl From<Access> for u32 {
    fn from(access: Access) -> Self {
        access.bits()
    }
}

impl Access {
    /// Not a right but a permission to the device: a peer's WRITEs may reach this memory in any order.
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(1 << 20);

    /// The rights that a peer exercises.
    pub const REMOTE: Self = Self::REMOTE_WRITE
        .union(Self::REMOTE_READ)
        .union(Self::REMOTE_ATOMIC)
        .union(Self::FLUSH_GLOBAL)
        .union(Self::FLUSH_PERSISTENT);

    /// The rights that a FLUSH needs. The low two bits of its `kind` are its placement types.
    pub fn for_flush(kind: u32) -> Self {
        Self::from_bits_truncate((kind & 3) * Self::FLUSH_GLOBAL.bits())
    }
}

/// A protection domain: keys work only on queues of their own domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PdId(pub u32);

/// A range of memory as a request names it, not yet checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryRange {
    /// The domain of the queue that asks.
    pub pd: PdId,
    /// A remote key if `access` is a remote right, and else a local one.
    pub key: u32,
    /// The first byte, as the key addresses it.
    pub address: u64,
    /// The number of bytes. With none, only the key and the rights are checked.
    pub length: u32,
    /// The right needed.
    pub access: Access,
}

/// Memory as the host and its links know it, and an offset in it. The transport only passes it on.
pub type LocalMemory<'a> = (&'a dyn Any, u64);

/// Why memory may not be touched.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
pub enum Denial {
    /// No region or window has the key.
    #[error("the key names no registered memory")]
    Key,
    /// The key is of another protection domain, or bound to another QP.
    #[error("the key belongs to another protection domain or QP")]
    Domain,
    /// The range leaves the region.
    #[error("the range is not within the registered memory")]
    Range,
    /// The region lacks the right.
    #[error("the memory was registered without the access right")]
    Rights,
    /// The program has unmapped or protected the memory since it registered it.
    #[error("the registered memory is no longer mapped, or is protected")]
    Unmapped,
    /// An atomic's memory is not aligned to eight bytes.
    #[error("the memory is not aligned to 8 bytes")]
    Alignment,
    /// The window is not in a state, or of a type, that allows this.
    #[error("the memory window's type or state does not allow it")]
    Window,
}

/// What happens to a queue pair apart from its completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The first packet arrived while the QP was in RTR.
    Established,
    /// In SQD, the last request that had started has completed.
    Drained,
    /// The responder refused a request, and no receive completion says so.
    Refused(Failure),
    /// The QP has entered the error state and flushed its queues.
    EnteredError,
}

/// The device, as one queue pair sees it.
pub trait Host: Sized {
    /// The host, for a call that is not inlined. One that is a few references can give a copy of itself, and so stay
    /// in registers on the usual path.
    fn reborrow(&mut self) -> impl DerefMut<Target: Host> {
        self
    }
    /// Checks a range without touching it.
    fn check(&self, range: MemoryRange) -> Result<(), Denial>;
    /// Checks a range and copies it out.
    fn read(&self, range: MemoryRange, into: &mut [u8]) -> Result<(), Denial>;
    /// [`read`](Self::read), if nothing is in its way. False says nothing of the range, and leaves no trace.
    fn try_read(&self, range: MemoryRange, into: &mut [u8]) -> bool {
        self.read(range, into).is_ok()
    }
    /// The memory of a range that passes its checks, if a link could copy from or to it there.
    fn lend(&self, _range: MemoryRange) -> Option<LocalMemory<'_>> {
        None
    }
    /// Checks a range and stores into it. The last bytes become visible last.
    fn write(&mut self, range: MemoryRange, from: &[u8]) -> Result<(), Denial>;
    /// [`write`](Self::write), as [`try_read`](Self::try_read) is `read`. False may leave some bytes stored.
    fn try_write(&mut self, range: MemoryRange, from: &[u8]) -> bool {
        self.write(range, from).is_ok()
    }
    /// Checks a range of eight bytes, updates it in one step and returns its old value.
    fn update(&mut self, range: MemoryRange, op: AtomicOp) -> Result<u64, Denial>;
    /// Binds a memory window.
    fn bind(&mut self, pd: PdId, bind: &Bind) -> Result<(), Denial>;
    /// Makes the key of a window invalid, unless another QP has bound it.
    fn invalidate(&mut self, pd: PdId, key: Rkey) -> Result<(), Denial>;
    /// The domain of the XRC shared receive queue with this number, if this QP may use it.
    fn xrc_srq_pd(&self, srq: u32) -> Option<PdId>;
    /// Takes a receive from the QP's shared queue, or from the XRC one named, if there is one.
    fn take_from_srq(&mut self, srq: Option<u32>, into: &mut ReceiveQueue) -> bool;
    /// Delivers a completion.
    fn complete(&mut self, completion: Completion);
    /// [`complete`](Self::complete), for one that is known to be of the send queue.
    fn complete_send(&mut self, completion: Completion) {
        self.complete(completion);
    }
    /// Names the request whose error completion is delivered next.
    fn failing(&mut self, _operation: &Operation) {}
    /// Reports an event.
    fn event(&mut self, event: Event);
}
