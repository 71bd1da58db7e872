//! Telling the user of a peer QP that is not in this fabric, and where it may be.

use std::fmt::Write;

use anyverbs_control::FabricName;
use anyverbs_wire::Qpn;

use crate::logging;

/// A message names no more fabrics than this.
const MAX_FABRICS: usize = 3;

#[cold]
pub(super) fn report(fabric: &FabricName, is_infiniband: bool, qp: Qpn) {
    let Some(others) = fabric.others() else { return };
    let mut message =
        format!("peer QP {qp} cannot be reached, since fabric \"{fabric}\" has no such QP");
    for other in others.iter().take(MAX_FABRICS) {
        let _ = write!(message, "\n  if it is in {other}, {}", other.remedy());
    }
    if others.len() > MAX_FABRICS {
        let _ = write!(message, "\n  {} more fabrics are running", others.len() - MAX_FABRICS);
    }
    if !is_infiniband {
        message += "\n  if it is on another host or in another network namespace, run both with `anyverbs run --net IFACE`, and use a GID of that interface";
    }
    logging::warn(message);
}
