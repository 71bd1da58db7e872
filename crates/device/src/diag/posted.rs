//! `--check`'s record of a request or a receive, from its posting until its completion is polled.

use std::collections::VecDeque;
use std::fmt::Display;

use anyverbs_control::Finding;
use anyverbs_sys::memory::{Fault, Region, overlap};
use anyverbs_sys::trace::Backtrace;
use anyverbs_transport::{Access, MemoryRange, Operation, PdId, Sge};
use anyverbs_wire::Qpn;
use smallvec::SmallVec;

use crate::diag::findings::Findings;
use crate::engine::objects::resources::Resources;
use crate::engine::objects::table::CqId;
use crate::logging::Origins;

#[derive(Clone)]
pub(super) struct Posted {
    /// Absent for a receive.
    pub operation: Option<Operation>,
    pub id: u64,
    pub sges: SmallVec<[Sge; 2]>,
    /// The checksum of what is to be sent, until the program could know that it has been.
    pub checksum: Option<u64>,
    /// Its MR was stale when it was posted, and that has been reported.
    pub was_stale: bool,
    /// The queue that is sure to get its completion.
    pub cq: Option<CqId>,
    pub trace: Backtrace,
}

fn span(sge: &Sge) -> (u64, u64) {
    (sge.address, sge.length.into())
}

/// Takes out the oldest receive with this `wr_id`.
pub(super) fn take_receive(receives: &mut VecDeque<Posted>, id: u64) -> Option<Posted> {
    receives.remove(receives.iter().position(|posted| posted.id == id)?)
}

impl Posted {
    pub fn new(
        operation: Option<Operation>,
        id: u64,
        sges: &[Sge],
        cq: Option<CqId>,
        trace: Backtrace,
    ) -> Self {
        Self { operation, id, sges: sges.into(), checksum: None, was_stale: false, cq, trace }
    }

    pub fn name(&self) -> &'static str {
        self.operation.as_ref().map_or("RECV", Operation::name)
    }

    /// Whether the device stores into its buffer.
    pub fn stores(&self) -> bool {
        self.operation.as_ref().is_none_or(Operation::fetches)
    }

    /// The pairs of its own entries and of `other`'s that name the same addresses.
    pub fn overlaps<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = [&'a Sge; 2]> {
        let pairs = self.sges.iter().flat_map(|own| other.sges.iter().map(move |it| [own, it]));
        pairs.filter(|[own, other]| overlap(span(own), span(other)))
    }

    pub fn length(&self) -> u64 {
        self.sges.iter().map(|sge| u64::from(sge.length)).sum()
    }

    /// The checksum of its buffer now. A key or a range that is wrong gives [`Fault::Bounds`].
    pub fn compute_checksum(&self, resources: &Resources, pd: PdId) -> Result<u64, Fault> {
        self.sges.iter().filter(|sge| sge.length > 0).try_fold(0u64, |sum, sge| {
            let &Sge { address, length, key } = sge;
            let range = MemoryRange { pd, key: key.0, address, length, access: Access::empty() };
            let checksum = |memory: &Region, offset| memory.checksum(offset, length as usize);
            let part = match resources.keys().find(key.0) {
                Some(mr) => mr.resolve(range).map(|(memory, offset)| checksum(memory, offset)),
                None => {
                    let resolved = resources.common().lock().keys().resolve(range, Qpn::default());
                    resolved.map(|(memory, offset)| checksum(&memory, offset))
                }
            };
            Ok(sum.wrapping_mul(3).wrapping_add(part.unwrap_or(Err(Fault::Bounds))?))
        })
    }

    /// Reports a misuse of it. Its own backtrace comes before the `others`.
    #[cold]
    pub fn report(
        &self,
        findings: &mut Findings,
        kind: Finding,
        queue: Queue,
        misuse: impl Display,
        mut others: Origins,
    ) {
        others.insert(0, ("posted by", self.trace.clone()));
        let (name, id) = (self.name(), self.id);
        findings.report(kind, format_args!("{name} wr_id {id} on {queue}: {misuse}"), others);
    }
}

/// Where something has been posted.
#[derive(Clone, Copy, Debug, strum::Display)]
pub(super) enum Queue {
    #[strum(to_string = "QP {0}")]
    Qp(Qpn),
    #[strum(to_string = "an SRQ")]
    Srq,
}
