//! The ring of posted requests.

use anyverbs_wire::{Psn, Qpn};

use crate::scatter::{self, Buffer, SgList, WqeStorage};
use crate::{
    Access, Completion, Data, Denial, Destination, Failure, Fifo, Host, MemoryRange, Operation,
    PdId, PostError, QpCap, QpType, Request, Route, SendFlags, Sge, WcOpcode, limits,
};

/// A work queue entry: a request that has passed its checks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wqe {
    pub id: u64,
    pub operation: Operation,
    /// `SIGNALED` is set if the QP signals all requests.
    pub flags: SendFlags,
    opcode: WcOpcode,
    pub length: u32,
    /// The number of the remote XRC SRQ.
    pub srq: u32,
    /// The WQE's PSNs, assigned when it starts. A local operation takes none.
    pub first: Psn,
    pub packets: u32,
    /// An error that is reported once all earlier WQEs have completed.
    pub failure: Option<Failure>,
    /// Inline data has an empty list. Its slot also finds the WQE's other parts in [`WqeData`].
    list: SgList,
    is_inline: bool,
}

impl Wqe {
    #[inline(always)]
    pub fn with_psns(&self, first: Psn, packets: u32) -> Self {
        Self { first, packets, ..*self }
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct UdDest {
    pub route: Route,
    pub qp: Qpn,
    pub qkey: u32,
}

/// The parts of the WQEs that vary in size.
#[derive(Debug)]
pub(crate) struct WqeData {
    pd: PdId,
    sges: WqeStorage<Sge>,
    inline: WqeStorage<u8>,
    ud_dests: WqeStorage<UdDest>,
}

impl WqeData {
    pub fn pd(&self) -> PdId {
        self.pd
    }

    /// The registered memory of an entry; inline data has none.
    #[inline(always)]
    pub fn buffer<'a>(&'a self, wqe: &'a Wqe) -> Buffer<'a> {
        Buffer { pd: self.pd, list: &wqe.list, storage: &self.sges }
    }

    pub fn sges<'a>(&'a self, wqe: &'a Wqe) -> &'a [Sge] {
        self.sges.sges(&wqe.list)
    }

    #[inline]
    pub fn ud_dest(&self, wqe: &Wqe) -> &UdDest {
        &self.ud_dests.get(wqe.list.slot(), 1)[0]
    }

    /// Where a WQE's data is, if it is in one piece.
    #[inline(always)]
    pub fn source(&self, wqe: &Wqe) -> Source<'_> {
        if wqe.is_inline {
            return Source::Inline(self.inline.get(wqe.list.slot(), wqe.length as usize));
        }
        let range = self.buffer(wqe).only_range(0, wqe.length as usize, Access::empty());
        range.map_or(Source::Scattered, Source::Registered)
    }

    /// Copies out a WQE's data from `offset` on.
    #[inline(always)]
    pub fn gather(
        &self,
        wqe: &Wqe,
        host: &impl Host,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), Denial> {
        if self.source(wqe).try_copy(host, offset, into) {
            Ok(())
        } else {
            self.buffer(wqe).gather(host, offset, into)
        }
    }
}

/// Where a WQE's data is.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Inline(&'a [u8]),
    Registered(MemoryRange),
    Scattered,
}

impl Source<'_> {
    /// Copies out the data from `offset` on, if that is one plain copy. Says whether it has.
    #[inline(always)]
    pub fn try_copy(self, host: &impl Host, offset: usize, into: &mut [u8]) -> bool {
        match self {
            Self::Inline(bytes) => {
                into.copy_from_slice(&bytes[offset..][..into.len()]);
                true
            }
            Self::Registered(range) => {
                let Some(address) = range.address.checked_add(offset as u64) else { return false };
                host.try_read(MemoryRange { address, length: into.len() as u32, ..range }, into)
            }
            Self::Scattered => false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct SendQueue {
    /// The requests that have not completed, oldest first.
    pub entries: Fifo<Wqe>,
    data: WqeData,
    depth: u32,
    /// As on an adapter, an entry stays taken until a completion that covers it is polled.
    taken: u32,
    /// Unsignalled requests that completed since the last completion.
    unsignaled: u32,
}

impl SendQueue {
    pub fn new(qp_type: QpType, pd: PdId, capacity: &QpCap) -> Self {
        let depth = capacity.sends;
        Self {
            entries: Fifo::new(depth),
            data: WqeData {
                pd,
                sges: WqeStorage::for_lists(depth, capacity.send_sges),
                inline: WqeStorage::new(depth, capacity.inline),
                ud_dests: WqeStorage::new(depth, (qp_type == QpType::Ud).into()),
            },
            depth,
            taken: 0,
            unsignaled: 0,
        }
    }

    /// How many more requests fit.
    #[inline]
    pub fn room(&self) -> u32 {
        self.depth - self.taken
    }

    #[cold]
    pub fn why_full(&self) -> PostError {
        let all_unreported =
            self.depth > 0 && self.unsignaled + self.entries.len() as u32 == self.depth;
        let signalled = |wqe: &Wqe| wqe.flags.contains(SendFlags::SIGNALED);
        if all_unreported && !self.entries.iter().any(signalled) {
            PostError::FullOfUnsignaled(self.depth)
        } else {
            PostError::Full
        }
    }

    /// Checks all but the room for a request, and returns its length.
    #[inline(always)]
    pub fn check(&self, qp_type: QpType, request: &Request<'_>) -> Result<u64, PostError> {
        let addressed = match request.destination {
            Destination::Datagram { .. } => qp_type == QpType::Ud,
            Destination::XrcSrq(_) => qp_type == QpType::XrcSend,
            Destination::Peer => qp_type != QpType::Ud,
        };
        if !addressed || !request.operation.runs_on(qp_type) {
            return Err(PostError::Operation(qp_type));
        }
        let length = match request.data {
            Data::Registered(sges) if sges.len() > self.data.sges.stride() as usize => {
                return Err(PostError::TooManySges(self.data.sges.stride()));
            }
            Data::Registered(sges) => scatter::total(sges),
            Data::Inline(_) if request.operation.fetches() => {
                return Err(PostError::Operation(qp_type));
            }
            Data::Inline(bytes) if bytes.len() > self.data.inline.stride() as usize => {
                return Err(PostError::InlineTooLong(self.data.inline.stride()));
            }
            Data::Inline(bytes) => bytes.len() as u64,
        };
        match request.operation {
            Operation::Atomic(..) if length < 8 => Err(PostError::AtomicLength),
            Operation::AtomicWrite(_) if length != 8 => Err(PostError::AtomicLength),
            Operation::Atomic(..) => Ok(8),
            Operation::Flush { .. } | Operation::Bind(_) | Operation::Invalidate(_) => Ok(0),
            _ => Ok(length),
        }
    }

    /// Adds a request that has passed its [checks](Self::check) and has room, and returns a copy of its WQE. That has
    /// the PSN `first` until it starts, and `forced_flags` beside its own.
    #[inline(always)]
    pub fn push(
        &mut self,
        request: &Request<'_>,
        length: u64,
        forced_flags: SendFlags,
        first: Psn,
    ) -> Wqe {
        let slot = self.entries.next_slot() as u32;
        let entry = self.entries.push_slot();
        self.taken += 1;
        let sges = match request.data {
            Data::Registered(sges) => sges,
            Data::Inline(bytes) => {
                self.data.inline.put(slot, bytes);
                &[]
            }
        };
        let list = self.data.sges.put_list(slot, sges);
        let mut srq = 0;
        match request.destination {
            Destination::Peer => {}
            Destination::XrcSrq(number) => srq = number,
            Destination::Datagram { route, qp, qkey } => {
                self.data.ud_dests.put(slot, &[UdDest { route: *route, qp, qkey }]);
            }
        }
        let is_too_long = length > limits::MESSAGE.into();
        let wqe = Wqe {
            id: request.id,
            operation: request.operation,
            flags: request.flags | forced_flags,
            opcode: WcOpcode::of(&request.operation),
            length: length as u32,
            srq,
            first,
            packets: 1,
            failure: is_too_long.then_some(Failure::TooLong),
            list,
            is_inline: matches!(request.data, Data::Inline(_)),
        };
        *entry = wqe;
        wqe
    }

    #[inline(always)]
    pub fn data(&self) -> &WqeData {
        &self.data
    }

    /// Ends the oldest request, which must be there. A failed one gives a completion, signalled or not.
    #[inline(always)]
    pub fn complete(&mut self, failure: Option<Failure>, host: &mut impl Host) {
        let wqe = &self.entries[0];
        let frees = self.unsignaled + 1;
        let completion =
            Completion { frees, ..Completion::new(wqe.id, wqe.opcode, failure, wqe.length) };
        if failure.is_some() {
            host.failing(&wqe.operation);
        }
        let is_signalled = failure.is_some() || wqe.flags.contains(SendFlags::SIGNALED);
        self.entries.discard(1);
        if is_signalled {
            self.unsignaled = 0;
            host.complete_send(completion);
        } else {
            self.unsignaled = frees;
        }
    }

    /// How many entries are taken by requests that have completed.
    pub fn completed(&self) -> u32 {
        self.taken - self.entries.len() as u32
    }

    #[inline]
    pub fn free(&mut self, count: u32) {
        debug_assert!(count <= self.completed());
        self.taken -= count;
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        (self.taken, self.unsignaled) = (0, 0);
    }
}
