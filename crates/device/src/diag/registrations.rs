//! `--check`: MRs that are used after the program has given up their pages.
//!
//! Releasing the pages is no misuse by itself: a registration cache hears of it only afterwards.

use anyverbs_control::Finding;
use anyverbs_sys::pin::{self, Departure, Staleness};
use anyverbs_transport::{Denial, Failure, Packet, Sge};
use anyverbs_wire::{Body, Qpn, Reth};

use crate::diag::findings::Findings;
use crate::diag::posted::{Posted, Queue};
use crate::engine::objects::resources::Resources;
use crate::logging::Origins;

/// Bytes of an MR whose pages are no longer at their address.
pub(super) struct StaleBytes {
    key: u32,
    address: u64,
    length: u32,
    staleness: Staleness,
}

impl StaleBytes {
    fn find(resources: &Resources, key: u32, address: u64, length: u32) -> Option<Self> {
        let bytes = resources.common().lock().keys().bytes(key, address, length)?;
        Some(Self { key, address, length, staleness: bytes.staleness()? })
    }

    /// The first such bytes in a request's or a receive's buffer.
    #[inline]
    pub fn of(resources: &Resources, posted: &Posted) -> Option<Self> {
        let find = |sge: &Sge| Self::find(resources, sge.key.0, sge.address, sge.length);
        pin::any_is_stale().then(|| posted.sges.iter().find_map(find))?
    }

    pub fn origins(&self) -> Origins {
        let Staleness { pinned_by, release } = self.staleness.clone();
        let release = release.map(|(departure, trace)| match departure {
            Departure::Lost => ("found released in", trace),
            _ => ("released by", trace),
        });
        release.into_iter().chain([("registered by", pinned_by)]).collect()
    }

    fn misuse(&self) -> String {
        let Self { key, address, length, staleness } = self;
        let how = match staleness.release {
            Some((Departure::Unmapped, _)) => "unmapped or replaced",
            Some((Departure::Discarded, _)) => "discarded",
            Some((Departure::Moved, _)) => "moved",
            Some((Departure::Lost, _)) | None => "released",
        };
        format!(
            "MR {key:#x} is stale: the pages of bytes {address:#x}..{:#x} were {how} after it was registered, and an adapter goes on with the old ones; deregister it when its memory is released",
            address.saturating_add((*length).into())
        )
    }
}

/// Looks at the buffer of a request or a receive that is being posted.
#[inline]
pub(super) fn on_posted(
    findings: &mut Findings,
    resources: &Resources,
    queue: Queue,
    posted: &mut Posted,
) {
    if let Some(stale) = StaleBytes::of(resources, posted) {
        posted.was_stale = true;
        posted.report(findings, Finding::StaleRegistration, queue, stale.misuse(), stale.origins());
    }
}

/// A peer's request that names stale bytes. It is a use of them unless its QP drops it.
pub(super) struct RemoteUse {
    name: &'static str,
    qp: Qpn,
    bytes: StaleBytes,
}

impl RemoteUse {
    pub fn of(resources: &Resources, packet: &Packet<'_>) -> Option<Self> {
        let (name, Reth { address, key, length }) = match packet.header.body {
            _ if !pin::any_is_stale() => return None,
            Body::Write { target, .. } => ("WRITE", target?),
            Body::Read(reth) => ("READ", reth),
            Body::Atomic(address, key, _) => ("atomic", Reth { address, key, length: 8 }),
            Body::AtomicWrite(reth) => ("ATOMIC_WRITE", reth),
            _ => return None,
        };
        let bytes = StaleBytes::find(resources, key.0, address, length)?;
        Some(Self { name, qp: packet.header.dest, bytes })
    }

    /// Whether a request that is dropped for this reason has been a use all the same.
    pub fn survives(refusal: Option<Failure>) -> bool {
        refusal == Some(Failure::RequestAccess(Denial::Unmapped))
    }

    pub fn report(self, findings: &mut Findings) {
        let Self { name, qp, bytes } = self;
        let misuse = format_args!("a peer's {name} to QP {qp}: {}", bytes.misuse());
        findings.report(Finding::StaleRegistration, misuse, bytes.origins());
    }
}
