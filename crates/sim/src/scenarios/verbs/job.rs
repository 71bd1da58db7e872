//! One work request: what is posted, and the effect that it must have.

use anyverbs_transport::{Access, Data, Operation, QpType, SendFlags, Sge, Status};
use anyverbs_wire::{AtomicOp, Rkey, Trailer};

use crate::endpoint::{Endpoint, MAX_INLINE, MAX_SGES};
use crate::memory::{Memory, NO_KEY, remote};
use crate::world::{World, pattern};

/// The longest message on UC.
pub const MAX_UC_MESSAGE: usize = 6000;

pub struct Job {
    pub operation: Operation,
    pub flags: SendFlags,
    /// The bytes that are to move.
    pub payload: Vec<u8>,
    /// Empty if the payload goes inline.
    pub local: Vec<Sge>,
    /// The peer's memory that the request names.
    pub target: Option<Sge>,
    /// The status that the request must fail with, if it is invalid on purpose.
    pub expected_error: Option<Status>,
}

/// Registers `bytes` as a scatter/gather list of a few buffers of random lengths.
pub fn scatter(world: &mut World, host: usize, mut bytes: &[u8], rights: Access) -> Vec<Sge> {
    let mut list = Vec::new();
    for left in (0..world.rng.u32(1..=MAX_SGES)).rev() {
        let length = if left == 0 { bytes.len() } else { world.rng.usize(..=bytes.len()) };
        list.push(world.memory.register(host, bytes.split_off(..length).unwrap(), rights));
    }
    list
}

fn length(world: &mut World, end: &Endpoint) -> usize {
    let mtu = end.qp.attributes().mtu.bytes() as usize;
    let length = match world.rng.u8(..40) {
        // Long enough for a READ to be split into several requests.
        0 => world.rng.usize(60_000..150_000),
        1..12 => world.rng.usize(..=MAX_INLINE as usize),
        12..24 => (mtu * world.rng.usize(..4) + world.rng.usize(..3)).saturating_sub(1),
        _ => world.rng.usize(..10_000),
    };
    match end.qp.qp_type() {
        QpType::Ud => length.min(mtu),
        QpType::Uc => length.min(MAX_UC_MESSAGE),
        _ => length,
    }
}

impl Job {
    /// The next request of `end`, after the `earlier` ones. `counter` is the word on the peer's host
    /// that the atomics of all connections share.
    pub fn choose(world: &mut World, end: &Endpoint, earlier: &[Self], counter: Sge) -> Self {
        let (number, peer) = (earlier.len() as u32, end.path[1]);
        let choice = match end.qp.qp_type() {
            QpType::Ud => 0,
            QpType::Uc => world.rng.u8(..2),
            _ => world.rng.u8(..14),
        };
        let length = match choice {
            10..13 => 8,
            13 => 0,
            _ => length(world, end),
        };
        let mut payload = pattern(world.rng.u64(..), length);
        let written = earlier.iter().rfind(|job| matches!(job.operation, Operation::Write(..)));
        let target = match (choice, written) {
            (0 | 2 | 3, _) => None,
            // A READ must see the WRITE before it.
            (7, Some(write)) => {
                payload.clone_from(&write.payload);
                write.target
            }
            (7..10, _) => Some(world.memory.register(peer, &payload, Access::REMOTE_READ)),
            (10 | 11, _) => Some(counter),
            _ => Some(world.memory.register(peer, &vec![0; length], Access::REMOTE)),
        };
        let (at, unique) = (remote(target.unwrap_or_default()), world.rng.u64(..));
        let operation = match choice {
            0 => Operation::Send(Trailer::Immediate(number)),
            1 => Operation::Write(at, Some(number)),
            2 => Operation::Send(Trailer::None),
            3 => Operation::Send(Trailer::Invalidate(Rkey(number))),
            4..7 => Operation::Write(at, None),
            7..10 => Operation::Read(at),
            10 => Operation::Atomic(at, AtomicOp::FetchAdd(unique)),
            11 => {
                let compare = world.memory.word(counter);
                Operation::Atomic(at, AtomicOp::CompareSwap { compare, swap: unique })
            }
            12 => Operation::AtomicWrite(at),
            _ => Operation::Flush { remote: at, length: 0, kind: 1 },
        };
        let local = if operation.fetches() {
            scatter(world, end.path[0], &vec![0; payload.len()], Access::LOCAL_WRITE)
        } else if length <= MAX_INLINE as usize && world.rng.bool() {
            Vec::new()
        } else {
            scatter(world, end.path[0], &payload, Access::empty())
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, world.rng.bool());
        flags.set(SendFlags::FENCE, world.one_in(8));
        Self { operation, flags, payload, local, target, expected_error: None }
    }

    /// Changes the request so that the peer must refuse it, if its opcode allows that.
    pub fn make_invalid(&mut self, world: &mut World, peer: usize) {
        let Some(shorter) = self.payload.len().checked_sub(1) else { return };
        let at = match &mut self.operation {
            Operation::Send(_) => return self.expected_error = Some(Status::RemoteInvalidRequest),
            Operation::Write(at, _) | Operation::Read(at) | Operation::Atomic(at, _) => at,
            _ => return,
        };
        let error_kind = world.rng.u8(..3);
        let (length, rights) = match error_kind {
            0 => (shorter, Access::REMOTE),
            1 => (shorter + 1, Access::LOCAL_WRITE),
            _ => (shorter + 1, Access::REMOTE),
        };
        let bad_region = world.memory.register(peer, &vec![0; length], rights);
        world.memory.expect_denial(bad_region);
        *at = remote(bad_region);
        if error_kind == 2 {
            at.key = Rkey(NO_KEY);
        }
        (self.target, self.expected_error) = (Some(bad_region), Some(Status::RemoteAccess));
    }

    pub fn data(&self) -> Data<'_> {
        if self.local.is_empty() {
            Data::Inline(&self.payload)
        } else {
            Data::Registered(&self.local)
        }
    }

    /// What the request's receive completion must carry, if the request consumes a receive.
    pub fn trailer(&self) -> Option<Trailer> {
        match self.operation {
            Operation::Send(trailer) => Some(trailer),
            Operation::Write(_, immediate) => immediate.map(Trailer::Immediate),
            _ => None,
        }
    }

    fn stores_into(&self) -> Option<Sge> {
        self.target
            .filter(|_| matches!(self.operation, Operation::Write(..) | Operation::AtomicWrite(_)))
    }

    /// Whether the peer's memory shows the request's whole effect, with each byte stored exactly once.
    pub fn has_full_effect(&self, memory: &Memory) -> bool {
        match (self.operation, self.stores_into()) {
            (Operation::Atomic(_, op), _) => memory.original_value(op).is_some(),
            (_, Some(it)) => {
                memory.stored(it) == self.payload.len() && memory.bytes(it) == self.payload
            }
            _ => true,
        }
    }

    /// Whether the peer's memory shows any effect of the request.
    pub fn has_any_effect(&self, memory: &Memory) -> bool {
        match self.operation {
            Operation::Atomic(_, op) => memory.original_value(op).is_some(),
            _ => self.stores_into().is_some_and(|target| memory.stored(target) > 0),
        }
    }

    /// What the request's local buffers must hold after it has succeeded.
    pub fn result(&self, memory: &Memory) -> Vec<u8> {
        match self.operation {
            Operation::Atomic(_, op) => memory.original_value(op).unwrap().to_ne_bytes().into(),
            _ if self.local.is_empty() => Vec::new(),
            _ => self.payload.clone(),
        }
    }
}
