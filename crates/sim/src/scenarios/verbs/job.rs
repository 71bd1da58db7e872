//! One request: what is posted, and what must come of it.

use anyverbs_transport::{Access, Data, Kind, Operation, SendFlags, Sge, Status};
use anyverbs_wire::{AtomicOp, Rkey, Trailer};

use crate::end::{End, MOST_INLINE, MOST_SGES};
use crate::memory::{Memory, NO_KEY, remote};
use crate::world::{World, pattern};

/// The longest message on UC.
pub const LONGEST_UNRELIABLE: usize = 6000;

pub struct Job {
    pub operation: Operation,
    pub flags: SendFlags,
    /// The bytes that are to move.
    pub payload: Vec<u8>,
    /// Empty if the payload goes inline.
    pub local: Vec<Sge>,
    /// The peer's memory that it names.
    pub target: Option<Sge>,
    /// How the peer must refuse it, if it is wrong on purpose.
    pub flaw: Option<Status>,
}

/// Bytes, spread over a few buffers of any lengths.
pub fn scatter(world: &mut World, host: usize, mut bytes: &[u8], rights: Access) -> Vec<Sge> {
    let mut list = Vec::new();
    for left in (0..world.rng.u32(1..=MOST_SGES)).rev() {
        let length = if left == 0 { bytes.len() } else { world.rng.usize(..=bytes.len()) };
        list.push(world.memory.register(host, bytes.split_off(..length).unwrap(), rights));
    }
    list
}

fn length(world: &mut World, end: &End) -> usize {
    let mtu = end.qp.attributes().mtu.bytes() as usize;
    let length = match world.rng.u8(..40) {
        // Over one piece of a READ.
        0 => world.rng.usize(60_000..150_000),
        1..12 => world.rng.usize(..=MOST_INLINE as usize),
        12..24 => (mtu * world.rng.usize(..4) + world.rng.usize(..3)).saturating_sub(1),
        _ => world.rng.usize(..10_000),
    };
    match end.qp.kind() {
        Kind::Ud => length.min(mtu),
        Kind::Uc => length.min(LONGEST_UNRELIABLE),
        _ => length,
    }
}

impl Job {
    /// The next request of `end`, after the `earlier` ones. `counter` is the word on which all who
    /// talk to the peer's host run their atomics.
    pub fn choose(world: &mut World, end: &End, earlier: &[Self], counter: Sge) -> Self {
        let (number, peer) = (earlier.len() as u32, end.way[1]);
        let choice = match end.qp.kind() {
            Kind::Ud => 0,
            Kind::Uc => world.rng.u8(..2),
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
            scatter(world, end.way[0], &vec![0; payload.len()], Access::LOCAL_WRITE)
        } else if length <= MOST_INLINE as usize && world.rng.bool() {
            Vec::new()
        } else {
            scatter(world, end.way[0], &payload, Access::empty())
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, world.rng.bool());
        flags.set(SendFlags::FENCE, world.one_in(8));
        Self { operation, flags, payload, local, target, flaw: None }
    }

    /// Makes it a request that the peer must refuse, if it is of a kind that can be.
    pub fn spoil(&mut self, world: &mut World, peer: usize) {
        let Some(shorter) = self.payload.len().checked_sub(1) else { return };
        let at = match &mut self.operation {
            Operation::Send(_) => return self.flaw = Some(Status::RemoteInvalidRequest),
            Operation::Write(at, _) | Operation::Read(at) | Operation::Atomic(at, _) => at,
            _ => return,
        };
        let way = world.rng.u8(..3);
        let (length, rights) = match way {
            0 => (shorter, Access::REMOTE),
            1 => (shorter + 1, Access::LOCAL_WRITE),
            _ => (shorter + 1, Access::REMOTE),
        };
        let bait = world.memory.register(peer, &vec![0; length], rights);
        world.memory.mark_as_bait(bait);
        *at = remote(bait);
        if way == 2 {
            at.key = Rkey(NO_KEY);
        }
        (self.target, self.flaw) = (Some(bait), Some(Status::RemoteAccess));
    }

    pub fn data(&self) -> Data<'_> {
        if self.local.is_empty() {
            Data::Inline(&self.payload)
        } else {
            Data::Registered(&self.local)
        }
    }

    /// What its receive completion must carry, if it takes a receive.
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

    /// Whether the peer's memory shows all of it, and each byte was stored just once.
    pub fn is_in_place(&self, memory: &Memory) -> bool {
        match (self.operation, self.stores_into()) {
            (Operation::Atomic(_, op), _) => memory.found_by(op).is_some(),
            (_, Some(it)) => {
                memory.stored(it) == self.payload.len() && memory.bytes(it) == self.payload
            }
            _ => true,
        }
    }

    /// Whether the peer's memory shows any of it.
    pub fn has_left_a_mark(&self, memory: &Memory) -> bool {
        match self.operation {
            Operation::Atomic(_, op) => memory.found_by(op).is_some(),
            _ => self.stores_into().is_some_and(|target| memory.stored(target) > 0),
        }
    }

    /// What its local buffers must hold after it has succeeded.
    pub fn result(&self, memory: &Memory) -> Vec<u8> {
        match self.operation {
            Operation::Atomic(_, op) => memory.found_by(op).unwrap().to_ne_bytes().into(),
            _ if self.local.is_empty() => Vec::new(),
            _ => self.payload.clone(),
        }
    }
}
