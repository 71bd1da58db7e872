//! A line for each error completion.

use anyverbs_transport::{Failure, Operation, Qp, QpType, Remote, STATUS_NAMES};

use super::drop_record::{DropReason, DropRecord, ErrorRecord, Witness};
use crate::engine::Engine;
use crate::links::Links;
use crate::logging;

impl Engine {
    pub fn explain_mishaps(&mut self) {
        for record in std::mem::take(&mut self.resources.witness.records) {
            let Some(qp) = self.qps.table.find(record.qp).map(|qpc| &qpc.qp) else {
                continue;
            };
            let (number, cause) =
                (qp.number(), self.resources.witness.cause(qp, &record, &self.links));
            let Some(completion) = record.completion else {
                logging::warn(format_args!(
                    "QP {number} has stopped over its peer's request: {cause}"
                ));
                continue;
            };
            let work = record.operation.map_or("RECV", |operation| operation.name());
            let status = STATUS_NAMES.iter().find(|(status, _)| *status == record.failure.status());
            logging::warn(format_args!(
                "{work} wr_id {} failed: {cause} (QP {number}, IBV_WC_{})",
                completion.id,
                status.map_or("", |(_, name)| name)
            ));
        }
    }
}

fn remote(operation: Operation) -> Option<Remote> {
    use Operation::*;
    match operation {
        Write(remote, _)
        | Read(remote)
        | Atomic(remote, _)
        | AtomicWrite(remote)
        | Flush { remote, .. } => Some(remote),
        Send(_) | Bind(_) | Invalidate(_) => None,
    }
}

/// "its peer 0x20c", with as much as is known of where that is.
pub(super) fn its_peer(qp: &Qp) -> String {
    match qp.attributes() {
        it if it.route.local => format!("its peer {}", it.dest),
        it => format!("its peer {} at {}", it.dest, it.route.dest),
    }
}

impl Witness {
    fn peers_note(&self, qp: &Qp) -> Option<DropRecord> {
        let it = qp.attributes();
        // A QP number says nothing about another host's processes.
        (it.route.local || it.route.dest == it.route.source).then(|| self.read(it.dest))?
    }

    /// Why a QP's requests go unanswered.
    pub(super) fn silence(&self, qp: &Qp, links: &Links) -> String {
        let (number, peer, attributes) = (qp.number(), its_peer(qp), qp.attributes());
        let seen = self.peers_note(qp).and_then(|note| match note.reason {
            DropReason::Psn { expected, .. } => {
                let got = attributes.sq_psn.get();
                (got != expected && !qp.has_been_acked())
                    .then_some(DropReason::Psn { expected, got })
            }
            DropReason::NoReceive => None,
            other => Some(other),
        });
        match (seen, links.tap.as_ref().and_then(|tap| tap.injected_fault(&attributes.route))) {
            (Some(seen), _) => format!("QP {number} gets no answer: {peer} {}", seen.predicate()),
            (_, Some(handicap)) => format!("QP {number} gets no answer from {peer}: {handicap}"),
            _ if qp.has_been_acked() => format!(
                "QP {number} gets no answer any more: {peer} is stopped or cut off, or every packet is lost"
            ),
            _ if attributes.route.local => format!(
                "QP {number} gets no answer: {peer} is stopped, cut off, or sends its answers elsewhere; check the dest_qp_num that it was given"
            ),
            _ => format!(
                "QP {number} gets no answer from {peer}; check its state, the QP numbers, PSNs and GID index at both ends, and the path (`anyverbs ping {}`)",
                qp.attributes().route.dest.ip()
            ),
        }
    }

    fn cause(&self, qp: &Qp, record: &ErrorRecord, links: &Links) -> String {
        let &ErrorRecord { failure, operation, violation, completion, .. } = record;
        let (peer, length) = (its_peer(qp), completion.map_or(0, |it| it.length));
        let refusal = |note: &DropRecord| note.reason.is_refusal();
        match (failure, violation) {
            (Failure::Flushed, _) => "it was flushed, since the QP is in the error state".into(),
            (_, Some(violation)) => violation.in_process(None).to_string(),
            _ if operation.is_none() => {
                match self.read(qp.number()).filter(refusal).map(|it| it.reason) {
                    Some(DropReason::ShortReceive(room)) => {
                        format!("the message is longer than the receive's {room} bytes")
                    }
                    Some(DropReason::Refused(_)) | None => failure.to_string(),
                    Some(sighting) => format!("this QP {}", sighting.predicate()),
                }
            }
            (Failure::TooLong, _) if qp.qp_type() == QpType::Ud => format!(
                "a datagram of {length} bytes is longer than the MTU, {}",
                qp.attributes().mtu.bytes()
            ),
            (Failure::NoAnswer, _) => self.silence(qp, links),
            (Failure::BadResponse, _) if matches!(operation, Some(Operation::Read(_))) => format!(
                "{failure}; set the same path_mtu at both ends, here {}",
                qp.attributes().mtu.bytes()
            ),
            (Failure::PeerGone, _) => {
                format!("no process has {peer}; it has ended, or dest_qp_num is wrong")
            }
            (Failure::PeerNotReady, _) => format!(
                "{peer} has no receive posted, and rnr_retry is {}; post receives first, or raise it",
                qp.attributes().rnr_retry
            ),
            (Failure::RefusedAccess | Failure::RefusedAsInvalid | Failure::PeerFailed, _) => {
                match (self.peers_note(qp).filter(refusal), operation.and_then(remote)) {
                    (Some(DropRecord { reason: DropReason::Memory(violation), pid, .. }), _) => {
                        violation.in_process(Some(pid)).to_string()
                    }
                    (Some(DropRecord { reason: sighting, pid, .. }), _) => {
                        format!("{peer} of pid {pid} {}", sighting.predicate())
                    }
                    (None, Some(Remote { address, key })) => format!(
                        "{failure}: {length} bytes at {address:#x} with rkey {:#x}, to {peer}; --explain there says why",
                        key.0
                    ),
                    (None, None) => {
                        format!("{failure}: {length} bytes to {peer}; --explain there says why")
                    }
                }
            }
            _ => failure.to_string(),
        }
    }
}
