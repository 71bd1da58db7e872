//! Peers that are not in this fabric. These are reported by default: the program is not at fault,
//! and would only see a timeout or a rejection.

use std::fmt::Write;
use std::net::SocketAddr;

use anyverbs_control::FabricPort;
use anyverbs_transport::QpAttr;
use anyverbs_wire::Qpn;

use crate::engine::objects::qp_numbers::QpNumbers;
use crate::logging;
use crate::shell::device::Device;

/// A message names no more fabrics than this.
const MAX_FABRICS: usize = 3;

/// Reports the peer that a QP has been given, if that is not in this fabric.
pub(super) fn check_peer(device: &Device, attr: &QpAttr) {
    if let (Some(route), Some(qp)) = (&attr.route, attr.dest)
        && QpNumbers::is_foreign(&device.counters().stats_page, route, qp)
    {
        report_foreign_qp(device, qp);
    }
}

#[cold]
pub(super) fn report_foreign_qp(device: &Device, qp: Qpn) {
    let Some(others) = device.fabric().others() else { return };
    let mut message = format!(
        "peer QP {qp} cannot be reached, since fabric \"{}\" has no such QP",
        device.fabric()
    );
    for other in others.iter().take(MAX_FABRICS) {
        let _ = write!(message, "\n  if it is in {other}, {}", other.remedy());
    }
    if others.len() > MAX_FABRICS {
        let _ = write!(message, "\n  {} more fabrics are running", others.len() - MAX_FABRICS);
    }
    if !device.port().is_infiniband() {
        message += "\n  if it is on another host or in another network namespace, run both with `anyverbs run --net IFACE`, and use a GID of that interface";
    }
    logging::warn(message);
}

/// Nothing in this fabric listens at `peer`. Says so if something in another does, and returns
/// whether that is the case.
pub(super) fn report_foreign_listener(device: &Device, peer: SocketAddr) -> bool {
    let is_local = peer.ip().is_unspecified() || device.port().is_local(peer.ip().into());
    let found = is_local.then(|| device.fabric().other_with(FabricPort::Cm(peer.port())));
    let Some(other) = found.flatten() else { return false };
    logging::warn(format_args!(
        "the connection with {peer} failed: the listener on that port is in {other}; {}",
        other.remedy()
    ));
    true
}
